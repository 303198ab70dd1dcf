"""The table of costs, the choices that rest on it, and its fit to measurements."""

from dataclasses import astuple, fields, replace

import numpy as np
import pytest

import distmono as dm
from distmono.backends import Host
from distmono.bench import costs as bench
from distmono.bench.payoff.families import sectors
from distmono.solvers import offers
from distmono.solvers.correctors.fill import fill
from distmono.solvers.costs import COMPLEX, COSTS, Costs


@pytest.fixture(scope="module")
def disc():
    """One matrix of quadratic elements, whose graph looks as thick as a solid's."""
    system = sectors(3).system([1.0, 4.0, 9.0])
    return dm.System(system.matrix.to_scipy(), system.f[0].numpy())


def test_one_matrix_of_quadratic_elements_is_factorised(disc):
    assert dm.solve(disc).method.tolist() == ["factors"]
    counted, estimate = Host.analyse(*disc.matrix.compressed()[:2]), fill(disc.matrix)
    assert 0.5 < estimate.entries / counted.entries < 2
    assert 0.5 < estimate.operations / counted.operations < 3


def test_complex_arithmetic_has_one_factor_for_every_method():
    family, weights = sectors(2, 3), np.linspace([1, 2], [2, 1], 16)
    real, complex_ = (
        {offer.method.name: offer for offer in offers.offers(family.system(unit * weights))}
        for unit in (1, 1 + 1j)
    )
    for name in ("direct", "factors", "mean", "amg"):
        assert complex_[name].setup == pytest.approx(COMPLEX * real[name].setup)
        assert complex_[name].step == pytest.approx(COMPLEX * real[name].step)


def test_the_fit_recovers_known_costs():
    rng, table = np.random.default_rng(0), np.array(astuple(COSTS))
    true = 3 * table * rng.uniform(0.5, 2, len(table))
    # The timings span four decades, and each has a few entries. The last entry is in none.
    counts = (rng.random((2000, len(table))) < 0.1) * 10 ** rng.uniform(0, 4, (2000, 1)) / table
    counts[:, -1] = 0
    timings = counts @ true * rng.normal(1, 0.02, len(counts))
    measured = [
        bench.Measurement("", "", False, row, timing)
        for row, timing in zip(counts, timings, strict=True)
        if timing
    ]
    found = bench.fit(measured, table)
    np.testing.assert_allclose(found[:-1], true[:-1], rtol=0.1)
    assert found[-1] / table[-1] == pytest.approx(np.mean(true / table), rel=0.2)


def test_the_suite_finds_a_cost_that_is_wrong(monkeypatch, tmp_path):
    """The clock is replaced by a machine on which SuperLU takes four times as long to set up."""
    machine = replace(
        COSTS, superlu_call=4 * COSTS.superlu_call, superlu_unknown=4 * COSTS.superlu_unknown
    )
    true = np.array([*astuple(machine), *bench._OVERHEADS])
    family = sectors(2, 3)
    weights = np.linspace([1, 2], [2, 1], 8)
    cases = {"real": family.system(weights), "complex": family.system(weights + 1j)}
    for n in (9, 17, 25, 33, 41):
        cases[f"one of {n}"] = dm.Darcy(dm.Grid((n, n))).system(np.tri(n) + 1, 1.0)

    def on_that_machine(case, work, is_complex, counts, _, record=bench.Measurement):
        return record(case, work, is_complex, counts, counts @ true)

    monkeypatch.setattr(bench, "_cases", lambda sizes: cases.items())
    monkeypatch.setattr(bench, "_TURNS", 1)
    monkeypatch.setattr(bench, "_HOPELESS", 100)
    monkeypatch.setattr(bench, "Measurement", on_that_machine)
    rows = bench.run(str(tmp_path), lambda *_: None, 1)
    ratios = {row["cost"]: row["fitted"] / row["table"] for row in rows}
    assert list(ratios) == [*(entry.name for entry in fields(Costs)), "COMPLEX"]
    wrong = [ratios.pop(name) for name in ("superlu_call", "superlu_unknown")]
    assert min(wrong) > 1.5 * max(ratios.values())
    assert "superlu_unknown" in (tmp_path / "report.html").read_text()

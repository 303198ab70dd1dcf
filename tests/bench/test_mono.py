import csv
from dataclasses import replace

import numpy as np
import pytest

from distmono import Corrosion, Grid, InputError
from distmono.bench import mono
from distmono.bench.mono import elsewhere, equations, growth, page
from distmono.work.runner import silent


def test_a_small_study_is_fair_in_size_and_resumes(tmp_path, monkeypatch):
    changes = {"samples": 200, "settings": {"steps": 5, "leaves": 2}, "fno_widths": ()}
    study = replace(mono.STUDIES["corrosion"], problem=Corrosion(Grid(16, "periodic")), **changes)
    monkeypatch.setitem(mono.STUDIES, "corrosion", study)
    targets = mono.run("corrosion", str(tmp_path), None, 1, silent)
    with open(tmp_path / "results.csv") as table:
        sizes = {row["contender"]: int(row["active parameters"]) for row in csv.DictReader(table)}
    active = sizes["mixture"]
    assert sizes["one expert, equal active size"] == active
    assert sizes["one expert, equal total size"] == pytest.approx(2 * active, rel=0.02)
    assert "data:image/png" in (tmp_path / "report.html").read_text()

    monkeypatch.setattr(mono.accuracy, "compare", None)
    monkeypatch.setattr(mono, "partial", lambda *_: None)
    assert mono.run("corrosion", str(tmp_path), None, 1, silent) == targets

    monkeypatch.setattr(mono, "own_code", lambda: "another version")
    with pytest.raises(InputError, match="code has changed"):
        mono.run("corrosion", str(tmp_path), None, 1, silent)
    (mine := tmp_path / mono.WORK / "notes.json").write_text("[]")
    mono.clear(str(tmp_path))
    assert list(mine.parent.iterdir()) == [mine]


def test_throughput_is_held_against_the_most_accurate_fno(tmp_path):
    figures = {"ours": (0.02, 1000), "poor": (0.2, 500), "near": (0.03, 100), "good": (0.01, 10)}
    rows = [
        {"case": "throughput", "contender": name, "mean error": error, "samples/s": rate}
        for name, (error, rate) in figures.items()
    ]
    (target,) = page.write(str(tmp_path), rows)
    assert (target["measured"], target["met"]) == (100, "yes")


def test_the_shock_tube_solver_finds_sods_plateau():
    sod = np.repeat([[1, 0.125], [0, 0], [1, 0.1]], 64, axis=1)[:, None]
    plateau = equations.ShockTubes()._solved(sod)[:, 0, 89]  # between the contact and the shock
    np.testing.assert_allclose(plateau, [0.26557, 0.92745, 0.30313], rtol=0.01)


def test_the_spectral_solvers_keep_what_their_equations_do():
    flow = equations.NavierStokes(viscosity=0).sample(2, 0)
    energies = [np.square(flow[key]).sum((1, 2, 3)) for key in "xy"]
    np.testing.assert_allclose(*energies, rtol=1e-3)
    assert np.linalg.norm(flow["y"] - flow["x"]) > 0.1 * np.linalg.norm(flow["x"])
    u = equations.KuramotoSivashinsky(steps=2).sample(8, 0)["u"]
    k = 2 * np.pi / 22 * np.arange(33)
    power = np.abs(np.fft.rfft(u)) ** 2
    growth_rates = (power * (k**2 - k**4)).sum(2) * 2
    # Advection keeps the energy, whose change is then the linear growth, by Simpson's rule.
    change = power[:, 2].sum(1) - power[:, 0].sum(1)
    np.testing.assert_allclose(change, growth_rates @ [1 / 3, 4 / 3, 1 / 3], atol=change.std() / 10)


@pytest.mark.parametrize(
    ("case", "problem", "samples", "targets"),
    [
        ("trajectories", equations.KuramotoSivashinsky(32, 3), 20, 5),
        ("shock-tubes", equations.ShockTubes(16), 100, 1),
    ],
)
def test_other_kinds_of_data_have_targets(case, problem, samples, targets, tmp_path, monkeypatch):
    study = replace(elsewhere.STUDIES[case], problem=problem, samples=samples, tested=10)
    settings = study.settings | {"expert": "interpolant"}
    monkeypatch.setitem(elsewhere.STUDIES, case, replace(study, settings=settings))
    monkeypatch.setattr(elsewhere, "find_spec", lambda _: None)
    rows = mono.run(case, str(tmp_path), None, 1, silent)
    assert len(rows) == targets
    assert 0 < rows[0]["measured"] < 10


def test_the_curve_of_leaves_keeps_the_active_size(tmp_path, monkeypatch):
    study = replace(mono.STUDIES["corrosion"], problem=Corrosion(Grid(16, "periodic")))
    monkeypatch.setitem(mono.STUDIES, "corrosion", study)
    for name, value in {"LEAVES": (1, 4), "SAMPLES_A_LEAF": 40, "STEPS": 5}.items():
        monkeypatch.setattr(growth, name, value)
    mono.run("leaves-corrosion", str(tmp_path), None, 1, silent)
    with open(tmp_path / "results.csv") as table:
        one, four = csv.DictReader(table)
    assert (one["leaves"], four["leaves"], four["samples"]) == ("1", "4", "160")
    assert one["active parameters"] == four["active parameters"]
    assert one["mean error"] == one["one expert's mean error"]

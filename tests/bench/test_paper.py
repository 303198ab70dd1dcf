import csv

import numpy as np
import pytest

import distmono as dm
from distmono.bench import paper
from distmono.bench.paper import independent, trials
from distmono.bench.paper.cases import PROBLEMS, Cell
from distmono.bench.paper.published import PAPER, paper_gain
from distmono.bench.paper.results import Results
from distmono.hybrid.examples import Examples
from distmono.hybrid.settings import HybridSettings
from distmono.hybrid.training import Plan
from distmono.job.curves import record_curves
from distmono.work.local_runner import LocalRunner


def examples(name, count):
    return Examples.of(PROBLEMS[name].system(**PROBLEMS[name].draw(count, 5)))


@pytest.mark.parametrize("name", ["poisson-1d", "poisson-2d"])
def test_classical_rows_match_a_separate_implementation(name):
    smoothers = {"jacobi": dm.Jacobi(), "gauss-seidel": dm.GaussSeidel()}
    methods = {family: dm.Method(one, update="plain") for family, one in smoothers.items()}
    batch = examples(name, 4)
    for family, curves in record_curves(methods, batch, 100).items():
        wanted = independent.poisson_errors(batch.system.fields["f"].numpy(), family, 100)
        np.testing.assert_allclose(curves.error[:, 1:], wanted, rtol=1e-6)


def test_jacobi_damps_each_mode_by_its_cosine():
    method = {"jacobi": dm.Method(dm.Jacobi(), update="plain")}
    modes = record_curves(method, examples("poisson-2d", 2), 3, trials._modes)["jacobi"].probes
    expected = np.abs(np.cos(2 * np.pi * np.array(trials.MODES) / 33)) ** 3
    np.testing.assert_allclose(modes[0, 3] / modes[0, 0], expected, rtol=1e-8)


@pytest.mark.parametrize(("name", "steps"), [("poisson-2d", 1), ("screened-1d", 4)])
def test_the_fft_solve_is_exact_where_the_coefficient_is_constant(name, steps):
    method = {"fft": dm.Method(trials.FourierSolve(), update="plain")}
    assert record_curves(method, examples(name, 4), 5)["fft"].steps_to(1e-8) in range(1, steps + 1)


def test_the_published_figures_give_the_papers_gains():
    assert len(PAPER) == 4 * 9 + 2 * 5
    assert paper_gain("poisson-1d", "jacobi") == pytest.approx(115, rel=0.01)
    assert paper_gain("poisson-2d", "two-grid") == pytest.approx(4.3, rel=0.02)
    assert paper_gain("screened-2d", "gauss-seidel") == 1


def test_a_missed_target_is_shown_as_missed():
    labels = {"case": "screened-2d", "problem": "screened-2d", "family": "jacobi"}
    labels |= {"forcing": "paper", "control": False}
    aucs = {"only": 9, "hints": 2, "once": 0.9, "learned": 1, "oracle": 0.81}
    results = Results([labels | {"method": method, "auc": auc} for method, auc in aucs.items()])
    assert [row["met"] for row in results.targets()] == ["NO", "yes", "yes", "NO"]


@pytest.fixture
def small(monkeypatch):
    """The suite with hardly any training and few steps."""

    def plan(cell, preset, seed):
        corrector = {"samples": 8, "validation": 2, "steps": 3, "rollouts": 0}
        corrector["network"] = "deeponet" if cell.control else "green"
        router = {"samples": 2, "validation": 2, "horizon": 2, "epochs": 1, "passes": 1}
        settings = HybridSettings(classical=cell.classical, corrector=corrector, router=router)
        return Plan(PROBLEMS[cell.problem], settings, ("jacobi",))

    monkeypatch.setattr(Cell, "plan", plan)
    monkeypatch.setattr(Cell, "steps", 4)


def test_a_case_writes_its_tables_and_resumes_where_it_stopped(small, tmp_path):
    def interrupt(label, done, total):
        if label == "Running methods" and done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        paper.run("poisson-1d", "default", 0, str(tmp_path), LocalRunner(interrupt))
    kept = {path: path.stat().st_mtime_ns for path in (tmp_path / paper.WORK).iterdir()}
    assert sum(path.name.startswith("trial") for path in kept) == 2
    paper.run("poisson-1d", "default", 0, str(tmp_path), LocalRunner())
    assert kept == {path: path.stat().st_mtime_ns for path in kept}

    with (tmp_path / "results.csv").open() as table:
        listed = list(csv.DictReader(table))
    rows = {(row["case"], row["family"], row["method"]): row for row in listed}
    assert len(rows) == len(listed)
    for family in ("jacobi", "gauss-seidel", "two-grid"):
        for method in ("only", "hints", "once", "energy", "learned", "oracle", "learned-rough"):
            row = rows["poisson-1d", family, method]
            assert 0 < float(row["error"]) < float(row["auc"])
            assert float(row["seconds"]) > 0
    alone = rows["poisson-1d", "jacobi", "only"]
    assert float(alone["paper_auc"]) == 0.12866
    assert float(alone["independent_auc"]) == pytest.approx(float(alone["auc"]))
    page = (tmp_path / "report.html").read_text()
    assert page.index("gain with deeponet") < page.index("gain with green") < page.index("Targets")
    assert all(f"{part}:" in page for part in ("Table 1", "Table 5", "Table 7", "Figure 2"))


def test_the_ensemble_case_grows_from_two_correctors_to_six(small, tmp_path):
    results = paper.run("ensemble", "default", 0, str(tmp_path), LocalRunner())
    assert [r["correctors"] for r in results.where(method="learned")] == [2, 3, 4, 5, 6] * 2
    assert len(results.targets()) == 8
    assert "Table 9:" in (tmp_path / "report.html").read_text()


def test_unknown_names_are_refused():
    with pytest.raises(dm.InputError, match="unknown case 'helmholtz'"):
        paper.cells("helmholtz", "default")
    with pytest.raises(dm.InputError, match="unknown preset"):
        paper.cells(None, "fast")

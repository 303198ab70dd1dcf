"""The scripts in examples/ run, draw their pictures, and find what theory says they should."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")

    def names_of(script):
        names = runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
        assert plt.imread(f"{script}.png").std() > 0.05
        return names

    yield names_of
    plt.close("all")


def test_the_median_flow_is_that_of_the_geometric_mean(run):
    """Matheron's formula, which is exact for log-normal media in two dimensions."""
    assert run("flow_uncertainty")["median"] == pytest.approx(1, rel=0.08)


def test_conductivities_lie_within_wieners_bounds(run):
    names = run("effective_conductivity")
    found = names["conductivity"]
    assert ((names["across"] < found) & (found < names["along"])).all()
    # Keller's duality: exchanging the phases inverts the conductivity. Pixels blur that a little.
    assert np.median(found * found[::-1]) == pytest.approx(0.02, rel=0.2)


def test_the_medium_is_recovered(run):
    assert run("inverse_problem")["error"] < 0.15


def test_the_uniform_membrane_resonates_at_the_first_zero_of_bessels_function(run):
    pytest.importorskip("skfem")
    names = run("frequency_sweep")
    assert names["solution"].converged.all()
    assert np.mean(names["solution"].steps == 0) > 0.5  # The model's guess was the answer.
    peak = names["frequency"][0, names["response"][0].argmax()]
    assert peak == pytest.approx(2.405, abs=0.05)


def test_a_conducting_tree_cools_the_plate(run):
    names = run("topology_optimisation")
    design, temperatures = names["design"], names["temperatures"]
    assert float(design.mean()) == pytest.approx(names["share"], rel=1e-3)
    assert temperatures[-1] < temperatures[0] / 4
    assert ((design < 0.1) | (design > 0.9)).double().mean() > 0.8


def test_the_heated_ellipses_have_kirchhoffs_temperature(run):
    """`u + a u^2 / 2` solves Poisson's equation, whose solution in an ellipse is a paraboloid."""
    pytest.importorskip("skfem")
    names = run("nonlinear_heat")

    def exact(a, aspect):
        return (np.sqrt(1 + 10 * a / (aspect + 1 / aspect)) - 1) / a

    assert names["hottest"] == pytest.approx(exact(names["a"], names["aspect"]), rel=0.02)
    assert names["predicted"] == pytest.approx(names["hottest"], rel=1e-2)
    assert names["jacobians"] < 0.3 * names["a"].size
    slope = (exact(1, 2.001) - exact(1, 1.999)) / 0.002
    assert names["stretch"].grad.item() == pytest.approx(slope, rel=0.03)

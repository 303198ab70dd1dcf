import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distmono as dm
from distmono.core.arrays import norm
from distmono.hybrid.corrector import NeuralCorrector
from distmono.hybrid.examples import Examples
from distmono.hybrid.fit_corrector import blueprint_for, fit_corrector
from distmono.hybrid.settings import CorrectorSettings
from distmono.hybrid.waves import Waves
from distmono.job.curves import record_curves
from distmono.linalg import ALL
from distmono.networks import Blueprint, Space

DARCY = dm.Darcy(dm.Grid(17))


def examples(problem, count, seed):
    return Examples.of(problem.system(**problem.draw(count, seed)))


def untrained(kind):
    network = Blueprint(kind, Space(DARCY.grid, 2), Space(DARCY.grid)).build()
    return NeuralCorrector(network, coefficients={"a": (7.5, 4.5)})


@given(st.integers(-100, 100), st.sampled_from(["deeponet", "fno", "green"]))
def test_a_correction_scales_with_the_residual_and_vanishes_with_it(power, kind):
    system = DARCY.system(**DARCY.draw(3, 0))
    correct = untrained(kind).prepare(system)
    scales = torch.tensor([10.0**power, 1, 0], dtype=torch.float64)[:, None]
    expected = scales * correct(system.f, ALL)
    assert expected[0].any()
    assert (norm(correct(scales * system.f, ALL) - expected) <= 1e-5 * norm(expected)).all()


@pytest.mark.parametrize("kind", ["deeponet", "green"])
def test_each_sample_is_corrected_with_its_own_coefficient(kind):
    system, rows = DARCY.system(**DARCY.draw(3, 0)), torch.tensor([2, 0])
    correct = untrained(kind).prepare(system)
    whole = correct(system.f, ALL)
    assert not torch.allclose(whole[0], whole[2])
    torch.testing.assert_close(correct(system.f[rows], rows), whole[rows], rtol=1e-4, atol=1e-7)


def test_a_network_that_does_not_fit_the_system_is_named():
    system = dm.Poisson(DARCY.grid).system(f=np.ones((2, 17)))
    with pytest.raises(dm.InputError, match="needs a, which the system lacks"):
        untrained("fno").prepare(system)
    with pytest.raises(dm.InputError, match="answers with shape"):
        NeuralCorrector(lambda x: x[..., :5]).prepare(system)(system.f, ALL)


@pytest.mark.parametrize(
    "sides",
    ["periodic", "dirichlet", "neumann", ("neumann", "dirichlet"), ("dirichlet", "neumann")],
)
def test_waves_diagonalise_the_laplacian(sides):
    grid = dm.Grid((7, 6), [sides, "periodic"], extent=(1, 2))
    system, waves = dm.Poisson(grid).system(f=0.0), Waves(grid, 9, torch.float64)
    each = waves.synthesise(torch.eye(system.matrix.size, dtype=torch.float64)[:, None])[:, 0]
    image = system.on_grid(system.matrix.apply(each[:, *grid.unknowns]))
    steps = torch.tensor(grid.spacing)
    angles = np.pi * waves.wavenumbers * steps / torch.tensor(grid.extent)
    expected = (2 * angles.sin() / steps).square().sum(1).diag()
    torch.testing.assert_close(waves.analyse(image[:, None])[:, 0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["green", "deeponet", "fno"])
def test_a_fitted_network_removes_most_of_an_unseen_error(kind):
    settings = CorrectorSettings(network=kind, steps=120, rollouts=2, learning_rate=5e-3)
    training, validation, test = (examples(DARCY, n, seed) for seed, n in enumerate((64, 8, 16)))
    blueprint = blueprint_for(training.system, settings)
    corrector, _ = fit_corrector(blueprint, [dm.GaussSeidel()], training, validation, settings)
    left = test.solution - corrector.prepare(test.system)(test.system.f, ALL)
    assert (norm(left) / norm(test.solution)).mean() < 0.3


def test_a_mixture_serves_as_a_corrector():
    poisson = dm.Poisson(dm.Grid(17))
    data = poisson.sample(400, 0)
    model = dm.fit({"x": data["f"], "y": data["u"]}, leaves=2, expert="coefficient", steps=200)
    mixture = NeuralCorrector(lambda x: model.predict(x[:, 0]), size=float(data["f"].std()))
    test = Examples.of(poisson.system(f=1e9 * poisson.draw(8, 1)["f"]))
    methods = {
        "alone": dm.Method(dm.GaussSeidel(), update="plain"),
        "routed": dm.Method([dm.GaussSeidel(), mixture], dm.Energy(), "plain"),
    }
    alone, routed = (curves.auc.mean() for curves in record_curves(methods, test, 30).values())
    assert routed < alone / 5


def test_systems_without_a_solution_cannot_teach():
    system = dm.Poisson(dm.Grid(9, "periodic")).system(f=np.ones((2, 9)))
    with pytest.raises(dm.InputError, match="2 of 2 systems have no accurate solution"):
        Examples.of(system)

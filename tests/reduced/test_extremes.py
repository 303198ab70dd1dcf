"""Reduced bases at the edges: extreme units, weights that training never varied, many terms."""

import pickle
import tempfile
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.sparse.linalg import spsolve

import distmono as dm
from distmono.problems.family_system import FamilySystem
from distmono.problems.membrane import Membrane
from distmono.reduced.training import CoarseSettings, train_coarse
from distmono.solvers.projection import residuals
from distmono.solvers.projection.hierarchy import Hierarchy
from distmono.solvers.projection.reductor import Reductor
from distmono.work.local_runner import LocalRunner

RTOL = 1e-6
OUTSIDE, INSIDE, MASS = Membrane(16).family().matrices
N = MASS.shape[0]
LOADS = np.random.default_rng(0).normal(size=(N, 2))


def trained(family):
    settings = CoarseSettings(rtol=RTOL, samples=512, leaves=2)
    with tempfile.TemporaryDirectory() as work:
        return dm.Model(None, family, [train_coarse(family, settings, LocalRunner(), work)])


@pytest.mark.parametrize("unit", [1e-170, 1e-158, 1e154])
def test_no_basis_vouches_for_a_residual_whose_squares_leave_the_range(unit):
    family = dm.Family([OUTSIDE, INSIDE], LOADS[:, :1], outputs=np.ones(N))
    system = family.system([[1, 2, 1], [1, 2, unit], [1, 2, 0]])
    reductor = Reductor(system.matrix, family.loads)
    reductor.add(torch.from_numpy(spsolve(OUTSIDE + 2.01 * INSIDE, LOADS[:, 0]))[None])
    model = Hierarchy.spanning(reductor.basis, reductor.typical, family.loads, None)
    asked = system.matrix.weights, system.shares, RTOL, True
    for found in model.answer(*asked), model._by_products(*asked, torch.zeros(3, dtype=int)):
        usual, extreme, unloaded = found.judged.tolist()
        assert 1e-4 < usual < 1e-1
        assert np.isnan(extreme)
        assert unloaded == 0


@pytest.mark.parametrize("unit", [1e-160, 1e160])
def test_outputs_in_extreme_units_have_an_error_and_no_false_bound(unit):
    load = unit * LOADS[:, 0]
    family = dm.Family([OUTSIDE, INSIDE], load, outputs=np.ones(N), ranges=[(1, 5)] * 2)
    solution = dm.solve(family.system([1, 2]), rtol=1e-2, method="amg", field=False)
    exact = spsolve(OUTSIDE + 2 * INSIDE, LOADS[:, 0]).sum()
    assert solution.error[0] == pytest.approx(abs(solution.outputs[0, 0] / unit / exact - 1), 0.01)
    assert np.isinf(trained(family).answer([[1, 2]], field=False).error).all()


@pytest.mark.parametrize("drift", [0, 0.2], ids=["Galerkin", "least squares"])
def test_gradients_are_right_for_weights_that_training_held_at_zero(drift):
    terms = [OUTSIDE, INSIDE + drift * scipy.sparse.eye_array(N, k=5), MASS]
    ranges = [(1, 5), (1, 5), (0, 0), (1, 1), (0, 0)]
    family = dm.Family(terms, LOADS, outputs=np.eye(N), ranges=ranges)
    weights = torch.tensor([2.0, 3, 0, 1, 0], dtype=torch.float64, requires_grad=True)
    solution = dm.solve(family.system(weights), rtol=RTOL, model=trained(family), field=False)
    assert solution.method[0].startswith("coarse")
    solution.outputs[0, 100].backward()
    matrix = (2 * terms[0] + 3 * terms[1]).tocsc()
    u, z = spsolve(matrix, LOADS[:, 0]), spsolve(matrix.T, np.eye(N)[100])
    exact = [*(-z @ term @ u for term in terms), *z @ LOADS]
    np.testing.assert_allclose(weights.grad, exact, rtol=1e-3)


def test_the_units_of_many_terms_are_found_a_few_samples_at_a_time(monkeypatch):
    family = dm.Family([OUTSIDE, INSIDE, MASS], LOADS[:, 0], ranges=[(1, 5)] * 3)
    system = family.system(**family.draw(50, 0))
    yardstick = residuals.Yardstick.of(system.matrix.select(slice(1)), family.loads)
    together = yardstick.units(system.matrix.weights, system.shares)
    monkeypatch.setattr(residuals, "_SPREAD_VALUES", 7 * 3**2)
    assert torch.equal(yardstick.units(system.matrix.weights, system.shares), together)


def test_a_solver_of_a_small_family_learns_and_its_answers_can_be_pickled():
    family = dm.Family([OUTSIDE, INSIDE], LOADS[:, 0], outputs=np.ones(N))
    solver = dm.Solver(family.system([1, 1]))
    for modulus in np.random.default_rng(0).uniform(1, 5, 60):
        solution = solver.solve(weights=[1, modulus.item()], rtol=RTOL)
    assert (solution.method[0], solution.steps[0]) == ("online", 0)
    assert pickle.loads(pickle.dumps(solution)).error == solution.error

    for ask in solver.solve, lambda weights, **how: dm.solve(family.system(weights), **how):
        alone = ask(weights=[1, 2], rtol=RTOL, field=False)
        early = pickle.loads(pickle.dumps(alone))
        assert early.outputs == alone.outputs
        with pytest.raises(dm.InputError, match="read the error first"):
            early.error  # noqa: B018
        assert alone.error == pickle.loads(pickle.dumps(alone)).error


def test_outputs_never_form_the_loads_of_a_whole_batch():
    *terms, mass = Membrane(60).family().matrices
    loads = mass @ np.linspace([1, 1], [1, 2], mass.shape[0])
    family = dm.Family(terms, loads, outputs=loads[:, 0], ranges=[(1, 5)] * 4)
    formed, form = [], FamilySystem._loads

    def counted(system):
        formed.append(len(system.shares))
        return form(system)

    with mock.patch.object(FamilySystem, "_loads", counted):
        solution = dm.solve(family.system(**family.draw(5000, 0)), rtol=RTOL, field=False)
        assert solution.error.max() < 1e-3
    assert np.mean(solution.method == "online") > 0.99
    assert 0 < max(formed) < 500

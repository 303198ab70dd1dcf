"""Solves that learn a basis as they go, in one batch and from call to call."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.sparse.linalg import spsolve

import distmono as dm
from distmono.job.contest import threads
from distmono.pipelines.question import Question
from distmono.problems.membrane import Membrane
from distmono.solvers.learning import Knowledge

RTOL = 1e-6
OUTSIDE, INSIDE, MASS = Membrane(60).family().matrices
N = MASS.shape[0]
LOAD = MASS @ np.linspace(1, 2, N)
OUTPUTS = np.stack([MASS @ np.ones(N), np.eye(1, N, 1000)[0] - np.eye(1, N, 1001)[0]])
RANGES = {"b": (1, 10), "w": (0.5, 3)}


def membrane(inertia="w**2"):
    named = {"parameters": RANGES, "formulas": [1, "b", inertia]}
    return dm.Family([OUTSIDE, INSIDE, MASS], LOAD, outputs=OUTPUTS, **named)


def weights_of(family, count):
    return family.weights_for(family.draw(count, 3)).numpy()


def matrix_of(w):
    return w[0] * OUTSIDE + w[1] * INSIDE + w[2] * MASS


def residuals(weights, u):
    left = [LOAD - matrix_of(w) @ x for w, x in zip(weights, u.T, strict=True)]
    return np.linalg.norm(left, axis=1) / np.linalg.norm(LOAD)


@pytest.mark.parametrize("inertia", ["w**2", "(0.1j - 1) * w**2"])
def test_a_batch_learns_from_its_first_solves_with_the_same_bits_on_any_threads(inertia):
    family, found = membrane(inertia), []
    weights = weights_of(family, 300)
    for count in (1, 3):
        with threads(count):
            found.append(dm.solve(family.system(weights), rtol=RTOL))
    solution = found[0]
    assert np.mean(solution.method == "online") > 0.85
    true = residuals(weights, solution.u)
    assert true.max() <= RTOL
    np.testing.assert_allclose(solution.residual, true, rtol=1e-3, atol=1e-11)
    assert np.array_equal(solution.u, found[1].u)


def test_outputs_of_a_sorted_sweep_need_no_model_and_have_an_estimate():
    family = membrane()
    grid = {"b": np.geomspace(1, 10, 100)[:, None], "w": np.linspace(0.5, 3, 100)[None]}
    solution = dm.solve(family.system(grid), rtol=1e-4, field=False)
    assert solution.converged.all()
    assert np.mean(solution.method == "online") > 0.99
    rows = np.arange(0, 10_000, 701)
    exact = np.array(
        [OUTPUTS @ spsolve(matrix_of(w), LOAD) for w in family.weights_for(grid).numpy()[rows]]
    )
    error = np.linalg.norm(solution.outputs[rows] - exact, axis=1) / np.linalg.norm(exact, axis=1)
    assert error.max() < 1e-4
    assert np.all(abs(np.log10((solution.error[rows] + 1e-11) / (error + 1e-11))) < 1)


def test_learning_is_given_up_where_residuals_do_not_fall():
    rng = np.random.default_rng(0)
    springs = [scipy.sparse.diags_array(1.0 * (rng.random(N) < 0.1)) for _ in range(20)]
    family = dm.Family([OUTSIDE + INSIDE, *springs], LOAD, ranges=[(1, 1)] + [(1e-3, 10)] * 20)
    solution = dm.solve(family.system(**family.draw(160, 0)), rtol=RTOL)
    assert solution.converged.all()
    assert 0 < sum(method.startswith("online") for method in solution.method) <= 32


def test_a_list_of_matrices_is_learned_but_each_is_checked_as_it_is():
    weights = weights_of(membrane(), 260)
    matrices = [matrix_of(w) for w in weights]
    odd = int(np.random.default_rng(0).permutation(260)[-1])
    matrices[odd].data *= np.random.default_rng(1).uniform(1, 1.001, matrices[odd].nnz)
    solution = dm.solve(dm.System(matrices, LOAD), rtol=RTOL)
    assert np.mean(solution.method == "online") > 0.85
    assert solution.steps[odd]
    left = [LOAD - a @ u for a, u in zip(matrices, solution.u.T, strict=True)]
    assert np.linalg.norm(left, axis=1).max() <= RTOL * np.linalg.norm(LOAD)


def test_gradients_of_a_learned_batch_are_the_adjoints():
    family, slopes = membrane(), []
    for method, count in [("auto", 160), ("direct", 3)]:
        weights = torch.tensor(weights_of(family, 160)[:count], requires_grad=True)
        solution = dm.solve(family.system(weights), method=method)
        solution.outputs.sum().backward()
        assert ("online" in solution.method) == (method == "auto")
        slopes.append(weights.grad[:3])
    torch.testing.assert_close(*slopes, rtol=1e-6, atol=0)


def test_a_solver_learns_from_call_to_call():
    family = membrane()
    weights = weights_of(family, 120)
    solver = dm.Solver(family.system(weights[0]))
    solutions = [solver.solve(weights=w, rtol=RTOL) for w in weights]
    assert residuals(weights, np.stack([one.u for one in solutions], 1)).max() <= RTOL
    assert all(one.method[0] == "online" for one in solutions[60:])
    assert solver.knowledge.nbytes < 2 * 60 * LOAD.nbytes  # Most calls added no vector.

    last, exact = solutions[-1], spsolve(matrix_of(weights[-1]), LOAD)
    error = np.linalg.norm(last.u - exact) / np.linalg.norm(exact)
    np.testing.assert_allclose(last.outputs[0], OUTPUTS @ last.u, rtol=1e-9)
    last.u[:] = 0
    assert 0.5 < last.error[0] / error < 2
    few = solver.solve(weights=weights[-3:], rtol=RTOL, field=False)
    assert few.outputs.shape == (3, 2)
    assert few.error.max() < RTOL
    with pytest.raises(dm.InputError, match="finite"):
        solver.solve(weights=np.array([1, np.nan, 1]))

    named = solver.solve(parameters={"w": 2, "b": 3}, rtol=RTOL, field=False)
    wanted = spsolve(matrix_of([1, 3, 4]), LOAD)
    np.testing.assert_allclose(named.outputs[0], OUTPUTS @ wanted, rtol=1e-4)
    np.testing.assert_allclose(solver.solve(2 * LOAD, weights=[1, 3, 4]).u, 2 * wanted, rtol=1e-6)
    assert residuals([[1, 3, -900]], solver.solve(weights=[[1, 3, -900]]).u).max() <= 1e-8
    assert residuals(weights[:1], solver.solve().u[:, None]).max() <= 1e-8
    assert not pickle.loads(pickle.dumps(solver)).knowledge.nbytes


def test_a_solver_takes_new_values_for_its_matrix():
    solver = dm.Solver(dm.System(matrix_of([1, 1, 1]), LOAD))
    for w, f in [([1, 5, 2], None), ([2, 1, 1j], 3 * LOAD)]:
        wanted = spsolve(matrix_of(w), LOAD if f is None else f)
        np.testing.assert_allclose(solver.solve(f, matrix=matrix_of(w)).u, wanted, rtol=1e-6)
    np.testing.assert_allclose(solver.solve().u, spsolve(matrix_of([1, 1, 1]), LOAD), rtol=1e-6)
    with pytest.raises(dm.InputError, match="the new one 3"):
        solver.solve(LOAD[:3], matrix=np.eye(3))
    with pytest.raises(dm.InputError, match="need a solver of a Family"):
        solver.solve(weights=[1, 2, 3])


@pytest.mark.parametrize("vectors", [12, 200])
def test_requests_share_what_they_learn_within_a_budget_of_memory(vectors):
    family, knowledge = membrane(), Knowledge(3 * vectors * LOAD.nbytes)
    question, weights = Question(rtol=RTOL, knowledge=knowledge), weights_of(family, 48)
    answers = [question.answer(family, {"weights": some}) for some in np.split(weights, 6)]
    assert residuals(weights, np.hstack([answer["u"] for answer in answers])).max() <= RTOL
    assert 0 < knowledge.nbytes <= knowledge.most_bytes
    assert (set(answers[-1]["method"]) == {"online"}) == (vectors == 200)


def test_a_large_batch_learns_the_digits_that_a_model_was_not_trained_for():
    family = membrane()
    model = dm.fit_coarse(family, rtol=1e-3, leaves=1, samples=512)
    system = family.system(weights_of(family, 512))
    for field in (True, False):
        loose, tight = (
            dm.solve(system, rtol=r, model=model, method="learned", field=field)
            for r in (1e-3, 1e-7)
        )
        assert set(loose.method) == {"coarse"}
        assert np.mean(tight.method == "online") > 0.9

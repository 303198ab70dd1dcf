"""Outputs without the mesh, against SciPy's solutions and against the residual on the mesh."""

import functools
import pickle
import tempfile

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import spsolve

import distmono as dm
from distmono.core.devices import CPU
from distmono.problems.membrane import Membrane
from distmono.reduced.inner import MIDDLE_DEPTH
from distmono.reduced.training import CoarseSettings, train_coarse
from distmono.solvers.attempts import Attempts
from distmono.solvers.projection.hierarchy import Hierarchy
from distmono.work.local_runner import LocalRunner

RTOL = 1e-4
OUTSIDE, INSIDE, MASS = Membrane(16).family().matrices
N = MASS.shape[0]
LOAD = MASS @ np.linspace(1, 2, N)
# A mean, and a difference of two neighbours, which a small residual does not make right.
OUTPUTS = np.stack([MASS @ np.ones(N), np.eye(N)[100] - np.eye(N)[101]])
DRIFT = scipy.sparse.diags_array([-0.5, 0.5], offsets=[-1, 1], shape=(N, N)).tocsr()
MODULI = {"a": (1, 10), "b": (1, 10)}


def plain():
    return dm.Family([OUTSIDE, INSIDE], LOAD, parameters=MODULI, outputs=OUTPUTS)


def with_loads():
    loads = np.stack([LOAD, np.eye(N)[40]], 1)
    named = {"parameters": MODULI | {"q": (-1, 1)}, "formulas": ["a", "b", 1, "q / 100"]}
    return dm.Family([OUTSIDE, INSIDE], loads, outputs=OUTPUTS, **named)


def with_a_datum():
    """A body that is 1e5 degrees warm, and whose differences are about one degree."""
    terms = [OUTSIDE, INSIDE]
    loads = np.stack([*(term @ np.full(N, 1e5) for term in terms), 50 * LOAD], 1)
    named = {"parameters": MODULI, "formulas": ["a", "b", "a", "b", 1]}
    return dm.Family(terms, loads, outputs=OUTPUTS[1], **named)


def with_scaled_rows():
    rows = scipy.sparse.diags_array(10 ** np.random.default_rng(0).uniform(-6, 6, N))
    terms = [rows @ OUTSIDE, rows @ INSIDE]
    return dm.Family(terms, rows @ LOAD, parameters=MODULI, outputs=OUTPUTS)


def nonsymmetric():
    named = {"parameters": {"b": (1, 10), "v": (0, 2)}, "formulas": [1, "b", "v"]}
    return dm.Family([OUTSIDE, INSIDE, DRIFT], LOAD, outputs=OUTPUTS, **named)


def resonant():
    named = {"parameters": {"b": (1, 3), "w": (3, 8)}, "formulas": [1, "b", "(0.05j - 1) * w**2"]}
    return dm.Family([OUTSIDE, INSIDE, MASS], LOAD, outputs=(1 + 2j) * OUTPUTS, **named)


def saddle():
    """The two materials under 30 constraints, with their multipliers as further unknowns."""
    bound, zeros = (
        scipy.sparse.csr_array(np.eye(N)[:210:7] - np.eye(N)[1:211:7]),
        np.zeros((30, 30)),
    )
    terms = [scipy.sparse.block_diag([term, zeros], "csr") for term in (OUTSIDE, INSIDE)]
    terms.append(scipy.sparse.block_array([[None, bound.T], [bound, None]], format="csr"))
    outputs = np.stack([np.r_[OUTPUTS[0], np.zeros(30)], np.eye(N + 30)[N + 12]])
    named = {"parameters": MODULI, "formulas": ["a", "b", 1]}
    return dm.Family(terms, np.r_[LOAD, np.zeros(30)], outputs=outputs, **named)


FAMILIES = [plain, with_loads, with_a_datum, with_scaled_rows, nonsymmetric, resonant, saddle]


@functools.cache
def model_of(make, leaves=16):
    family, settings = make(), CoarseSettings(rtol=RTOL, samples=256 * leaves, leaves=leaves)
    with tempfile.TemporaryDirectory() as work:
        return dm.Model(None, family, [train_coarse(family, settings, LocalRunner(), work)])


def drawn(family, count):
    return {name: x.numpy() for name, x in family.draw(count, 5).items()}


def exact(family, parameters):
    weights, terms = family.weights_for(parameters).numpy(), len(family.matrices)
    sums = [sum(w * a for w, a in zip(v, family.matrices, strict=False)) for v in weights]
    loads = [family.f if family.f.ndim == 1 else family.f @ v[terms:] for v in weights]
    scales = [scipy.sparse.diags_array(1 / abs(a).sum(1)) for a in sums]
    u = [spsolve((d @ a).tocsc(), d @ f) for d, a, f in zip(scales, sums, loads, strict=True)]
    return np.array(u) @ family.outputs.T


def errors(found, wanted):
    return np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)


@pytest.mark.parametrize("make", FAMILIES)
def test_a_sample_that_passes_in_its_leaf_passes_on_the_mesh(make):
    model = model_of(make)
    (bases,), system = model.accelerators, model.problem.system(model.problem.draw(200, 5))
    found = bases.inner.get(0, CPU).answer(system.matrix.weights, system.shares, np.inf, True)
    u = bases.bases.get(0, CPU).expand(found.y)
    residual = system.residual(u).norm(dim=1) / system.f.norm(dim=1)
    np.testing.assert_allclose(found.residual, residual, rtol=1e-3, atol=1e-14)
    on_the_mesh = 1e-12 * 10 ** Attempts(system, 1e-12, guess=u).digits_to_go()
    seen = on_the_mesh > 1e-9
    assert seen.any() or make is with_a_datum
    assert (found.judged.numpy()[seen] >= 0.999 * on_the_mesh[seen]).all()
    rtol = float(found.judged.median())
    passed = ~Attempts(system, rtol, guess=u).unfinished()
    assert passed[found.judged <= rtol].all()


@pytest.mark.parametrize("make", FAMILIES)
def test_outputs_come_from_the_leaves_with_a_fair_estimate_of_their_error(make):
    model = pickle.loads(pickle.dumps(model_of(make)))
    family, parameters = model.problem, drawn(model.problem, 100)
    solution = dm.solve(family.system(parameters=parameters), rtol=RTOL, model=model, field=False)
    assert solution.u is None
    assert solution.converged.all()
    assert set(solution.method) <= {"coarse", "coarse+ancestor"}
    error = errors(solution.outputs, exact(family, parameters))
    assert np.median(error) < RTOL
    seen = error > 1e-9
    assert np.all(solution.error[~seen] < 1e-8)
    assert np.sum(abs(np.log10(solution.error[seen] / error[seen])) > 1) <= 2
    assert not model.accelerators[0].bases.held()


@pytest.mark.parametrize("make", [with_loads, nonsymmetric, resonant, saddle])
def test_the_kernel_agrees_with_batched_products(make, request):
    model = model_of(make)
    system = model.problem.system(model.problem.draw(203, 5))
    inner, given = model.accelerators[0].inner.get(0, CPU), (system.matrix.weights, system.shares)
    assert inner.tree.height
    fused = inner.answer(*given, RTOL / 5, False)
    request.getfixturevalue("torch_path")
    products = inner.answer(*given, RTOL / 5, False)
    assert 0 < fused.by_ancestor.sum() < len(system)
    for ours, reference in zip(fused, products, strict=True):
        torch.testing.assert_close(ours, reference, rtol=1e-5, atol=1e-12)


def test_a_deep_leafs_miss_is_answered_before_the_root(monkeypatch):
    model = model_of(resonant, leaves=64)
    family, parameters = model.problem, drawn(model.problem, 2000)
    inner, from_the_root = model.accelerators[0].inner.get(0, CPU), []
    assert inner.tree.height > MIDDLE_DEPTH
    answer = Hierarchy.answer

    def counted(*arguments):
        found = answer(*arguments)
        from_the_root.append(int(found.by_ancestor.sum()))
        return found

    monkeypatch.setattr(Hierarchy, "answer", counted)
    system, rtol = family.system(parameters=parameters), RTOL / 4
    solution = dm.solve(system, rtol=rtol, model=model, field=False)
    missed = solution.method == "coarse+ancestor"
    assert solution.converged.all()
    assert (solution.residual <= rtol).all()
    assert 0 < sum(from_the_root) < 0.7 * missed.sum()
    wanted = exact(family, {name: values[missed] for name, values in parameters.items()})
    assert np.median(errors(solution.outputs[missed], wanted)) < RTOL


@given(st.lists(st.integers(0, 63), min_size=1, max_size=20))
def test_a_samples_outputs_are_the_same_among_any_others(rows):
    model = model_of(nonsymmetric)
    weights = model.problem.weights_for(drawn(model.problem, 64)).numpy()

    def outputs(some):
        return dm.solve(model.problem.system(some), rtol=RTOL, model=model, field=False).outputs

    assert np.array_equal(outputs(weights[rows]), outputs(weights)[rows])


def test_what_a_leaf_misses_is_finished_by_its_ancestor_and_then_on_the_mesh():
    model = model_of(nonsymmetric)
    parameters = drawn(model.problem, 60)
    parameters["v"][:3] = 40
    system = model.problem.system(parameters)
    solution = dm.solve(system, rtol=RTOL / 8, model=model, field=False)
    assert solution.converged.all()
    assert solution.steps[:3].all()
    assert {"coarse", "coarse+ancestor"} <= set(solution.method[3:])
    assert errors(solution.outputs, exact(model.problem, parameters)).max() < RTOL
    assert solution.error.max() < RTOL


def test_a_model_never_answers_for_other_loads_or_outputs():
    model = model_of(plain)
    for load, outputs in [(2 * LOAD, OUTPUTS), (LOAD, OUTPUTS[::-1])]:
        family = dm.Family([OUTSIDE, INSIDE], load, parameters=MODULI, outputs=outputs)
        parameters = drawn(family, 5)
        solution = dm.solve(family.system(parameters), model=model, field=False)
        assert errors(solution.outputs, exact(family, parameters)).max() < 1e-7
    solver = dm.Solver(model.problem.system(parameters), model=model)
    doubled = solver.solve(np.tile(2 * LOAD, (5, 1)).T, field=False).outputs
    np.testing.assert_allclose(doubled, 2 * exact(model.problem, parameters), rtol=1e-6)


@pytest.mark.parametrize("make", [with_loads, nonsymmetric, resonant, saddle])
def test_gradients_of_outputs_match_differences(make):
    model = model_of(make)
    family, at = model.problem, drawn(model.problem, 6)
    slopes = {}
    for name, x in at.items():
        above, below = (abs(exact(family, at | {name: x + h})).sum(1) for h in (1e-5, -1e-5))
        slopes[name] = (above - below) / 2e-5
    ways = [
        lambda p: dm.solve(family.system(p), field=False).outputs,
        lambda p: dm.solve(family.system(p), rtol=RTOL, model=model, field=False).outputs,
        lambda p: model.predict(p, field=False),
    ]
    for outputs in ways:
        parameters = {name: torch.tensor(x, requires_grad=True) for name, x in at.items()}
        outputs(parameters).abs().sum().backward()
        for name, slope in slopes.items():
            np.testing.assert_allclose(parameters[name].grad, slope, atol=1e-3 * abs(slope).max())


def test_predicted_outputs_have_bounds_that_hold_and_survive_saving(tmp_path):
    model_of(resonant).save(tmp_path / "model")
    model = dm.load(tmp_path / "model")
    parameters = drawn(model.problem, 300)
    answer = model.answer(parameters, field=False)
    assert 0.8 < np.mean(errors(answer.y, exact(model.problem, parameters)) <= answer.error) < 0.98
    assert np.array_equal(answer.leaf, model.assign(parameters)[0])
    assert len(set(answer.leaf)) > 1
    assert not model.accelerators[0].bases.held()
    np.testing.assert_allclose(model.predict(parameters) @ model.problem.outputs.T, answer.y, 1e-9)


def test_without_a_model_outputs_are_those_of_the_fields():
    family, parameters = with_loads(), drawn(with_loads(), 9)
    whole, few = (dm.solve(family.system(parameters), field=field) for field in (True, False))
    np.testing.assert_allclose(whole.outputs, exact(family, parameters), rtol=1e-7)
    assert np.array_equal(whole.outputs, few.outputs)
    assert few.error.max() < 1e-8
    with pytest.raises(dm.InputError, match="needs a Family with outputs"):
        dm.solve(dm.System(MASS, LOAD), field=False)


def test_parameters_are_matched_by_name():
    family = resonant()
    by_name = dm.solve(family.system(parameters={"note": "x", "w": 4, "b": 2})).u
    np.testing.assert_allclose(by_name, spsolve(OUTSIDE + 2 * INSIDE + (0.8j - 16) * MASS, LOAD))
    with pytest.raises(dm.InputError, match="w"):
        family.system(parameters={"b": 2})
    with pytest.raises(dm.InputError, match="needs 2 formulas, not 3"):
        dm.Family([OUTSIDE, INSIDE], LOAD, parameters=MODULI, formulas=["a", "b", "a"])
    squares = dm.Family([OUTSIDE, INSIDE], LOAD, parameters=MODULI, formulas=["a**2", "b"])
    with pytest.raises(dm.InputError, match="could be weights or parameters"):
        squares.weights_for(np.ones((3, 2)))


@pytest.mark.parametrize("make", FAMILIES)
def test_fields_from_the_leaves_are_confirmed_on_the_mesh(make):
    model = pickle.loads(pickle.dumps(model_of(make)))
    system = model.problem.system(drawn(model.problem, 100))
    u = torch.empty_like(system.f)
    leaves = model.accelerators[0].leaves(system, False)
    residual = leaves.fields(RTOL, u)
    assert not Attempts(system, RTOL, guess=u).unfinished().any()
    true = system.residual(u).norm(dim=1) / system.f.norm(dim=1)
    np.testing.assert_allclose(residual, true, rtol=1e-6, atol=1e-14)

    basis = model.accelerators[0].bases.get(0, CPU)
    assert basis.subspaces or not model.accelerators[0].inner.get(0, CPU).tree.height
    for vectors in (basis.vectors, *basis.subspaces.values()):
        vectors.mul_(1.01)
    assert leaves.fields(RTOL, u).isinf().all()
    solution = dm.solve(system, rtol=RTOL, model=model, method="learned")
    assert solution.converged.all()
    assert solution.steps.all()

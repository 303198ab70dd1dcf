"""An answer depends on its own inputs alone, and a result too large for memory is refused."""

from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distmono as dm
from distmono.core import memory
from distmono.solvers import solving

pytestmark = pytest.mark.filterwarnings("ignore::distmono.ConvergenceWarning")

N = 12
GRID = dm.Grid((N, 7), [("robin", "neumann"), "neumann"])
RNG = np.random.default_rng(0)
PATH = sp.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(N - 1, N))
FREE, EYE, SKEW = (PATH.T @ PATH).tocsr(), sp.eye_array(N), sp.eye_array(N, k=1)
BALANCED = np.cos(np.pi * (np.arange(N) + 0.5) / N)


def medium(**changes):
    a, f = RNG.lognormal(size=GRID.shape), RNG.normal(size=GRID.shape)
    return {"a": a, "f": f, "q": 1.0, "g": 0.0, "fixed": np.nan} | changes


def patch(inside, outside=1.0):
    return np.pad(np.full((N - 8, 7), inside, float), [(4, 4), (0, 0)], constant_values=outside)


MEDIA = [
    medium(),
    medium(a=2.0),
    medium(f=0.0),
    medium(f=1e-200),
    medium(f=1e200),
    medium(g=3e7),
    medium(q=0.0),
    medium(q=0.0, f=BALANCED[:, None] - BALANCED[::-1, None]),
    medium(q=1e12, g=1e12),
    medium(a=patch(0)),
    medium(a=patch(1e9)),
    medium(a=1e-15 * patch(3)),
    medium(fixed=patch(2, np.nan)),
]
MATRICES = [
    (FREE + EYE, BALANCED),
    (-FREE - EYE, BALANCED),
    (FREE - 1.3 * EYE, BALANCED),
    (FREE + EYE + SKEW, 1e-200 * BALANCED),
    (FREE + 1j * EYE, BALANCED),
    (FREE, BALANCED),
    (FREE, BALANCED + 1),
    (0 * EYE, 0 * BALANCED),
    ((FREE + EYE) @ sp.diags_array(np.geomspace(1e-20, 1e20, N)), BALANCED),
    (sp.diags_array(np.geomspace(1e-20, 1e20, N)) @ (FREE + EYE), BALANCED),
    (sp.csr_array(np.roll(np.eye(N), 1, 0)), BALANCED),
]
FAMILY = dm.Family([FREE, EYE, SKEW], np.c_[BALANCED, np.ones(N)])
WEIGHTS = [
    [1, 1, 0, 1, 0],
    [2, 0, 0, 1, 0],
    [2, 0, 0, 1, 1],
    [1, -1.3, 0.1, 1, 1],
    [1e20, 1e18, 1, 1e20, 0],
    [0, 1e-12, 0, 1, 1],
    [0, 0, 0, 1, 0],
    [1, 1, 3, 0, 0],
]


def of_media(samples):
    given = {k: np.stack([np.broadcast_to(s[k], GRID.shape) for s in samples]) for k in MEDIA[0]}
    fixed = None if np.isnan(given["fixed"]).all() else given["fixed"]
    sides = {"robin": {"x0": given["q"][:, 0]}, "boundary": {"x0": given["g"][:, 0]}}
    return dm.Darcy(GRID, mean="harmonic").system(given["a"], given["f"], fixed=fixed, **sides)


def of_matrices(samples):
    return dm.System([matrix for matrix, _ in samples], np.array([f for _, f in samples]).T)


KINDS = {
    "media": (MEDIA, of_media, 0),
    "matrices": (MATRICES, of_matrices, -1),
    "family": (WEIGHTS, FAMILY.system, -1),
}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(data=st.data())
def test_a_sample_is_solved_the_same_alone_and_among_any_others(kind, data):
    pool, make, axis = KINDS[kind]
    chosen = data.draw(st.lists(st.integers(0, len(pool) - 1), min_size=2, max_size=20))
    together = dm.solve(make([pool[k] for k in chosen]))
    for k, place in {k: place for place, k in enumerate(chosen)}.items():
        alone = dm.solve(make([pool[k]]))
        assert together.status[place] == alone.status[0], k
        wanted = alone.u.take(0, axis)
        assert abs(together.u.take(place, axis) - wanted).max() <= 1e-6 * abs(wanted).max(), k


def test_a_step_is_limited_only_for_the_samples_that_need_it():
    column, speeds = dm.Transport(dm.Grid(41, [("dirichlet", "neumann")])), np.array([0.1, 1, 5])

    def run(v):
        system = column.system(1e-4, np.outer(v, np.ones(41)), boundary={"x0": 1})
        return dm.evolve(system, 0, [0.1, 0.3], dt=0.1).u

    np.testing.assert_allclose(run(speeds), [run([v])[0] for v in speeds], atol=1e-7)


def test_the_first_matrix_does_not_choose_a_method_that_refuses_the_others():
    line = FREE + 1e-3 * EYE
    network = sp.csr_array(sp.kronsum(sp.kronsum(line, line), sp.kronsum(line, line[:8, :8])))
    other = network + 3 * sp.eye_array(network.shape[0], k=1) + 9 * sp.eye_array(network.shape[0])
    found = dm.solve(dm.System([network, other], np.cos(np.arange(network.shape[0]))))
    assert found.method[0] == "aggregation"
    assert found.converged.all()


@pytest.mark.parametrize("array", [np.array, torch.tensor])
@pytest.mark.parametrize("in_time", [False, True])
def test_changing_u_spoils_neither_fluxes_nor_errors(array, in_time):
    system = dm.Darcy(dm.Grid((9, 9), ["dirichlet", "neumann"])).system(
        array(np.full((9, 9), 2.0)), 0, boundary={"x0": 1}
    )
    found = dm.evolve(system, 0, [20], dt=1) if in_time else dm.solve(system)
    u = found.u
    u -= 273.15
    flux = found.flux("x1")
    flux *= 0
    assert found.u.max() < -272
    assert float(found.flux("x1").sum()) == pytest.approx(2, rel=1e-6)
    assert in_time or found.error < 1e-8


CHANGES = {
    "nothing": lambda u: None,
    "a shift": lambda u: np.subtract(u, 273.15, out=u),
    "the sign": lambda u: np.negative(u, out=u),
    "the order": lambda u: np.copyto(u, u[::-1].copy()),
    "one value": lambda u: u.put(-5000, 0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_large_u_is_not_copied_and_is_solved_for_again_only_if_changed(change, monkeypatch):
    a = np.linspace(1, 2, 40)[:, None, None] * np.ones((64, 64))
    system = dm.Darcy(dm.Grid((64, 64), ["dirichlet", "neumann"])).system(a, 0, boundary={"x0": 1})
    found, untouched = dm.solve(system), dm.solve(system)
    assert np.shares_memory(found.u, found._origin.whole.numpy())
    CHANGES[change](found.u)
    repeats = Mock(wraps=solving._solve_fields)
    monkeypatch.setattr(solving, "_solve_fields", repeats)
    np.testing.assert_allclose(found.flux("x1"), a[:, 0, 0], rtol=1e-6)
    found.u[:] = 0
    np.testing.assert_array_equal(found.error, untouched.error)
    assert repeats.call_count == (change != "nothing")


def test_changing_u_spoils_no_gradient_of_a_flux():
    a = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    found = dm.solve(dm.Darcy(dm.Grid(9)).system(a, 0, boundary={"x0": 1}))
    found.u.mul_(5)
    found.flux("x1").sum().backward()
    assert a.grad.item() == pytest.approx(1)


def test_a_result_that_cannot_fit_is_refused_before_any_work(monkeypatch):
    family = dm.Family([sp.eye_array(10**5)], np.ones(10**5))
    many, darcy = family.system(np.ones((10**5, 1))), dm.Darcy(dm.Grid((300, 300)))
    sides = {"x0": np.broadcast_to(1.0, (10**4, 300))}
    kept = dm.Solver(darcy.system(1.0, 1.0))
    monkeypatch.setattr(memory, "available", lambda: 10**9)
    for call in [
        lambda: dm.solve(many),
        lambda: dm.Solver(many).solve(),
        lambda: dm.evolve(many, 0, [1], dt=1),
        lambda: dm.evolve(darcy.system(1.0, 1.0), 0, np.arange(1000), dt=1),
        lambda: dm.solve(darcy.system(1.0, 0.0, boundary=sides)),
        lambda: kept.solve(boundary=sides),
        lambda: dm.System(family.matrices[0], np.broadcast_to(1.0, (10**5, 10**7))),
    ]:
        with pytest.raises(dm.InputError, match="GB are free"):
            call()

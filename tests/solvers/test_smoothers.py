import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import distmono as dm
from distmono.linalg import ALL

GRIDS = [
    dm.Grid(9, "periodic"),
    dm.Grid(8, [("neumann", "dirichlet")]),
    dm.Grid((6, 7), "dirichlet"),
    dm.Grid((5, 6), ["periodic", "neumann"]),
    dm.Grid((5, 6, 3), ["dirichlet", "neumann", "periodic"]),
]


def darcy(grid, seed=0):
    rng = np.random.default_rng(seed)
    shape = (3, *grid.shape)
    return dm.Darcy(grid).system(a=rng.uniform(1, 9, shape), f=rng.normal(size=shape))


def helmholtz():
    rng = np.random.default_rng(0)
    problem = dm.Helmholtz(dm.Grid((6, 5), "absorbing"))
    return problem.system(k=rng.uniform(2, 3, (3, 6, 5)), f=rng.normal(size=(3, 6, 5)))


def own(seed, kind=float):
    """Unsymmetric matrices, each with a pattern of its own."""
    rng = np.random.default_rng(seed)
    matrices = [
        scipy.sparse.random_array((12, 12), density=0.3, dtype=kind, rng=rng)
        + 3 * scipy.sparse.eye_array(12)
        for _ in range(3)
    ]
    return dm.System(matrices, rng.normal(size=(12, 3)))


def systems():
    shared = dm.Poisson(GRIDS[2]).system(f=1j * np.random.default_rng(0).normal(size=(3, 6, 7)))
    return [*map(darcy, GRIDS), helmholtz(), shared, own(0), own(0, complex)]


def textbook(corrector, matrix, residual):
    diagonal = np.diag(np.diag(matrix)) / getattr(corrector, "weight", 1)
    lower = 0 if isinstance(corrector, dm.Jacobi) else np.tril(matrix, -1)
    return scipy.linalg.solve_triangular(diagonal + lower, residual, lower=True)


def check(corrector, system):
    correct = pickle.loads(pickle.dumps(corrector)).prepare(system)
    before = system.f.clone()
    for rows in (ALL, torch.tensor([2, 0])):
        found = correct(system.f[rows], rows).flatten(1)
        for one, sample in zip(found, torch.arange(3)[rows].tolist(), strict=True):
            matrix = system.matrix.to_scipy(sample).toarray()
            expected = textbook(corrector, matrix, system.f[sample].flatten().numpy())
            np.testing.assert_allclose(one, expected, rtol=1e-10, atol=1e-14)
    assert torch.equal(system.f, before)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("corrector", [dm.Jacobi(0.8), dm.GaussSeidel(), dm.SOR(1.4)], ids=repr)
def test_a_sweep_is_the_textbook_splitting(corrector, compiled, request):
    if not compiled:
        request.getfixturevalue("torch_path")
    for system in systems():
        check(corrector, system)


@given(seed=st.integers(0, 10**6), weight=st.floats(0.1, 1.9))
def test_sor_on_any_pattern(seed, weight):
    check(dm.SOR(weight), own(seed))


@pytest.mark.parametrize("corrector", [dm.Jacobi(), dm.GaussSeidel(), dm.SOR()], ids=repr)
def test_a_zero_on_the_diagonal_is_named(corrector):
    system = dm.System(np.array([[1.0, 1], [1, 0]]), np.ones(2))
    with pytest.raises(dm.InputError, match="zero in row 1 of matrix 0"):
        corrector.prepare(system)


@pytest.mark.parametrize("weight", [0, 2, -1, float("nan")])
@pytest.mark.parametrize("kind", [dm.Jacobi, dm.SOR])
def test_weights_that_cannot_converge_are_refused(kind, weight):
    with pytest.raises(dm.InputError, match="between 0 and 2"):
        kind(weight)


def hats(n, near, far):
    """Linear interpolation from every other unknown, written out point by point."""
    kept = list(range(near == "dirichlet", n, 2))
    up = np.zeros((n, len(kept)))
    for i in range(n):
        if i in kept:
            up[i, kept.index(i)] = 1
            continue
        for j in (i - 1, i + 1):
            if j == n and far != "dirichlet":
                j = 0 if far == "periodic" else i - 1
            if j in kept:
                up[i, kept.index(j)] += 0.5
    return up


@pytest.mark.parametrize(
    "system", [*map(darcy, GRIDS), helmholtz()], ids=lambda s: str(s.grid.shape)
)
def test_two_grid_is_three_sweeps_on_each_level(system):
    up = np.ones((1, 1))
    for n, sides in zip(system.matrix.shape, system.grid.boundary, strict=True):
        up = np.kron(up, hats(n, *sides))

    def sweeps(matrix, f, u):
        for _ in range(3):
            u = u + 0.8 * (f - matrix @ u) / np.diag(matrix)
        return u

    rows = torch.tensor([2])
    matrix, f = system.matrix.to_scipy(2).toarray(), system.f[2].flatten().numpy()
    u = sweeps(matrix, f, 0 * f)
    u = u + up @ sweeps(up.T @ matrix @ up, up.T @ (f - matrix @ u), np.zeros(up.shape[1]))
    found = dm.TwoGrid().prepare(system)(system.f[rows], rows)
    np.testing.assert_allclose(found.flatten(), sweeps(matrix, f, u), rtol=1e-9, atol=1e-14)


def test_two_grid_needs_a_grid():
    with pytest.raises(dm.InputError, match="needs a grid"):
        dm.TwoGrid().prepare(own(0))

"""The host's sparse kernels, which have no torch form, each against plain dense NumPy."""

import numba
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

import distmono as dm
from distmono import backends
from distmono.backends import Backend, NumbaBackend
from distmono.backends.numba import Host, aggregation, analysis, lanes
from distmono.backends.outcome import Goal
from distmono.core.devices import CPU
from distmono.linalg import Affine, Sparse, Terms

KINDS = pytest.mark.parametrize("kind", [float, complex])


def normal(rng, shape, kind):
    real, imaginary = rng.normal(size=(2, *shape))
    return real + 1j * imaginary if kind is complex else real


def random_pattern(rng, n, density):
    return (rng.random((n, n)) < density) | np.eye(n, dtype=bool)


def dominant(rng, pattern, kind, symmetric=False):
    """A matrix with this pattern, made symmetric if asked, that needs no pivoting."""
    matrix = normal(rng, pattern.shape, kind) * pattern
    if symmetric:
        matrix = matrix + matrix.T
    np.fill_diagonal(matrix, 0)
    return matrix + np.diag(1 + abs(matrix).sum(1))


def compressed(pattern):
    matrix = scipy.sparse.csr_array(pattern)
    return matrix.indptr, matrix.indices


def steps_only(samples, steps):
    """A goal that is not reached in so few steps."""
    sizes = torch.full((samples, 2), 1e-100, dtype=torch.float64)
    return Goal(sizes, torch.full((samples,), steps))


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-11 * abs(wanted).max())


def filled(pattern):
    """The pattern of L, by eliminating one unknown after another from the symmetric pattern."""
    graph = pattern | pattern.T
    for k in range(len(graph)):
        graph[k:, k:] |= np.outer(graph[k:, k], graph[k:, k])
    return np.tril(graph)


@pytest.mark.parametrize(("n", "density"), [(1, 0), (9, 0), (60, 0.02), (60, 0.15), (40, 1)])
def test_the_analysis_predicts_the_fill_of_elimination(n, density):
    pattern = random_pattern(np.random.default_rng(0), n, density)
    found = Host.analyse(*compressed(pattern))
    np.testing.assert_array_equal(found.order[found.place], np.arange(n))
    lower = filled(pattern[found.order][:, found.order])
    assert found.entries == lower.sum() <= filled(pattern).sum()
    assert found.operations == (lower.sum(0) ** 2).sum() / 2
    nodes, covered = found.supernodes(), np.zeros_like(lower)
    for s in range(len(nodes.firsts) - 1):
        rows = nodes.rows[nodes.tops[s] : nodes.tops[s + 1]]
        covered[rows, nodes.firsts[s] : nodes.firsts[s + 1]] = True
    assert covered[lower].all()
    assert (np.tril(covered) & ~lower).sum(0).max() <= analysis._MOST_ZEROS
    assert np.diff(nodes.firsts).max() <= analysis.WIDEST


@pytest.mark.parametrize("shape", [(70, 70), (14, 14, 14)])
def test_the_ordering_fills_no_more_than_superlus(shape):
    matrix = dm.Poisson(dm.Grid(shape)).system(1).matrix.to_scipy()
    factors = splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    assert Host.analyse(matrix.indptr, matrix.indices).entries < 1.05 * factors.L.nnz


def test_a_dense_row_is_eliminated_last():
    pattern = np.eye(400, dtype=bool) | np.eye(400, k=1, dtype=bool)
    pattern[7] = True
    found = Host.analyse(*compressed(pattern))
    assert found.order[-1] == 7
    assert found.entries == filled(pattern[found.order][:, found.order]).sum() < 3 * 400


@given(st.integers(1, 120), st.floats(0, 0.12), st.integers(1, 3), st.integers(0, 99))
def test_any_pattern_is_ordered_and_counted(n, density, block, seed):
    nodes = random_pattern(np.random.default_rng(seed), n, density)
    pattern = np.kron(nodes, np.ones((block, block), bool))  # whose unknowns can be merged
    found = Host.analyse(*compressed(pattern))
    assert sorted(found.order) == list(range(n * block))
    assert found.entries == filled(pattern[found.order][:, found.order]).sum()


def test_an_order_by_subtrees_keeps_a_triangle_and_its_subtrees_together():
    lower = filled(random_pattern(np.random.default_rng(0), 50, 0.02))
    order = analysis.by_subtrees(scipy.sparse.csr_array(lower))
    moved = lower[order][:, order]
    assert sorted(order) == list(range(50)) != list(order)
    assert not np.triu(moved, 1).any()
    for row in np.linalg.matrix_power(moved, 50):  # A row reaches exactly its own subtree.
        assert (np.diff(np.flatnonzero(row)) == 1).all()


@KINDS
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("samples", "density"), [(1, 0.1), (3, 0.03), (8, 0.3)])
def test_each_lane_of_the_factors_solves_its_own_matrix(kind, symmetric, samples, density):
    rng = np.random.default_rng(0)
    pattern = random_pattern(rng, 45, density)
    matrices = np.array([dominant(rng, pattern, kind, symmetric) for _ in range(samples)])
    pattern, f = matrices[0] != 0, normal(rng, (8, 45), kind)
    values = torch.from_numpy(np.ascontiguousarray(matrices[:, pattern]))
    solve = Host.analyse(*compressed(pattern)).factorise(values, symmetric)
    rows, out = tuple(rng.permutation(8).tolist()), np.zeros_like(f)
    solve(out, f, rows)
    for lane, row in enumerate(rows):
        assert_close(out[row], np.linalg.solve(matrices[min(lane, samples - 1)], f[row]))
    if samples == 1:
        alone = np.zeros_like(f)
        solve(alone, f, (5,))
        assert_close(alone[5], out[5])


@numba.njit
def lane_arithmetic(out, squares, batch, rows, number):
    a, b = lanes.gather(batch, rows, 0), lanes.gather(batch, rows, 1)
    kept = np.empty((2, lanes.LANES), batch.dtype)
    lanes.store(kept, 1, a)
    lanes.scatter(out, rows, 0, lanes.load(kept, 1))
    lanes.scatter(out, rows, 1, lanes.plus(a, b))
    lanes.scatter(out, rows, 2, lanes.times(a, b))
    lanes.scatter(out, rows, 3, lanes.less_product(a, lanes.spread(number), b))
    lanes.scatter(out, rows, 4, lanes.reciprocal(a))
    lanes.scatter(out, rows, 5, lanes.negative(lanes.conjugate(a)))
    square = lanes.plus_square(lanes.zero(squares), b)
    lanes.scatter(out, rows, 6, lanes.times(square, a))
    lanes.scatter(squares, rows, 0, lanes.inverse_or_zero(square))


@KINDS
def test_lanes_do_numpys_arithmetic(kind):
    rng = np.random.default_rng(0)
    batch, number = normal(rng, (8, 2), kind), kind(normal(rng, (), kind))
    batch[3, 1] = 0
    out, squares = np.zeros((8, 7), kind), np.ones((8, 1))
    lane_arithmetic(out, squares, batch, tuple(rng.permutation(8).tolist()), number)
    a, b = batch.T
    assert_close(
        out.T, np.array([a, a + b, a * b, a - number * b, 1 / a, -a.conj(), abs(b) ** 2 * a])
    )
    assert_close(squares[:, 0], np.array([1 / abs(x) ** 2 if x else 0 for x in b]))


@KINDS
@pytest.mark.parametrize("symmetric", [False, True])
def test_triangles_solve_as_the_dense_matrix_does(kind, symmetric):
    rng = np.random.default_rng(0)
    matrix = dominant(rng, random_pattern(rng, 37, 0.08), kind, symmetric)
    matrix = matrix if symmetric else matrix[rng.permutation(37)]  # so that SuperLU pivots
    f = normal(rng, (11, 37), kind)
    triangles = Host.triangles(splu(scipy.sparse.csc_array(matrix)), symmetric)
    assert_close(triangles.solve(torch.from_numpy(f)).numpy(), np.linalg.solve(matrix, f.T).T)


def conjugate_gradients(matrix, preconditioner, f, steps):
    """Preconditioned CG without conjugation, which for complex symmetric matrices is COCG."""
    u, r, p, before = np.zeros_like(f), f, np.zeros_like(f), 1
    for _ in range(steps):
        z = np.linalg.solve(preconditioner, r)
        p, before = z + (r @ z) / before * p, r @ z
        length = before / (p @ matrix @ p)
        u, r = u + length * p, r - length * matrix @ p
    return u


@KINDS
def test_the_triangles_iterates_are_those_of_conjugate_gradients(kind):
    rng = np.random.default_rng(0)
    terms = np.array([dominant(rng, random_pattern(rng, 30, 0.1), float, True) for _ in range(3)])
    weights, f = np.exp(normal(rng, (11, 3), kind)), normal(rng, (11, 30), kind)
    family = Terms([scipy.sparse.csr_array(term) for term in terms])
    matrix = Affine(family, torch.from_numpy(weights), backends.for_device(CPU))
    triangles = Host.triangles(splu(scipy.sparse.csc_array(terms[0].astype(kind))), True)
    found = triangles.conjugate_gradients(matrix, torch.from_numpy(f), steps_only(11, 3))
    assert found.steps.tolist() == [3] * 11
    for u, own, load in zip(found.u.numpy(), np.tensordot(weights, terms, 1), f, strict=True):
        assert_close(u, conjugate_gradients(own, terms[0], load, 3))


def incomplete_product(matrix):
    """The product L U of Gaussian elimination that keeps only the matrix's own pattern."""
    factors, pattern = matrix.copy(), matrix != 0
    for k in range(len(matrix)):
        rest = slice(k + 1, None)
        factors[rest, k] /= factors[k, k]
        factors[rest, rest] -= np.outer(factors[rest, k], factors[k, rest]) * pattern[rest, rest]
    return (np.tril(factors, -1) + np.eye(len(matrix))) @ np.triu(factors)


@KINDS
def test_the_incomplete_factors_are_ilu_0(kind):
    rng = np.random.default_rng(0)
    matrix, f = dominant(rng, random_pattern(rng, 40, 0.1), kind), normal(rng, (40,), kind)
    factors = Host.incomplete_factors(*compressed(matrix), matrix[matrix != 0])
    assert_close(Host.incomplete_solve(factors, f), np.linalg.solve(incomplete_product(matrix), f))


def bicgstab(matrix, preconditioner, f, iterations):
    """Van der Vorst's BiCGSTAB, preconditioned on the right."""
    u, r, p = np.zeros_like(f), f, f
    for _ in range(iterations):
        y, rho = np.linalg.solve(preconditioner, p), np.vdot(f, r)
        alpha = rho / np.vdot(f, matrix @ y)
        s = r - alpha * matrix @ y
        z = np.linalg.solve(preconditioner, s)
        t = matrix @ z
        omega = np.vdot(t, s) / np.vdot(t, t)
        u, r = u + alpha * y + omega * z, s - omega * t
        p = r + np.vdot(f, r) / rho * alpha / omega * (p - omega * matrix @ y)
    return u


@KINDS
def test_the_iterates_are_those_of_bicgstab_on_the_scaled_rows(kind):
    rng = np.random.default_rng(0)
    pattern, f = random_pattern(rng, 40, 0.15), normal(rng, (2, 40), kind)
    dense = [rng.uniform(0.5, 2, (40, 1)) * dominant(rng, pattern, kind) for _ in f]
    matrix = Sparse.of(list(map(scipy.sparse.csr_array, dense)), CPU, backends.for_device(CPU))
    found = Host.bicgstab(matrix, torch.from_numpy(f), steps_only(2, 4))
    assert found.steps.tolist() == [4, 4]
    for u, own, load, scales in zip(found.u, dense, f, matrix.row_scales.numpy(), strict=True):
        scaled = scales[:, None] * own
        assert_close(u.numpy(), bicgstab(scaled, incomplete_product(scaled), scales * load, 2))


def k_cycle(matrix, prolongations, f):
    """Gauss-Seidel forwards, a Galerkin correction by two Krylov steps, and backwards."""
    if not prolongations:
        return np.linalg.solve(matrix, f)
    prolongation, *deeper = prolongations
    u = np.linalg.solve(np.tril(matrix), f)
    coarse, residual = prolongation.T @ matrix @ prolongation, prolongation.T @ (f - matrix @ u)

    def best_in(*vectors):
        basis = np.column_stack(vectors)
        return basis @ np.linalg.solve(basis.T @ coarse @ basis, basis.T @ residual)

    correction = k_cycle(coarse, deeper, residual)
    if deeper:
        second = k_cycle(coarse, deeper, residual - coarse @ best_in(correction))
        correction = best_in(correction, second)
    u = u + prolongation @ correction
    return u + np.linalg.solve(np.triu(matrix), f - matrix @ u)


def test_aggregation_is_a_k_cycle_over_connected_aggregates(monkeypatch):
    monkeypatch.setattr(aggregation, "_COARSEST", 10)
    rng, steps, same = np.random.default_rng(0), np.diff(np.eye(18), axis=0), np.eye(18)
    edges = np.vstack([np.kron(steps, same), np.kron(same, steps)])
    leak = np.where(np.arange(18**2) < 18, 10.0, 0)
    matrix = edges.T @ (rng.lognormal(size=(len(edges), 1)) * edges) + np.diag(leak)
    cycle = Host.aggregate(scipy.sparse.csr_array(matrix))
    counts = [len(half.leak) for half in cycle._halves[1:]]
    # A node that is left to the smoother has the index `count`, and so a row of zeros.
    prolongations = [
        np.eye(count + 1, count)[groups]
        for groups, count in zip(cycle._groups, counts, strict=True)
    ]
    assert len(prolongations) > 1
    assert not prolongations[0].any(axis=1).all()
    for members in prolongations[0].T.astype(bool):
        assert connected_components(matrix[members][:, members])[0] == 1
    f = rng.normal(size=18**2)
    assert_close(cycle(f), k_cycle(matrix, prolongations, f))


@pytest.mark.parametrize("sides", ["periodic", "neumann", ("dirichlet", "neumann")])
@pytest.mark.parametrize("shape", [(300,), (25, 21), (9, 3, 14)])
def test_fused_aggregation_takes_the_steps_of_flexible_cg(shape, sides, monkeypatch):
    """The media have dead cells and sealed pockets, and the reference assembles their matrices."""
    monkeypatch.setattr(aggregation, "_COARSEST", 20)
    rng, grid = np.random.default_rng(0), dm.Grid(shape, [sides] * len(shape))
    a = rng.lognormal(size=shape) * (rng.random(shape) > 0.15)
    matrix = dm.Darcy(grid, mean="harmonic").system(a, 0).matrix
    dense, cycle = matrix.to_scipy().toarray(), Host.aggregate(matrix)
    kept = np.flatnonzero(dense.diagonal())
    pinned = cycle._halves[0].to_scipy().toarray()
    springs = pinned - dense[kept][:, kept]
    pins = np.isin(kept, matrix.nullspace.pins(0))
    np.testing.assert_array_equal(abs(springs) > 1e-12 * dense.max(), np.diag(pins))
    f, u, last = dense @ rng.normal(size=len(dense)), np.zeros(len(dense)), None
    dense[kept[:, None], kept] = pinned
    for _ in range(3):
        p = cycle(f - dense @ u)
        if last is not None:
            p = p - (p @ dense @ last) / (last @ dense @ last) * last
        u, last = u + p @ (f - dense @ u) / (p @ dense @ p) * p, p
    found, steps, _ = cycle.conjugate_gradients(f, np.full(2, 1e-100), 3, np.inf)
    assert steps == 3
    np.testing.assert_allclose(found, u, atol=1e-9 * abs(u).max())


@KINDS
@given(st.integers(1, 30), st.floats(0, 0.3), st.sampled_from([0, 1, -1]), st.integers(0, 99))
def test_surveys_and_residuals_equal_the_references(kind, n, density, mirror, seed):
    rng = np.random.default_rng(seed)
    dense = normal(rng, (n, n), kind) * (rng.random((n, n)) < density)
    dense = {0: dense, 1: dense + dense.T, -1: dense + dense.conj().T}[mirror]
    dense = dense - np.diag(dense.sum(1) * (rng.random(n) < 0.9))
    matrices = [scipy.sparse.csr_array(scale * dense) for scale in (1, 3)]
    ours, plain = (Sparse.of(matrices, CPU, one) for one in (NumbaBackend(), Backend()))
    for found, wanted in zip(ours.survey(1)[:3], plain.survey(1)[:3], strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-13)
    assert ours.survey(1)[4:] == plain.survey(1)[4:]
    assert ours.singular == plain.singular
    assert not ours.singular or torch.equal(ours.nullspace.labels, plain.nullspace.labels)
    f, u = torch.from_numpy(normal(rng, (2, 2, n), kind))
    assert ours.residual_sums(f, u) is not None
    torch.testing.assert_close(ours.measure(f, u), plain.measure(f, u))
    torch.testing.assert_close(ours.best_constant(f), plain.best_constant(f))

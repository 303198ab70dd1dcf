"""`converged` means that the answer is right, whatever the datum, the units or the rows' scales."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.linalg import spsolve

import distmono as dm
from distmono.backends import BACKENDS, Backend
from distmono.core import memory

GRID = dm.Grid((40, 24), ["dirichlet", "neumann"], placement="centres")
DARCY = dm.Darcy(GRID, mean="harmonic")
METHODS = ["auto", "multigrid", "transform", "aggregation", "amg", "ilu", "direct", "factors"]


def gap(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def laplacian(n, axes=2, drift=0.0):
    line = total = sp.diags_array([-1 - drift, 2 + drift, -1.0], offsets=[-1, 0, 1], shape=(n, n))
    for _ in range(axes - 1):
        total = sp.kronsum(total, line)
    return sp.csr_array(total)


def medium(seed, shape=GRID.shape):
    return np.random.default_rng(seed).lognormal(size=shape)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=6)
@given(st.integers(0, 99), st.sampled_from([0, -2e5, 3e7]), st.sampled_from([1, 1e-15, 1e9]))
def test_a_datum_and_units_change_nothing(method, seed, datum, unit):
    a = medium(seed)
    plain = dm.solve(DARCY.system(a, 0, boundary={"x0": 1e3}), method="direct")
    found = dm.solve(
        DARCY.system(unit * a, 0, boundary={"x0": datum + 1e3, "x1": datum}), method=method
    )
    assert found.converged.all()
    assert gap(found.u - datum, plain.u) < 1e-5
    assert found.flux("x1") / unit == pytest.approx(plain.flux("x1"), rel=1e-5)


@pytest.mark.parametrize(("method", "q"), [*((one, 1e10) for one in METHODS), ("auto", 1e14)])
def test_a_huge_robin_coefficient_is_a_dirichlet_side(method, q):
    a, sides = medium(0, (33, 33)), ["dirichlet", "neumann"]
    held = dm.solve(dm.Darcy(dm.Grid(a.shape, sides)).system(a, 10, boundary={"x0": 1}))
    sprung = dm.Darcy(dm.Grid(a.shape, [("robin", "dirichlet"), "neumann"]))
    found = dm.solve(sprung.system(a, 10, robin={"x0": q}, boundary={"x0": q}), method=method)
    assert gap(found.u, held.u) < 1e-6
    assert found.flux("x0") == pytest.approx(held.flux("x0"), rel=1e-5)


@pytest.mark.parametrize("method", ["auto", "aggregation", "amg", "ilu", "direct", "factors"])
@settings(max_examples=4)
@given(st.floats(4, 14))
def test_penalty_rows_change_nothing(method, decades):
    side = 10**decades * (np.arange(1600) < 40)
    matrix, f = laplacian(40) + sp.diags_array(side), side + 1e-3
    assert gap(dm.solve(dm.System(matrix, f), method=method).u, spsolve(matrix.tocsc(), f)) < 1e-5


@pytest.mark.parametrize("method", ["multigrid", "amg", "ilu"])
@pytest.mark.parametrize("rtol", [1e-3, 1e-6])
def test_the_error_is_known_within_a_factor_of_ten(method, rtol):
    system = DARCY.system(medium(1) ** 3, 1, boundary={"x0": 5})
    found = dm.solve(system, method=method, rtol=rtol)
    true = gap(found.u, dm.solve(system, method="direct", rtol=1e-12).u)
    assert true / 10 < found.error[0] < true * 10


@pytest.mark.parametrize("method", ["amg", "aggregation"])
def test_a_negative_definite_matrix_is_solved_as_its_negative(method):
    matrix, f = laplacian(30, 3), np.cos(np.arange(27000.0))
    plus, minus = (dm.solve(dm.System(m, f), method=method) for m in (matrix, -matrix))
    assert plus.steps == minus.steps
    assert gap(-minus.u, plus.u) < 1e-12
    assert dm.solve(dm.System(-matrix, f)).method == dm.solve(dm.System(matrix, f)).method


@pytest.mark.parametrize("method", ["auto", "aggregation", "amg", "direct", "factors"])
def test_a_singular_matrix_in_pieces(method):
    ring = laplacian(12) - sp.diags_array(laplacian(12).sum(1))
    matrix = sp.block_diag([ring, 5 * ring, laplacian(4), ring], "csr")
    f = matrix @ np.random.default_rng(0).normal(size=matrix.shape[0])
    found = dm.solve(dm.System(matrix, f), method=method)
    assert gap(found.u, np.linalg.pinv(matrix.toarray(), 1e-12) @ f) < 1e-6


@pytest.mark.parametrize("kind", ["symmetric", "nonsymmetric", "complex", "ragged"])
def test_matrices_of_one_pattern_are_factorised_together(kind):
    rng, matrices = np.random.default_rng(0), []
    for sample in range(11):
        one = laplacian(23, drift=2.0 * (kind != "symmetric")) + sp.diags_array(rng.random(529))
        one = (
            one + sp.diags_array(1j * rng.random(529)) if kind == "complex" and sample > 7 else one
        )
        if kind == "ragged":
            one.data[one.indptr[sample + 1]] = 0
            one.eliminate_zeros()
        matrices.append(one)
    f = rng.normal(size=(529, 11))
    found = dm.solve(dm.System(matrices, f))
    assert set(found.method) == {"factors"}
    for one, u, column in zip(matrices, found.u.T, f.T, strict=True):
        assert gap(u, spsolve(one.tocsc(), column)) < 1e-11


def test_a_sample_that_needs_pivots_goes_to_superlu():
    matrices = [laplacian(10) for _ in range(8)]
    matrices[3].setdiag(1e-30)
    matrices[3].data += 1e-3 * np.sin(np.arange(matrices[3].nnz)) * (matrices[3].data < -0.5)
    found = dm.solve(dm.System(matrices, np.ones(100)))
    assert found.converged.all()
    assert found.method[2] == "factors"
    assert found.method[3].endswith("direct")


def test_anisotropy_that_varies_is_solved_by_aggregation():
    grid = dm.Grid((36, 36, 36), placement="centres")
    a = {axis: medium(seed, grid.shape) ** 3 for seed, axis in enumerate("xyz")}
    system = dm.Darcy(grid, mean="harmonic").system(a, 1)
    found = dm.solve(system)
    assert (found.method[0], found.steps[0] < 50) == ("aggregation", True)
    assert gap(found.u, dm.solve(system, method="amg").u) < 1e-6


def test_aggregates_keep_islands_apart():
    a = np.where(np.random.default_rng(0).random((150, 150)) > 0.5, 1e4, 1)
    system = dm.Darcy(dm.Grid(a.shape), mean="harmonic").system(a, 1)
    assert dm.solve(system, method="aggregation").steps < 50


def test_large_transport_gets_krylov_before_any_factors():
    matrix, f = laplacian(26, 3, drift=5), np.ones(26**3)
    found = dm.solve(dm.System(matrix, f))
    assert found.method == ["ilu"]
    assert gap(matrix @ found.u, f) < 1e-8


@pytest.mark.parametrize("method", ["direct", "factors"])
def test_factors_that_would_not_fit_are_not_started(monkeypatch, method):
    monkeypatch.setattr(memory, "available", lambda: 20 << 20)
    system = dm.Darcy(dm.Grid((40, 40, 40))).system(medium(0, (40, 40, 40)), 1)
    with pytest.raises(dm.InputError, match="GB are free"):
        dm.solve(system, method=method)


@settings(max_examples=60)
@given(
    st.integers(1, 9),
    st.integers(0, 999),
    st.sampled_from(["any", "symmetric", "hermitian", "nearly"]),
)
def test_the_survey_kernel_agrees_with_scipy(n, seed, kind):
    rng = np.random.default_rng(seed)
    dense = (rng.normal(size=(n, n)) + 1j * (kind == "hermitian")) * (rng.random((n, n)) < 0.3)
    dense = dense if kind == "any" else dense + dense.conj().T
    dense[rng.integers(n), rng.integers(n)] += kind == "nearly"
    matrix = sp.csr_array(dense if kind == "hermitian" else dense.real)
    found, wanted = BACKENDS["cpu"].sparse_survey(matrix), Backend().sparse_survey(matrix)
    assert (found.symmetric, found.hermitian) == (wanted.symmetric, wanted.hermitian)
    assert np.array_equal(found.diagonal, wanted.diagonal)
    assert (found.anchored >= wanted.anchored).all()

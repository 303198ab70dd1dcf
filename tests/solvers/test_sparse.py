import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import cg, gmres

import distmono as dm


class Identity:
    def prepare(self, system):
        return lambda residual, rows: residual


def random_matrix(n, seed, dtype=float):
    rng = np.random.default_rng(seed)
    noise = scipy.sparse.random_array((n, n), density=0.3, rng=rng, dtype=dtype)
    return (noise + 3 * scipy.sparse.eye_array(n)).tocsr()


def laplacian(*shape):
    return dm.Poisson(dm.Grid(shape)).system(1).matrix.to_scipy()


@given(
    st.integers(1, 25),
    st.sampled_from([float, complex]),
    st.sampled_from([1, 1j]),
    st.sampled_from([(), (1,), (3,)]),
    st.sampled_from(["csr", "csc", "coo", "dia", "lil"]),
)
def test_any_matrix_and_any_shape_of_f(n, dtype, factor, columns, layout):
    matrix = random_matrix(n, n, dtype)[np.roll(np.arange(n), 1)]  # zeros on the diagonal
    f = factor * np.random.default_rng(0).normal(size=(n, *columns))
    u = dm.solve(dm.System(matrix.asformat(layout), f)).u
    assert u.shape == f.shape
    np.testing.assert_allclose(u, np.linalg.solve(matrix.toarray(), f), atol=1e-8)


@pytest.mark.parametrize("name", ["494_bus", "young1c", "west0067"])
def test_real_matrices(real_data, name):
    matrix = scipy.io.mmread(real_data / "matrices" / f"{name}.mtx")
    f = np.ones(matrix.shape[0])
    u = dm.solve(dm.System(matrix, f)).u
    assert np.linalg.norm(f - matrix @ u) <= 1e-8 * np.linalg.norm(f)


def test_a_matrix_for_each_column_with_wide_indices():
    matrices = [random_matrix(12, seed) for seed in range(3)]
    matrices[0].indices, matrices[0].indptr = (
        part.astype(np.int64) for part in (matrices[0].indices, matrices[0].indptr)
    )
    u = dm.solve(dm.System(matrices, np.ones((12, 3)))).u
    np.testing.assert_allclose([m @ x for m, x in zip(matrices, u.T, strict=True)], 1)


def test_a_large_matrix_goes_to_algebraic_multigrid():
    matrix = laplacian(31, 31, 31)
    assert dm.solve(dm.System(matrix, np.ones(29**3))).method.tolist() == ["aggregation"]


def singular_matrices():
    rng = np.random.default_rng(0)
    yield rng.normal(size=(30, 20)) @ rng.normal(size=(20, 30))
    yield np.diag([1.0, 0, 2])
    yield dm.Poisson(dm.Grid((7, 6), "periodic")).system(0).matrix.to_scipy().toarray()


@pytest.mark.parametrize("matrix", list(singular_matrices()))
def test_a_singular_system_is_solved_or_called_inconsistent(matrix):
    x = np.random.default_rng(1).normal(size=len(matrix))
    with pytest.warns(dm.ConvergenceWarning, match="outside its range"):
        solution = dm.solve(dm.System(scipy.sparse.csr_array(matrix), np.c_[matrix @ x, x]))
    assert solution.status.tolist() == ["converged", "inconsistent"]
    np.testing.assert_allclose(solution.u[:, 1], np.linalg.pinv(matrix, 1e-12) @ x, atol=1e-7)


def test_flexible_cg_takes_the_steps_of_scipys():
    matrix, norms = laplacian(12, 17), []
    f = np.random.default_rng(0).normal(size=150)
    cg(matrix, f, rtol=1e-8, callback=lambda u: norms.append(np.linalg.norm(f - matrix @ u)))
    solution = dm.solve(
        dm.System(matrix, f), method=dm.Method(Identity(), update="cg"), history=True
    )
    np.testing.assert_allclose(solution.history[0, 1:], norms / np.linalg.norm(f), rtol=1e-4)


@pytest.mark.parametrize("dtype", [float, complex])
def test_flexible_gmres_takes_the_steps_of_scipys(dtype):
    matrix, f, norms = random_matrix(60, 0, dtype), np.cos(np.arange(60.0)), []
    gmres(matrix, f, rtol=1e-8, restart=60, callback=norms.append, callback_type="pr_norm")
    solution = dm.solve(dm.System(matrix, f), method=dm.Method(Identity()), history=True)
    np.testing.assert_allclose(solution.history[0, 1:], norms, rtol=1e-4)


def test_gmres_gets_past_complete_stagnation():
    rotation = np.roll(np.eye(20), 1, axis=0)
    assert dm.solve(dm.System(rotation, np.eye(20)[0]), method=dm.Method(Identity())).steps == [20]


def test_gmres_restarts():
    method = dm.Method(Identity(), update="gmres")
    solution = dm.solve(dm.System(laplacian(60, 67), np.ones(58 * 65)), method=method)
    assert solution.steps[0] > 100
    assert solution.converged.all()


def test_an_indefinite_matrix_is_not_taken_for_definite():
    matrix = laplacian(12, 12)
    shifted = [matrix - shift * scipy.sparse.eye_array(100) for shift in (0, 15, 25)]
    assert [dm.System(m, np.ones(100)).matrix.definite for m in shifted] == [True, True, False]


def test_the_operator_and_its_adjoint():
    matrix = random_matrix(9, 0, complex)
    operator = dm.Solver(dm.System(matrix, np.ones(9))).as_operator()
    inverse = np.linalg.inv(matrix.toarray())
    np.testing.assert_allclose(operator @ np.eye(9), inverse, atol=1e-9)
    np.testing.assert_allclose(operator.H @ np.ones(9), inverse.conj().sum(0), atol=1e-9)


@pytest.mark.parametrize(
    ("matrix", "f", "message"),
    [
        (np.ones((2, 3)), np.ones(2), "must be square"),
        (np.eye(3), np.ones((2, 3)), r"needs \(3,\) or \(3, k\)"),
        (scipy.sparse.diags_array([1, np.nan]), np.ones(2), "NaN"),
        ([random_matrix(3, 0), random_matrix(4, 0)], np.ones(3), "one size"),
        (torch.eye(2, requires_grad=True), np.ones(2), "no gradient"),
    ],
)
def test_bad_systems_are_named(matrix, f, message):
    with pytest.raises(dm.InputError, match=message):
        dm.System(matrix, f)


def test_badly_scaled_rows_keep_their_solution():
    scales, f = 10 ** np.random.default_rng(0).uniform(-8, 8, 50), np.ones(50)
    found = dm.solve(dm.System(scipy.sparse.diags_array(scales) @ laplacian(52), f))
    assert found.converged.all()
    np.testing.assert_allclose(
        found.u, np.linalg.solve(laplacian(52).toarray(), f / scales), rtol=1e-9
    )

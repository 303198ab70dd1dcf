"""Gradients by the adjoint method, against finite differences."""

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.autograd import gradcheck

import distmono as dm


def inputs(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [(1 + torch.rand(s, generator=generator, dtype=dtype)).requires_grad_() for s in shapes]


def check(build, arguments):
    return gradcheck(lambda *x: dm.solve(build(*x), rtol=1e-13).u, arguments, fast_mode=True)


@pytest.mark.parametrize("mean", ["arithmetic", "harmonic"])
def test_darcy_with_boundary_data(mean):
    darcy = dm.Darcy(dm.Grid((6, 5), [("dirichlet", "robin"), "neumann"]), mean=mean)
    arguments = inputs((2, 6, 5), (6, 5), (2, 6, 5), ())
    assert check(lambda a, f, g, q: darcy.system(a, f, boundary=g, robin=q), arguments)


def test_a_singular_problem():
    darcy = dm.Darcy(dm.Grid((5, 6), "periodic"))
    assert check(lambda a, f: darcy.system(a, f - f.mean()), inputs((5, 6), (5, 6)))


def test_complex_helmholtz():
    helmholtz = dm.Helmholtz(dm.Grid((6, 6), "absorbing"))
    assert check(helmholtz.system, inputs((6, 6)) + inputs((2, 6, 6), dtype=torch.complex128))


def test_a_nonsymmetric_matrix():
    matrix = np.random.default_rng(0).normal(size=(7, 7))
    assert check(lambda f: dm.System(matrix, f), inputs((7, 2)))


def assembled(values, n=6):
    """A chain of elements with 2 x 2 entries each, whose duplicates are not summed."""
    ends = torch.arange(n)[:, None] + torch.arange(2)
    rows, columns = torch.broadcast_tensors(ends[:, :, None], ends[:, None, :])
    entries = values * torch.tensor([[3, -1], [-1, 3]])
    places = torch.stack([rows.flatten(), columns.flatten()])
    return torch.sparse_coo_tensor(places, entries.flatten(), check_invariants=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("element", [(1, 1), (2, 2)], ids=["symmetric", "general"])
def test_the_entries_of_a_sparse_tensor(dtype, element):
    arguments = inputs((6, *element), dtype=dtype) + inputs((7, 2))
    assert check(lambda values, f: dm.System(assembled(values), f), arguments)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_the_entries_of_a_compressed_tensor():
    f = np.arange(7.0)
    assert check(lambda x: dm.System(assembled(x).to_sparse_csr(), f), inputs((6, 2, 2)))
    entries = assembled(*inputs((6, 2, 2), dtype=torch.complex128)).detach().coalesce()
    matrices = [one.requires_grad_() for one in (entries.to_sparse_csr(), entries)]
    for matrix in matrices:
        dm.solve(dm.System(matrix, f)).u.abs().sum().backward()
    torch.testing.assert_close(*(matrix.grad.to_dense() for matrix in matrices))

    n, (values,) = 3000, inputs((3000,))
    parts = torch.arange(n + 1), torch.arange(n), values
    with pytest.raises(dm.InputError, match="sparse_coo_tensor"):
        dm.System(torch.sparse_csr_tensor(*parts, (n, n), check_invariants=True), np.ones(n))


def test_a_symmetric_matrix_gets_the_gradient_of_each_entry_apart():
    values = torch.ones(6, 2, 2, dtype=torch.float64, requires_grad=True)
    assert check(lambda x: dm.System(assembled(x), np.arange(7.0)), [values])


def test_a_list_of_sparse_tensors_and_scipys_matrices():
    def build(a, b):
        return dm.System([assembled(a), scipy.sparse.eye_array(7), assembled(b)], np.ones(7))

    assert check(build, inputs((6, 2, 2), (6, 1, 1)))


def test_entries_get_gradients_through_time_steps():
    def run(values):
        system = dm.System(assembled(values), np.ones(7))
        return dm.evolve(system, 0, [0.2], dt=0.1, rtol=1e-13).u

    assert gradcheck(run, inputs((6, 1, 1)), fast_mode=True)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_gradient_is_never_dense(layout):
    """A dense matrix of this size would take 300 GB."""
    n = 200_000
    (values,) = inputs((n, 1, 1))
    matrix = assembled(values, n)
    matrix = matrix.to_sparse_csr() if layout == torch.sparse_csr else matrix
    u = dm.solve(dm.System(matrix, np.ones(n + 1))).u
    u.sum().backward()
    # Scaling the matrix up scales u down.
    assert (values.grad * values).sum().item() == pytest.approx(-u.sum().item())


def test_a_matrix_that_would_get_no_gradient_is_refused():
    matrix = assembled(*inputs((6, 2, 2)))
    with pytest.raises(dm.InputError, match="no gradient"):
        dm.Family([matrix], np.ones(7))
    with pytest.raises(dm.InputError, match="list of matrices"):
        dm.System(torch.stack([matrix, matrix]), np.ones(7))


def test_asking_for_gradients_changes_no_value():
    darcy, (a,) = dm.Darcy(dm.Grid((9, 9))), inputs((9, 9))
    assert torch.equal(dm.solve(darcy.system(a, 1)).u, dm.solve(darcy.system(a.detach(), 1)).u)


def test_a_nan_in_the_loss_reaches_the_gradient():
    (a,) = inputs((5, 5))
    with pytest.warns(dm.ConvergenceWarning):
        (dm.solve(dm.Darcy(dm.Grid((5, 5))).system(a, 1)).u * np.nan).sum().backward()
    assert a.grad[2, 2].isnan()

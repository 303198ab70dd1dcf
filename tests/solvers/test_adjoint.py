"""Gradients by the adjoint method, against finite differences."""

import numpy as np
import pytest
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


def test_asking_for_gradients_changes_no_value():
    darcy, (a,) = dm.Darcy(dm.Grid((9, 9))), inputs((9, 9))
    assert torch.equal(dm.solve(darcy.system(a, 1)).u, dm.solve(darcy.system(a.detach(), 1)).u)


def test_a_nan_in_the_loss_reaches_the_gradient():
    (a,) = inputs((5, 5))
    with pytest.warns(dm.ConvergenceWarning):
        (dm.solve(dm.Darcy(dm.Grid((5, 5))).system(a, 1)).u * np.nan).sum().backward()
    assert a.grad[2, 2].isnan()

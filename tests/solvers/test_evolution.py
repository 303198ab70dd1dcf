"""`evolve` keeps the maximum principle, and with it mass, order and gradients."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distmono as dm

COLUMN = dm.Transport(dm.Grid(81, [("dirichlet", "neumann")]))


def exactly(system, u0, time):
    """The unknowns of one steady-state problem at `time`, by the matrix exponential."""
    matrix, mass = system.matrix.to_scipy().toarray(), system.weighted(1.0, "mass").numpy().ravel()
    steady = np.linalg.solve(matrix, system.f.numpy().ravel())
    return steady + scipy.linalg.expm(-time * matrix / mass[:, None]) @ (u0 - steady)


@pytest.mark.parametrize("kind", ["grid", "matrix", "family"])
@settings(max_examples=5)
@given(st.floats(-6, -1), st.floats(0.02, 0.5), st.sampled_from([(0, 1), (1, 0), (-300, -290)]))
def test_a_tracer_stays_between_its_start_and_its_source(kind, decades, dt, values):
    start, source = values
    system = COLUMN.system(10**decades, 1.0, boundary={"x0": source})
    matrix, f = system.matrix.to_scipy(), system.f[0].numpy()
    forms = {"matrix": dm.System(matrix, f), "family": dm.Family([matrix], f).system([1.0])}
    run = dm.evolve(forms.get(kind, system), start, dt * np.arange(1, 5), dt=dt)
    assert run.converged.all()
    assert min(values) - 1e-9 < run.u.min() < run.u.max() < max(values) + 1e-9


def test_sources_walls_and_wells_keep_u_positive():
    grid = dm.Grid((21, 9), [("dirichlet", "neumann"), "neumann"])
    a, fixed, f = np.full(grid.shape, 1e-3), np.full(grid.shape, np.nan), np.zeros(grid.shape)
    a[8:10, 2:5], fixed[15, 4], f[12, 7] = 0, 0.5, 0.1
    v = 1 + 0.5 * np.sin(6 * grid.coordinates().numpy()[..., 0])
    system = dm.Transport(grid).system(a, v, 0.1, f, fixed=fixed)
    assert dm.evolve(system, 1.0, [0.3, 0.6, 0.9], dt=0.3).u.min() >= -1e-12


def test_each_sealed_piece_keeps_its_mass_and_its_bounds():
    a, u0 = np.ones(41), np.zeros(41)
    a[20], u0[5], u0[30] = 0, 1, 0.2
    darcy = dm.Darcy(dm.Grid(41, "neumann", placement="centres"))
    u = dm.evolve(darcy.system(a, 0), u0, [0.01, 0.02], dt=0.01).u
    assert u.min() >= 0
    np.testing.assert_allclose([u[:, :20].sum(1), u[:, 21:].sum(1)], [[1, 1], [0.2, 0.2]], 1e-6)


@pytest.mark.parametrize("case", ["pulse", "sudden heat"])
def test_the_order_is_two_where_the_solution_is_smooth(case):
    x = COLUMN.grid.points(0).numpy()
    system, u0 = COLUMN.system(1e-3, 1.0), np.exp(-(((x - 0.35) / 0.08) ** 2))
    if case == "sudden heat":
        system, u0 = COLUMN.system(1.0, 0.0, boundary={"x0": 1}), 0 * x
    wanted = exactly(system, u0[1:], 0.3)
    coarse, fine = (
        abs(dm.evolve(system, u0, [0.3], dt=dt).u[0, 1:] - wanted).max() for dt in (0.02, 0.01)
    )
    assert coarse / fine > 3.5


def test_a_matrix_with_no_maximum_principle_is_left_to_swing():
    rotation = dm.System(sp.csr_array([[0, 1.0], [-1, 0]]), np.zeros(2))
    u = dm.evolve(rotation, np.array([1.0, 0]), [3], dt=0.1).u
    np.testing.assert_allclose(u.ravel(), [np.cos(3), np.sin(3)], atol=2e-3)


def test_gradients_pass_through_a_limited_step():
    column = dm.Transport(dm.Grid(13, [("dirichlet", "neumann")]))

    def run(v, source, u0):
        system = column.system(1e-3, v, boundary={"x0": source})
        return dm.evolve(system, u0, [0.5, 1.0], dt=0.5, rtol=1e-13).u

    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (1.0, 1.0, 0.0)]
    assert run(*inputs).max() <= 1 + 1e-12
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)

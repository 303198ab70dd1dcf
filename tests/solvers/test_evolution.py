"""`evolve` on the mesh: mass matrices, signals, the maximum principle, order and gradients."""

import math
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distmono as dm
from distmono.backends.numba import steps
from distmono.solvers.stepping import factored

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


def rod(n=24):
    """The stiffness and the consistent mass of linear elements, on n inner nodes."""
    h, offsets = 1 / (n + 1), [-1, 0, 1]
    stiffness = sp.diags_array([-1 / h, 2 / h, -1 / h], offsets=offsets, shape=(n, n))
    mass = sp.diags_array([h / 6, 4 * h / 6, h / 6], offsets=offsets, shape=(n, n))
    return stiffness.tocsr(), mass.tocsr(), h * np.arange(1, n + 1)


def by_hand(matrix, mass, f, u, dt, count):
    """Alexander's method in dense algebra, for a function `f` of time."""
    gamma, frames = 1 - 0.5**0.5, []
    inertia = mass.toarray() / (gamma * dt)
    inverse = np.linalg.inv(matrix.toarray() + inertia)
    for n in range(count):
        stage = inverse @ (inertia @ u + f((n + gamma) * dt))
        u = inverse @ (inertia @ (u + (1 / gamma - 1) * (stage - u)) + f((n + 1) * dt))
        frames.append(u)
    return np.array(frames)


def without_the_kernel(monkeypatch):
    monkeypatch.setattr(factored, "suits", lambda runs: False)


@pytest.mark.parametrize(
    ("way", "damping"),
    [("lanes", 1), ("one at a time", 1), ("one at a time", 1 + 2j), ("router", 1 + 2j)],
)
def test_a_family_with_a_mass_matrix_and_a_signal_for_each_load(way, damping, monkeypatch):
    stiffness, mass, x = rod()
    drift = sp.diags_array([-0.5, 0.5], offsets=[-1, 1], shape=mass.shape)
    loads, outputs = np.c_[mass @ x, x > 0.8], np.array([x, 1j * (x < 0.3)])
    family = dm.Family([damping * stiffness, drift], loads, capacity=mass, outputs=outputs)
    weights = np.random.default_rng(0).uniform(0.5, 2, (11, 4))
    if way == "router":
        without_the_kernel(monkeypatch)
    elif way == "one at a time":
        monkeypatch.setattr(steps, "_FEWEST_FOR_LANES", 9)

    def signal(t):
        return [math.sin(30 * t), t > 0.042]

    given = family.system(weights), x, [0, 0.02, 0.02, 0.06]
    run = dm.evolve(*given, dt=0.01, signal=signal, rtol=1e-11)
    alone = dm.evolve(*given, dt=0.01, signal=signal, rtol=1e-11, field=False)
    assert run.converged.all()
    assert alone.u is None
    assert alone.outputs.shape == (11, 4, 2)
    assert way == "router" or (set(run.method), set(run.steps)) == ({"factors"}, {12})
    for k, w in enumerate(weights):
        matrix = w[0] * damping * stiffness + w[1] * drift
        u = by_hand(matrix, mass, lambda t, w=w: loads @ (w[2:] * signal(t)), x, 0.01, 6)
        wanted = np.array([x, u[1], u[1], u[5]])
        np.testing.assert_allclose(run.u[:, k].T, wanted, atol=1e-9)
        np.testing.assert_allclose(run.outputs[k], wanted @ outputs.T, atol=1e-8)
        np.testing.assert_allclose(alone.outputs[k], wanted @ outputs.T, atol=1e-8)


@pytest.mark.parametrize("lumped", [False, True])
def test_the_order_is_two_with_a_signal(lumped):
    stiffness, mass, x = rod()
    mass, mode = (
        sp.diags_array(mass.sum(0).clip(mass.sum(0)[1])) if lumped else mass,
        np.sin(np.pi * x),
    )
    rate = (mode @ stiffness @ mode) / (mode @ mass @ mode)
    exact = (
        (rate * math.sin(20) - 20 * math.cos(20) + 20 * math.exp(-rate)) / (rate**2 + 400) * mode
    )
    system, options = dm.System(stiffness, mass @ mode), {"signal": lambda t: math.sin(20 * t)}
    coarse, fine = (
        abs(dm.evolve(system, 0, [1], dt=dt, capacity=mass, **options).u[:, 0] - exact).max()
        for dt in (0.01, 0.005)
    )
    assert 3.7 < coarse / fine < 4.3


def held_rod(n=21):
    """Differences whose first row holds u at the right-hand side, and so has no mass."""
    inner = np.arange(n) > 0
    second = sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n)) * n**2
    return sp.diags_array(1.0 * inner) @ second + sp.diags_array(1.0 * ~inner), inner


def test_rows_without_mass_hold_from_the_start():
    matrix, inner = held_rod()
    mass = sp.diags_array(1.0 * inner) @ rod(21)[1] * 22
    times = [0, 0.01, 0.03]
    run = dm.evolve(
        dm.System(matrix, 1.0 * ~inner), 0, times, dt=0.01, capacity=mass, signal=lambda t: 2 + t
    )
    assert run.converged.all()
    np.testing.assert_allclose(run.u[0], 2 + np.array(times), rtol=1e-8)
    np.testing.assert_allclose(mass @ run.u[:, 0], 0, atol=1e-7)
    wanted = by_hand(matrix, mass, lambda t: (2 + t) * ~inner, run.u[:, 0], 0.01, 3)
    np.testing.assert_allclose(run.u[:, 2], wanted[-1], atol=1e-7)


def test_a_saddle_point_starts_with_its_pressure_and_is_left_to_pivots():
    stiffness, mass, x = rod(12)
    constraints = sp.csr_array(np.kron(np.eye(6), [1.0, -1]))[:, np.roll(np.arange(12), 1)][:4]
    constraints = sp.vstack([constraints, sp.csr_array(np.eye(1, 12, 9))])
    matrix = sp.block_array([[stiffness, constraints.T], [constraints, None]])
    whole, f = sp.block_diag([mass, sp.csr_array((5, 5))]), np.append(x, np.zeros(5))
    run = dm.evolve(dm.System(matrix, f), 0, [0, 0.02], dt=0.01, capacity=whole)
    assert run.converged.all()
    assert run.method[0] != "factors"
    rates = np.linalg.solve(
        sp.block_array([[mass, constraints.T], [constraints, None]]).toarray(), f
    )
    np.testing.assert_allclose(run.u[12:, 0], rates[12:], atol=1e-5)
    np.testing.assert_allclose(
        run.u[:, 1], by_hand(matrix, whole, lambda t: f, 0 * f, 0.01, 2)[1], atol=1e-8
    )


@pytest.mark.parametrize("count", [1, 7])
def test_the_kernel_and_the_router_keep_the_same_bounds_under_a_signal(count, monkeypatch):
    matrix, inner = held_rod()
    family = dm.Family([matrix], 1.0 * ~inner, capacity=1.0 * inner)
    system, times = (
        dm.System(matrix, np.outer(~inner, np.linspace(1, -1, count))),
        0.05 * np.arange(7),
    )
    options = {"dt": 0.05, "capacity": family.capacity, "signal": lambda t: 1.0 * (t < 0.16)}
    fast = dm.evolve(system, 0, times, **options)
    assert fast.steps[0] > 12, "no step was taken by backward Euler"
    assert -1e-12 <= fast.u[:, 0].min() < fast.u[:, 0].max() <= 1 + 1e-12
    without_the_kernel(monkeypatch)
    np.testing.assert_allclose(dm.evolve(system, 0, times, **options).u, fast.u, atol=1e-7)


def test_on_a_grid_the_signal_drives_the_source_and_not_the_boundary():
    darcy, options = dm.Darcy(dm.Grid(9)), {"u0": 0, "times": [0.1, 0.2], "dt": 0.05}
    driven = dm.evolve(darcy.system(1, 2.0, boundary={"x0": 1}), signal=lambda t: 3, **options)
    plain = dm.evolve(darcy.system(1, 6.0, boundary={"x0": 1}), **options)
    np.testing.assert_allclose(driven.u, plain.u, atol=1e-9)
    np.testing.assert_allclose(driven.flux("x1"), plain.flux("x1"), atol=1e-8)


def test_gradients_reach_the_weights_the_start_and_the_signal():
    stiffness, mass, x = rod(5)
    family = dm.Family([stiffness, mass], np.c_[x, 1 - x], capacity=mass, outputs=x)

    def outputs(weights, u0, size):
        options = {"dt": 0.1, "signal": lambda t: [size * t, 1.0], "rtol": 1e-13, "field": False}
        return dm.evolve(family.system(weights), u0, [0.1, 0.2], **options).outputs

    given = [[1.0, 2, 3, 4], [2, 1, 1, 1]], x, 2.0
    inputs = [torch.tensor(one, dtype=torch.float64, requires_grad=True) for one in given]
    assert torch.autograd.gradcheck(outputs, inputs, fast_mode=True)


def test_a_family_keeps_a_capacity_that_came_from_a_file(tmp_path):
    stiffness, mass, x = rod()
    scipy.io.mmwrite(file := tmp_path / "mass.mtx", mass)
    family = dm.Family.decoded(dm.Family([stiffness], x, capacity=file).encoded())
    wanted = by_hand(stiffness, mass, lambda t: x, 0 * x, 0.1, 1)[0]
    for system, capacity in [(family.system([1.0]), None), (dm.System(stiffness, x), file)]:
        u = dm.evolve(system, 0, [0.1], dt=0.1, capacity=capacity).u
        np.testing.assert_allclose(u.ravel(), wanted, rtol=1e-9)


def test_a_beam_whose_held_freedoms_are_empty_rows():
    if "DISTMONO_TEST_DATA" not in os.environ:
        pytest.skip("DISTMONO_TEST_DATA is not set")
    stored = scipy.io.loadmat(Path(os.environ["DISTMONO_TEST_DATA"], "families", "ansys_beam.mat"))
    halves = [sp.csr_array(stored[name]) for name in ("K_upper", "M_upper")]
    stiffness, mass = (half + sp.triu(half, 1).T for half in halves)
    free, dt = np.flatnonzero(mass.diagonal()), 1e-8
    f = mass @ np.ones(963)
    run = dm.evolve(dm.System(stiffness, f), 0, [0, 3 * dt], dt=dt, capacity=mass)
    inner = [one[free][:, free] for one in (stiffness, mass)]
    wanted = by_hand(*inner, lambda t: f[free], 0 * free, dt, 3)[-1]
    assert run.converged.all()
    assert np.count_nonzero(run.u[:, 1]) == len(free) == 900
    assert np.linalg.norm(run.u[free, 1] - wanted) < 1e-7 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": rod()[1].toarray()}, "as a sparse one"),
        ({"capacity": rod(5)[1]}, r"must be \(24, 24\)"),
        ({"capacity": -rod()[1]}, "real and positive"),
        ({"capacity": 0}, "real and positive"),
        ({"signal": np.ones(3)}, "function of time"),
        ({"signal": lambda t: [1, 2]}, "must give one number"),
        ({"signal": lambda t: math.nan}, "the signal"),
        ({"signal": lambda t: None}, "the signal"),
        ({"signal": lambda t: [1] * (1 + (t > 0.05))}, "the signal"),
        ({"field": False}, "outputs="),
        ({"model": "folder"}, "loaded model"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, message):
    with pytest.raises(dm.InputError, match=message):
        dm.evolve(dm.System(rod()[0], np.ones(24)), 0, [0.1], dt=0.1, **options)


def test_a_part_of_a_batch_gives_its_own_outputs():
    stiffness, mass, x = rod()
    system = dm.Family([stiffness], x, capacity=mass, outputs=x).system([[1.0], [2], [3]])
    whole = dm.evolve(system, 0, [0.1], dt=0.1).outputs
    part = dm.evolve(system.select(slice(1, 3)), 0, [0.1], dt=0.1, field=False).outputs
    np.testing.assert_allclose(part, whole[1:])

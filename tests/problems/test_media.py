"""Holes, held cells, anisotropy, fluxes, transport and time, against closed forms and SciPy."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distmono as dm


def cells(shape, boundary="dirichlet"):
    return dm.Grid(shape, boundary, placement="centres")


def two_point(a, fixed, f, left):
    """A separate assembly, cell by cell, open at x0 and x1: `u` and the outflow through x0."""
    shape, h = fixed.shape, 1 / np.array(fixed.shape)
    number, matrix, b = (
        np.arange(f.size).reshape(shape),
        sp.lil_array((f.size,) * 2),
        f.ravel().copy(),
    )
    for cell in np.ndindex(shape):
        i = number[cell]
        for axis, step in itertools.product(range(len(shape)), (-1, 1)):
            other = tuple(np.add(cell, step * np.eye(len(shape), dtype=int)[axis]))
            own = a[axis][cell]
            if 0 <= other[axis] < shape[axis]:
                face = own and 2 * own * a[axis][other] / (own + a[axis][other]) / h[axis] ** 2
                matrix[i, i] += face
                matrix[i, number[other]] -= face
            elif axis == 0:
                matrix[i, i] += 2 * own / h[0] ** 2
                b[i] += 2 * own / h[0] ** 2 * left * (step < 0)
        if not a[0][cell] or not np.isnan(fixed[cell]):
            matrix[[i]] = 0
            matrix[i, i], b[i] = 1, a[0][cell] and fixed[cell]
    u = np.linalg.lstsq(matrix.toarray(), b, 1e-13)[0].reshape(shape)
    return u, (2 * a[0][0] * (u[0] - left)).sum() * h.prod() / h[0] ** 2


@settings(max_examples=12)
@given(st.sampled_from([(17,), (9, 7), (5, 4, 6)]), st.integers(0, 999))
def test_holes_wells_and_axes_against_a_separate_assembly(shape, seed):
    rng = np.random.default_rng(seed)
    a = rng.lognormal(size=(len(shape), *shape)) * (rng.random(shape) > 0.3)
    fixed = np.where(rng.random(shape) < 0.1, rng.normal(size=shape), np.nan)
    grid = cells(shape, ["dirichlet", "neumann", "neumann"][: len(shape)])
    system = dm.Darcy(grid, mean="harmonic").system(
        dict(zip("xyz", a, strict=False)), 0, boundary={"x0": 2}, fixed=fixed
    )
    found, (u, outflow) = dm.solve(system, rtol=1e-11), two_point(a, fixed, np.zeros(shape), 2)
    np.testing.assert_allclose(found.u, u, atol=1e-8)
    assert found.flux("x0") == pytest.approx(outflow, abs=1e-8)


@pytest.mark.parametrize("moving", [False, True])
@pytest.mark.parametrize(
    "grid",
    [
        dm.Grid((21, 17), extent=(2, 1)),
        dm.Grid((21, 17), [("robin", "dirichlet"), ("neumann", "robin")]),
        dm.Grid((21, 17), ["periodic", ("dirichlet", "neumann")]),
        cells((21, 17), ["dirichlet", ("dirichlet", "neumann")]),
    ],
)
def test_fluxes_balance_the_sources_to_round_off(grid, moving):
    rng = np.random.default_rng(0)
    a, f, g = rng.lognormal(size=(3, 4, *grid.shape))
    a[:, 5:8, 3:6], fixed = 0, np.full(grid.shape, np.nan)
    fixed[12, 9], fixed[0, 2:5] = 3, -1
    data = {"boundary": g, "fixed": fixed, "robin": 2.0 if "robin" in str(grid) else None}
    velocity = {"x": 3 * g, "y": 1.0}
    system = (
        dm.Transport(grid).system(a, velocity, 0, f, **data)
        if moving
        else dm.Darcy(grid).system(a, f, **data)
    )
    found = dm.solve(system, rtol=1e-6)
    sources = (f * (a > 0) * grid.weights().numpy()).sum((1, 2))
    np.testing.assert_allclose(sum(map(found.flux, found.sides)), sources, atol=1e-11)
    assert (found.u[:, 0, 2:5] == -1).all()
    assert not found.u[:, 5:8, 3:6].any()


def test_fluxes_of_a_linear_solution_by_side():
    grid = dm.Grid((9, 7), extent=(2, 3))
    found = dm.solve(
        dm.Darcy(grid).system({"x": 5, "y": 2}, 0, boundary=grid.coordinates().numpy() @ [1, -4])
    )
    assert [found.flux(side)[0] for side in found.sides] == pytest.approx([15, -15, -16, 16, 0])
    with pytest.raises(dm.InputError, match="no side 'z0'"):
        found.flux("z0")


def test_layers_give_the_harmonic_and_the_arithmetic_mean():
    layers = np.random.default_rng(0).lognormal(0, 2, (3, 8, 1, 1))
    tensors = dm.Darcy(cells((8, 5, 4)), mean="harmonic").effective(layers * np.ones((5, 4)))
    for tensor, a in zip(tensors, layers, strict=True):
        np.testing.assert_allclose(
            tensor, np.diag([1 / (1 / a).mean(), a.mean(), a.mean()]), atol=1e-10
        )


def test_a_checkerboard_tends_to_the_geometric_mean():
    def error(n):
        a = np.kron([[1, 4], [4, 1]], np.ones((n, n)))
        return abs(
            dm.Darcy(dm.Grid(a.shape, "periodic"), mean="harmonic").effective(a) - 2 * np.eye(2)
        ).max()

    # The corners' singularities bring the order down to 1.18 at this contrast.
    assert error(64) < min(error(16) / 4.8, 0.01)


def test_gradients_reach_coefficients_and_held_values():
    grid, rng = (
        dm.Grid((5, 4), [("robin", "dirichlet"), "neumann"]),
        torch.Generator().manual_seed(0),
    )
    inputs = [
        (1 + torch.rand(5, 4, generator=rng, dtype=torch.float64)).requires_grad_()
        for _ in range(3)
    ]
    solid, wells = torch.ones(5, 4), torch.full((5, 4), torch.nan)
    solid[2, 0], wells[2, 2] = 0, 1

    def outputs(a, v, values):
        data = {"robin": 1.0, "boundary": values, "fixed": wells.nan_to_num(0) * values + 0 * wells}
        system = dm.Transport(grid).system(
            {"x": a * solid, "y": a**2 * solid}, {"x": v}, 1.0, 1.0, **data
        )
        found, later = (
            dm.solve(system, rtol=1e-13),
            dm.evolve(system, values, [0.02], dt=0.01, capacity=a, rtol=1e-13),
        )
        tensor = dm.Darcy(cells((5, 4)), mean="harmonic").effective(a * solid, rtol=1e-12)
        return torch.cat(
            [x.flatten() for x in (found.u, found.flux("x1"), found.flux("fixed"), later.u, tensor)]
        )

    assert torch.autograd.gradcheck(outputs, inputs, fast_mode=True)


def test_a_solver_takes_new_boundary_and_held_values():
    darcy, fixed = dm.Darcy(dm.Grid((17, 17))), np.full((17, 17), np.nan)
    fixed[8, 8], a = 1, np.random.default_rng(0).lognormal(size=(17, 17))
    solver, new = (
        dm.Solver(darcy.system(a, 1, fixed=fixed)),
        {"boundary": {"y1": 4}, "fixed": 3 * fixed},
    )
    np.testing.assert_allclose(
        solver.solve(**new).u, dm.solve(darcy.system(a, 1, **new)).u, atol=1e-7
    )
    with pytest.raises(dm.InputError, match="same cells"):
        solver.solve(fixed=np.roll(fixed, 1))


@pytest.mark.parametrize("placement", ["ends", "centres"])
def test_transport_is_of_second_order(placement):
    def error(n):
        grid = dm.Grid((n, n), [("dirichlet", "neumann"), "dirichlet"], placement=placement)
        x, y = grid.coordinates().numpy().transpose(2, 0, 1)
        u, v = np.exp(x) * np.sin(np.pi * y), {"x": 1 + x, "y": 2.0}
        f = (np.pi**2 - 1 + 2 + x + 3) * u + 2 * np.pi * np.exp(x) * np.cos(np.pi * y)
        sides = {"x0": np.sin(np.pi * y[0]), "x1": np.e * np.sin(np.pi * y[0])}
        return abs(dm.solve(dm.Transport(grid).system(1.0, v, 3.0, f, boundary=sides)).u - u).max()

    assert error(48) < error(24) / 3.5


@settings(max_examples=10)
@given(st.floats(-9, 0), st.floats(-1, 1))
def test_transport_does_not_oscillate(decades, slope):
    system = dm.Transport(dm.Grid((25, 25))).system(
        10**decades, {"x": 1, "y": slope}, boundary={"x0": 1}
    )
    u = dm.solve(system).u
    assert u.min() > -1e-7
    assert u.max() < 1 + 1e-7


def test_evolve_is_of_second_order_and_damps_stiff_modes():
    grid = dm.Grid(33)
    system, mode = dm.Poisson(grid).system(0), np.sin(np.pi * grid.points(0).numpy())
    rate = (64 * np.sin(np.pi / 64)) ** 2 / 2
    exact = np.exp(-rate * np.array([[0], [0.1], [0.4]])) * mode
    coarse, fine = (
        abs(dm.evolve(system, mode, [0, 0.1, 0.4], dt=dt, capacity=2).u - exact).max()
        for dt in (0.02, 0.01)
    )
    assert 3.8 < coarse / fine < 4.2
    assert abs(dm.evolve(system, np.cos(np.pi * np.arange(33)), [1e4], dt=1e4).u).max() < 1e-4


def test_evolve_of_a_batch_ends_at_the_steady_solution():
    darcy = dm.Darcy(cells((12, 9), ["dirichlet", "neumann"]))
    system = darcy.system(**darcy.draw(3, 0), boundary={"x0": 1})
    run, steady = dm.evolve(system, 0, [0.01, 5], dt=0.1), dm.solve(system)
    assert run.u.shape == (3, 2, 12, 9)
    np.testing.assert_allclose(run.u[:, -1], steady.u, atol=1e-7)
    np.testing.assert_allclose(run.flux("x1")[:, -1], steady.flux("x1"), rtol=1e-6)


def test_log_normal_media_have_their_stated_covariance():
    darcy = dm.Darcy(dm.Grid((21, 11)), correlation_length=(0.2, 0.5), log_std=1.5)
    g = darcy.draw(3000, 0)["a"].log().numpy() / 1.5
    found = [
        (g[:, : 21 - i, : 11 - j] * g[:, i:, j:]).mean()
        for i, j in [(0, 0), (4, 0), (0, 5), (20, 0)]
    ]
    assert found == pytest.approx(np.exp([0, -1, -1, -5]), abs=0.04)


@pytest.mark.parametrize("seal", [1e-6, 1e-9, 1e-12])
def test_the_small_flow_through_a_seal(seal):
    a = np.ones((200, 150))
    a[50:55] = a[145:150] = seal
    darcy = dm.Darcy(cells(a.shape, ["dirichlet", "neumann"]), mean="harmonic")
    found = dm.solve(darcy.system(a, 0, boundary={"x0": 1}))
    assert found.flux("x1") * (0.05 / seal + 0.95) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("datum", [0, 3e7])
def test_no_datum_hides_a_source_in_a_sealed_pore(datum):
    a, f = np.ones((20, 20)), np.zeros((20, 20))
    a[5:12, 5:12], f[8, 8] = np.pad(np.ones((5, 5)), 1), 100
    darcy = dm.Darcy(dm.Grid(a.shape, ["dirichlet", "neumann"]))
    with pytest.warns(dm.ConvergenceWarning, match="inconsistent"):
        dm.solve(darcy.system(a, f, boundary={"x0": datum + 1, "x1": datum}))


@pytest.mark.parametrize(
    "grid", [dm.Grid(40, "neumann"), cells(40, "neumann"), dm.Grid(40, "periodic")]
)
def test_a_closed_domain_keeps_its_mass_and_has_no_one_steady_state(grid):
    system = dm.Transport(grid).system(0.01, np.sin(np.pi * grid.points(0).numpy()))
    assert dm.evolve(system, 1, [2], dt=0.1).u @ grid.weights().numpy() == pytest.approx(
        1, abs=1e-7
    )
    with pytest.raises(dm.InputError, match="not unique"):
        dm.solve(system)


def test_real_held_values_get_gradients_from_complex_waves():
    def waves(value):
        fixed = torch.full((7, 6), torch.nan, dtype=torch.float64).index_put(
            (torch.tensor(1), torch.tensor(4)), value
        )
        return dm.solve(
            dm.Helmholtz(dm.Grid((7, 6), "absorbing")).system(3, 1, fixed=fixed)
        ).u.abs()

    assert torch.autograd.gradcheck(
        waves, torch.tensor(2.0, dtype=torch.float64, requires_grad=True), fast_mode=True
    )


@pytest.mark.parametrize("placement", ["ends", "centres"])
def test_data_only_downstream_is_solved_until_round_off_would_decide(placement):
    grid = dm.Grid((33, 17), [("neumann", "dirichlet"), "neumann"], placement=placement)
    outlet = {"x1": np.cos(np.pi * grid.points(1).numpy()) + 2}

    def solved(**fields):
        return dm.solve(dm.Transport(grid).system(v=1.0, boundary=outlet, **fields)).u

    np.testing.assert_allclose(solved(a=0.05)[0], 2, rtol=1e-4)  # the outlet's mean
    np.testing.assert_allclose(solved(a=1e-5, c=1.0, f=3.0)[0], 3, rtol=1e-4)
    for a in (0.02, 1e-5):
        with pytest.raises(dm.InputError, match="given only downstream"):
            solved(a=a)

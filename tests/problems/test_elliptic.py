import itertools
import math

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import spsolve

import distmono as dm
from distmono import problems

SIDES = ["dirichlet", "neumann", "robin"]
axes = st.one_of(st.just("periodic"), st.tuples(st.sampled_from(SIDES), st.sampled_from(SIDES)))


def textbook(grid, a, c, f, g, q, harmonic=False):
    """Ghost-point differences on every grid point, one entry at a time."""
    number = np.arange(f.size).reshape(f.shape)
    matrix = scipy.sparse.lil_array((f.size, f.size), dtype=np.result_type(c, q))
    b = f.ravel().astype(matrix.dtype)
    for point in itertools.product(*map(range, f.shape)):
        row = number[point]
        on = [
            (axis, grid.boundary[axis][end])
            for axis, n in enumerate(f.shape)
            for end in (0, -1)
            if point[axis] == end % n and not grid.periodic[axis]
        ]
        if any(kind == "dirichlet" for _, kind in on):
            matrix[row, row], b[row] = 1, g[point]
            continue
        matrix[row, row] = c[point]
        for axis, kind in on:
            matrix[row, row] += 2 * q[point] * (kind != "neumann") / grid.spacing[axis]
            b[row] += 2 * g[point] / grid.spacing[axis]
        for (axis, n), step in itertools.product(enumerate(f.shape), (-1, 1)):
            i = point[axis] + step
            i = i % n if grid.periodic[axis] else (i if 0 <= i < n else point[axis] - step)
            other = (*point[:axis], i, *point[axis + 1 :])
            face = 2 / (1 / a[point] + 1 / a[other]) if harmonic else (a[point] + a[other]) / 2
            matrix[row, row] += face / grid.spacing[axis] ** 2
            matrix[row, number[other]] -= face / grid.spacing[axis] ** 2
    return spsolve(matrix.tocsc(), b).reshape(f.shape)


@given(
    st.lists(st.tuples(st.integers(3, 9), axes, st.floats(0.3, 3)), min_size=1, max_size=3),
    st.sampled_from(["arithmetic", "harmonic"]),
)
def test_any_grid_agrees_with_a_textbook_matrix(lines, mean):
    grid = dm.Grid(*zip(*lines, strict=True))
    rng = np.random.default_rng(0)
    a, c, q = np.exp(rng.normal(size=(3, 2, *grid.shape)))
    f, g = rng.normal(size=(2, 2, *grid.shape))
    kinds = set(itertools.chain(*grid.boundary))
    data = {
        "boundary": g if kinds != {"periodic"} else None,
        "robin": q if "robin" in kinds else None,
    }
    one = np.ones_like(a)
    cases = [
        (dm.ScreenedPoisson(grid).system(c, f, **data), one, c),
        (dm.Helmholtz(grid).system(3 * c, f, **data), one, -9 * c**2),
    ]
    if kinds & {"dirichlet", "robin"}:
        cases += [(dm.Darcy(grid, mean=mean).system(a, f, **data), a, 0 * c)]
        cases += [(dm.Poisson(grid).system(f, **data), one, 0 * c)]
    for system, faces, shift in cases:
        u = dm.solve(system, rtol=1e-11).u
        for i in range(2):
            expected = textbook(grid, faces[i], shift[i], f[i], g[i], q[i], mean == "harmonic")
            np.testing.assert_allclose(u[i], expected, atol=1e-8 * abs(expected).max())


def test_absorbing_sides_agree_with_a_textbook_matrix():
    grid = dm.Grid((14, 11), ["absorbing", ("dirichlet", "absorbing")])
    rng = np.random.default_rng(1)
    k, (f, g) = rng.uniform(8, 12, grid.shape), rng.normal(size=(2, *grid.shape))
    u = dm.solve(dm.Helmholtz(grid).system(k, f, boundary=g), rtol=1e-11).u
    np.testing.assert_allclose(u, textbook(grid, 1 + 0 * k, -(k**2), f, g, -1j * k), atol=1e-9)


def manufactured_error(n, ndim, kind):
    """The largest error for a chosen solution, whose forcing comes from autograd."""
    grid = dm.Grid((n,) * ndim, [("dirichlet", kind)] + [kind] * (ndim - 1), (1.5, 1, 0.8)[:ndim])
    x = grid.coordinates().requires_grad_()
    u, a = (1 + x @ torch.tensor([2.0, 1, 3][:ndim]).double()).sin(), 2 + x.sum(-1).cos()

    def gradient(field):
        return torch.autograd.grad(field.sum(), x, create_graph=True)[0]

    flux = a[..., None] * gradient(u)
    f = -sum(gradient(flux[..., axis])[..., axis] for axis in range(ndim))
    boundary = {}
    for axis, end in itertools.product(range(ndim), (0, -1)):
        outward = flux[..., axis] * (1 if end else -1)
        value = {"dirichlet": u, "neumann": outward, "robin": outward + 2 * u}
        boundary[f"{'xyz'[axis]}{-end}"] = value[grid.boundary[axis][end]].select(axis, end)
    with torch.no_grad():
        system = dm.Darcy(grid).system(
            a, f, boundary=boundary, robin=2 if kind == "robin" else None
        )
        return (dm.solve(system, rtol=1e-11).u - u).abs().max().item()


@pytest.mark.parametrize("kind", SIDES)
@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_second_order(ndim, kind):
    coarse, fine = (manufactured_error(n, ndim, kind) for n in (17, 33))
    assert math.log2(coarse / fine) == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize("kind", ["periodic", "neumann"])
def test_singular_poisson_is_second_order_with_zero_mean(kind):
    errors = []
    for n in (16, 32):
        grid = dm.Grid((n + (kind == "neumann"),) * 2, kind)
        u = (2 * math.pi * grid.coordinates()).cos().prod(-1)
        errors.append((dm.solve(dm.Poisson(grid).system(8 * math.pi**2 * u)).u - u).abs().max())
    assert math.log2(errors[0] / errors[1]) == pytest.approx(2, abs=0.05)


def test_a_wave_leaves_through_an_absorbing_side():
    errors = []
    for n in (101, 201):
        grid = dm.Grid(n, [("dirichlet", "absorbing")])
        u = dm.solve(dm.Helmholtz(grid).system(k=10, f=0, boundary={"x0": 1})).u
        errors.append(abs(u - np.exp(10j * np.linspace(0, 1, n))).max())
    assert math.log2(errors[0] / errors[1]) == pytest.approx(2, abs=0.05)


def spoiled(value):
    field = np.ones((3, 5, 5))
    field[2, 1, 3] = value
    return field


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"a": spoiled(np.nan)}, r"a holds NaN.*\(2, 1, 3\)"),
        ({"f": spoiled(np.inf)}, "f holds NaN or infinity"),
        ({"a": spoiled(-2)}, r"a must be zero or positive, but is -2 in sample 2 at \(1, 3\)"),
        ({"a": {"x": 1}}, "a names x, but the axes are x, y"),
        ({"a": {"x": 1, "y": -1}}, "a_y must be zero or positive"),
        ({"fixed": spoiled(np.inf)}, "fixed holds NaN or infinity"),
        ({"fixed": np.ones((5, 5), bool)}, "fixed must hold the values of u"),
        ({"a": np.ones((3, 5, 6))}, r"a has shape \(3, 5, 6\)"),
        ({"a": np.ones((3, 5, 5)), "f": np.ones((4, 5, 5))}, "a has 3, f has 4"),
        ({"a": np.ones((0, 5, 5))}, "a is empty"),
        ({"a": np.ones((5, 5), bool)}, "two values"),
        ({"a": 1j}, "must be real"),
        ({"a": "3"}, "must hold numbers"),
        ({"boundary": {"z0": 1}}, "names the side 'z0'"),
        ({"robin": 1}, "no side that takes it"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(dm.InputError, match=message):
        dm.Darcy(dm.Grid((5, 5))).system(**{"a": 1, "f": 1, **fields})


def test_sides_need_what_their_kind_needs():
    with pytest.raises(dm.InputError, match="robin on x0 is missing"):
        dm.Poisson(dm.Grid(5, "robin")).system(1)
    with pytest.raises(dm.InputError, match="are for helmholtz"):
        dm.Poisson(dm.Grid(5, "absorbing")).system(1)


@pytest.mark.parametrize("dtype", [bool, "u1", ">f4"])
def test_a_mask_takes_its_two_values(dtype):
    grid, mask = dm.Grid((9, 9)), np.random.default_rng(0).random((2, 9, 9)) > 0.5
    alone = dm.Darcy(grid, values=(1, 19)).system(np.ones((9, 9), dtype), 1)
    assert (alone.fields["a"] == 19).all()
    u = dm.solve(dm.Darcy(grid, values=(1, 19)).system(mask.astype(dtype), 1)).u
    assert np.array_equal(u, dm.solve(dm.Darcy(grid).system(np.where(mask, 19, 1), 1)).u)


@pytest.mark.parametrize("name", ["darcy", "poisson", "screened-poisson", "helmholtz"])
def test_samples_are_repeatable_and_a_problem_survives_its_description(name):
    problem = problems.create(name, dm.Grid((17, 12), ["neumann", "periodic"]), {})
    again = problems.restore(problems.describe(problem))
    assert torch.equal(problem.sample(2, 5)["u"], again.sample(2, 5)["u"])
    assert not torch.equal(problem.sample(2, 5)["u"], again.sample(2, 6)["u"])


def test_a_label_that_misses_its_tolerance_is_refused():
    with pytest.raises(dm.InputError, match="no trustworthy"), pytest.warns(dm.ConvergenceWarning):
        dm.Darcy(dm.Grid((33, 33)), values=(1e-9, 1e9)).sample(16, 0)

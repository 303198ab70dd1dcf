from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distmono as dm
from distmono.backends import Backend, NumbaBackend
from distmono.backends.numba import gangs
from distmono.core.arrays import dot, norm
from distmono.core.threads import threads
from distmono.linalg import ALL

sides = st.sampled_from(["dirichlet", "neumann"])
axes = st.tuples(
    st.integers(3, 20), st.just("periodic") | st.tuples(sides, sides), st.floats(0.2, 5)
)
grids = st.lists(axes, min_size=1, max_size=3).map(lambda lines: dm.Grid(*zip(*lines, strict=True)))


def example(grid, shifted):
    rng = np.random.default_rng(0)
    problem = dm.ScreenedPoisson(grid) if shifted else dm.Darcy(grid)
    matrix = problem.system(np.exp(rng.normal(size=(2, *grid.shape))), 1).matrix
    return matrix, [matrix.project(torch.tensor(rng.normal(size=(2, *matrix.shape)))) for _ in "xy"]


@given(grids, st.booleans())
def test_the_kernel_torch_and_scipy_multiply_alike(grid, shifted):
    matrix, (x, _) = example(grid, shifted)
    expected = [matrix.to_scipy(i) @ x[i].numpy().ravel() for i in range(2)]
    for product in (matrix.apply(x), matrix.apply(x.clone().requires_grad_()).detach()):
        np.testing.assert_allclose(
            product.flatten(1), expected, atol=1e-12 * np.abs(expected).max()
        )


@given(grids, st.booleans(), st.sampled_from([1, 2]))
def test_compiled_cycles_equal_the_torch_ones(grid, shifted, visits):
    matrix, (x, _) = example(grid, shifted)
    compiled, reference = (
        matrix.project(kind().multigrid_cycle(matrix, visits)(x, ALL))
        for kind in (NumbaBackend, Backend)
    )
    assert (norm(compiled - reference) < 1e-3 * norm(reference)).all()


@given(grids, st.booleans())
def test_a_cycle_is_symmetric_and_positive_as_cg_needs(grid, shifted):
    matrix, (x, y) = example(grid, shifted)
    cycle = Backend().multigrid_cycle(matrix, 1)
    assert torch.allclose(dot(y, cycle(x, ALL)), dot(x, cycle(y, ALL)), rtol=1e-8)
    assert (dot(x, cycle(x, ALL)) > 0).all()


@pytest.mark.parametrize(
    "grid",
    [
        dm.Grid(1000),
        dm.Grid((64, 64)),
        dm.Grid((85, 85)),
        dm.Grid((421, 421)),
        dm.Grid((100, 37)),
        dm.Grid((129, 129), extent=(1000, 1)),
        dm.Grid((65, 65), "periodic"),
        dm.Grid((64, 65), "neumann"),
        dm.Grid((33, 20, 41), extent=(1, 30, 1)),
    ],
    ids=str,
)
def test_steps_stay_few_at_any_size_and_stretch(grid):
    darcy = dm.Darcy(grid)
    solution = dm.solve(darcy.system(**darcy.draw(2, 0)))
    assert set(solution.method) == {"multigrid"}
    assert solution.steps.max() <= 12


@pytest.mark.parametrize("mean", ["arithmetic", "harmonic"])
def test_steps_stay_few_at_high_contrast(mean):
    darcy = dm.Darcy(dm.Grid((129, 129)), (1, 1e4), mean)
    solution = dm.solve(darcy.system(**darcy.draw(8, 0)), method="multigrid")
    assert solution.steps.double().mean() <= 30


@pytest.mark.parametrize("cycle", ["V", "W"])
def test_cycles_converge_with_no_acceleration(cycle):
    poisson = dm.Poisson(dm.Grid((65, 65)))
    method = dm.Method(dm.Multigrid(cycle), update="plain")
    assert dm.solve(poisson.system(**poisson.draw(2, 0)), method=method).steps.max() <= 10


@pytest.mark.parametrize(
    ("problem", "kind"),
    [
        (dm.Darcy(dm.Grid((67, 66, 69), ["dirichlet", "periodic", "neumann"])), "holes"),
        (dm.ScreenedPoisson(dm.Grid((531, 514), ["periodic", "dirichlet"])), "smooth"),
    ],
)
def test_threads_share_one_large_system_and_give_the_same_bits(problem, kind, monkeypatch):
    rng, shape = np.random.default_rng(0), problem.grid.shape
    a = rng.uniform(1, 4, shape) * (rng.random(shape) > (0.01 if kind == "holes" else 0))
    system, found = problem.system(a, 1), []
    monkeypatch.setattr(gangs, "together", Mock(wraps=gangs.together))
    for count in (1, 2, 5):
        with threads(count):
            found.append(dm.solve(system, method="multigrid", rtol=1e-5))
        assert gangs.together.call_args.args[1] == count
    u = system.unknowns_of(found[0].u, "u")
    assert norm(system.residual(u)) < 1e-5 * norm(system.f)
    for one in found[1:]:
        np.testing.assert_array_equal(one.u, found[0].u)
        assert (one.steps, one.residual) == (found[0].steps, found[0].residual)


@pytest.mark.parametrize("sides", ["absorbing", "dirichlet", "periodic"])
@pytest.mark.parametrize("shape", [(9,), (7, 6), (4, 6, 5)])
def test_the_complex_residual_kernel_equals_torchs(shape, sides):
    rng = np.random.default_rng(0)
    matrix = dm.Helmholtz(dm.Grid(shape, sides)).system(rng.uniform(1, 9, (2, *shape)), 1).matrix
    f, u = torch.view_as_complex(torch.tensor(rng.normal(size=(2, 2, *matrix.shape, 2))))
    plain = replace(matrix, products=Backend())
    assert matrix.residual_sums(f, u) is not None
    torch.testing.assert_close(matrix.measure(f, u), plain.measure(f, u))
    torch.testing.assert_close(matrix.best_constant(f), plain.best_constant(f))

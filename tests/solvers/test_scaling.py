"""Units change neither the answer nor its status, and `error` holds or is infinite."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distmono as dm
from distmono.backends import Host
from distmono.solvers.correctors.direct import superlu

quiet = pytest.mark.filterwarnings("ignore::distmono.ConvergenceWarning")


def gap(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def line(n):
    return sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n), format="csr")


def saddle(n=6, pinned=True):
    """Flows along the edges of an n x n network, with a pressure at each node: the two terms."""
    step = sp.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(n - 1, n))
    gradient = sp.vstack([sp.kron(step, sp.eye_array(n)), sp.kron(sp.eye_array(n), step)]).tocsr()
    gradient = gradient[:, 1:] if pinned else gradient
    edges, nodes = gradient.shape
    drag = sp.block_diag([line(edges) + sp.eye_array(edges), sp.csr_array((nodes, nodes))], "csr")
    return drag, sp.block_array([[None, gradient], [gradient.T, None]], format="csr"), edges


@pytest.mark.parametrize("kind", ["matrix", "list", "family"])
@pytest.mark.parametrize("viscosity", [1e-21, 1e-6, 1, 1e21])
@pytest.mark.parametrize("driven_by", ["forces", "sources"])
def test_a_saddle_point_is_solved_in_any_units(kind, viscosity, driven_by):
    drag, constraints, edges = saddle()
    is_flow = np.arange(drag.shape[0]) < edges
    f = np.cos(np.arange(len(is_flow))) * (is_flow == (driven_by == "forces"))
    ratios, length = [1.0] if kind == "matrix" else np.geomspace(0.1, 10, 9), 1e3
    load = f * np.where(is_flow, viscosity, length)
    weights = np.array([[viscosity * ratio, length] for ratio in ratios])
    if kind == "family":
        system = dm.Family([drag, constraints], load).system(weights)
    else:
        system = dm.System([a * drag + b * constraints for a, b in weights], load[:, None])
    found = dm.solve(system)
    assert found.converged.all()
    assert (found.error < 1e-6).all()
    for u, ratio in zip(found.u.T, ratios, strict=True):
        wanted = np.linalg.solve((ratio * drag + constraints).toarray(), f)
        assert gap(u[:edges], wanted[:edges]) < 1e-6
        assert gap(u[edges:] * length / viscosity, wanted[edges:]) < 1e-6


@quiet
def test_rows_that_are_tiny_in_the_residual_do_not_pass_a_wrong_answer():
    """Any flow that meets the sources has a tiny residual, if the drag is tiny."""
    drag, constraints, edges = saddle()
    f = np.cos(np.arange(drag.shape[0])) * (np.arange(drag.shape[0]) >= edges)
    wanted = np.linalg.solve((drag + constraints).toarray(), f)
    guess = np.zeros_like(f)
    guess[:edges] = np.linalg.lstsq(constraints.toarray()[edges:, :edges], f[edges:])[0]
    system = dm.System(1e-15 * drag + constraints, f)
    assert gap(guess[:edges], wanted[:edges]) > 0.05
    assert gap(dm.solve(system, guess=guess).u[:edges], wanted[:edges]) < 1e-7

    class Idle:
        def prepare(self, system):
            return lambda residual, rows: 0 * residual

    stuck = dm.solve(system, guess=guess, method=dm.Method(Idle(), max_steps=1))
    assert stuck.residual < 1e-12
    assert not stuck.converged.any()
    assert stuck.error > 0.05


def test_a_saddle_point_with_a_free_pressure_has_its_flow_but_no_known_error():
    drag, constraints, edges = saddle(pinned=False)
    f = np.cos(np.arange(drag.shape[0])) * (np.arange(drag.shape[0]) < edges)
    found = dm.solve(dm.System(1e21 * drag + 1e5 * constraints, 1e21 * f))
    wanted = np.linalg.lstsq((drag + constraints).toarray(), f)[0]
    assert gap(found.u[:edges], wanted[:edges]) < 1e-7
    assert found.error == np.inf


def test_gradients_pass_through_a_scaled_family():
    drag, constraints, edges = saddle(4)
    f = np.cos(np.arange(drag.shape[0])) * (np.arange(drag.shape[0]) < edges)
    family = dm.Family([drag, constraints], 1e21 * f)

    def flow(logs):
        weights = logs.exp() * torch.tensor([1e21, 1e21 * 1e-16], dtype=torch.float64)
        return 1e-16 * dm.solve(family.system(weights)).u[:edges]

    logs = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(flow, logs, fast_mode=True)


@quiet
@settings(max_examples=20)
@given(
    st.integers(0, 99),
    st.sampled_from([0, 3, 12]),
    st.sampled_from([0, 3, 12]),
    st.sampled_from(["auto", "direct", "factors", "ilu"]),
)
def test_any_scales_give_the_answer_or_say_that_they_do_not(seed, down, across, method):
    rng, matrix = np.random.default_rng(seed), sp.kronsum(line(9), line(9))
    rows, units = 10 ** rng.uniform(-down, down, 81), 10 ** rng.uniform(-across, across, 81)
    y = rng.normal(size=81)
    scaled = sp.diags_array(rows) @ matrix @ sp.diags_array(1 / units)
    found = dm.solve(dm.System(scaled, rows * (matrix @ y)), method=method, max_steps=100)
    assert found.converged.all() or method == "ilu"
    assert gap(found.u / units, y) < 1e-5 or not found.converged.any()
    assert gap(found.u, units * y) < 3 * found.error[0] + 1e-13


def test_scaled_factors_are_those_of_the_matrix_itself():
    drag, constraints, edges = saddle()
    f = np.cos(np.arange(drag.shape[0])) * (np.arange(drag.shape[0]) < edges)
    factors = Host.triangles(superlu(sp.csr_array(1e21 * drag + constraints)), True)
    u = factors.solve(torch.tensor(1e21 * f)[None])[0].numpy()
    assert gap(u[:edges], np.linalg.solve((drag + constraints).toarray(), f)[:edges]) < 1e-12


@pytest.mark.parametrize("method", ["auto", "direct", "factors", "ilu"])
def test_unit_rows_beside_stiff_ones_converge(method):
    matrix = (2e11 * line(40)).tolil()
    matrix[[0, -1]] = np.eye(40)[[0, -1]]
    found = dm.solve(dm.System(matrix, 0.3 * np.eye(40)[0]), method=method)
    assert found.converged.all()
    assert gap(found.u, np.linspace(0.3, 0, 40)) < 1e-12


@pytest.mark.parametrize("method", ["auto", "direct"])
def test_round_off_ends_a_solve(method):
    """The matrix is evenly scaled, with a condition number of 4e12.

    `f` is not whole, since the rounded products could then match it exactly.
    """
    matrix = line(60) - sp.diags_array(line(60).sum(1)) + 1e-12 * sp.eye_array(60)
    with pytest.warns(dm.ConvergenceWarning, match="round-off"):
        found = dm.solve(dm.System(matrix, np.arange(60) + 0.1), method=method)
    assert "least-squares" not in found.method[0]
    assert gap(found.u, np.full(60, 29.6e12)) < min(1e-3, 3 * found.error[0])


@quiet
@pytest.mark.parametrize("contrast", [1e9, 1e12, 1e16, 1e30])
@pytest.mark.parametrize("on_grid", [True, False])
def test_an_island_has_the_status_and_the_error_that_it_deserves(contrast, on_grid):
    """Between two layers, a perfect conductor takes the mean of the values on the sides."""
    a, grid = np.repeat([1, contrast, 1], 10), dm.Grid(30, placement="centres")
    system = dm.Darcy(grid, mean="harmonic").system(a, 0.3)
    x = np.minimum(grid.points(0).numpy(), 1 - grid.points(0).numpy())
    wanted = dm.solve(dm.Darcy(grid, mean="harmonic").system(a.clip(max=1e5), 0.3)).u
    assert gap(wanted, 0.3 * (x.clip(max=1 / 3) - x.clip(max=1 / 3) ** 2) / 2) < 1e-2
    found = dm.solve(system if on_grid else dm.System(system.matrix.to_scipy(), np.full(30, 0.3)))
    assert gap(found.u, wanted) < 10 * found.error[0] + 1e-5
    assert found.converged[0] == (found.error[0] < 1e-8)
    assert found.converged[0] or not on_grid or contrast > 1e9


@quiet
def test_a_system_with_no_solution_has_an_infinite_error():
    poisson = dm.Poisson(dm.Grid(16, "periodic"))
    f = np.cos(np.pi * np.arange(16) / 8)
    error = dm.solve(poisson.system(np.stack([f, f + 1, 0 * f]))).error
    assert error[0] < 1e-8
    assert error[1:].tolist() == [np.inf, 0]


@pytest.mark.parametrize("unit", [1e-250, 1e250])
def test_the_error_is_the_same_in_extreme_units(unit):
    darcy = dm.Darcy(dm.Grid((17, 17)))
    a = darcy.draw(1, 0)["a"].numpy()
    plain, extreme = (dm.solve(darcy.system(a, f), rtol=1e-3).error for f in (1.0, unit))
    assert extreme == pytest.approx(plain, rel=0.01)

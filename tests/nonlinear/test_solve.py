"""Nonlinear batches with no model: their answers, their costs and their gradients."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distmono as dm
from distmono.solvers.newton import sweep


def relative(found, exact):
    return np.linalg.norm(found - exact, axis=0) / np.linalg.norm(exact, axis=0)


def test_a_batch_is_right_and_takes_a_fraction_of_the_calls_of_lone_solves(rod):
    p = rod.drawn(200)
    solution = dm.solve(rod.problem().system(p))
    together = rod.calls.copy()
    assert solution.converged.all()
    assert np.mean(solution.method == "neighbours+leaf") > 0.9
    assert together["jacobian"] < 0.3 * 200
    assert together["residual"] < 5.5 * 200

    some = {name: x[:8] for name, x in p.items()}
    assert relative(solution.u[:, :8], rod.exact(some)).max() < 1e-8
    for sample in range(8):
        own = {name: x[sample] for name, x in p.items()}
        sizes = [np.linalg.norm(rod.residual(u, own)) for u in (solution.u[:, sample], 0 * rod.x)]
        assert solution.residual[sample] == pytest.approx(sizes[0] / sizes[1], rel=1e-12)

    rod.calls.clear()
    alone = dm.solve(rod.problem().system(some), method="newton")
    assert set(alone.method) == {"start+newton"}
    assert rod.calls["jacobian"] / 8 > 8 * together["jacobian"] / 200


def test_a_batch_gives_the_same_bits_again_and_a_lone_solve_ignores_its_batch(rod):
    p, problem = rod.drawn(24), rod.problem()
    assert np.array_equal(*(dm.solve(problem.system(**p)).u for _ in range(2)))
    first = dm.solve(problem.system({name: x[0] for name, x in p.items()}), method="newton")
    few = dm.solve(problem.system({name: x[:3] for name, x in p.items()}), method="newton")
    assert np.array_equal(first.u, few.u[:, 0])


def test_repeated_and_constant_parameters_and_those_outside_the_ranges(rod):
    p = {"c": np.array([0, 5, 5, 5, 1e4] * 4), "load": np.full(20, -30), "place": np.zeros(20)}
    solution = dm.solve(rod.problem().system(p))
    assert relative(solution.u[:, :5], rod.exact({k: x[:5] for k, x in p.items()})).max() < 1e-8
    assert relative(solution.u[:, 15:], solution.u[:, :5]).max() < 1e-8


def test_little_memory_costs_only_time(rod, monkeypatch):
    p = rod.drawn(30)
    roomy = dm.solve(rod.problem().system(p))
    for room in (1, 12_000):  # one leaf and one solution; eight leaves, of which two have factors
        monkeypatch.setattr(sweep, "_ROOM", room)
        tight = dm.solve(rod.problem().system(p))
        assert relative(tight.u, roomy.u).max() < 2e-8
        assert tight.steps.sum() > roomy.steps.sum()


def test_history_shows_the_routers_choices(rod):
    solution = dm.solve(rod.problem().system(rod.drawn(20)), history=True)
    assert np.array_equal((solution.choices >= 0).sum(1), solution.steps)
    assert np.array_equal(solution.history[range(20), solution.steps], solution.residual)
    assert np.array_equal((solution.choices == 1).any(1), ["newton" in m for m in solution.method])
    assert {0, 1} <= set(solution.choices.ravel())
    assert solution.plot(3).axes


def test_a_guess_is_used_and_chooses_among_solutions():
    roots = dm.Nonlinear(
        lambda u, p: u**2 - p["a"], lambda u, p: np.diag(2 * u), [1.0], {"a": (1, 9)}
    )
    system = roots.system(a=[1.5, 4, 9])
    assert dm.solve(system).u[0] == pytest.approx([1.5**0.5, 2, 3])
    assert dm.solve(system, guess=[[-1, 1, -1]]).u[0] == pytest.approx([-(1.5**0.5), 2, -3])
    assert dm.solve(system, guess=dm.solve(system).u).steps.max() == 0


def test_a_start_that_depends_on_the_parameters_and_one_that_is_the_solution():
    def residual(u, p):
        return np.array([u[0] - p["wall"], u[1] ** 3 + u[1] - u[0] * p["c"]])

    problem = dm.Nonlinear(
        residual,
        lambda u, p: [[1, 0], [-p["c"], 3 * u[1] ** 2 + 1]],
        lambda p: [p["wall"], 0],
        {"wall": (1, 2), "c": (0, 5)},
    )
    solution = dm.solve(problem.system(wall=[2, 2, 1], c=[5, 0, 2]))
    assert solution.u == pytest.approx(np.array([[2, 2, 1], [2, 0, 1]]))
    assert (solution.residual[1], solution.steps[1]) == (0, 0)


def test_a_solution_of_zero_is_reached_from_any_start(rod):
    problem = rod.problem(start=np.ones(60))
    solution = dm.solve(problem.system(c=[1, 50], load=0, place=0))
    assert abs(solution.u).max() < 1e-12


def test_a_complex_linear_problem_whose_pattern_changes():
    n, f = 40, np.ones(40)

    def matrix(u, p):
        link = sp.coo_array(([0.3], ([0], [int(p["far"])])), (n, n))
        return sp.diags_array([-1, 3 + 1j * p["loss"], -1], offsets=[-1, 0, 1], shape=(n, n)) + link

    ranges = {"loss": (0.1, 2), "far": (2, 39)}
    problem = dm.Nonlinear(lambda u, p: matrix(u, p) @ u - f, matrix, np.zeros(n, complex), ranges)
    table = problem.inputs.draw(40, 0)
    solution = dm.solve(problem.system(table))
    exact = [np.linalg.solve(matrix(0, {"loss": a, "far": b}).toarray(), f) for a, b in table]
    assert relative(solution.u, np.transpose(exact)).max() < 1e-8
    assert np.mean(solution.method == "neighbours+leaf") > 0.7


@settings(max_examples=10)
@given(
    decades=st.sampled_from([(14, 0), (8, 0), (0, 10)]),
    unit=st.sampled_from([1e-150, 1, 1e150]),
    seed=st.integers(0, 99),
)
def test_scales_of_equations_and_unknowns_hide_no_error(shared_rod, decades, unit, seed):
    """One large linear equation beside the rod's is all that the plain residual sees."""
    rod, rng, (rows, columns) = shared_rod, np.random.default_rng(seed), decades
    left, right = unit * np.append(10.0**rows, np.ones(60)), 10 ** rng.uniform(0, columns, 61)

    def residual(v, p):
        return left * np.append(right[0] * v[0] - 1, rod.residual((right * v)[1:], p))

    def jacobian(v, p):
        blocks = sp.block_diag([[[1]], rod.jacobian((right * v)[1:], p)])
        return left[:, None] * blocks.toarray() * right

    problem = rod.problem(residual=residual, jacobian=jacobian, start=np.zeros(61))
    p = rod.drawn(4, seed)
    u = right[:, None] * dm.solve(problem.system(p)).u
    assert relative(u[1:], rod.exact(p)).max() < 1e-6


@pytest.mark.parametrize("start", [0, 1e5])
def test_a_datum_or_a_far_start_does_not_hide_the_variation(rod, start):
    """From zero, the residual is 1e14 times as large as the load."""
    problem = rod.problem(
        residual=lambda u, p: rod.residual(u - 1e5, p),
        jacobian=lambda u, p: rod.jacobian(u - 1e5, p),
        start=np.full(60, start),
    )
    p = rod.drawn(10)
    assert relative(dm.solve(problem.system(p), rtol=1e-6).u - 1e5, rod.exact(p)).max() < 1e-6


def test_the_error_estimate_is_the_error(rod):
    p, outputs = rod.drawn(10), np.eye(60)[[10, 30]]
    exact, system = rod.exact(p), rod.problem(outputs=outputs).system(p)
    whole, few = (dm.solve(system, rtol=1e-3, field=field) for field in (True, False))
    true = relative(whole.u, exact)
    whole.u[:] = 0  # The caller may overwrite it.
    assert whole.error == pytest.approx(true, rel=0.05)
    assert few.u is None
    assert few.outputs == pytest.approx(whole.outputs, rel=1e-14)
    assert few.error == pytest.approx(relative(few.outputs.T, outputs @ exact), rel=0.05)


@pytest.mark.parametrize("field", [True, False])
def test_gradients_are_those_of_differences_of_exact_solutions(rod, field):
    p, weights = rod.drawn(3), np.cos(5 * rod.x)
    tensors = {name: torch.tensor(x, requires_grad=True) for name, x in p.items()}
    solution = dm.solve(rod.problem(outputs=weights).system(tensors), field=field)
    rod.calls.clear()
    (torch.tensor(weights) @ solution.u if field else solution.outputs).sum().backward()
    assert rod.calls["jacobian"] == 3
    for name, x in p.items():
        up, down = (weights @ rod.exact(p | {name: x + step}) for step in (1e-5, -1e-5))
        assert tensors[name].grad.numpy() == pytest.approx((up - down) / 2e-5, rel=1e-5)


def test_gradients_of_a_complex_solution_and_at_the_edge_of_a_domain():
    def residual(u, p):
        if p["a"] < 0:
            raise ValueError("a is negative")
        return (1 + 1j * p["a"]) * u - np.exp(p["a"])

    problem = dm.Nonlinear(residual, lambda u, p: [[1 + 1j * p["a"]]], [0j], {"a": (0, 1)})
    a = torch.tensor([0.0, 0.7], dtype=torch.float64, requires_grad=True)
    losses = [
        (u.real + 2 * u.imag).sum()
        for u in (dm.solve(problem.system(a=a)).u, a.exp() / (1 + 1j * a))
    ]
    found, exact = (torch.autograd.grad(loss, a)[0] for loss in losses)
    assert torch.allclose(found, exact, rtol=1e-7)


def bratu(n=100):
    """`-u'' = load exp(u)`, which has two solutions below a load of 3.5138 and none above."""
    matrix = (n + 1) ** 2 * sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n)).tocsr()
    return dm.Nonlinear(
        lambda u, p: matrix @ u - p["load"] * np.exp(u),
        lambda u, p: matrix - sp.diags_array(p["load"] * np.exp(u)),
        np.zeros(n),
        {"load": (0, 3.5)},
    )


def test_a_sweep_keeps_to_its_branch_and_names_the_fold():
    loads = np.append(np.linspace(0.1, 3.51, 30), 3.8)
    with pytest.warns(dm.ConvergenceWarning, match=r"1 of 31 .* ended at load = 3\.51"):
        solution = dm.solve(bratu().system(load=loads))
    assert list(solution.status) == ["converged"] * 30 + ["stalled"]
    assert np.isinf(solution.error[-1])
    for load, u in zip(loads[:-1], solution.u.T, strict=False):
        angle = scipy.optimize.brentq(
            lambda t, c=load: t - (2 * c) ** 0.5 * np.cosh(t / 4), 0, 4.79
        )
        assert u.max() == pytest.approx(2 * np.log(np.cosh(angle / 4)), rel=5e-3)


@pytest.mark.parametrize("loads", [[30.0], [0.5, 30, 20], [25, 30, 20]])
def test_continuation_reaches_what_newtons_method_cannot(loads):
    """The residual is flat except in a narrow band around a solution that moves."""
    problem = dm.Nonlinear(
        lambda u, p: np.tanh(u - p["load"] * np.array([30, 40])),
        lambda u, p: np.diag(1 - np.tanh(u - p["load"] * np.array([30, 40])) ** 2),
        np.zeros(2),
        {"load": (0, 30)},
    )
    solution = dm.solve(problem.system(load=loads))
    assert solution.u == pytest.approx(np.outer([30, 40], loads))
    assert any("continuation" in method for method in solution.method)


def test_samples_hold_solutions_and_outputs(rod):
    data = rod.problem(outputs=np.ones(60)).sample(5, 0)
    exact = rod.exact(rod.drawn(5))
    assert relative(data["u"].numpy().T, exact).max() < 1e-10
    assert data["outputs"].numpy() == pytest.approx(exact.sum(0)[:, None])


@pytest.mark.parametrize("unit", [1e-5, 1e-10, 1e-25])
@pytest.mark.parametrize(("coupling", "feedback"), [(0, 0), (1, 0), (1, 1e-6)])
def test_a_field_in_tiny_units_is_solved_too(rod, unit, coupling, feedback):
    """Beside it is one large equation, for an unknown that may scale the field's load."""

    def own(v, p):
        return p | {"load": p["load"] * (1 + coupling * (v[0] - 1))}

    def residual(v, p):
        return np.append(
            1e14 * (v[0] - 1 - feedback * v[1]), unit * rod.residual(v[1:] / unit, own(v, p))
        )

    def jacobian(v, p):
        by_the_first = unit * coupling * rod.residual(0 * rod.x, p)[:, None]
        by_the_field = -1e14 * feedback * np.eye(1, 60)
        return sp.block_array(
            [[[[1e14]], by_the_field], [by_the_first, rod.jacobian(v[1:] / unit, p)]]
        )

    p = rod.drawn(12)
    problem = rod.problem(residual=residual, jacobian=jacobian, start=np.zeros(61))
    solution = dm.solve(problem.system(p))
    assert relative(solution.u[1:] / unit, rod.exact(p)).max() < 1e-7
    assert np.mean(solution.method == "neighbours+leaf") > 0.5


@pytest.mark.parametrize("start", [0, 1])
def test_a_decoupled_field_that_is_zero_in_some_samples_converges(rod, start):
    def parts(function, u, p):
        return function(u[:60], p | {"load": 50}), function(u[60:], p)

    problem = rod.problem(
        residual=lambda u, p: np.concatenate(parts(rod.residual, u, p)),
        jacobian=lambda u, p: sp.block_diag(parts(rod.jacobian, u, p)),
        start=np.full(120, start),
    )
    loads = np.array([0, 30, 60] * 3)
    solution = dm.solve(problem.system(c=np.linspace(1, 50, 9), load=loads, place=0))
    assert solution.converged.all()
    assert abs(solution.u[60:, loads == 0]).max() < 1e-8


def test_a_guess_leaves_a_start_that_is_a_trivial_solution():
    pitchfork = dm.Nonlinear(
        lambda u, p: u**3 - p["a"] * u, lambda u, p: np.diag(3 * u**2 - p["a"]), [0], {"a": (1, 9)}
    )
    system = pitchfork.system(a=[1, 4, 9])
    assert not dm.solve(system).u.any()
    assert dm.solve(system, guess=[[2.5, -2.5, 2.5]]).u[0] == pytest.approx([1, -2, 3])


def test_a_solution_far_smaller_than_its_start_is_not_taken_for_zero(rod):
    p = rod.drawn(3)
    solution = dm.solve(rod.problem(start=np.full(60, 1e18)).system(p))
    assert relative(solution.u, rod.exact(p)).max() < 1e-7

    logarithm = dm.Nonlinear(
        lambda u, p: np.log(u / p["a"]), lambda u, p: np.diag(1 / u), [1], {"a": (1e-12, 1)}
    )
    a = np.logspace(-12, 0, 5)
    assert dm.solve(logarithm.system(a=a)).u[0] / a == pytest.approx(1)


def test_a_far_start_does_not_make_up_a_solution():
    rootless = dm.Nonlinear(
        lambda u, p: u**2 + p["a"], lambda u, p: np.diag(2 * u), [1e6], {"a": (1, 2)}
    )
    with pytest.warns(dm.ConvergenceWarning):
        solution = dm.solve(rootless.system(a=[1, 2]))
    assert set(solution.status) <= {"stalled", "max-steps"}


def test_a_block_that_is_only_round_off_is_named_so():
    problem = dm.Nonlinear(
        lambda u, p: [u[0] ** 3 - p["a"], (u[1] + 0.1) - 0.1 - 3e-18],
        lambda u, p: np.diag([3 * u[0] ** 2, 1]),
        [1, 0],
        {"a": (1, 8)},
    )
    with pytest.warns(dm.ConvergenceWarning, match="round-off"):
        solution = dm.solve(problem.system(a=8))
    assert solution.u == pytest.approx([2, 0])

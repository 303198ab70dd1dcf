"""What becomes of a sample whose functions misbehave, and of bad input."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import distmono as dm

LOADS = np.array([20.0, 30, 50, 70, 80])  # The middle one is solved first.


def fails(*_):
    raise RuntimeError("the mesh is tangled")


@pytest.mark.parametrize(
    ("part", "broken", "reason"),
    [
        ("residual", fails, r"residual raised RuntimeError: the mesh is tangled \(test_faults.py"),
        ("residual", lambda u, p: np.log(u - 1), "residual returned NaN or infinity"),
        (
            "residual",
            lambda u, p: u[:, None],
            r"residual returned the shape \(60, 1\), not \(60,\)",
        ),
        ("residual", lambda u, p: None, "residual returned a NoneType"),
        ("residual", lambda u, p: u + 1j, "give a complex start"),
        ("jacobian", fails, "jacobian raised RuntimeError"),
        ("jacobian", lambda u, p: sp.eye_array(60) * np.nan, "jacobian returned NaN"),
        ("jacobian", lambda u, p: sp.eye_array(59), r"jacobian returned the shape \(59, 59\)"),
        ("start", fails, "start raised RuntimeError"),
    ],
)
def test_a_fault_fails_its_own_sample_with_the_reason(rod, part, broken, reason):
    sound = {"residual": rod.residual, "jacobian": rod.jacobian, "start": lambda p: 0 * rod.x}[part]

    def function(*given):
        return (broken if given[-1]["load"] == 49 else sound)(*given)

    loads = np.where(LOADS == 50, 49, LOADS)
    system = rod.problem(**{part: function}).system(c=10, load=loads, place=0)
    method = "newton" if part == "jacobian" else "auto"  # A neighbour's Jacobian might serve.
    with pytest.warns(dm.ConvergenceWarning, match=f'1 "fault", first sample 2: .*{reason}'):
        solution = dm.solve(system, method=method)
    assert list(solution.converged) == [True, True, False, True, True]
    assert [bool(text) for text in solution.reason] == [False, False, True, False, False]


def test_a_step_that_leaves_the_residuals_domain_is_shortened():
    def residual(u, p):
        if u[0] <= 0:
            raise ValueError("not positive")
        return np.log(u) - p["a"]

    problem = dm.Nonlinear(residual, lambda u, p: [1 / u], [1.0], {"a": (-9, 0)})
    a = np.linspace(-9, -1, 12)
    assert dm.solve(problem.system(a=a)).u[0] == pytest.approx(np.exp(a), rel=1e-6)


def test_functions_may_overwrite_their_arguments_and_reuse_their_results(rod):
    buffer, p = np.empty(60), rod.drawn(10)

    def residual(u, values):
        buffer[:] = rod.residual(u, values)
        u[:], values["c"] = np.nan, 0
        return buffer

    found = dm.solve(rod.problem(residual=residual).system(p)).u
    assert np.array_equal(found, dm.solve(rod.problem().system(p)).u)


@pytest.mark.parametrize("factor", [-1, 0, 1e10, 1e-9])
def test_a_wrong_jacobian_is_named(rod, factor):
    problem = rod.problem(jacobian=lambda u, p: factor * rod.jacobian(u, p))
    with pytest.warns(dm.ConvergenceWarning, match="not the residual's derivative"):
        solution = dm.solve(problem.system(c=10, load=LOADS, place=0))
    assert set(solution.status) == {"wrong-jacobian"}
    assert rod.calls["jacobian"] <= 2 * len(LOADS)


def test_an_approximate_jacobian_solves_but_gives_no_gradient(rod):
    picard = rod.problem(jacobian=lambda u, p: rod.matrix + sp.diags_array(2 * p["c"] * u**2))
    load = torch.tensor([20.0, 40], requires_grad=True)
    solution = dm.solve(picard.system(c=3, load=load, place=0))
    assert solution.converged.all()
    with pytest.raises(dm.InputError, match="sample 0 has no gradient: the jacobian misses"):
        solution.u.sum().backward()


def test_only_a_failed_sample_has_no_gradient():
    roots = dm.Nonlinear(lambda u, p: u**2 - p["a"], lambda u, p: [2 * u], [1.0], {"a": (1, 9)})
    a = torch.tensor([4.0, -1, -2], requires_grad=True)
    with pytest.warns(dm.ConvergenceWarning, match='2 "stalled"'):
        dm.solve(roots.system(a=a)).u[0, :2].sum().backward()
    assert a.grad.numpy() == pytest.approx([0.25, np.nan, 0], nan_ok=True)


def test_a_tolerance_below_round_off_and_too_few_steps_are_reported(rod):
    system = rod.problem().system(c=10, load=LOADS, place=0)
    with pytest.warns(dm.ConvergenceWarning, match='5 "round-off"'):
        assert dm.solve(system, rtol=1e-17).residual.max() < 1e-12
    with pytest.warns(dm.ConvergenceWarning, match='5 "max-steps"'):
        assert dm.solve(system, max_steps=2).steps.max() == 2


def test_a_residual_in_single_precision_is_not_blamed_on_the_jacobian(rod):
    problem = rod.problem(residual=lambda u, p: rod.residual(u.astype("f4").astype("f8"), p))
    with pytest.warns(dm.ConvergenceWarning, match='5 "round-off"'):
        dm.solve(problem.system(c=10, load=LOADS, place=0))


def test_samples_with_no_solution_are_not_passed_off_as_data():
    roots = dm.Nonlinear(lambda u, p: u**2 - p["a"], lambda u, p: [2 * u], [1.0], {"a": (-1, 1)})
    with pytest.raises(dm.InputError, match="samples have no solution"):
        roots.sample(4, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"residual": np.ones(3)}, "residual must be a function"),
        ({"start": np.zeros((6, 10))}, "must be a vector"),
        ({"start": [np.nan]}, "NaN"),
        ({"start": fails}, "middle of the ranges, start raised"),
        ({"parameters": {"u": (0, 1)}}, "cannot be called u"),
        ({"parameters": ["c"]}, "must map each name"),
        ({"outputs": np.ones((2, 7))}, "outputs has shape"),
    ],
)
def test_a_bad_problem_is_refused(rod, changes, message):
    with pytest.raises(dm.InputError, match=message):
        rod.problem(**changes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "multigrid"}, "methods are auto, learned, newton"),
        ({"method": "learned"}, "needs a model"),
        ({"model": "runs/model"}, "loaded model"),
        ({"device": "cuda"}, "on the CPU"),
        ({"field": False}, "with outputs="),
        ({"guess": np.zeros((5, 60))}, "shaped like u"),
        ({"guess": np.full(60, 1j)}, "of its kind"),
        ({"rtol": 0}, "rtol"),
    ],
)
def test_bad_options_are_refused(rod, options, message):
    with pytest.raises(dm.InputError, match=message):
        dm.solve(rod.problem().system(c=10, load=LOADS, place=0), **options)


def test_a_missing_parameter_and_a_linear_solver_are_refused(rod):
    with pytest.raises(dm.InputError, match="place"):
        rod.problem().system(c=1, load=2)
    with pytest.raises(dm.InputError, match="give a nonlinear one to solve"):
        dm.Solver(rod.problem().system(rod.drawn(2)))

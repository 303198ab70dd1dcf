import pickle

import numpy as np
import pytest
import torch
from scipy.sparse.linalg import cg

import distmono as dm
from distmono.solvers.batch import Assistance

GRID = dm.Grid((33, 30))
DARCY = dm.Darcy(GRID)
A = DARCY.draw(4, 0)["a"].numpy()


def true_residual(system, u):
    return [
        np.linalg.norm(f - system.matrix.to_scipy(i) @ u[i, 1:-1, 1:-1].ravel()) / np.linalg.norm(f)
        for i, f in enumerate(system.f.flatten(1).numpy())
    ]


@pytest.mark.parametrize("method", ["auto", "multigrid", "transform", "direct", "amg"])
@pytest.mark.parametrize("rtol", [1e-3, 1e-10])
def test_the_residual_is_that_of_the_returned_u(method, rtol):
    system = DARCY.system(A, 1)
    solution = dm.solve(system, rtol=rtol, method=method)
    np.testing.assert_allclose(solution.residual, true_residual(system, solution.u), atol=1e-13)
    assert solution.status.tolist() == ["converged"] * 4
    assert solution.residual.max() <= rtol


def test_arrays_come_back_as_they_went_in():
    assert dm.solve(DARCY.system(A[0], 1)).u.shape == GRID.shape
    assert dm.solve(DARCY.system(A[:1], 1)).u.shape == (1, *GRID.shape)
    assert isinstance(dm.solve(DARCY.system(A, 1)).residual, np.ndarray)
    u = dm.solve(DARCY.system(torch.tensor(A).float(), 1)).u
    assert u.dtype == torch.float64


def test_layout_changes_nothing_and_inputs_are_left_alone():
    expected = dm.solve(DARCY.system(A, 1)).u
    backwards = A[:, ::-1].copy()[:, ::-1]
    for a in (np.asfortranarray(A), A.astype(">f8"), A.astype(int), backwards, A.tolist()):
        assert np.array_equal(dm.solve(DARCY.system(a, 1)).u, expected)
    a, f, guess = A.copy(), np.ones_like(A), np.ones_like(A)
    dm.solve(dm.ScreenedPoisson(dm.Grid(GRID.shape, "periodic")).system(a, f), guess=guess)
    assert np.array_equal(a, A)
    assert (f == 1).all()
    assert (guess == 1).all()


def test_methods_are_picked_from_the_matrix():
    def used(system):
        return set(dm.solve(system).method)

    k = 4 + A / 4
    assert used(DARCY.system(A, 1)) == {"multigrid"}
    assert used(DARCY.system(3.0, A)) == used(dm.Helmholtz(GRID).system(9.0, A)) == {"transform"}
    assert used(dm.Helmholtz(GRID).system(k, 1)) == {"factors"}
    assert used(dm.Helmholtz(GRID).system(k[0], np.ones((40, *GRID.shape)))) == {"factors"}


@pytest.mark.parametrize("kind", ["dirichlet", "neumann", "periodic", "absorbing"])
def test_a_transform_is_exact_for_constant_coefficients(kind):
    system = dm.Helmholtz(dm.Grid((21, 18), kind)).system(7.0, A[:, :21, :18])
    assert dm.solve(system, method="transform").steps.tolist() == [1] * 4


def test_scattered_islands_fall_back_and_say_so():
    a = np.where(np.random.default_rng(0).random((2, 129, 129)) > 0.5, 1e6, 1)
    a[1] = 1
    solution = dm.solve(dm.Darcy(dm.Grid((129, 129)), mean="harmonic").system(a, 1))
    assert solution.method.tolist() == ["multigrid+factors", "multigrid"]
    assert solution.converged.all()


@pytest.mark.filterwarnings("ignore::distmono.ConvergenceWarning")
@pytest.mark.parametrize("contrast", [1e30, 1e200])
def test_a_hopeless_system_leaves_the_others_as_they_were(contrast):
    a = A.copy()
    a[1, 10:20, 10:20] = contrast
    mixed, clean = dm.solve(DARCY.system(a, 1)), dm.solve(DARCY.system(A, 1))
    assert mixed.converged.tolist() == [True, False, True, True]
    assert np.array_equal(mixed.u[[0, 2, 3]], clean.u[[0, 2, 3]])
    assert np.isfinite(mixed.u).all()


@pytest.mark.parametrize(("a", "f"), [(1e-20, 1), (1e60, 1), (1, 1e-250), (1, 1e250)])
def test_units_do_not_matter(a, f):
    solution, plain = dm.solve(DARCY.system(a * A, f)), dm.solve(DARCY.system(A, 1))
    assert set(solution.method) == {"multigrid"}
    np.testing.assert_allclose(solution.u * a / f, plain.u, atol=1e-9)


def test_zero_forcing_gives_zero_whatever_the_guess():
    solution = dm.solve(DARCY.system(A, 0), guess=A)
    assert solution.converged.all()
    assert not solution.u.any()


def test_complex_forcing_on_a_real_matrix():
    u = dm.solve(DARCY.system(A, 1 + 2j)).u
    np.testing.assert_allclose(u, (1 + 2j) * dm.solve(DARCY.system(A, 1)).u, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"max_steps": 2}, "max-steps"),
        ({"rtol": 1e-19}, "round-off"),
        ({"method": dm.Method(dm.Jacobi(), update="plain", max_steps=5)}, "max-steps"),
        ({"method": dm.Method(dm.Jacobi(1.9), update="plain")}, "diverged"),
    ],
)
def test_a_miss_is_named_and_warned_of(options, status):
    system = DARCY.system(A, 1)
    with pytest.warns(dm.ConvergenceWarning, match=f"4 of 4.*{status}"):
        solution = dm.solve(system, **options)
    assert solution.status.tolist() == [status] * 4
    np.testing.assert_allclose(solution.residual, true_residual(system, solution.u), atol=1e-13)


def test_inconsistent_forcing_gets_the_least_squares_fit():
    poisson = dm.Poisson(dm.Grid((16, 16), "periodic"))
    f = poisson.draw(1, 0)["f"].numpy()[0]
    with pytest.warns(dm.ConvergenceWarning, match="singular"):
        solution = dm.solve(poisson.system(np.stack([f, f + 1])))
    assert solution.status.tolist() == ["converged", "inconsistent"]
    np.testing.assert_allclose(solution.u[1], solution.u[0], atol=1e-12)


def test_history_follows_each_sample_to_its_end():
    solution = dm.solve(DARCY.system(A, np.array([1, 0, 1, 1.0])[:, None, None]), history=True)
    assert np.array_equal((solution.choices >= 0).sum(1), solution.steps)
    assert solution.history[:, 0].tolist() == [1, 0, 1, 1]
    np.testing.assert_allclose(solution.history[range(4), solution.steps], solution.residual, 1e-3)


def test_blocks_and_threads_change_no_bit(monkeypatch):
    whole = dm.solve(DARCY.system(A, 1)).u
    monkeypatch.setattr("distmono.backends.NumbaBackend.block_unknowns", 1)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert np.array_equal(dm.solve(DARCY.system(A, 1)).u, whole)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_threads_work_in_the_callers_inference_mode_and_leave_gradients_possible(monkeypatch):
    monkeypatch.setattr("distmono.backends.NumbaBackend.block_unknowns", 1)
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    with torch.inference_mode():
        u = dm.solve(DARCY.system(A, 1)).u
    f = torch.ones((), dtype=torch.float64, requires_grad=True)
    dm.solve(DARCY.system(A, f)).u.sum().backward()
    assert f.grad.item() == pytest.approx(u.sum())  # u is linear in f


def test_a_solver_sets_up_once_and_takes_a_guess():
    class Counted:
        prepared = 0

        def prepare(self, system):
            self.prepared += 1
            return dm.Multigrid().prepare(system)

    corrector = Counted()
    solver = dm.Solver(DARCY.system(A, 1, boundary=2), method=dm.Method(corrector))
    first, second = solver.solve(), solver.solve(f=A)
    assert corrector.prepared == 1
    np.testing.assert_allclose(second.u, dm.solve(DARCY.system(A, A, boundary=2)).u, atol=1e-6)
    assert solver.solve(guess=first.u).steps.tolist() == [0] * 4


@pytest.mark.parametrize("method", ["auto", "amg", "direct"])
def test_a_pickled_solver_gives_the_same_bits(method):
    solver = dm.Solver(DARCY.system(A, 1), method=method)
    u = solver.solve().u
    assert np.array_equal(pickle.loads(pickle.dumps(solver)).solve().u, u)


def test_a_solver_preconditions_scipy():
    system = DARCY.system(A[0], 1)
    matrix, steps = system.matrix.to_scipy(), []
    operator = dm.Solver(system).as_operator(rtol=1e-4)
    u, failed = cg(matrix, np.ones(matrix.shape[0]), M=operator, rtol=1e-10, callback=steps.append)
    assert not failed
    assert len(steps) <= 3
    np.testing.assert_allclose(u, dm.solve(system).u[1:-1, 1:-1].ravel(), atol=1e-9)


class BrokenModel:
    """A model whose guess and whose only corrector are both rubbish."""

    def __init__(self, rubbish):
        self.rubbish = rubbish

    def prepare(self, system):
        return lambda residual, rows: self.rubbish(residual)

    def assist(self, system, rtol):
        return Assistance(
            self.rubbish(system.f), None, dm.Method(self, name="learned", max_steps=20)
        )


RUBBISH = [
    lambda r: r * np.nan,
    lambda r: r * 1e300,
    lambda r: -1e6 * r.flip(1),
    torch.zeros_like,
    torch.ones_like,
]


@pytest.mark.parametrize("rubbish", RUBBISH)
def test_a_broken_model_cannot_spoil_a_solve(rubbish):
    solution = dm.solve(DARCY.system(A, 1), model=BrokenModel(rubbish))
    assert solution.method.tolist() == ["learned+multigrid"] * 4
    np.testing.assert_allclose(solution.u, dm.solve(DARCY.system(A, 1)).u, atol=1e-9)


@pytest.mark.parametrize("update", ["guarded", "cg", "gmres"])
@pytest.mark.parametrize("rubbish", RUBBISH)
def test_a_harmful_corrector_only_wastes_its_steps(update, rubbish):
    method = dm.Method([dm.Multigrid(), BrokenModel(rubbish)], dm.Hints(2), update)
    assert dm.solve(DARCY.system(A, 1), method=method).steps.max() <= 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rtol": 0}, "rtol"),
        ({"rtol": np.nan}, "rtol"),
        ({"max_steps": 1.5}, "max_steps"),
        ({"method": "learned"}, "needs a model"),
        ({"method": "mg"}, "unknown method"),
        ({"guess": A[:3]}, "guess"),
        ({"model": "runs/darcy/model"}, "load"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(dm.InputError, match=message):
        dm.solve(DARCY.system(A, 1), **options)


@pytest.mark.parametrize(
    "system",
    [
        DARCY.system(1e-20 * A, 1e300),
        DARCY.system(1e30 * A, 1e-300),
        DARCY.system(A, 1, boundary=1.7e308),
    ],
)
def test_numbers_out_of_range_never_pass_for_converged(system):
    with pytest.warns(dm.ConvergenceWarning, match="change the units"):
        assert set(dm.solve(system).status) == {"overflow"}


def test_a_system_keeps_its_values_when_the_callers_arrays_change():
    c, f = A.copy(), A.copy()
    system = dm.ScreenedPoisson(dm.Grid(GRID.shape, "periodic")).system(c, f)
    c[:], f[:] = -1, np.nan
    np.testing.assert_allclose(dm.solve(system).u, 1, atol=1e-6)


def test_gmres_does_not_stall_near_a_resonance():
    waves = dm.Helmholtz(dm.Grid((25, 25, 25)), 15)
    system = waves.system(**waves.draw(26, 1002)).select(slice(25, 26))
    assert dm.solve(system).steps.max() <= 30

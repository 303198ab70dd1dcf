from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distmono as dm
from distmono.backends import Host
from distmono.core.threads import threads
from distmono.solvers import batch, offers
from distmono.solvers.correctors.fill import fill
from distmono.solvers.greedy import STRANGER, Experience, GreedyRouter
from distmono.solvers.offers import Offer

ITERATION, FACTORS = Offer(offers.AMG, 10, 1, 1), Offer(offers.DIRECT, 16, 1, 16)
ISLANDS = np.where(np.random.default_rng(0).random((40, 65, 65)) > 0.5, 1e4, 1)
DARCY = dm.Darcy(dm.Grid((65, 65)), mean="harmonic")


def first(router, digits):
    return router.first(STRANGER, np.arange(len(digits)), np.array(digits, float)).tolist()


def test_set_up_counts_against_the_digits_still_to_gain():
    router = GreedyRouter([ITERATION, FACTORS], 8, None)
    assert first(router, [1, 6.5, 7.5]) == [0, 0, 1]
    assert router.patience(STRANGER, 0, np.zeros(2, bool)) == 17
    assert router.patience(STRANGER, 0, np.ones(2, bool)) == np.inf


@pytest.mark.parametrize(
    ("steps", "finished", "choice"), [(3, True, 0), (9, True, 1), (4, False, 1)]
)
def test_what_earlier_blocks_did_changes_the_choice(steps, finished, choice):
    router = GreedyRouter([ITERATION, FACTORS], 6, None)
    router.learn([Experience("amg", np.full(8, steps), np.full(8, 6.0), np.full(8, finished))])
    assert first(router, [6]) == [choice]


def test_later_samples_are_spared_a_method_that_failed_the_first(monkeypatch):
    monkeypatch.setattr(offers, "roughness", lambda matrix: 0)
    solution = dm.solve(DARCY.system(ISLANDS, 1), history=True)
    assert solution.method.tolist() == ["multigrid+factors"] * 8 + ["factors"] * 32
    assert set(solution.choices[0]) - {-1} == {0, 1}
    assert set(solution.choices[8]) - {-1} == {0}


@pytest.mark.parametrize("count", [1, 8])
def test_a_batch_too_small_to_learn_from_is_judged_by_its_medium(count):
    layers = np.broadcast_to(ISLANDS[:count, :1], (count, 65, 65))
    assert "multigrid" not in "".join(dm.solve(DARCY.system(ISLANDS[:count], 1)).method)
    assert set(dm.solve(DARCY.system(layers, 1), rtol=1e-6).method) == {"multigrid"}


def test_a_solver_that_is_used_again_moves_to_factors():
    matrix = dm.Poisson(dm.Grid((20, 20, 20))).system(1).matrix.to_scipy()
    solver, loads = dm.Solver(dm.System(matrix, np.ones(18**3))), np.eye(70, 18**3)
    found = [solver.solve(load) for load in loads]
    assert (found[0].method[0], found[-1].method[0]) == ("aggregation", "factors")
    assert np.linalg.norm(matrix @ found[-1].u - loads[-1]) < 1e-12


def test_new_values_on_a_solvers_pattern_are_not_analysed_again(monkeypatch):
    matrix, f = DARCY.system(ISLANDS[0], 1).matrix.to_scipy()[:900, :900], np.ones(900)
    monkeypatch.setattr(Host, "analyse", Mock(wraps=Host.analyse))
    solver = dm.Solver(dm.System(matrix, f))
    first, second = solver.solve(), solver.solve(matrix=2 * matrix)
    np.testing.assert_allclose(2 * second.u, first.u)
    assert Host.analyse.call_count == 1


@pytest.mark.filterwarnings("ignore::distmono.ConvergenceWarning")
@pytest.mark.parametrize("method", ["auto", "aggregation"])
@given(
    rtol=st.sampled_from([1e-3, 1e-8, 1e-15]),
    datum=st.sampled_from([0, 1, 1e6]),
    scale=st.sampled_from([0, 1e-170, 1, 1e170]),
    contrast=st.sampled_from([1, 1e5, 1e12]),
)
def test_the_first_try_changes_no_outcome(method, rtol, datum, scale, contrast):
    a = np.where(ISLANDS[0, :9, :9] > 1, contrast, 1)
    on_a_grid = dm.Darcy(dm.Grid((9, 9))).system(a, scale, boundary=scale * datum)
    assembled = dm.System(on_a_grid.matrix.to_scipy(), on_a_grid.f.numpy().ravel())
    for system in (on_a_grid, assembled):
        quick = dm.solve(system, rtol=rtol, method=method)
        with patch.object(batch, "SMALL", 0):
            general = dm.solve(system, rtol=rtol, method=method)
        for name in ("u", "status", "steps", "method"):
            np.testing.assert_array_equal(getattr(quick, name), getattr(general, name))
        np.testing.assert_allclose(quick.residual, general.residual, rtol=1e-12)


def test_a_solvers_later_loads_go_straight_to_its_factors(monkeypatch):
    matrix = DARCY.system(2 + ISLANDS[0] / 1e4, 1).matrix.to_scipy()[:900, :900]
    solver, f = dm.Solver(dm.System(matrix, np.ones(900))), np.cos(np.arange(900.0))
    first, datum = solver.solve(f), matrix @ np.full(900, 1e6) + f
    assert solver.solve(1j * f).u == pytest.approx(1j * first.u)
    assert solver.solve(datum).u - 1e6 == pytest.approx(first.u, abs=1e-7)
    with monkeypatch.context() as patched:
        patched.setattr(batch.Batch, "solve", None)
        later = solver.solve(f)
    for name in ("u", "status", "residual", "steps", "method"):
        np.testing.assert_array_equal(getattr(later, name), getattr(first, name), strict=True)
    later.u[:] = 0
    assert later.error == first.error


def test_a_usual_solve_ends_at_the_first_try(monkeypatch):
    monkeypatch.setattr(batch, "Attempts", None)
    system = DARCY.system(2 + ISLANDS[0] / 1e4, 1)
    assert dm.solve(system).converged.all()
    assert dm.solve(dm.System(system.matrix.to_scipy(), np.ones(63**2))).converged.all()


def test_a_short_stagnation_does_not_lose_a_sample_to_a_dearer_method():
    problem = dm.Darcy(dm.Grid((129, 129)), (1, 1e4))
    solution = dm.solve(problem.system(**problem.draw(16, 3)))
    assert set(solution.method) == {"multigrid"}
    assert solution.converged.all()


@pytest.mark.parametrize("shape", [(129, 129), (19, 19, 19), (27, 27, 27), (60, 40, 10)])
def test_the_modelled_work_of_factors_is_near_its_count(shape):
    matrix = dm.Poisson(dm.Grid(shape)).system(f=1.0).matrix
    counted = Host.analyse(*matrix.compressed()[:2])
    assert fill(matrix) == pytest.approx((counted.entries, counted.operations), rel=0.5)


def test_any_number_of_threads_gives_the_same_bits():
    a = np.where(np.arange(40)[:, None, None] % 5 == 3, ISLANDS, DARCY.draw(40, 0)["a"].numpy())
    found = []
    for count in (1, 2, 3):
        with threads(count):
            found.append(dm.solve(DARCY.system(torch.from_numpy(a), 1)))
    assert len(set(found[0].method)) > 1
    assert all(torch.equal(one.u, found[0].u) for one in found)

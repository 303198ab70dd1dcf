import numpy as np
import pytest
import torch

import distmono as dm
from distmono.backends import Host
from distmono.core.threads import threads
from distmono.solvers import offers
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


def test_later_samples_are_spared_a_method_that_failed_the_first():
    solution = dm.solve(DARCY.system(ISLANDS, 1), history=True)
    assert solution.method.tolist() == ["multigrid+factors"] * 8 + ["factors"] * 32
    assert set(solution.choices[0]) - {-1} == {0, 1}
    assert set(solution.choices[8]) - {-1} == {0}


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

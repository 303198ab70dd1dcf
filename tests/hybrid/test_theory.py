"""The paper's sections 4 and 5, where their assumptions hold."""

import itertools
import math

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given
from hypothesis import strategies as st

import distmono as dm
from distmono.networks.routing_loss import normalised, routing_loss, surrogate_loss
from distmono.solvers import State
from distmono.solvers.routers import costs, error

seeds, sizes = st.integers(0, 10**6), st.integers(2, 6)


def minimiser(mean_loss, size):
    def value_and_slope(scores):
        scores = torch.tensor(scores, requires_grad=True)
        value = mean_loss(scores)
        return value.item(), torch.autograd.grad(value, scores)[0].numpy()

    return scipy.optimize.minimize(value_and_slope, np.zeros(size), jac=True, tol=1e-10).x


@given(seeds, sizes)
def test_the_surrogate_is_equation_10(seed, size):
    scores, cost = np.random.default_rng(seed).uniform(0, 3, (2, size))
    chances = np.exp(scores) / np.exp(scores).sum()
    written = -sum(cost[k] * np.log(chances[j]) for j, k in itertools.permutations(range(size), 2))
    assert surrogate_loss(torch.tensor(scores), torch.tensor(cost)) == pytest.approx(written)


@given(seeds, sizes)
def test_the_surrogate_bounds_the_routing_loss(seed, size):
    rng = np.random.default_rng(seed)
    scores = torch.tensor(rng.normal(size=(200, size)) * 10 ** rng.uniform(-3, 1, (200, 1)))
    cost = torch.tensor(10 ** rng.uniform(-8, 2, (200, size)))
    assert (math.log(2) * routing_loss(scores, cost) <= surrogate_loss(scores, cost)).all()


@given(seeds, sizes)
def test_the_minimiser_picks_the_least_expected_cost(seed, size):
    """Theorem 5.1: states that the router cannot tell apart share one set of scores."""
    cost = torch.tensor(np.random.default_rng(seed).uniform(0.1, 1, (5, size)))
    scores = minimiser(lambda scores: surrogate_loss(scores, cost).mean(), size)
    assert scores.argmax() == cost.mean(0).argmin()


@given(seeds, sizes, st.integers(-20, 5))
def test_normalised_costs_keep_the_greedy_choice_and_do_not_fade(seed, size, power):
    cost = torch.tensor(np.random.default_rng(seed).uniform(0.99, 1, size))
    before = torch.tensor(1.0, dtype=torch.float64)
    shrunk = normalised(10.0**power * cost, 10.0**power * before)
    torch.testing.assert_close(shrunk, normalised(cost, before))
    assert minimiser(lambda scores: surrogate_loss(scores, shrunk), size).argmax() == cost.argmin()


class Case:
    """Weighted Jacobi on Dirichlet Poisson: symmetric, invertible contractions that commute."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.weights, n = rng.uniform(0.05, 1, 3), int(rng.integers(2, 6))
        matrix = 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)
        self.maps = [np.eye(n) - weight / 2 * matrix for weight in self.weights]
        self.solution = rng.normal(size=n)
        self.system = dm.System(matrix, matrix @ self.solution)

    def h(self, sequence):
        left = self.solution
        for choice in sequence:
            left = self.maps[choice] @ left
        return left @ left

    def follow(self, steps, worst=False):
        solution = torch.tensor(self.solution)[None]
        state = State(self.system, [dm.Jacobi(w).prepare(self.system) for w in self.weights])
        oracle, sequence = dm.Oracle(solution).start(self.system), ()
        for _ in range(steps):
            state.step(costs(state, error(state, solution)).argmax(1) if worst else oracle(state))
            sequence += (int(state.choice),)
        return sequence

    def bound(self, steps):
        """The optimum, the bound at the least ratio that (7) allows, that ratio, and 4.2's."""
        h = self.h
        best = min(itertools.product(range(3), repeat=steps), key=h)
        starts = (s for n in range(steps + 1) for s in itertools.product(range(3), repeat=n))
        least = max(
            1, *((h(s) - h(s + best)) / sum(h(s) - h((*s, j)) for j in best) for s in starts)
        )
        rates = sum(np.linalg.norm(self.maps[j], 2) ** 2 for j in best)
        phi = (1 - 1 / (least * steps)) ** steps
        return h(best), (1 - phi) * h(best) + phi * h(()), least, max(4 / (steps - rates), 1)


@given(seeds, st.integers(2, 4))
def test_greedy_is_within_theorem_4_1_of_exhaustive_search(seed, steps):
    case = Case(seed)
    optimum, bound, least_ratio, proposed_ratio = case.bound(steps)
    assert optimum * (1 - 1e-9) <= case.h(case.follow(steps)) <= bound
    assert least_ratio <= proposed_ratio


def test_that_bound_is_one_that_a_bad_router_breaks():
    cases = [Case(seed) for seed in range(20)]
    assert any(case.h(case.follow(3, worst=True)) > case.bound(3)[1] for case in cases)


@given(seeds, st.lists(st.integers(0, 2), max_size=4), st.lists(st.integers(0, 2), max_size=4))
def test_shared_eigenvectors_make_the_error_supermodular(seed, start, more):
    """Proposition 4.3, and the postfix monotonicity that Theorem 4.1 needs."""
    h = Case(seed).h
    for j in range(3):
        assert h(start) - h([*start, j]) >= h(start + more) - h([*start, *more, j]) - 1e-12
    assert h(more + start) <= h(start) + 1e-12

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distmono as dm
from distmono.solvers import State, blocks

ENSEMBLE = [dm.Jacobi(0.6), dm.Jacobi(1), dm.GaussSeidel(), dm.SOR(1.7)]


def batch(seed):
    """Systems, their dense matrices and their solutions."""
    rng = np.random.default_rng(seed)
    system = dm.Darcy(dm.Grid(12)).system(a=rng.uniform(1, 5, (4, 12)), f=rng.normal(size=(4, 12)))
    dense = np.stack([system.matrix.to_scipy(i).toarray() for i in range(4)])
    return system, dense, torch.linalg.solve(torch.tensor(dense), system.f)


def choices(router, steps):
    system = batch(0)[0]
    state = State(system, [one.prepare(system) for one in ENSEMBLE])
    choose, made = router.start(system), []
    for _ in range(steps):
        state.step(choose(state))
        made.append(int(state.choice[0]))
    return made


def test_schedules():
    assert choices(dm.Constant(2), 3) == [2, 2, 2]
    assert choices(dm.Once(), 4) == [3, 0, 0, 0]
    assert choices(dm.Hints(3, classical=2, network=1), 7) == [2, 2, 1, 2, 2, 1, 2]
    assert np.flatnonzero(choices(dm.Hints(), 50)).tolist() == [24, 49]


def test_a_choice_outside_the_ensemble_is_refused():
    with pytest.raises(dm.InputError, match="the ensemble has 4"):
        choices(dm.Constant(4), 1)
    with pytest.raises(dm.InputError, match="period"):
        dm.Hints(0)


@given(st.integers(0, 10**6), st.sampled_from(["plain", "guarded"]), st.booleans())
def test_greedy_routers_take_the_best_step_in_their_norm(seed, update, energy):
    system, dense, solution = batch(seed)
    ensemble = [one.prepare(system) for one in ENSEMBLE]
    choose = (dm.Energy() if energy else dm.Oracle(solution)).start(system)
    metric = dense if energy else np.broadcast_to(np.eye(10), dense.shape)

    def size(state):
        error = (solution - state.u).numpy()
        return np.einsum("si,sij,sj->s", error, metric, error)

    state = State(system, ensemble, update)
    for _ in range(4):
        others = [State(system, ensemble, update, state.u) for _ in ENSEMBLE]
        for choice, other in enumerate(others):
            other.step(choice)
        state.step(choose(state))
        np.testing.assert_allclose(size(state), np.min([size(o) for o in others], 0), rtol=1e-9)


def test_the_oracle_follows_its_samples_into_blocks(monkeypatch):
    system, _, solution = batch(1)
    method = dm.Method(ENSEMBLE, dm.Oracle(solution), "plain")
    whole = dm.solve(system, method=method, history=True)
    monkeypatch.setattr(blocks, "split", lambda *_: [slice(0, 3), slice(3, 4)])
    parts = dm.solve(system, method=method, history=True)
    np.testing.assert_array_equal(parts.choices, whole.choices)
    with pytest.raises(dm.InputError, match="the oracle knows"):
        dm.Oracle(solution[:2]).start(system)


def test_a_users_corrector_joins_an_ensemble():
    @dataclass(frozen=True)
    class Backwards:
        def prepare(self, system):
            return lambda residual, rows: -residual

    system, _, solution = batch(2)
    method = dm.Method([Backwards(), dm.SOR(1.5)], dm.Energy(), "plain")
    found = dm.solve(system, method=method, history=True)
    np.testing.assert_allclose(found.u[:, 1:-1], solution, atol=1e-8)
    assert not (found.choices == 0).any()

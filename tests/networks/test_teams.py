"""Fits shared by a team, and fits that resume. tests/runtime runs a team on Ray."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import train
from distmono.networks import Schedule, checkpoints, optimise
from distmono.networks.optimiser import Optimiser
from distmono.work import team
from distmono.work.local_runner import LocalRunner
from distmono.work.runner import StagedFit, team_sizes


@pytest.mark.parametrize(("size", "emphasis"), [(2, 0), (3, 1), (9, 0.5)])
def test_a_team_takes_the_steps_of_one_worker(size, emphasis):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(45, 4, generator=generator, dtype=torch.float64)
    networks = [torch.nn.Linear(4, 4).double() for _ in range(size)]
    alone = torch.nn.Linear(4, 4).double()
    alone.load_state_dict(networks[0].state_dict())
    offers, everyone, seen = [None] * size, threading.Barrier(size, timeout=30), []

    def loss(network, x):
        seen.append(len(x) * network.training)
        return (network(x) - x.tanh()).norm(dim=1)

    def fit(network):
        return optimise(network, loss, [x[:40]], [x[40:]], Schedule(20, 8, 0.1, emphasis=emphasis))

    def member(rank):
        def add(values):
            offers[rank] = values.clone()
            everyone.wait()
            values.copy_(sum(offers))
            everyone.wait()

        with team.using(team.Team(rank, size, add)):
            return fit(networks[rank])

    with ThreadPoolExecutor(size) as pool:
        scores = list(pool.map(member, range(size)))
    assert sum(seen) == 20 * 8 * (size if size > 8 else 1)
    np.testing.assert_allclose(scores, fit(alone), rtol=1e-9)
    for network in networks:
        torch.testing.assert_close(network.weight, alone.weight)


@given(st.lists(st.tuples(st.floats(1, 100), st.integers(1, 16)), min_size=1), st.integers(0, 64))
def test_spare_workers_join_the_fits_that_would_end_last(plans, spare):
    fits = [StagedFit("", print, cost, batch=(samples, 2**20)) for cost, samples in plans]
    sizes, most = team_sizes(fits, len(fits) + spare, 1), [samples for _, samples in plans]
    assert sum(sizes) == min(len(fits) + spare, sum(most))
    assert all(1 <= size <= limit for size, limit in zip(sizes, most, strict=True))
    longest = max(
        (f.cost / n for f, n in zip(fits, sizes, strict=True) if n < f.batch[0]), default=0
    )
    assert all(f.cost / (n - 1) >= longest for f, n in zip(fits, sizes, strict=True) if n > 1)
    assert team_sizes(fits, 99, 0.5) == team_sizes(fits, 99, 0) == [1] * len(fits)


@pytest.mark.parametrize(
    "settings",
    [
        {"expert": "coefficient", "leaves": 2, "min_samples": 20},
        {"expert": "fno", "leaves": 1, "symmetries": ["mirror"], "augment": True},
    ],
)
def test_an_interrupted_fit_resumes_with_the_same_bits(settings, tmp_path, monkeypatch):
    x = np.random.default_rng(0).normal(size=(80, 8))
    chosen, steps, step = MixtureSettings.of(steps=100, **settings), [], Optimiser.step

    def counted(*arguments):
        steps.append(None)
        if len(steps) == stop:
            raise KeyboardInterrupt
        step(*arguments)

    def fitted(folder):
        steps.clear()
        mono = train({"x": x, "y": np.tanh(x)}, chosen, LocalRunner(), str(tmp_path / folder))
        return dict(mono.contents()), len(steps)

    monkeypatch.setattr(Optimiser, "step", counted)
    stop = None
    whole, needed = fitted("whole")
    stop = 12
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            fitted("stopped")
    stop = None
    assert fitted("stopped") == (whole, needed - 11)
    assert not list(tmp_path.glob("stopped/*/checkpoints/*"))

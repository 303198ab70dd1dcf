"""Samples that belong together, such as the steps of a trajectory, are held out together."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import distmono as dm
from distmono.cli import main
from distmono.mixture.training.pairs import open_pairs
from distmono.mixture.training.roles import CALIBRATION, TRAINING, VALIDATION, Grouping
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.survey import survey
from distmono.pipelines.prediction import evaluate
from distmono.trees import bounds
from distmono.work.local_runner import LocalRunner

QUICK = {"expert": "coefficient", "options": {"width": 32}, "steps": 200, "leaves": 1}
STEPS = 20


def trajectories(count, seed=0):
    """Waves that drift and decay, (count, STEPS + 2, 32)."""
    k, times = np.arange(17), np.linspace(0, 0.3, STEPS + 2)[:, None]
    start = np.random.default_rng(seed).normal(size=(count, 1, 17, 2)) @ [1, 1j] * (k < 8) / (2 + k)
    return np.fft.irfft(start * np.exp(-(0.5j * k + 0.02 * k**2) * times))


def steps(count, seed=0):
    u = trajectories(count, seed)
    return {"x": u[:, :STEPS].reshape(-1, 32), "y": u[:, 1:-1].reshape(-1, 32)}


def grouping(data, **settings):
    chosen = MixtureSettings(memory_mb=0.5, **settings)  # so that there are many blocks
    with open_pairs(data, chosen.x, chosen.y) as pairs:
        return survey(pairs, chosen, None, None).grouping


def layouts():
    u, runs = trajectories(40), np.arange(40 * STEPS) // STEPS
    first, second, third = (u[:, n : n + STEPS].reshape(-1, 32) for n in range(3))
    order = np.random.default_rng(0).permutation(len(runs))
    p, times = np.random.default_rng(0).random((40, 6))[runs], np.arange(len(runs)) % STEPS
    yield pytest.param({"x": first, "y": second}, runs, id="next step")
    yield pytest.param({"x": first[order], "y": second[order]}, runs[order], id="shuffled")
    yield pytest.param({"x": first, "y": second - first}, runs, id="increment")
    yield pytest.param({"x": np.stack([first, second], 1), "y": third}, runs, id="window")
    yield pytest.param({"x": np.c_[p, times], "y": first}, runs, id="parameters and time")


@pytest.mark.parametrize(("data", "runs"), list(layouts()))
def test_runs_are_found_in_the_data(data, runs):
    found = grouping(data)
    assert all(len(found.role[runs == run].unique()) == 1 for run in range(40))
    assert 36 <= len(found.group.unique()) <= 40
    assert set(found.role.tolist()) == {TRAINING, VALIDATION}


def independent_sets():
    rng, x = np.random.default_rng(0), trajectories(600)[:, 0]
    lattice = np.indices((25, 25)).reshape(2, -1).T / 24
    yield pytest.param(x, x**2, id="random")
    yield pytest.param(x, x, id="identity")
    yield pytest.param(x * np.logspace(-3, 3, 600)[:, None], x, id="sorted by amplitude")
    yield pytest.param(np.linspace(0, 1, 600), x, id="sweep")
    yield pytest.param(lattice, lattice**2, id="lattice")
    yield pytest.param(*rng.integers(0, 5, (2, 600, 2)), id="few values")


@pytest.mark.parametrize(("x", "y"), list(independent_sets()))
def test_independent_samples_form_no_runs(x, y):
    assert grouping({"x": x, "y": y}) is None


def test_errors_and_bounds_describe_new_trajectories():
    data, new = steps(100), steps(150, seed=1)
    model = dm.fit(data, **QUICK)
    result = evaluate(model, new)
    assert 0.6 < model.info()["held_out_error"] / result["mean_error"] < 1.6
    assert result["coverage"] > 0.85
    assert result["unfamiliar"] < 0.1 * result["samples"]
    assert evaluate(dm.retrain(model, 0, data, steps=200), new)["coverage"] > 0.85

    few = dm.fit(steps(12), **QUICK).info()
    assert not few["error_bounds"]
    blind = dm.fit(steps(12) | {"own": np.arange(12 * STEPS)}, groups="own", **QUICK).info()
    assert few["held_out_error"] > 3 * blind["held_out_error"]


@pytest.mark.parametrize("label", [lambda n: n * 0.5, lambda n: f"run {n}", lambda n: [n % 7, n]])
def test_samples_with_one_label_share_a_role(label):
    x, runs = trajectories(700)[:, 0], np.arange(700) % 70
    found = grouping({"x": x, "y": x, "run": [label(n) for n in runs]}, groups="run")
    assert (found.role.view(10, 70) == found.role[:70]).all()
    assert [int((found.role[:70] == role).sum()) for role in (VALIDATION, CALIBRATION)] == [5, 9]


def test_of_too_few_groups_only_the_last_samples_are_held_out():
    found = Grouping.of(torch.arange(96) % 3, 0, torch.zeros(96, dtype=torch.bool))
    assert found.role.tolist() == [TRAINING] * 90 + [VALIDATION] * 6


def test_a_group_with_a_picked_sample_is_not_held_out():
    group = torch.arange(200) // 2
    found = Grouping.of(group, 0, torch.arange(200) % 4 == 0)
    assert (found.role[group % 2 == 0] == TRAINING).all()
    assert (found.role != TRAINING).any()


@pytest.mark.parametrize(
    ("labels", "message"), [(np.ones(3), "one label"), ([1, 2, np.nan, 3], "missing values")]
)
def test_bad_labels_are_named(labels, message):
    with pytest.raises(dm.InputError, match=message):
        dm.fit({"x": np.eye(4, 8), "y": np.eye(4, 8), "run": labels}, groups="run")


@pytest.mark.parametrize("within", [0, 1, 10])
def test_a_bound_from_few_large_groups_covers_new_groups(within):
    generator, covered = torch.Generator().manual_seed(0), []

    def draw(groups):
        errors = torch.randn(groups, generator=generator).exp().repeat_interleave(30)
        errors = errors * (within * torch.randn(len(errors), generator=generator) / 2).exp()
        return bounds.Errors(errors, torch.zeros(len(errors), 1), torch.arange(len(errors)) // 30)

    for _ in range(200):
        covered.append(draw(50).errors.log() <= bounds.level_alone([0.0], draw(9)))
    assert float(torch.cat(covered).float().mean()) == pytest.approx(0.9, abs=0.02)
    assert bounds.level_alone([0.0], draw(8)) is None


def test_the_command_takes_groups(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distmono.cli.options.connect", lambda *_: nullcontext(LocalRunner()))
    np.savez("data.npz", **steps(10), run=np.arange(10 * STEPS) // 40)
    with pytest.raises(SystemExit, match="0"):
        main(["train", "data.npz", "--out", "m", "--groups", "run", "--set", "steps=1"])
    assert "Groups labelled by run: 5." in " ".join(dm.load("m").info()["assumed"])

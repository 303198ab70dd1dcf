import time

import numpy as np
import pytest
import torch

import distmono as dm
from distmono.pipelines.prediction import evaluate
from distmono.trees import Envelopes
from distmono.work import progress

SMALL = {"expert": "coefficient", "options": {"width": 24}, "steps": 300}


def pairs(count, seed, low=0, high=1):
    x = np.random.default_rng(seed).uniform([low, 0], [high, 1], (count, 2))
    return {"x": x, "y": 2 + np.sin(4 * x[:, :1] + x[:, 1:] * np.linspace(0, 3, 20))}


def error(model, data):
    return evaluate(model, data)["mean_error"]


@pytest.mark.parametrize("settings", [SMALL, {"expert": "interpolant"}])
def test_a_model_learns_new_inputs_and_keeps_the_old(settings):
    model, more = dm.fit(pairs(250, 0), leaves=1, **settings), pairs(200, 1, 1, 1.5)
    old, new = pairs(200, 2), pairs(200, 3, 1, 1.5)
    further, afresh = dm.fit(more, start=model, steps=300), dm.retrain(model, 0, more, steps=300)
    assert error(further, new) < error(model, new) / 5
    assert error(further, old) < min(3 * error(model, old), error(afresh, old) / 10)
    assert model.assign(new["x"])[1].mean() > 0.7
    assert all(further.assign(data["x"])[1].mean() < 0.05 for data in (old, new))
    assert evaluate(further, new)["coverage"] > 0.7


def test_inputs_far_from_the_old_leave_those_familiar_and_a_poor_fit_is_reported():
    def bumps(count, seed, low, high):
        at = np.random.default_rng(seed).uniform(low, high, (count, 1))
        x = np.exp(-(((np.arange(64) - at) / 3) ** 2))
        return {"x": x, "y": x**2}

    model = dm.fit(bumps(400, 0, 10, 20), leaves=1, periodic=False, **SMALL)
    further = dm.fit(bumps(400, 1, 30, 55), start=model, steps=50)
    for low, high in [(10, 20), (30, 55)]:
        assert further.assign(bumps(200, 2, low, high)["x"])[1].mean() < 0.05
    assert "on the new samples" in further.info()["assumed"][-1]
    alike = dm.fit(bumps(400, 1, 10, 20), start=model, steps=50)
    assert alike.info()["assumed"] == model.info()["assumed"]


@pytest.mark.parametrize("seed", range(5))
def test_a_joined_envelope_encloses_both(seed):
    torch.manual_seed(seed)
    rows = torch.cat([seed * torch.randn(2, 6), torch.randn(2, 7).exp()], dim=1)
    directions = torch.nn.functional.normalize(torch.randn(20_000, 1, 6), dim=2)
    surfaces = (rows[:, :6] + rows[:, 6:12] * directions).flatten(0, 1)
    readings, leaf = torch.nn.functional.pad(surfaces, (0, 1)), torch.zeros(40_000).long()
    reach = Envelopes(Envelopes.joined(*rows)[None]).reach(readings, leaf)
    assert 0.95 < reach.max() < 1 + 1e-5


def test_a_few_more_samples_leave_no_bounds_and_the_tree_cannot_change():
    model = dm.fit(pairs(300, 0), leaves=1, **SMALL | {"steps": 5})
    assert model.info()["error_bounds"]
    assert not dm.fit(pairs(20, 1), start=model, steps=5).info()["error_bounds"]
    with pytest.raises(dm.InputError, match="cannot change leaves"):
        dm.fit(pairs(20, 1), start=model, leaves=2)


@pytest.mark.parametrize("expert", ["coefficient", "deeponet"])
def test_a_budget_ends_a_fit_that_would_take_hours(expert):
    start = time.monotonic()
    model = dm.fit(pairs(1000, 0), expert=expert, steps=10**6, seconds=2)
    assert time.monotonic() - start < 20
    assert model.info()["leaves"] == 1
    assert np.isfinite(model.info()["held_out_error"])


def test_an_ample_budget_stretches_the_fits():
    settings = SMALL | {"steps": 3, "leaves": 4}
    brief, ample = (dm.fit(pairs(1000, 0), **settings, seconds=s) for s in (None, 600))
    assert error(ample, pairs(100, 1)) < error(brief, pairs(100, 1)) / 2


def test_a_slow_fit_shows_the_time_left_and_a_quick_one_nothing(monkeypatch, capsys):
    dm.fit(pairs(50, 0), **SMALL | {"steps": 20})
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    dm.fit(pairs(50, 0), **SMALL | {"steps": 20})
    lines = capsys.readouterr().err.splitlines()
    assert lines[1].endswith("s left")
    assert lines[-1].startswith("Fitting experts: 100/100")

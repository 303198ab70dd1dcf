import json
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import distmono as dm
from distmono.cli import main
from distmono.files import Excerpt
from distmono.mixture.training.pairs import open_pairs
from distmono.mixture.training.steps import Stepping
from distmono.pipelines.prediction import evaluate, predict
from distmono.work.local_runner import LocalRunner

SETTINGS = {"trajectories": "u", "x": ["damping", "push"], "expert": "interpolant", "leaves": 1}


def pendulums(count, seed, steps=5):
    """Damped pendulums that are pushed at each step."""
    random = np.random.default_rng(seed)
    damping, push = random.uniform(0.1, 0.5, count), random.uniform(-1, 1, (count, steps))
    states = [random.uniform(-1, 1, (count, 2))]
    for force in push.T:
        angle, speed = states[-1].T
        speed = speed + 0.3 * (force - np.sin(2 * angle) - damping * speed)
        states.append(np.stack([angle + 0.3 * speed, speed], 1))
    return {"u": np.stack(states, 1), "damping": damping, "push": push}


def starts(runs):
    return runs | {"u": runs["u"][:, 0]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stepper")
    dm.fit(pendulums(400, 0), **SETTINGS, options={"centres": 200}).save(folder / "model")
    np.savez(folder / "runs.npz", **pendulums(300, 1))
    np.savez(folder / "starts.npz", **starts(pendulums(300, 1)))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return dm.load(folder / "model")


@pytest.mark.parametrize("rows", [slice(None), slice(3, 4), slice(4, 11), slice(10, 99)])
def test_every_step_is_a_pair_with_its_runs_parameters_and_its_own_forcing(rows):
    runs = pendulums(3, 0)
    wanted = {
        "u": runs["u"][:, :-1].reshape(-1, 2),
        "next u": runs["u"][:, 1:].reshape(-1, 2),
        "damping": runs["damping"].repeat(5),
        "push": runs["push"].ravel(),
    }
    with open_pairs(runs, ["damping", "push"], None, stepping=Stepping("u")) as pairs:
        for key, values in wanted.items():
            assert pairs.arrays.shapes[key] == values.shape
            np.testing.assert_array_equal(pairs.arrays.read(key, rows), values[rows])


def test_a_roll_out_follows_new_runs_and_is_differentiable(model):
    runs = pendulums(20, 2)
    np.testing.assert_allclose(model.roll_out(starts(runs), 5), runs["u"][:, 1:], atol=5e-3)
    push = torch.tensor(runs["push"], requires_grad=True)
    model.roll_out(starts(runs) | {"push": push}, 3)[:, -1, 1].sum().backward()
    np.testing.assert_allclose(push.grad[:, 2:], [[0.3, 0, 0]] * 20, atol=5e-3)


def test_bounds_cover_new_runs_and_end_with_the_training_runs(model):
    found = evaluate(model, pendulums(300, 1))
    assert 0.8 < found["coverage"] < 0.98
    assert all(0.75 < row["coverage"] < 0.999 for row in found["by_step"])
    error = model.answer(starts(pendulums(50, 3, steps=7)), steps=7).error
    assert np.isfinite(error[:, :5]).mean() > 0.8
    assert np.isinf(error[:, 5:]).all()


def test_forcing_beyond_its_range_voids_the_bounds_from_that_step_on(model):
    x = {"u": [[0.1, 0.0]], "damping": [0.3], "push": [[0, 0, 5, 0]]}
    answer = model.answer(x, steps=4)
    assert answer.unfamiliar.all()
    assert np.isfinite(answer.error).tolist() == [[True, True, False, False]]


def test_a_run_that_diverges_spoils_no_other():
    u = np.random.default_rng(0).normal(size=(30, 1, 9)) * 3.0 ** np.arange(3)[:, None]
    dm.register_expert("scaling", lambda source, target: Scaling())
    model = dm.fit({"u": u}, trajectories="u", expert="scaling", steps=1, leaves=1)
    found = model.roll_out(u[:2, 0] * [[1], [1e5]], 6)
    assert np.isfinite(found[0]).all()
    assert np.isnan(found[1, -1]).all()


class Scaling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.factor * x


def test_the_commands_roll_out_and_evaluate(folder, model, monkeypatch, capsys):
    def run(line):
        with pytest.raises(SystemExit, match="0"):
            main(line.split())
        return capsys.readouterr().out

    monkeypatch.chdir(folder)
    runs = pendulums(300, 1)
    run("predict model starts.npz --steps 4 --out rolled.npz")
    rolled = np.load("rolled.npz")
    np.testing.assert_array_equal(rolled["y"], model.roll_out(starts(runs), 4))
    assert rolled["error"].shape == (300, 4)
    assert "Roll-outs" in run("evaluate model runs.npz")
    rows = json.loads(run("evaluate model runs.npz --json"))["by_step"]
    gaps = np.linalg.norm(rolled["y"] - runs["u"][:, 1:5], axis=2)
    wanted = (gaps / np.linalg.norm(runs["u"][:, 1:5], axis=2)).mean(0)
    np.testing.assert_allclose([row["mean_error"] for row in rows[:4]], wanted, rtol=1e-2)


@pytest.mark.parametrize("others", [[], ["c"], ["c", "f"]])
def test_a_file_of_runs_is_rolled_out_from_any_of_its_times(others, tmp_path):
    random = np.random.default_rng(0)
    u, f = random.normal(size=(30, 9, 1)), random.normal(size=(30, 8, 1))
    wave = np.sin(np.arange(48) * np.pi / 24)
    runs = {"u": u * wave, "c": random.random(30), "f": f * wave}
    runs = {key: runs[key] for key in ("u", *others)}
    model = dm.fit(runs, **SETTINGS | {"x": others or None})
    model.save(tmp_path / "model")
    np.savez(tmp_path / "runs.npz", **runs)

    def predicted(steps, **options):
        source, out = Excerpt(str(tmp_path / "runs.npz"), **options), tmp_path / "out.npz"
        predict(str(tmp_path / "model"), source, str(out), LocalRunner(), print, steps=steps)
        return np.load(out)["y"]

    later = {key: values[:, 3:] if values.ndim > 1 else values for key, values in runs.items()}
    wanted = model.roll_out(starts(later), 2)
    np.testing.assert_array_equal(predicted(2, time=3), wanted)
    np.testing.assert_array_equal(predicted(None, time=-6), wanted[:, 0])
    np.testing.assert_allclose(predicted(2, time=3, stride=2), wanted[..., ::2], atol=1e-2)


def test_the_command_trains_a_stepper_in_time_and_then_further(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distmono.cli.options.connect", lambda *_: nullcontext(LocalRunner()))
    for name, seed in (("old", 0), ("new", 1)):
        np.savez(f"{name}.npz", **pendulums(20, seed))
    for line in (
        "train old.npz --trajectories u --x damping --x push --seconds 5 --out first",
        "train new.npz --start first --out second",
    ):
        with pytest.raises(SystemExit, match="0"):
            main(line.split())
    first, second = (evaluate(dm.load(name), pendulums(50, 2)) for name in ("first", "second"))
    assert second["mean_error"] < first["mean_error"] < 0.02


def test_a_stepper_is_fitted_further(model):
    further, runs = dm.fit(pendulums(70, 4), start=model), pendulums(20, 2)
    np.testing.assert_allclose(further.roll_out(starts(runs), 5), runs["u"][:, 1:], atol=1e-2)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"u": np.ones((8, 1, 2))}, {}, "two times or more"),
        ({"damping": np.ones(7)}, {}, "counts the 8 trajectories"),
        ({}, {"y": "push"}, "leave y out"),
        ({}, {"forcing": ["damping"]}, "an entry for each of the 5 steps"),
        ({}, {"forcing": ["wind"]}, "forcing lists"),
        ({"u": np.ones((8, 6, 5))}, {}, "could be time or space"),
    ],
)
def test_unfit_trajectories_are_refused(changes, settings, message):
    with pytest.raises(dm.InputError, match=message):
        dm.fit(pendulums(8, 0) | changes, **SETTINGS | settings)


def test_unfit_roll_outs_are_refused(model):
    x = starts(pendulums(3, 0))
    for steps, message in ((0, "positive whole"), (2.5, "positive whole"), (6, "6 times or more")):
        with pytest.raises(dm.InputError, match=message):
            model.roll_out(x, steps)
    plain = dm.fit({"x": x["u"], "y": x["u"]}, expert="interpolant")
    with pytest.raises(dm.InputError, match="fitted to trajectories"):
        plain.roll_out(x["u"], 2)


def test_the_manuals_example_runs():
    page, names = (Path(__file__).parents[2] / "docs/trajectories.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["later"].shape == (1, 8, 2)

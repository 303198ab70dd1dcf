import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import distmono as dm
from distmono import files
from distmono.mixture.training import trials, yardsticks
from distmono.mixture.training.roles import BORROWED, TRAINING, roles
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import prepare, train
from distmono.networks.blueprint import EXPERTS
from distmono.pipelines.prediction import evaluate
from distmono.work.local_runner import LocalRunner

QUICK = {"expert": "coefficient", "options": {"width": 16, "rank": 6}, "steps": 200, "leaves": 1}
FRONTS = QUICK | {"leaves": 4, "options": {"rank": 4, "output_rank": 4, "width": 8}}


def waves(count, points=16, seed=0):
    """Three random modes on a periodic axis."""
    t = 2 * np.pi * np.arange(points) / points
    return np.random.default_rng(seed).normal(size=(count, 3)) @ [np.sin(t), np.cos(t), t * 0 + 0.5]


def burgers(count, seed=0):
    return dm.Burgers(dm.Grid(32, "periodic")).sample(count, seed)


def error(model, x, y):
    return evaluate(model, {"x": x, "y": y})["mean_error"]


def contents(mono):
    return mono.describe(), dict(mono.contents())


def test_splitting_stays_where_it_helps_and_goes_where_it_does_not():
    data, test = burgers(1200), burgers(200, seed=1)
    mixture, single = (
        dm.fit(data, **FRONTS | {"leaves": leaves, "steps": 500}) for leaves in (4, 1)
    )
    assert mixture.info()["leaves"] == 4
    assert error(mixture, **test) < 0.8 * error(single, **test)

    x = waves(600)
    data = {"x": x, "y": x + np.random.default_rng(1).normal(size=x.shape)}
    mixture, single = (dm.fit(data, **QUICK | {"leaves": leaves}) for leaves in (4, 1))
    assert np.array_equal(mixture.predict(x), single.predict(x))


@pytest.mark.parametrize("unit", [1, 1e-24, 1e20])
def test_answers_are_in_physical_units(unit):
    x, new = waves(500), waves(50, seed=1)
    model = dm.fit({"x": unit * x, "y": unit * (x**2 + 2)}, **QUICK | {"steps": 500})
    assert abs(model.predict(unit * new) / unit - (new**2 + 2)).mean() < 0.1


@pytest.mark.parametrize(
    ("expert", "options"),
    [
        ("coefficient", {"basis": "fourier", "width": 16}),
        ("coefficient", {"basis": "polynomial", "width": 16}),
        ("finite-rank", {"rank": 4, "width": 6}),
        ("deeponet", {"width": 32, "rank": 8}),
        ("fno", {"width": 8, "depth": 1}),
        ("cycle", {"width": 8, "cycles": 1}),
    ],
)
def test_every_expert_learns_a_time_axis_and_predicts_on_a_finer_grid(expert, options):
    def pairs(x):
        return {"x": x, "y": np.linspace(1, 2, 6)[:, None] * x[:, None]}

    model = dm.fit(pairs(waves(300)), leaves=1, expert=expert, options=options, steps=400)
    fine = pairs(waves(20, points=40, seed=1))
    assert model.predict(fine["x"]).shape == (20, 6, 40)
    assert error(model, **fine) < 0.12


@pytest.mark.parametrize(("modes", "width"), [(3, 52), (40, 128)])
def test_trials_choose_a_larger_expert_only_where_it_is_needed(modes, width, monkeypatch):
    trial = trials._trial  # An interpolant would win on this linear map.
    monkeypatch.setattr(
        trials, "_trial", lambda one, *rest: 1 if one is trials.INTERPOLANT else trial(one, *rest)
    )
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, modes)) @ rng.normal(size=(modes, 48))
    info = dm.fit({"x": x, "y": x + 30}, parameters=["x", "y"], leaves=1, steps=150).info()
    assert info["expert"]["options"]["width"] == width
    assert "Errors in short trials" in info["assumed"][-1]


@pytest.mark.parametrize(
    ("errors", "width"), [([0.3, 0.25, 0.004], 16), ([0.3, 0.25, 0.02], 32), ([0.3, 0.1, 0.2], 128)]
)
def test_the_small_cycles_trial_decides_its_size(errors, width, monkeypatch, tmp_path):
    left = iter([1, *errors])  # The interpolant is tried first.
    monkeypatch.setattr(trials, "_trial", lambda *_: next(left))
    data, settings = {"x": waves(200), "y": waves(200) ** 2}, MixtureSettings(symmetries=[])
    assert prepare(data, settings, str(tmp_path)).fits[0].blueprint.options["width"] == width


@pytest.mark.parametrize("axis", [1, -1])
def test_channels_in_different_units_count_alike(axis):
    def pairs(seed):
        a, b = (waves(400, 6, seed + i)[:, :, None, None] * np.ones((5, 5)) for i in (0, 1))
        return np.stack([1e6 * a, b], axis), np.stack([1e-4 * b[..., 0], a[..., 0]], axis)

    (x, y), (new, truth) = pairs(0), pairs(5)
    gap = dm.fit({"x": x, "y": y}, **QUICK | {"steps": 400}).predict(new) - truth
    for channel in (0, 1):
        assert abs(gap.take(channel, axis)).mean() < 0.1 * abs(truth.take(channel, axis)).mean()


def test_masked_domains_ignore_what_lies_outside():
    def fields(n, seed):
        t = np.linspace(0, 1, n)
        inside = (t[:, None] < 0.53) | (t < 0.53)
        a, b = np.random.default_rng(seed).normal(size=(2, 200, 1, 1))
        return np.where(inside, 4 + a * t + b * t[:, None], np.nan), inside

    (x, inside), (fine, fine_inside) = fields(9, 0), fields(17, 1)
    model = dm.fit({"x": x, "y": 2 * x, "in": inside}, **QUICK, x_mask="in", y_mask="in")
    assert np.array_equal(model.predict(x), model.predict(np.nan_to_num(x, nan=7)))
    assert not model.predict(x)[:, ~inside].any()
    assert error(model, x, 2 * x) < 0.01
    kept = model.predict(fine)[0] != 0
    assert np.array_equal(kept, fine_inside)
    assert abs(model.predict(fine) - 2 * fine)[:, kept].mean() < 0.05
    with pytest.raises(dm.InputError, match="inside its mask"):
        model.predict(x * np.nan)


@pytest.mark.parametrize(("count", "distinct"), [(1, 1), (3, 3), (60, 1), (60, 2)])
def test_tiny_and_repeated_data(count, distinct):
    x = waves(distinct)[np.arange(count) % distinct]
    model = dm.fit({"x": x, "y": x + 9}, **QUICK | {"leaves": 8, "min_samples": 1})
    assert error(model, x, x + 9) < 0.15
    assert not model.assign(x)[1].any()


@dataclass(frozen=True)
class Counting(LocalRunner):
    ran: list = None
    dies_after: int = -1

    def train(self, label, fits):
        for fit in fits:
            if len(self.ran) == self.dies_after:
                raise KeyboardInterrupt
            self.ran.extend([fit.output] * (not files.exists(fit.output)))
            super().train(label, [fit])


@pytest.mark.parametrize("splits_help", [True, False])
def test_a_high_node_is_fitted_in_full_only_if_it_could_win(tmp_path, monkeypatch, splits_help):
    monkeypatch.setattr(yardsticks, "_MOST_LEAVES", 1)
    x = waves(800)
    y = x
    if splits_help:  # Four groups with unrelated outputs, which one expert of rank 1 cannot give.
        centres, outputs = np.random.default_rng(1).normal(size=(2, 4, 16))[:, np.arange(800) % 4]
        x, y = x + 100 * centres, outputs + 0.01 * x
    options = {"width": 16, "rank": 6, "output_rank": 1 if splits_help else 3}
    chosen = QUICK | {"options": options, "steps": 100, "symmetries": [], "min_samples": 20}
    runner, data = Counting(ran=[]), {"x": x, "y": y}
    mono = train(data, MixtureSettings(**chosen | {"leaves": 4}), runner, str(tmp_path))
    roots = ["yardsticks" in path for path in runner.ran if path.endswith("/0.safetensors")]
    assert (roots, len(mono.leaves)) == (([True], 4) if splits_help else ([True, False], 1))
    if not splits_help:
        assert mono.experts.read(0) == dm.fit(data, **chosen).mixture().experts.read(0)


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    data, settings = burgers(600), MixtureSettings(**FRONTS | {"steps": 60, "min_samples": 20})
    whole = train(data, settings, LocalRunner(), str(tmp_path / "whole"))
    with pytest.raises(KeyboardInterrupt):
        train(data, settings, Counting(ran=[], dies_after=2), str(tmp_path))
    second = Counting(ran=[])
    assert contents(train(data, settings, second, str(tmp_path))) == contents(whole)
    assert len(second.ran) == 3
    folder = prepare(data, settings, str(tmp_path)).folder
    data["y"][599, 5] += 1
    assert prepare(data, settings, str(tmp_path)).folder != folder


def test_shards_hold_each_sample_once_and_inner_nodes_are_thinned(tmp_path):
    data, path = burgers(800), str(tmp_path / "data.h5")
    files.write_arrays(path, data)
    candidates = prepare(path, MixtureSettings(**FRONTS, memory_mb=0.06), str(tmp_path))
    x = candidates.survey.source.encode([data["x"][:, None]])
    leaf, sizes = candidates.tree.assign(x), []
    for number, node in enumerate(candidates.tree.leaves):
        stored = candidates.fits[node].shard.load()
        borrowed = stored["role"] == BORROWED
        assert sorted(stored["x"][~borrowed].tolist()) == sorted(x[leaf == number].tolist())
        lenders = stored["number"][borrowed]
        assert len(lenders)
        assert (leaf[lenders] != number).all()
        assert (roles([data["x"][lenders]], 0) == TRAINING).all()
        sizes.append(len(borrowed))
    root = candidates.fits[0].shard.load()
    assert len(root["number"].unique()) == max(*sizes, 245) < 800


def test_tasks_that_read_the_data_make_the_same_shards_as_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr("distmono.mixture.training.shards._LEAVES_A_BLOCK", 1)
    x = waves(900)
    files.write_arrays(path := str(tmp_path / "pairs.h5"), {"x": x, "y": x**2})
    settings, stages = MixtureSettings.of(**FRONTS, memory_mb=0.05), []
    readers = LocalRunner(lambda label, done, total: stages.append((label, total)))
    alone = prepare(path, settings, str(tmp_path / "alone"))
    spread = prepare(path, settings, str(tmp_path / "spread"), readers=readers)
    (_, blocks), (_, spans) = dict(stages).items()
    assert blocks > spans > 1  # Several blocks make a part, so that files are not tiny.
    assert Path(alone.folder).name == Path(spread.folder).name
    for one, other in zip(alone.fits, spread.fits, strict=True):
        assert torch.equal(one.shard.load()["x"], other.shard.load()["x"])


def test_retraining_touches_one_leaf():
    data = burgers(1200)
    model = dm.fit(data, **FRONTS, centres="mlp")
    changed = dm.retrain(model, 2, {"x": data["x"], "y": -data["y"]}, steps=200)
    before, after = model.answer(data["x"]), changed.answer(data["x"])
    there = before.leaf == 2
    assert torch.equal(before.y[~there], after.y[~there])
    assert error(changed, data["x"][there], -data["y"][there]) < 0.4
    with pytest.raises(dm.InputError, match="cannot change leaves"):
        dm.retrain(model, 2, data, leaves=3)


@pytest.mark.parametrize("placement", ["ends", "near-end", "centres"])
def test_placement_is_read_from_where_the_output_vanishes(placement):
    t = dm.Grid(12, placement=placement).points(0).numpy()
    x = np.random.default_rng(0).normal(size=(20, 1, 1)) * (1 + t[:, None] + t)
    data = {"x": x, "y": x * np.outer(t - t**2, t - t**2)}
    info = dm.fit(data, steps=1).info()
    assert (info["inputs"][0]["placement"], info["inputs"][0]["periodic"]) == (
        placement,
        [False] * 2,
    )
    assert f"placement {placement}" in info["assumed"][0]
    assert dm.fit(data, steps=1, placement="centres").info()["inputs"][0]["placement"] == "centres"


def test_coordinates_in_the_file_set_the_extent():
    x = waves(20, 64)
    data = {"nu": x, "tensor": x[:, None], "x-coordinate": np.linspace(-1, 1, 129)[1::2]}
    side = dm.fit(data, steps=1).info()["output"]
    assert (side["extent"], side["placement"], side["shape"]) == ([2.0], "centres", [1, 64])


class Pointwise(nn.Module):
    def __init__(self, source, target, width=4):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(1, width, 1), nn.Conv1d(width, 1, 1))

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("kind", ["pointwise", "neuraloperator"])
def test_other_peoples_modules_are_experts(kind, tmp_path, monkeypatch):
    if kind == "neuraloperator":
        pytest.importorskip("neuralop")
    monkeypatch.setattr(EXPERTS, "added", dict(EXPERTS.added))
    dm.register_expert("pointwise", Pointwise)
    x, options = waves(200), {"width": 8} | ({} if kind == "pointwise" else {"depth": 1})
    model = dm.fit({"x": x, "y": 3 * x}, expert=kind, options=options, steps=300)
    model.save(tmp_path / "model")
    assert error(dm.load(tmp_path / "model"), x, 3 * x) == error(model, x, 3 * x) < 0.15


def test_real_darcy_files(real_data, monkeypatch):
    folder = real_data / "darcy"
    # The large cycle would take three times as long.
    monkeypatch.setattr(trials, "ENTRANTS", trials.ENTRANTS[:-1])
    model = dm.fit(folder / "darcy_train_16.pt", steps=160)
    assert model.info()["symmetries"] == ["mirror", "swap"]
    assert model.info()["expert"]["kind"] == "cycle"
    assert model.info()["inputs"][0]["placement"] == "near-end"
    for name in ("darcy_test_16.pt", "darcy_test_32.pt"):
        assert evaluate(model, str(folder / name))["mean_error"] < 0.14


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ({"p": waves(4), "q": waves(4)}, {}, "--x and --y"),
        ({"x": waves(4), "y": waves(5)}, {}, "same samples"),
        ({"x": waves(4), "y": waves(4) * np.nan}, {}, "y holds NaN"),
        ({"x": waves(4), "y": waves(4)}, {"parameters": ["p"]}, "parameters names p"),
        ({"x": waves(4), "y": waves(4)}, {"y": "u"}, "no array 'u'"),
        ({"x": waves(4), "y": waves(4)}, {"leafs": 2}, "unknown key leafs"),
        ({"x": waves(4), "y": waves(4), "m": waves(4) > 0}, {"x_mask": "m"}, "differs between"),
    ],
)
def test_bad_data_is_named(data, settings, message):
    with pytest.raises(dm.InputError, match=message):
        dm.fit(data, **settings)


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "mixture.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(EXPERTS, "added", dict(EXPERTS.added))
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert error(names["model"], **names["new"]) < 0.02
    assert names["x"].grad.abs().sum() > 0
    assert names["own"].info()["expert"]["kind"] == "pointwise"
    assert all(f"`{name}`" in page for name in MixtureSettings.model_fields)

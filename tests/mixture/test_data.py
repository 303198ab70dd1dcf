"""Parameters, scalars, meshes, several inputs, complex values, units and finer grids."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import distmono as dm
from distmono import files
from distmono.cli import main
from distmono.mixture.regridding import averaged
from distmono.work.local_runner import LocalRunner

QUICK = {"expert": "coefficient", "options": {"width": 24}, "steps": 250, "leaves": 1}
T = np.linspace(0, 1, 12)


def smooth(seed, count=500):
    return np.random.default_rng(seed).normal(size=(count, 2)) @ [np.cos(np.pi * T), T**2]


def uniform(seed, *shape):
    return np.random.default_rng(seed).uniform(1, 2, (500, *shape))


def fitted(inputs, y, **settings):
    """A model, and its error on unseen samples relative to the output's variation."""
    data = {key: values[:-50] for key, values in (inputs | {"y": y}).items()}
    model = dm.fit(data, x=list(inputs), y="y", **QUICK | settings)
    found = model.predict({key: values[-50:] for key, values in inputs.items()})
    assert found.shape == y[-50:].shape
    return model, np.linalg.norm(found - y[-50:]) / np.linalg.norm(y[-50:] - y.mean(0))


def test_parameters_in_any_units_are_recognised_and_keep_their_length():
    p = uniform(0, 6)
    model, error = fitted({"p": p * [2e11, 1e-3, 0.3, 1, 1, 7]}, np.sin(p[:, 1:2] * T) / p[:, :1])
    assert error < 0.05
    assert "p is taken as 6 parameters" in model.info()["assumed"][0]
    with pytest.raises(dm.InputError, match=r"takes \(samples, 6\)$"):
        model.predict(np.ones((5, 7)))


@pytest.mark.parametrize("count", [5, 7, 20, 50])
def test_parameters_of_one_size_are_no_field(count):
    model, _ = fitted({"p": uniform(0, count)}, smooth(0), steps=1)
    with pytest.raises(dm.InputError, match=rf"takes \(samples, {count}\)$"):
        model.predict(uniform(0, count + 1))


@pytest.mark.parametrize(
    "x",
    [
        smooth(0),
        uniform(0, 1) * (1 + T),
        np.cos(np.pi / 2 * np.arange(16) + 2 * np.pi * uniform(0, 1)),
        uniform(0, 40),  # Noise, but of the output's length.
    ],
)
def test_short_fields_are_fields(x):
    assert fitted({"x": x}, x.cumsum(1), steps=1)[0].info()["inputs"][0]["has_grid"]


def test_parameters_that_span_decades_are_taken_by_their_logarithms(tmp_path):
    exponents = 6 * uniform(0, 2) - 9
    p = np.c_[10 ** exponents[:, 0], -1e-20 * 10 ** exponents[:, 1], uniform(1) - 1]
    model, error = fitted({"p": p}, exponents @ [T, T**2] + p[:, 2:])
    assert error < 0.02
    assert (model.mono.source.parts[0].knees > 0).tolist() == [[True, True, False]]
    model.save(tmp_path / "model")
    assert np.array_equal(dm.load(tmp_path / "model").predict(p), model.predict(p))
    beyond = model.answer(p[:3] * [[0, 1, 1], [-1, 1, 1], [1, 1e8, 1]])
    assert np.isfinite(beyond.y).all()
    assert beyond.unfamiliar.all()
    pytest.importorskip("onnxruntime")
    model.export(tmp_path / "model.onnx")  # It checks the file's answers against the model's.


def test_scalars_go_in_and_come_out():
    assert fitted({"s": uniform(0)}, 1e-9 * (uniform(0) ** 2 - 2))[1] < 0.05


def test_values_at_a_meshs_nodes_go_with_a_field_and_a_scalar():
    nodes = np.random.default_rng(0).normal(size=(2, 90))
    load, field, s = uniform(1, 2), smooth(2), uniform(3)
    inputs = {"load": 1e6 * load @ nodes, "field": field, "s": 1e-4 * s}
    y = (load + field[:, :1] + s[:, None]) @ nodes
    model, error = fitted(inputs, y, parameters=["load", "y"])
    assert error < 0.05
    with pytest.raises(dm.InputError, match="s is missing"):
        model.predict({"load": inputs["load"], "field": field})
    with pytest.raises(dm.InputError, match="give a mapping"):
        model.predict(field)
    with pytest.raises(dm.InputError, match="numbers of samples"):
        model.predict(inputs | {"s": s[:3]})


def test_complex_values_go_in_and_come_out():
    x = smooth(0) + 1j * smooth(1)
    _, error = fitted({"x": x, "k": uniform(2) * 1j}, (1 + 2j) * x + 1j * uniform(2, 1))
    assert error < 0.05
    with pytest.raises(dm.InputError, match="fitted to real values"):
        dm.fit({"x": x.real, "y": x}, **QUICK | {"steps": 1}).predict(x)


@pytest.mark.parametrize("axis", [1, -1])
def test_many_channels_in_different_units(axis, tmp_path):
    parts = [smooth(seed) for seed in range(5)]
    x = np.stack([part * 1e3**n for n, part in enumerate(parts)], axis)
    model, error = fitted({"x": x}, sum(parts))
    assert (model.info()["inputs"][0]["channels"], error < 0.05) == (5, True)
    pytest.importorskip("onnxruntime")
    model.export(tmp_path / "model.onnx")  # It checks the file's answers against the model's.


@pytest.mark.parametrize(("level", "kind"), [(0, np.float32), (300, np.float32), (3e9, np.float64)])
def test_a_large_level_loses_nothing(level, kind, tmp_path):
    model, error = fitted({"x": smooth(0) + level}, 2 * smooth(0) + level)
    model.save(tmp_path / "model")
    x = smooth(1, 5) + level
    assert (error < 0.03, model.predict(x).dtype) == (True, kind)
    assert np.array_equal(dm.load(tmp_path / "model").predict(x), model.predict(x))


@pytest.mark.parametrize("placement", ["ends", "near-end", "centres"])
@pytest.mark.parametrize("points", [33, 50])
def test_averaging_keeps_smooth_fields_and_does_not_alias(placement, points):
    fine, coarse = (dm.Grid(n, placement=placement) for n in (points, 17))
    found = averaged((fine.points(0) + 1)[None, None] ** 2, fine, coarse)
    torch.testing.assert_close(found[0, 0], (coarse.points(0) + 1) ** 2)
    zigzag = (-1.0) ** torch.arange(points).double()
    assert averaged(zigzag[None, None], fine, coarse)[0, 0, 2:-2].abs().max() < 0.45


def test_a_model_averages_a_finer_input():
    model, _ = fitted({"x": smooth(0)}, smooth(0), steps=60)
    fine = model.mono.source.space.grid.resample(torch.tensor(smooth(1, 5)), dm.Grid(23))
    noisy = fine + 0.2 * (-1) ** torch.arange(23) * torch.sin(torch.linspace(0, np.pi, 23))
    assert (model.predict(noisy) - model.predict(fine)).abs().max() < 0.03


def test_the_commands_take_several_inputs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distmono.cli.options.connect", lambda *_: nullcontext(LocalRunner()))
    data = {"f": smooth(0), "p": uniform(1, 6), "s": uniform(2)}
    files.write_arrays("data.h5", data | {"u": data["f"] * data["s"][:, None] * 1j})
    for line in (
        "train data.h5 --out m --x f --x p --x s --y u --parameters p --leaves 1 --set steps=20",
        "predict m data.h5 --out y.parquet",
        "evaluate m data.h5",
    ):
        with pytest.raises(SystemExit, match="0"):
            main(line.split())
    assert "Bounds cover" in capsys.readouterr().out
    written = files.read_arrays("y.parquet")
    for name, values in dm.load("m").answer(data).arrays().items():
        np.testing.assert_allclose(written[name], values, atol=1e-6)
    assert written["y"].dtype == np.complex64


def test_the_tails_of_a_bump_on_a_small_grid_are_not_other_units():
    i, j = np.random.default_rng(0).uniform(10, 14, (2, 100, 1, 1))
    squares = (np.arange(24)[:, None] - i) ** 2 + (np.arange(24) - j) ** 2
    data = {"x": np.exp(-squares / 3), "y": np.clip(1 - squares / 20, 0, 1) ** 2}
    for bumps in (data, {key: values[:, 12] for key, values in data.items()}):
        info = dm.fit(bumps, expert="interpolant", leaves=1).info()
        for side in (*info["inputs"], info["output"]):
            assert (side["has_grid"], side["channels"]) == (True, 1)


def test_an_output_with_as_many_channels_as_the_input_has_rows():
    x = np.random.default_rng(0).normal(size=(200, 1, 1)) * np.ones((8, 8))
    settings = {"expert": "interpolant", "leaves": 1, "symmetries": ["mirror"]}
    model = dm.fit({"x": x, "y": 2 * x}, y_dimensions=1, **settings)
    np.testing.assert_allclose(model.predict(x[:5]), 2 * x[:5], atol=1e-2)

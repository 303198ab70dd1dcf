"""A bound holds or the input is flagged, and a sample's answer is its own."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import distmono as dm
from distmono.cli import main
from distmono.mixture import Experts
from distmono.pipelines.prediction import evaluate

QUICK = {"expert": "coefficient", "options": {"width": 24}, "steps": 200, "leaves": 1}


def media(points, count, seed):
    """Smooth positive coefficients on [0, 1]."""
    waves = np.cos(np.pi * np.arange(4)[:, None] * np.linspace(0, 1, points))
    return np.exp(np.random.default_rng(seed).normal(0, 0.35, (count, 4)) @ waves)


def pressures(a):
    return dm.solve(dm.Darcy(dm.Grid(a.shape[1])).system(a=a, f=1.0)).u


def gaps(found, wanted):
    return np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    a, folder = media(17, 2000, 0), tmp_path_factory.mktemp("familiar") / "model"
    dm.fit({"a": a, "u": pressures(a)}, **QUICK | {"steps": 500}).save(folder)
    return dm.load(folder)


def test_familiar_inputs_are_seldom_flagged_and_the_others_have_infinite_bounds(model):
    answer = model.answer(media(17, 3000, 1))
    assert 0 < answer.unfamiliar.mean() < 0.025
    assert np.array_equal(np.isinf(answer.error), answer.unfamiliar)


@pytest.mark.parametrize("unit", [0, 1e-12, 1e-3, 0.03, 30, 1e9])
def test_inputs_in_other_units_are_flagged(model, unit):
    a = unit * media(17, 200, 1)
    assert model.assign(a)[1].all()
    assert np.isposinf(model.answer(a).error).all()


def test_values_on_a_mesh_in_other_units_are_flagged():
    a = media(80, 600, 0)
    mesh = dm.fit({"x": a, "y": 1 / a}, parameters=["x"], **QUICK | {"steps": 1})
    assert mesh.assign(media(80, 200, 1))[1].mean() < 0.03
    assert mesh.assign(media(80, 200, 1) / 1000)[1].all()


def test_a_coarser_grid_is_flagged(model):
    assert model.assign(media(9, 50, 1))[1].all()
    assert np.isposinf(model.answer(media(9, 50, 1)).error).all()


def test_on_a_finer_grid_the_bound_holds_unless_averaging_hides_detail(model):
    a = media(65, 300, 1)
    answer = model.answer(a)
    familiar = ~answer.unfamiliar
    assert familiar.mean() > 0.9
    assert (gaps(answer.y, pressures(a)) <= answer.error)[familiar].mean() > 0.9
    assert np.median(answer.error) < 0.05
    layered = a * (1 + 0.8 * (-1) ** np.arange(65) * np.sin(np.linspace(0, np.pi, 65)) ** 4)
    assert model.answer(layered).unfamiliar.all()
    assert model.assign(layered)[1].all()


@pytest.mark.parametrize("beside_a_field", [False, True])
def test_one_parameter_beyond_its_range_is_flagged(beside_a_field):
    def inputs(count, seed):
        p = np.random.default_rng(seed).uniform(1, 3, (count, 6))
        return {"p": p, "a": media(12, count, seed)} if beside_a_field else {"p": p}

    data, new = inputs(800, 0), inputs(500, 1)
    fitted = dm.fit(data | {"y": data["p"].sum(1)}, x=list(data), y="y", **QUICK | {"steps": 1})
    assert fitted.assign(new)[1].mean() < 0.03
    for entry, value in [(0, 0.85), (4, 3.15)]:
        p = new["p"].copy()
        p[:, entry] = value
        assert fitted.assign(new | {"p": p})[1].all()


def test_an_answer_that_is_not_finite_has_an_infinite_bound(model, tmp_path, capsys):
    weights = safetensors.torch.load(model.mono.experts.read(0))
    weights["mean"][3] = torch.nan
    experts = Experts(model.mono.experts.blueprint, lambda _: safetensors.torch.save(weights))
    broken, a = dm.Model(replace(model.mono, experts=experts)), media(17, 20, 1)
    assert np.isposinf(broken.answer(a).error).all()
    broken.save(tmp_path / "model")
    np.savez(tmp_path / "pairs.npz", a=a, u=pressures(a))
    with pytest.raises(SystemExit, match="0"):
        main(["evaluate", str(tmp_path / "model"), str(tmp_path / "pairs.npz"), "--json"])
    assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["worst_error"] is None


def test_the_exported_file_flags_and_bounds_as_the_model_does(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model.export(tmp_path / "model.onnx")
    a = np.float32(media(17, 6, 1) * [[1], [1e-3], [1], [1e3], [1], [np.nan]])
    session = onnxruntime.InferenceSession(str(tmp_path / "model.onnx"))
    unfamiliar, error = session.run(["unfamiliar", "error"], {"x": a})
    assert unfamiliar.tolist() == [False, True] * 3
    np.testing.assert_allclose(error, [*model.answer(a[:5]).error, np.inf], rtol=1e-3)


def test_coordinates_of_another_domain_are_refused_among_named_arrays(model):
    a = media(33, 5, 1)
    same, longer = ({"a": a, "u": a, "x-coordinate": np.linspace(0, end, 33)} for end in (1, 2))
    assert np.array_equal(model.predict(same), model.predict(a))
    for use in (model.predict, lambda data: evaluate(model, data)):
        with pytest.raises(dm.InputError, match="x-coordinate spans 2, but"):
            use(longer)


def test_a_samples_measured_error_does_not_depend_on_its_neighbours(model):
    a = media(17, 2, 1)
    u = pressures(a) * [[1], [1e9]]
    alone = [evaluate(model, {"a": a[[n]], "u": u[[n]]})["mean_error"] for n in (0, 1)]
    assert evaluate(model, {"a": a, "u": u})["median_error"] == pytest.approx(min(alone), rel=1e-3)


def test_a_result_that_cannot_fit_in_memory_is_refused(model, monkeypatch):
    monkeypatch.setattr("distmono.core.memory.available", lambda: 2**25)
    a = media(17, 4000, 1)
    assert model.predict(a).shape == a.shape
    with pytest.raises(dm.InputError, match="predicting 4,000 samples at once would take"):
        model.predict(a, shape=[3000])


@pytest.fixture(scope="module", params=[8, 24], ids=["compiled", "torch"])
def crowd(request):
    """A model with every symmetry, odd and ordinary inputs, and the answer to each one alone."""
    n, rng = request.param, np.random.default_rng(0)
    k = np.hypot(*np.meshgrid(np.fft.fftfreq(n, 1 / n), np.arange(n // 2 + 1), indexing="ij"))
    x = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(500, n, n))) * n / (1 + k**4))
    settings = {"leaves": 3, "steps": 20, "symmetries": ["shift", "mirror", "swap"]}
    fitted = dm.fit({"x": x, "y": x}, **QUICK | settings, periodic=True)
    assert fitted.info()["symmetries"] == settings["symmetries"]
    wave = np.cos(4 * np.pi * np.arange(n) / n)
    odd = [
        np.zeros((n, n)),
        np.full((n, n), 0.7),
        np.outer(wave, wave),
        np.outer(wave, np.ones(n)),
        x[0] + x[0].T,
        x[1] + x[1, ::-1],
        1.0 * (x[2] > 0),
        1e-5 * x[3],
        1e5 * x[4],
    ]
    inputs = np.concatenate([odd, x[5:12]])
    return fitted, inputs, [fitted.answer(one[None]) for one in inputs]


@given(rows=st.lists(st.integers(0, 15), min_size=2, max_size=40))
def test_an_answer_is_the_same_alone_and_among_any_others(crowd, rows):
    fitted, inputs, alone = crowd
    together = fitted.answer(inputs[rows])
    for place, row in enumerate(rows):
        y, leaf, unfamiliar = (part[0] for part in alone[row])
        np.testing.assert_allclose(together.y[place], y, atol=1e-3 * abs(y).max())
        assert (together.leaf[place], together.unfamiliar[place]) == (leaf, unfamiliar)
        np.testing.assert_allclose(together.error[place], alone[row].error[0], rtol=1e-3)


def test_huge_inputs_that_pass_alone_pass_together(model):
    a = np.full((500, 17), 1e35)
    assert model.assign(a[:1])[1].all()
    assert model.assign(a)[1].all()

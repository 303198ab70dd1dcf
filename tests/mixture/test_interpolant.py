import numpy as np
import pytest
import torch
from scipy.interpolate import RBFInterpolator

import distmono as dm
from distmono.networks.kernel_search import KERNELS, Kernel, distances

NODES = np.linspace(0, 1, 100)


def layers(count, seed):
    """Boundary layers, whose thickness spans two decades."""
    thickness, load = np.random.default_rng(seed).uniform([0.02, 1], [2, 3], (count, 2)).T
    u = np.exp(-NODES / thickness[:, None]) + np.sin(load[:, None] * NODES)
    return {"thickness": thickness, "load": load, "u": u}


def error(found, true):
    return (np.linalg.norm(found - true, axis=1) / np.linalg.norm(true, axis=1)).mean()


@pytest.fixture(scope="module")
def model():
    return dm.fit(layers(100, 0), x=["thickness", "load"], y="u", parameters=["u"])


@pytest.mark.parametrize("family", range(len(KERNELS)))
def test_the_cross_validation_formula_is_what_leaving_a_sample_out_gives(family):
    unit, values = torch.rand(2, 12, 2, generator=torch.Generator().manual_seed(0)).double()
    kernel = Kernel(family, torch.tensor([3.0, 2.0]), torch.tensor([2.0, -1.0]), 1e-6)
    points = kernel.points(unit)
    weights = kernel.solved(unit[1:], values[1:])[0]
    guess = KERNELS[family](distances(points[:1], points[1:])) @ weights
    torch.testing.assert_close(kernel.solved(unit, values)[1][:1], values[:1] - guess)


def test_few_smooth_samples_get_an_interpolant_that_beats_scipys(model):
    data, new = layers(100, 0), layers(200, 1)
    known, asked = (np.stack([one["thickness"], one["load"]], 1) for one in (data, new))
    kernels = ("linear", "thin_plate_spline", "cubic", "quintic")
    theirs = [error(RBFInterpolator(known, data["u"], kernel=k)(asked), new["u"]) for k in kernels]
    assert model.info()["expert"]["kind"] == "interpolant"
    assert error(model.predict(new), new["u"]) < min(theirs) / 5


def test_held_out_samples_are_measured_first_and_then_interpolated_too():
    x = np.random.default_rng(0).uniform(size=100)
    y = 1 + np.abs(x[:, None] - NODES)
    model = dm.fit({"x": x, "y": y}, expert="interpolant")
    assert len(model.mixture().experts.get(0, torch.device("cpu")).points) == 100
    assert error(model.predict(x), y) < model.info()["held_out_error"] / 3


def test_an_interpolant_is_saved_exported_and_differentiated(model, tmp_path):
    new = layers(5, 2)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(dm.load(tmp_path / "model").predict(new), model.predict(new))
    load = torch.tensor(new["load"], requires_grad=True)
    model.predict({"thickness": new["thickness"], "load": load})[:, -1].sum().backward()
    np.testing.assert_allclose(load.grad, np.cos(new["load"]), atol=5e-3)
    pytest.importorskip("onnxruntime")
    model.export(tmp_path / "model.onnx")  # It checks the file's answers against the model's.


@pytest.mark.parametrize("count", [1, 2, 5, 40])
def test_repeated_samples_and_constant_outputs_are_interpolated(count):
    x = np.tile(np.arange(count) / count, 2)
    for y in (np.ones((2 * count, 3)), 1 + x[:, None] * np.arange(3)):
        fitted = dm.fit({"x": x, "y": y}, expert="interpolant")
        np.testing.assert_allclose(fitted.predict(x), y, atol=2e-3)


def test_data_on_which_nothing_beats_the_mean_is_refused_with_the_likely_causes():
    data, random = layers(300, 0), np.random.default_rng(0)
    data["u"] = random.permuted(np.sin(40 * data["u"]), axis=1)
    settings = {"x": ["thickness", "load"], "y": "u", "parameters": ["u"], "steps": 30}
    with pytest.raises(dm.InputError, match=r"better than its training mean.*point cloud"):
        dm.fit(data, **settings)
    assert dm.fit(data, expert="coefficient", **settings).info()["leaves"] >= 1

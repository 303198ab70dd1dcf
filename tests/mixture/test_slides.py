import numpy as np
import pytest
import torch
from scipy.ndimage import uniform_filter1d
from scipy.special import erfc

import distmono as dm
from distmono.mixture.slides import cut_off, front_offsets, slid
from distmono.pipelines.prediction import evaluate

QUICK = {"expert": "coefficient", "options": {"width": 32, "rank": 8}, "steps": 200, "leaves": 1}
POINTS = np.arange(64)


def shocks(count, seed, places=(22, 42), time=6.0, slope=0.0):
    """Cell means of the exact solution of Burgers' equation from a jump, on an open line.

    With `slope`, the speed also depends on where the jump starts.
    """
    random = np.random.default_rng(seed)
    left, right = random.uniform([[0.5], [-1]], [[1.5], [0]], (2, count))[..., None]
    place = random.uniform(*places, (count, 1))
    speed = (left + right) / 2 + slope * (place - 32)
    x, y = (np.clip(at - POINTS, 0, 1) for at in (place, place + time * speed))
    return {"x": right + (left - right) * x, "y": right + (left - right) * y}


def mean_error(model, data):
    gaps = model.predict(data["x"]) - data["y"]
    return np.mean(np.linalg.norm(gaps, axis=1) / np.linalg.norm(data["y"], axis=1))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides") / "model"
    dm.fit(shocks(600, 0), **QUICK, symmetries=["shift"]).save(folder)
    return dm.load(folder)


@pytest.mark.parametrize("seed", range(5))
def test_a_slide_centres_a_front_and_is_undone(seed):
    random = np.random.default_rng(seed)
    shape, axis = (7, 2, *random.integers(12, 30, 2)), int(random.choice([-1, -2]))
    n, places = shape[axis], torch.tensor(random.integers(3, shape[axis] - 3, 7))
    step = (torch.arange(n) < places[:, None]).float()
    x = (step[:, None, None] if axis == -1 else step[:, None, :, None]).expand(shape)
    offsets, slides = front_offsets(x, axis), [(axis, -n, n)]
    assert (offsets - (places - n / 2)).abs().max() <= 0.5
    assert torch.equal(front_offsets(x.flip(axis), axis), -offsets)
    assert not front_offsets(slid(x, offsets[:, None], slides), axis).any()
    assert not cut_off(x, offsets[:, None], slides).any()


def test_a_front_is_learned_once_for_all_its_places(model):
    assert model.info()["symmetries"] == ["shift"]
    unseen = shocks(200, 1)
    plain = dm.fit(shocks(600, 0), **QUICK, symmetries=[])
    assert mean_error(model, unseen) < 0.7 * mean_error(plain, unseen)
    x = shocks(20, 2, places=(24, 30))["x"]
    moved = model.predict(np.pad(x, [(0, 0), (7, 0)], "edge")[:, :-7])
    np.testing.assert_allclose(moved[:, 7:], model.predict(x)[:, :-7], atol=1e-5)


def test_what_a_slide_would_hide_is_unfamiliar(model):
    x = shocks(50, 3, places=(38, 41))["x"]
    assert model.answer(x).unfamiliar.mean() < 0.1
    x[:, 1] += 0.2  # The slide cuts this point off.
    assert model.answer(x).unfamiliar.all()
    assert model.answer(shocks(50, 3, places=(50, 60))["x"]).unfamiliar.all()


def test_an_exported_model_slides_too(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model.export(tmp_path / "model.onnx")
    x = shocks(50, 4)["x"].astype(np.float32)
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["y"], {"x": x})
    np.testing.assert_allclose(y, model.predict(x), atol=1e-4)


def test_a_medium_that_varies_contradicts_the_shift():
    model = dm.fit(shocks(600, 0, slope=0.1), **QUICK | {"steps": 1}, symmetries=["shift"])
    assert model.info()["symmetries"] == []


def test_no_slide_may_cut_off_part_of_an_answer(model):
    # These shocks stay on the line, but would leave it if they started from its middle.
    far = shocks(600, 0, places=(22, 26), time=55)
    far = {name: rows[far["y"][:, -1] == far["x"][:, -1]] for name, rows in far.items()}
    with pytest.raises(dm.InputError, match="stays clear of both ends"):
        dm.fit(far, **QUICK, symmetries=["shift"])
    with pytest.raises(dm.InputError, match="would cut off"):
        dm.fit(far, start=model)


def drained(count, seed, places=(8, 14)):
    """Shocks that run into still water, so that a slide changes the norms of the answers."""
    random = np.random.default_rng(seed)
    height, place = random.uniform(0.5, 1.5, (count, 1)), random.uniform(*places, (count, 1))
    x, y = (height * np.clip(at - POINTS, 0, 1) for at in (place, place + 3 * height))
    return {"x": x, "y": y}


def test_errors_are_measured_where_the_fronts_really_lie():
    model = dm.fit(drained(2000, 0), **QUICK, symmetries=["shift"])
    assert model.info()["symmetries"] == ["shift"]
    found = evaluate(model, drained(1000, 1))
    assert 0.82 < found["coverage"] < 0.97
    assert 0.8 < model.info()["held_out_error"] / found["mean_error"] < 1.25


def test_further_fitting_slides_as_far_as_the_new_fronts_lie():
    model, new = dm.fit(drained(600, 0), **QUICK, symmetries=["shift"]), drained(200, 1, (40, 50))
    further = dm.fit(drained(300, 2, (40, 50)), start=model, steps=50)
    assert mean_error(further, new) < mean_error(model, drained(200, 1))
    assert further.answer(new["x"]).unfamiliar.mean() < 0.1


def test_a_mirror_holds_though_the_fronts_lie_on_one_side():
    x = 2 + shocks(600, 0, places=(12, 20))["x"]
    x[::2] = x[::2, :1] + x[::2, -1:] - x[::2]  # Half of the jumps go up.
    data = {"x": x, "y": uniform_filter1d(x, 5, mode="nearest")}
    model = dm.fit(data, **QUICK, symmetries=["shift", "mirror"])
    assert model.info()["symmetries"] == ["shift", "mirror"]
    np.testing.assert_allclose(model.predict(x[:, ::-1]), model.predict(x)[:, ::-1], atol=1e-5)


def test_a_roll_out_is_unfamiliar_once_its_front_leaves_the_places_of_training():
    def runs(count, places):
        at = np.random.default_rng(0).uniform(*places, (count, 1, 1)) + 2 * np.arange(7)[:, None]
        return erfc((POINTS - at) / 2)

    settings = {"expert": "interpolant", "leaves": 1, "symmetries": ["shift"]}
    model = dm.fit({"u": runs(70, (12, 22))}, trajectories="u", **settings)
    assert model.answer(runs(50, (13, 21))[:, 0], steps=6).unfamiliar.mean() < 0.1
    late = model.answer(runs(50, (28, 30))[:, 0], steps=6)
    assert np.isfinite(late.error[:, 0]).mean() > 0.9
    assert np.isinf(late.error[:, -1]).all()

import json
from contextlib import nullcontext

import numpy as np
import pytest

import distmono as dm
from distmono import files
from distmono.cli import main
from distmono.work.local_runner import LocalRunner

TRAIN = (
    "train data.h5 --out model --leaves 4 --expert coefficient --problem burgers "
    "--set steps=150 --set options.rank=4 --set options.output_rank=4"
)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = dm.Burgers(dm.Grid(32, "periodic")).sample(1000, seed=0)
    files.write_arrays("data.h5", arrays)
    return files.read_arrays("data.h5")


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return output.err if status else output.out

    return run


def test_train_predict_evaluate_and_info(data, run, monkeypatch):
    monkeypatch.setattr("distmono.cli.options.connect", lambda *_: nullcontext(LocalRunner()))
    monkeypatch.setattr("distmono.model.predictors.mixture_files.BLOCK_VALUES", 32 * 30)
    assert "Periodic" in run(TRAIN)
    assert files.listdir(".") == ["data.h5", "model"]
    assert "--overwrite" in run(TRAIN, 2)
    assert json.loads(run("info model --json"))["leaves"] == 4

    run("predict model data.h5 --out y.parquet")
    written, expected = files.read_arrays("y.parquet"), dm.load("model").answer(data["x"])
    for name, values in expected._asdict().items():
        np.testing.assert_allclose(written[name], values, atol=1e-5)
    run("predict model data.h5 --out fine.npz --grid 64")
    np.testing.assert_allclose(np.load("fine.npz")["y"][:, ::2], expected.y, atol=1e-5)

    errors = np.linalg.norm(expected.y - data["y"], axis=1) / np.linalg.norm(data["y"], axis=1)
    result = json.loads(run("evaluate model data.h5 --json"))
    assert result["mean_error"] == pytest.approx(errors.mean(), 1e-4)
    assert result["by_leaf"][1]["worst_error"] == pytest.approx(
        errors[expected.leaf == 1].max(), 1e-4
    )
    assert f"{errors.mean():.3g}" in run("evaluate model data.h5")

    before = files.read_json("model/manifest.json")["sha256"]
    run("train data.h5 --out model --retrain 1 --set steps=20")
    after = files.read_json("model/manifest.json")["sha256"]
    changed = [name for name in before if name.startswith("leaves") and before[name] != after[name]]
    assert changed == ["leaves/1.safetensors"]

    data["x"][700, 3] = np.inf
    np.save("bad.npy", data["x"])
    message = run("predict model bad.npy --out bad.h5", 2)
    assert "bad.npy" in message
    assert "index (10, 3)" in message
    assert "from sample 690" in message
    assert not files.exists("bad.h5")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train data.h5 --out model --expert fnoo", "unknown expert kind"),
        ("train data.h5 --out model --x a", "data.h5: there is no array 'a'"),
        ("train data.h5 --out model --problem burger", "did you mean burgers"),
        ("train data.h5 --out model --set valency=1", "valency"),
        ("train data.h5 --out . --overwrite", "no part of a model"),
        ("info data.h5", "not a model"),
    ],
)
def test_bad_input_is_refused_before_any_work(run, line, message):
    assert message in run(line, 2)
    assert files.listdir(".") == ["data.h5"]


@pytest.mark.ray
def test_ray_trains_the_model_that_a_local_fit_gives(data, run):
    run(TRAIN + " --workers 1")
    options = {"rank": 4, "output_rank": 4}
    local = dm.fit(
        "data.h5",
        leaves=4,
        expert="coefficient",
        steps=150,
        options=options,
        symmetries=dm.Burgers.symmetries,
    )
    np.testing.assert_allclose(
        dm.load("model").predict(data["x"]), local.predict(data["x"]), atol=1e-3
    )


@pytest.fixture
def model(data):
    dm.fit(data, leaves=1, expert="coefficient", steps=20).save("model")


@pytest.mark.parametrize(
    "line",
    [
        "predict model data.h5 --out y.npz",
        "evaluate model data.h5",
        "train data.h5 --out model --retrain 0",
    ],
)
def test_a_stride_may_not_change_the_models_domain(model, run, line):
    assert "--stride 3 would move the boundary" in run(f"{line} --stride 3", 2)


def test_another_grid_is_remarked_on_and_its_json_is_valid(model, data, capsys):
    files.write_arrays("own.npz", data | {"x-coordinate": np.arange(32) / 32})
    with pytest.raises(SystemExit, match="0"):
        main(["evaluate", "model", "own.npz", "--stride", "2", "--json"])
    output = capsys.readouterr()
    result = json.loads(output.out, parse_constant=pytest.fail)
    assert (result["samples"], result["unfamiliar"], result["bound_ratio"]) == (1000, 1000, None)
    assert "16 points a sample, resampled to the model's 32" in output.err


@pytest.mark.parametrize(
    "line",
    [
        "evaluate model own.npz",
        "predict model own.npz --out y.npz",
        "train own.npz --out model --retrain 0",
    ],
)
def test_another_extent_is_refused(model, data, run, line):
    files.write_arrays("own.npz", data | {"x-coordinate": np.arange(32) / 32 * 1.045})
    assert "x-coordinate spans 1.012" in run(line, 2)


def test_a_lone_channel_may_come_first_or_last(model, data):
    loaded, x = dm.load("model"), data["x"][:5]
    for arranged in (x[:, None], x[..., None]):
        assert np.array_equal(loaded.predict(arranged), loaded.predict(x))


def test_retraining_takes_its_keys_from_set_too(model, data, run):
    files.write_arrays("own.npz", {"start": data["x"], "end": data["y"]})
    line = "train own.npz --out model --retrain 0 --set x=start --set y=end --set steps=5"
    assert "Fitted leaf 0" in run(line)


def test_info_finds_a_damaged_leaf(model, run):
    files.write_bytes("model/leaves/0.safetensors", b"cut short")
    assert "checksum" in run("info model", 2)

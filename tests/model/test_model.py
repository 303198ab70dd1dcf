import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import distmono as dm
from distmono.bench.mono.use import roughened

BURGERS = dm.Burgers(dm.Grid(32, "periodic"))
X = BURGERS.sample(400, seed=1)["x"].numpy()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("m") / "model", {"rank": 4, "output_rank": 4}
    data = BURGERS.sample(1500, seed=0)
    dm.fit(data, leaves=4, expert="coefficient", options=options, steps=150).save(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def test_a_fresh_process_predicts_the_same_without_ray(saved, tmp_path):
    np.save(tmp_path / "x.npy", X)
    code = (
        "import sys, numpy as np, distmono as dm\n"
        "np.save('y.npy', dm.load(sys.argv[1]).predict(np.load('x.npy')))\n"
        "assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, saved], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), dm.load(saved).predict(X), atol=1e-6)


def test_info_counts_what_the_leaves_store(saved):
    paths = list((saved / "leaves").iterdir())
    sizes = [sum(t.numel() for t in safetensors.torch.load_file(p).values()) for p in paths]
    info = json.loads(json.dumps(dm.load(saved).info()))
    assert (info["leaves"], info["routing_complexity"]) == (len(paths), 1) == (4, 1)
    assert (info["active_parameters"], info["total_parameters"]) == (max(sizes), sum(sizes))


def test_a_budget_bounds_the_experts_and_changes_no_answer(saved):
    whole = dm.load(saved)
    small = dm.load(saved, memory_mb=2.5 * whole.info()["active_bytes"] / 2**20)
    for x in (X, X[:90], X[:90]):
        assert np.array_equal(small.predict(x), whole.predict(x))
        np.testing.assert_allclose(small.predict(x), whole.predict(X)[: len(x)], atol=1e-6)
        assert len(small.mono.experts.held()) == 2


def test_assigning_here_and_answering_elsewhere_equals_predict(saved):
    ingress, replica = dm.load(saved), pickle.loads(pickle.dumps(dm.load(saved)))
    leaf, _ = ingress.assign(X)
    assert not ingress.mono.experts.held()
    answer = replica.answer(X[leaf == 3], leaf=leaf[leaf == 3])
    assert replica.mono.experts.held() == {3}
    assert np.array_equal(answer.y, ingress.predict(X)[leaf == 3])


def test_gradients_equal_differences(saved):
    model = dm.load(saved)
    with torch.inference_mode():
        model.predict(torch.from_numpy(X[:8]))
    x = BURGERS.grid.resample(torch.from_numpy(X[:8]), dm.Grid(48, "periodic")).requires_grad_()
    torch.testing.assert_close(model.predict(x), model.predict(x.detach()))
    model.predict(x).square().sum().backward()
    with torch.no_grad():
        up, down = (model.predict(x * scale).square().sum(1) for scale in (1.001, 0.999))
        torch.testing.assert_close(
            (x.grad * x).sum(1).float(), (up - down) / 0.002, rtol=0.01, atol=0.01
        )


def test_unfamiliar_inputs_are_flagged(saved):
    model = dm.load(saved)
    assert model.answer(X).unfamiliar.mean() <= 0.05
    assert model.answer(3 * X).unfamiliar.mean() >= 0.95
    assert model.answer(roughened(torch.from_numpy(X)).numpy()).unfamiliar.mean() >= 0.95


@pytest.mark.parametrize(
    ("x", "message"),
    [(X[0], r"takes \(samples, 32\)"), (X * np.nan, "NaN"), (X[:0], "empty"), (X * 1e60, "large")],
)
def test_bad_inputs(saved, x, message):
    with pytest.raises(dm.InputError, match=message):
        dm.load(saved).predict(x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=99), "upgrade distmono"),
        (lambda m: m["sha256"].update({"hybrid/../../x": "0"}), "not a file of the folder"),
        (lambda m: m["predictor"]["expert"].update(kind="os.getcwd"), "unknown expert kind"),
        (lambda m: m["predictor"]["leaves"].pop(), "3 leaves for a tree of 4"),
        (lambda m: m["predictor"].pop("input"), "lacks 'input'"),
    ],
)
def test_bad_manifests(folder, change, message):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(dm.InputError, match=message):
        dm.load(folder)


def test_a_changed_leaf_is_noticed(folder):
    model = dm.load(folder)
    shutil.copy(folder / "leaves/0.safetensors", folder / "leaves/1.safetensors")
    with pytest.raises(dm.InputError, match=r"1\.safetensors does not match"):
        model.predict(X)


def test_saving_is_all_or_nothing_and_replaces_only_models(saved, folder, tmp_path):
    model, broken = dm.load(saved), dm.load(folder)
    with pytest.raises(dm.InputError, match="exists"):
        model.save(folder)
    with pytest.raises(dm.InputError, match="no part of a model"):
        model.save(tmp_path, overwrite=True)
    model.save(tmp_path / "copy")
    (folder / "leaves/3.safetensors").unlink()
    with pytest.raises(dm.InputError, match="does not exist"):
        broken.save(tmp_path / "copy", overwrite=True)
    assert np.array_equal(dm.load(tmp_path / "copy").predict(X), model.predict(X))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "model"]


def test_a_mixture_guesses_for_its_own_problem_only(tmp_path):
    darcy, finer = dm.Darcy(dm.Grid((9, 9))), dm.Darcy(dm.Grid((17, 17)))
    mono = dm.fit(darcy.sample(200, seed=0), leaves=1, expert="coefficient", steps=100).mono
    dm.Model(mono, problem=darcy).save(tmp_path / "model")
    model, data = dm.load(tmp_path / "model"), finer.sample(4, seed=1)
    system = finer.system(a=data["a"], f=data["f"])
    guess = system.on_grid(model.assist(system, None).start)
    assert (guess - data["u"]).norm() < 0.3 * data["u"].norm()
    solution = dm.solve(system, model=model, method="learned", history=True)
    assert set(solution.method) == {"mixture+multigrid"}
    start = dm.solve(system, guess=guess, history=True).history[:, 0]
    assert torch.allclose(solution.history[:, 0], start)
    assert model.assist(dm.Poisson(finer.grid).system(f=data["f"]), None) is None
    assert model.assist(dm.Darcy(dm.Grid((9, 9), extent=2)).system(a=1, f=1), None) is None

"""Error bounds and export."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import distmono as dm
from distmono.cli import main
from distmono.mixture.training.roles import CALIBRATION, roles
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import prepare
from distmono.networks.blueprint import EXPERTS
from distmono.trees import bounds
from distmono.work.local_runner import LocalRunner

BURGERS = dm.Burgers(dm.Grid(32, "periodic"), viscosity=0.03)
DATA, NEW = ({k: v.float().numpy() for k, v in BURGERS.sample(4000, s).items()} for s in (0, 1))
SMALL = {"expert": "coefficient", "options": {"rank": 4, "output_rank": 6, "width": 8}}
SETTINGS = SMALL | {"leaves": 4, "steps": 100, "symmetries": ["shift", "mirror"]}


@pytest.fixture(scope="module")
def model():
    return dm.fit(DATA, **SETTINGS)


def errors(found, y):
    return np.linalg.norm(found - y, axis=1) / np.linalg.norm(y, axis=1)


def test_bounds_hold_for_nine_inputs_in_ten_and_follow_the_error(model):
    answer = pickle.loads(pickle.dumps(model.answer(NEW["x"])))
    y, _, _ = answer
    actual = errors(y, NEW["y"])
    assert 0.85 < (actual <= answer.error).mean() < 0.95
    assert np.median(answer.error) < 0.8 * np.quantile(actual, 0.9)


def test_conformal_coverage_is_right_on_average_even_with_few_samples():
    generator, covered = torch.Generator().manual_seed(0), []

    def draw(count):
        features = torch.randn(count, 4, generator=generator)
        return bounds.Errors(
            (features[:, 0] + torch.randn(count, generator=generator)).exp(), features
        )

    for _ in range(150):
        (weights, (level,)), new = bounds.calibrate([draw(10)], [draw(19)]), draw(200)
        covered.append(new.errors.log() <= level + new.features @ torch.tensor(weights))
    assert float(torch.cat(covered).float().mean()) == pytest.approx(0.9, abs=0.015)
    assert bounds.calibrate([draw(10)], [draw(8)]) is None


def test_calibration_samples_choose_nothing_but_the_bounds(model):
    held = (roles([torch.from_numpy(DATA["x"]).double()], 0) == CALIBRATION).numpy()
    spoilt = dm.fit({"x": DATA["x"], "y": DATA["y"] * (1 + 3 * held[:, None])}, **SETTINGS)
    ours, theirs = model.answer(NEW["x"]), spoilt.answer(NEW["x"])
    assert np.array_equal(ours.y, theirs.y)
    assert (theirs.error > 3 * ours.error)[~ours.unfamiliar].all()


def test_a_leaf_that_is_fitted_again_gets_new_bounds(model):
    before, after = model.answer(NEW["x"]), dm.retrain(model, 1, DATA, steps=2).answer(NEW["x"])
    there = before.leaf == 1
    assert np.array_equal(before.error[~there], after.error[~there])
    assert (errors(after.y, NEW["y"]) <= after.error)[there].mean() > 0.8
    assert (errors(after.y, NEW["y"]) <= before.error)[there].mean() < 0.3


@pytest.mark.filterwarnings("ignore")
def test_tracing_is_refused(model):
    with pytest.raises(dm.InputError, match=r"model\.export"):
        torch.jit.trace(lambda x: model.predict(x), torch.from_numpy(NEW["x"][:1]))


def run(path, inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(str(path))
    return dict(
        zip([o.name for o in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def test_the_exported_file_answers_for_every_leaf(model, tmp_path):
    pytest.importorskip("onnxruntime")
    model.save(tmp_path / "model")
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path / "model"), "--out", str(tmp_path / "m.onnx")])
    for x in (NEW["x"][:300], NEW["x"][:1]):
        found, wanted = run(tmp_path / "m.onnx", {"x": x}), model.answer(x).arrays()
        assert list(found) == ["y", "leaf", "unfamiliar", "error"]
        for name, values in wanted.items():
            np.testing.assert_allclose(found[name], values, atol=1e-4)
    assert len(set(model.assign(NEW["x"][:300])[0])) == 4


@pytest.mark.parametrize(
    ("expert", "options"), [("cycle", {"width": 4, "cycles": 1}), ("deeponet", {"width": 8})]
)
def test_other_experts_and_several_complex_inputs_are_exported(expert, options, tmp_path):
    pytest.importorskip("onnxruntime")
    a, k = DATA["x"][:200] + 1j * NEW["x"][:200], 1e9 + np.arange(200.0)
    settings = {"x": ["a", "k"], "y": "u", "leaves": 3, "min_samples": 5, "steps": 10}
    chosen = MixtureSettings(expert=expert, options=options, **settings)
    candidates = prepare({"a": a, "k": k, "u": a * a}, chosen, str(tmp_path))
    candidates.train(LocalRunner())
    model = dm.Model(candidates.mixture(candidates.tree, candidates.tree.leaves))
    model.export(tmp_path / "m.onnx")
    for rows in (slice(60), slice(1)):
        found = run(tmp_path / "m.onnx", {"a": np.stack([a.real, a.imag], -1)[rows], "k": k[rows]})
        wanted = model.predict({"a": a[rows], "k": k[rows]})
        np.testing.assert_allclose(found["y"] @ [1, 1j], wanted, atol=1e-5)


class Branching(nn.Module):
    def __init__(self, source, target):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.gain * x * (1 if len(x) < 3 else 2)


def test_an_expert_that_a_trace_would_get_wrong_is_refused(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(EXPERTS, "added", dict(EXPERTS.added))
    dm.register_expert("branching", Branching)
    model = dm.fit({key: v[:50] for key, v in DATA.items()}, expert="branching", steps=1)
    with pytest.raises(dm.InputError, match="answers differ"):
        model.export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())

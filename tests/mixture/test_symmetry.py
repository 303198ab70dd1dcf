import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distmono as dm
from distmono.backends import Backend, NumbaBackend
from distmono.backends.numba import mixture as numba_mixture
from distmono.mixture import Symmetries
from distmono.mixture.peaks import peak_angles
from distmono.mixture.training import trials
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import prepare
from distmono.networks import Space
from distmono.work.local_runner import LocalRunner

QUICK = {"expert": "coefficient", "options": {"width": 16, "rank": 8}, "steps": 60, "leaves": 1}
BURGERS = dm.Burgers(dm.Grid(32, "periodic"), viscosity=0.03)
DATA = {key: values.numpy() for key, values in BURGERS.sample(600, 0).items()}


def mirrored(fields):
    return np.roll(fields[:, ::-1], 1, 1)


def gap(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@given(st.integers(4, 12), st.integers(-20, 20), st.floats(-3, 3), st.sampled_from([2, 3]))
@pytest.mark.parametrize("backend", [Backend, NumbaBackend])
def test_a_shift_rolls_by_whole_cells_and_is_undone(backend, n, cells, angle, axis):
    x = torch.randn(3, 2, n, n, generator=torch.Generator().manual_seed(n))
    rolled = backend.shift(x, torch.full((3,), 2 * np.pi * cells / n), axis)
    torch.testing.assert_close(rolled, x.roll(-cells, axis), atol=1e-4, rtol=0)
    angles = torch.tensor([angle, 0.3, -1.1])
    back = backend.shift(backend.shift(x, angles, axis), -angles, axis)
    torch.testing.assert_close(back, x, atol=1e-4, rtol=0)


def test_predictions_respect_shifts_and_an_odd_mirror_and_gain_by_them(tmp_path):
    dm.fit(DATA, **QUICK, symmetries=["shift", "mirror"]).save(tmp_path / "model")
    model, new = dm.load(tmp_path / "model"), BURGERS.sample(50, 1)
    with torch.inference_mode():
        x, y = new["x"].numpy(), model.predict(new["x"].numpy())
    assert model.info()["symmetries"] == ["shift", "mirror"]
    assert gap(model.predict(np.roll(x, 5, 1)), np.roll(y, 5, 1)) < 1e-4
    assert gap(model.predict(-mirrored(x)), -mirrored(y)) < 1e-4
    turn = np.exp(0.05j * np.arange(17))
    between, wanted = (np.fft.irfft(np.fft.rfft(fields) * turn) for fields in (x, y))
    assert gap(model.predict(between), wanted) < 1e-3
    plain = dm.fit(DATA, **QUICK).predict(x)
    assert gap(y, new["y"].numpy()) < 0.5 * gap(plain, new["y"].numpy())

    leaning = new["x"][:4].clone().requires_grad_()
    model.predict(leaning)[:, 3].sum().backward()
    step = 1e-3 * new["x"][4:8]
    up, down = (model.predict(new["x"][:4] + sign * step)[:, 3] for sign in (1, -1))
    torch.testing.assert_close(
        (leaning.grad * step).sum(1).float(), (up - down) / 2, atol=3e-6, rtol=0.03
    )


@pytest.mark.parametrize(
    ("expert", "options"), [("coefficient", {}), ("cycle", {"width": 4, "cycles": 1})]
)
def test_predictions_respect_the_squares_symmetries(expert, options):
    data = dm.Darcy(dm.Grid((9, 9))).sample(300, 0)
    model = dm.fit(
        data, expert=expert, options=options, steps=20, leaves=1, symmetries=["mirror", "swap"]
    )
    assert (model.mono.symmetries.order, model.mono.symmetries.augments) == (8, expert == "cycle")
    a = data["a"][:20].numpy() + np.random.default_rng(0).random((20, 9, 9))
    for move in (
        lambda f: f[:, ::-1],
        lambda f: f.swapaxes(1, 2),
        lambda f: np.rot90(f, 1, (1, 2)),
    ):
        assert gap(model.predict(move(a)), move(model.predict(a))) < 1e-5


def flows(count, seed, lowest):
    """Incompressible velocities, (count, 2, 12, 12), with wavenumbers `lowest` and the next."""
    kx, ky = np.fft.fftfreq(12, 1 / 12)[:, None], np.arange(7)
    band = (lowest <= np.hypot(kx, ky)) & (np.hypot(kx, ky) <= lowest + 1)
    stream = np.fft.rfft2(np.random.default_rng(seed).normal(size=(count, 12, 12))) * band
    return np.float32(np.fft.irfft2(np.stack([1j * ky * stream, -1j * kx * stream], 1)))


def gradient_size(model, x):
    """The largest norm, over the samples, of the gradient of a unit functional of the output."""
    x = torch.tensor(x, requires_grad=True)
    y = model.predict(x).flatten(1)
    (y @ torch.linspace(-1, 1, y.shape[1])).sum().backward()
    return x.grad.flatten(1).norm(dim=1).max() / torch.linspace(-1, 1, y.shape[1]).norm()


@pytest.mark.parametrize("lowest", [1, 2])
def test_inputs_without_the_lowest_mode_are_shifted_by_their_peak(lowest, tmp_path):
    x, new = flows(400, 0, lowest), flows(40, 1, lowest)
    dm.fit({"x": x, "y": x}, **QUICK, symmetries=["shift"], periodic=True).save(tmp_path / "model")
    model = dm.load(tmp_path / "model")
    assert (model.mono.symmetries.shifts, model.mono.symmetries.faint_mode) == ([-2, -1], None)
    moved = model.predict(np.roll(new, (3, 5), (2, 3)))
    assert gap(moved, np.roll(model.predict(new), (3, 5), (2, 3))) < 1e-4
    shear = new[:, :, :1].repeat(12, 2)
    assert gradient_size(model, np.concatenate([new, shear, 0 * new])) < 20
    pytest.importorskip("onnxruntime")
    model.export(tmp_path / "model.onnx")  # It checks the file's answers against the model's.


def test_one_input_whose_lowest_mode_is_faint_is_shifted_by_its_peak(tmp_path):
    model = dm.fit(DATA, **QUICK, symmetries=["shift", "mirror"])
    spectrum = np.fft.rfft(DATA["x"][:40])
    spectrum[:, 1] *= np.resize([0, 1e-7, 1e-4, 1], 40)
    x = np.fft.irfft(spectrum).astype(np.float32)
    y = model.predict(x)
    assert gap(model.predict(np.roll(x, 5, 1)), np.roll(y, 5, 1)) < 1e-4
    assert gap(model.predict(-mirrored(x)), -mirrored(y)) < 1e-4
    assert gradient_size(model, x) < 20
    onnxruntime = pytest.importorskip("onnxruntime")
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(str(tmp_path / "model.onnx"))
    assert gap(session.run(["y"], {"x": x})[0], y) < 1e-4


@given(st.floats(0, 2 * np.pi), st.floats(0, 2 * np.pi))
def test_a_peak_is_found_between_the_points(first, second):
    s, t = torch.arange(24)[:, None] * np.pi / 12, torch.arange(17) * 2 * np.pi / 17
    x = (s - first).cos() + (2 * (s - first)).cos() + (t - second).cos()
    found = peak_angles(x[None, None], [-2, -1], [])[0]
    assert ((found - torch.tensor([first, second])) / 2).sin().abs().max() < 0.002


def test_a_scalar_output_is_invariant():
    model = dm.fit({"x": DATA["x"], "y": DATA["y"].std(1)}, **QUICK, symmetries=["shift"])
    assert gap(model.predict(np.roll(DATA["x"], 7, 1)), model.predict(DATA["x"])) < 1e-5


@pytest.mark.parametrize(
    ("y", "kept", "refused"),
    [
        (np.roll(DATA["y"], 1, 1), ["shift"], "mirror"),  # a drift
        (DATA["y"] * (1 + 0.1 * np.cos(np.arange(32) * np.pi / 16)), ["mirror"], "shift"),
    ],
)
def test_a_symmetry_that_the_data_lacks_is_reported_and_left_out(y, kept, refused):
    info = dm.fit(
        {"x": DATA["x"], "y": y}, **QUICK | {"steps": 1}, symmetries=["shift", "mirror"]
    ).info()
    assert info["symmetries"] == kept
    assert f"contradict the {refused}" in " ".join(info["assumed"])


def test_a_symmetry_that_the_grid_rules_out_is_refused():
    with pytest.raises(dm.InputError, match="swap needs two equal axes"):
        dm.fit(DATA, symmetries=["swap"])


@pytest.mark.parametrize("shape", [(3, 1, 17), (300, 2, 128), (40, 1, 511)])
def test_the_kernels_shift_equals_the_reference(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    angles = torch.linspace(-3, 3, len(x))
    wanted = Backend.shift(x.double(), angles.double(), 2).float()
    torch.testing.assert_close(numba_mixture.shift(x, angles, 2), wanted, atol=1e-5, rtol=0)


@pytest.fixture
def only_small_experts(monkeypatch):
    monkeypatch.setattr(trials, "ENTRANTS", trials.ENTRANTS[:1])


@pytest.mark.usefixtures("only_small_experts")
def test_symmetries_that_nobody_named_are_found_unless_that_is_turned_off():
    model = dm.fit(DATA, leaves=1, steps=400)
    assert model.info()["symmetries"] == ["shift", "mirror"]
    assert "show symmetries" in " ".join(model.info()["assumed"])
    plain, new = dm.fit(DATA, leaves=1, steps=400, symmetries=[]), BURGERS.sample(50, 1)
    assert plain.info()["symmetries"] == []
    assert gap(model.predict(new["x"]), new["y"]) < 0.5 * gap(plain.predict(new["x"]), new["y"])


@pytest.mark.usefixtures("only_small_experts")
def test_a_guess_does_not_survive_an_asymmetry_too_slight_for_the_first_test(tmp_path):
    y = DATA["y"] + 0.005 * DATA["y"].std() * np.cos(np.arange(32) * np.pi / 16)
    settings = MixtureSettings(leaves=1, steps=1500)
    candidates = prepare({"x": DATA["x"], "y": y}, settings, str(tmp_path))
    assert candidates.fits[0].symmetries.names() == ["mirror"]
    info = candidates.finished(LocalRunner()).info()
    assert info["symmetries"] == []
    assert "did no better" in info["assumed"][-1]


def test_a_far_boundary_that_is_not_stored_is_added_for_the_mirror(tmp_path):
    def pairs(points, seed):
        """With the far boundary: a random line, and that times an arch."""
        t = np.linspace(0, 1, points + 1)
        x = np.random.default_rng(seed).normal(size=(400, 2)) @ [t, 1 - t]
        return x, x * t * (1 - t)

    (x, y), (fine, truth) = pairs(12, 0), pairs(24, 1)
    data, settings = {"x": x[:, :-1], "y": y[:, :-1]}, QUICK | {"steps": 300}
    dm.fit(data, **settings, symmetries=["mirror"]).save(tmp_path / "model")
    model = dm.load(tmp_path / "model")
    info = model.info()
    assert (info["symmetries"], model.mono.source.space.grid) == (["mirror"], dm.Grid(13))
    assert (info["inputs"][0]["shape"], info["output"]["placement"]) == ([12], "near-end")
    assert gap(model.predict(fine[:, :-1:2]), truth[:, :-1:2]) < 0.03
    assert gap(model.predict(fine[:, :-1]), truth[:, :-1]) < 0.03
    pytest.importorskip("onnxruntime")
    model.export(tmp_path / "model.onnx")  # It checks the file's answers against the model's.


def test_the_kernels_align_as_the_reference_does():
    space = Space(dm.Grid((8, 8), "periodic"), 2)
    symmetries = Symmetries(
        space, space, True, [-2, -1], [(-2, 1, 1), (-1, 1, 1)], [(-2, -1, 1, 1)]
    )
    x = torch.randn(50, *space.shape, generator=torch.Generator().manual_seed(0))
    compiled, reference = (symmetries.align(v) for v in (x, x.clone().requires_grad_()))
    torch.testing.assert_close(compiled, reference, atol=1e-4, rtol=0)
    assert len(compiled[1].element.unique()) > 4

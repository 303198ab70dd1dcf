import numpy as np
import pytest
import torch

import distmono as dm
from distmono.backends import Backend, NumbaBackend
from distmono.mixture import Symmetries
from distmono.networks import Space
from distmono.pipelines.prediction import evaluate

QUICK = {"expert": "coefficient", "options": {"width": 16, "rank": 8}, "steps": 5, "leaves": 1}
ALL = ["shift", "mirror", "swap"]


def advected(count, seed, n=12):
    """Incompressible velocities, (count, 2, n, n), and one short Euler step of advection."""
    k = np.stack(np.meshgrid(*[np.fft.fftfreq(n, 1 / n)] * 2, indexing="ij"))
    noise = np.fft.fft2(np.random.default_rng(seed).normal(size=(count, 1, n, n)))
    modes = noise * (np.hypot(*k) < 2.5) * 1j * np.stack([k[1], -k[0]])
    u, along_x, along_y = (np.fft.ifft2(modes * by).real for by in (1, 1j * k[0], 1j * k[1]))
    return {"x": u, "y": u - 0.1 * (u[:, :1] * along_x + u[:, 1:] * along_y)}


def gas(count, seed):
    """A density and a velocity between two walls, and a short step of a pressure wave."""
    t = np.linspace(0, np.pi, 32)
    rho, u = np.random.default_rng(seed).normal(size=(2, count, 3)) @ np.cos(np.outer([1, 2, 3], t))
    rho = 1 + 0.15 * rho
    later = [rho - np.gradient(rho * u, axis=1), u - 20 * np.gradient(rho, axis=1)]
    return {"x": np.stack([rho, u], 1), "y": np.stack(later, 1)}


def test_a_velocitys_components_change_sign_and_places_as_the_data_shows(tmp_path):
    dm.fit(advected(300, 0), **QUICK, symmetries=ALL).save(tmp_path / "model")
    model, x = dm.load(tmp_path / "model"), advected(20, 1)["x"]
    assert "exchanges the output's channels 0 and 1" in " ".join(model.info()["assumed"])
    for move in (
        lambda u: np.roll(u[:, :, ::-1], 1, 2) * np.reshape([-1, 1], (2, 1, 1)),
        lambda u: u[:, ::-1].swapaxes(2, 3),
        lambda u: np.roll(u, (2, 5), (2, 3)),
    ):
        np.testing.assert_allclose(model.predict(move(x)), move(model.predict(x)), atol=1e-4)
    pytest.importorskip("onnxruntime")
    model.export(tmp_path / "model.onnx")  # It checks the file's answers against the model's.


def test_a_mirror_turns_the_velocity_and_never_the_density():
    model = dm.fit(gas(400, 0), **QUICK, symmetries=["mirror"])
    assert model.mono.symmetries.mirrors == [(-1, [1, -2], [1, -2])]


def test_a_mirror_is_not_used_if_the_data_has_no_images_to_test_it_on():
    data = gas(400, 0)
    data["x"][:, 0] += np.linspace(10, 0, 32)
    assert dm.fit(data, **QUICK, symmetries=["mirror"]).info()["symmetries"] == []


@pytest.mark.parametrize("backend", [Backend, NumbaBackend])
def test_aligning_a_vector_field_is_undone(backend, monkeypatch):
    monkeypatch.setattr("distmono.backends.for_device", lambda _: backend)
    space = Space(dm.Grid((6, 6), "periodic"), 2)
    mirrors, swaps = [(-2, [-1, 2], [-1, 2])], [(-2, -1, [2, 1], [2, 1])]
    symmetries = Symmetries(space, space, True, [-2, -1], mirrors, swaps, by_energy=True)
    x = torch.randn(100, *space.shape, generator=torch.Generator().manual_seed(0))
    aligned, frame = symmetries.align(x)
    assert frame.element.unique().tolist() == list(range(8))
    torch.testing.assert_close(symmetries.undo(aligned, frame), x, atol=1e-4, rtol=0)


def test_each_channel_has_its_own_error():
    model, new = dm.fit(gas(100, 0), **QUICK, placement="centres"), gas(30, 1)
    gaps = np.linalg.norm(model.predict(new["x"]) - new["y"], axis=2)
    found = [row["mean_error"] for row in evaluate(model, new)["by_channel"]]
    np.testing.assert_allclose(found, (gaps / np.linalg.norm(new["y"], axis=2)).mean(0), rtol=1e-4)

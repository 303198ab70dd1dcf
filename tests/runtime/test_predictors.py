"""Predictors behind the service's HTTP routes, with its deployments called in this process."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import umbridge
from scipy.sparse.linalg import spsolve

import distmono as dm
from distmono import files
from distmono.cli import main
from distmono.core.arrays import as_double
from distmono.model.predictors.predictor import Port, Predictor
from distmono.model.predictors.registry import PREDICTORS
from distmono.problems.membrane import Membrane
from distmono.serving import ingress, pools, solves
from distmono.serving.settings import ServiceSettings
from distmono.trees import Prediction


@contextmanager
def served(folder, port, **limits):
    """Yield the URL of a service on loopback, and the list of the solvers that it has called."""
    settings, calls = ServiceSettings.of(model=str(folder), limits=limits), []
    service, loop = object.__new__(ingress.Ingress), asyncio.new_event_loop()

    def handle(name, deployment):
        def remote(*arguments):
            calls.append(name)
            return asyncio.ensure_future(deployment(*arguments))

        def options(method_name):
            return handle(name, getattr(deployment, method_name))

        return SimpleNamespace(remote=remote, options=options)

    async def stop():
        await service._listener.close()
        service._upkeep.cancel()

    with pytest.MonkeyPatch.context() as patch:
        for module in (ingress, pools):
            patch.setattr(module, "keep_on_loopback", lambda: None)
        patch.setattr(ingress, "has_replica", lambda handle: True)
        patch.setattr(ingress, "_POLL_SECONDS", 1e6)
        patch.delattr(ingress.Ingress, "__del__")
        patch.setattr(pools.worker, "device", lambda: torch.device("cpu"))
        patch.setattr(solves, "_SECONDS", 1e6)  # A first solve compiles.
        experts = [handle("experts", pools.ExpertPool(settings))]
        solvers = [handle(name, pools.SolverPool(settings, False)) for name in ("small", "slow")]
        start = service.__init__(settings, None, experts, *solvers, None, ("127.0.0.1", port))
        thread = Thread(target=loop.run_forever, daemon=True)
        thread.start()
        asyncio.run_coroutine_threadsafe(start, loop).result()
        yield f"http://127.0.0.1:{port}", calls
        asyncio.run_coroutine_threadsafe(stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
        service.__class__ = type("Stopped", (), {})  # Only Serve awaits an ingress's `__del__`.


@dataclass
class Scaled(Predictor):
    """Scales a point by one factor on the left half of the plane, and by another on the right."""

    factors: list[float]

    name = "scaled"
    inputs = (Port("point", (2,)),)
    y = Port("y", (2,))

    def points(self, x):
        return as_double(x.get("point", x.get("x")) if isinstance(x, dict) else x, "point")

    def assign(self, x, device="auto"):
        points = self.points(x)
        return (points[:, 0] > 0).long(), points.norm(dim=1) > 10

    def answer(self, x, wanted):
        leaf, unfamiliar = self.assign(x)
        return Prediction(torch.tensor(self.factors)[leaf, None] * self.points(x), leaf, unfamiliar)

    def describe(self):
        return {"left": self.factors[0]}

    def contents(self):
        yield "right.json", json.dumps(self.factors[1]).encode()

    @classmethod
    def restore(cls, saved):
        return cls([saved.record["left"], json.loads(saved.read("right.json"))])


def test_a_predictor_from_outside_is_saved_applied_to_files_and_served(
    tmp_path, monkeypatch, free_port, capsys
):
    monkeypatch.chdir(tmp_path)
    x, y = np.array([[-1.0, 2], [1, 20]]), np.array([[-2.0, 4], [3, 60]])
    dm.Model(Scaled([2.0, 3.0])).save("model")
    with pytest.raises(dm.InputError, match="unknown predictor 'scaled'"):
        dm.load("model")
    monkeypatch.setitem(PREDICTORS.added, "scaled", Scaled)
    assert dm.load("model").predict(x).tolist() == y.tolist()

    np.savez("pairs.npz", point=x, y=1.25 * y)
    for line in ("predict model pairs.npz --out y.npz", "info model", "evaluate model pairs.npz"):
        with pytest.raises(SystemExit, match="0"):
            main(line.split())
    assert files.read_arrays("y.npz")["y"].tolist() == y.tolist()
    shown = capsys.readouterr().out
    assert "point (samples, 2)" in shown
    assert "Mean relative L2 error: 0.2\n" in shown

    with served(tmp_path / "model", free_port()) as (url, _):
        for given in (x, {"point": x}):
            answer = {name: a.tolist() for name, a in dm.Client(url).predict(given).items()}
            assert answer == {"y": y.tolist(), "leaf": [0, 1], "unfamiliar": [False, True]}
        with pytest.raises(dm.InputError, match=r"takes \(samples, 2\)"):
            dm.Client(url).predict(np.ones((2, 3)))
        with pytest.raises(dm.InputError, match="keeps only outputs"):
            dm.Client(url).predict(x, field=False)
        with pytest.raises(dm.InputError, match="fitted to trajectories"):
            dm.Client(url).predict(x, steps=2)
        model = umbridge.HTTPModel(url, "predict")
        assert model([[1.0, 2.0]]) == [[3, 6]]
        assert model.gradient(0, 0, [[-1.0, 2.0]], [1.0, 0.0]) == [2, 0]


def test_a_time_stepper_is_rolled_out_over_http(tmp_path, free_port):
    push = np.random.default_rng(0).uniform(-1, 1, (70, 3))
    u = np.cumsum(np.pad(push, [(0, 0), (1, 0)]), axis=1) + np.linspace(4, 6, 70)[:, None]
    model = dm.fit({"u": u, "push": push}, trajectories="u", x="push", expert="interpolant")
    model.save(tmp_path / "model")
    x = {"u": u[:5, 0], "push": push[:5]}
    with served(tmp_path / "model", free_port(), steps=10, predict_values=100) as (url, _):
        client = dm.Client(url)
        answer = client.predict(x, steps=3)
        np.testing.assert_allclose(answer["y"], u[:5, 1:], atol=1e-3)
        np.testing.assert_array_equal(answer["error"], model.answer(x, steps=3).error)
        for steps, message in ((4, "4 times or more"), (11, "up to 10"), (0, "positive")):
            with pytest.raises(dm.InputError, match=message):
                client.predict(x, steps=steps)
        with pytest.raises(dm.InputError, match="values to predict"):
            client.predict({"u": u[:20, 0], "push": push[:20]}, steps=3)


OUTSIDE, INSIDE, MASS = Membrane(12).family().matrices
N = MASS.shape[0]
LOAD = MASS @ np.linspace(1, 2, N)
OUTPUTS = np.stack([MASS @ np.ones(N), np.eye(N)[60]])
E, FLUX = np.linspace(1, 3, 50), np.linspace(5, 3, 50)


def exact(e, flux):
    return spsolve((OUTSIDE + e * INSIDE + (0.05j - 1) * flux**2 * MASS).tocsc(), LOAD + 0j)


U = np.array([exact(*pair) for pair in zip(E, FLUX, strict=True)])


@pytest.fixture(scope="module")
def family_service(tmp_path_factory, free_port):
    """A complex family, one of whose parameters has the name of an option."""
    named = {"parameters": {"E": (1, 3), "flux": (3, 5)}, "formulas": [1, "E", "(0.05j-1)*flux**2"]}
    family = dm.Family([OUTSIDE, INSIDE, MASS], LOAD, outputs=OUTPUTS, **named)
    folder = tmp_path_factory.mktemp("family") / "model"
    dm.fit_coarse(family, rtol=1e-6, leaves=4, samples=1024).save(folder)
    with served(folder, free_port(), solve_values=10 * N, predict_values=10 * N) as service:
        yield service


def test_outputs_are_asked_for_by_named_parameters(family_service):
    client = dm.Client(family_service[0])
    table = pd.DataFrame({"note": "a", "flux": FLUX, "E [GPa]": E})
    for given in ({"flux": FLUX, "E": E}, table, np.c_[E, FLUX]):
        predicted = client.predict(given, field=False)
        solved = client.solve(parameters=given, field=False, rtol=1e-5)
        assert list(predicted) == ["outputs", "leaf", "unfamiliar", "error"]
        assert list(solved) == ["outputs", "status", "residual", "steps"]
        for answer in (predicted, solved):
            np.testing.assert_allclose(answer["outputs"], U @ OUTPUTS.T, rtol=1e-4)
    lone = client.solve(E=E[0], flux=FLUX[0], error=True)
    np.testing.assert_allclose(lone["u"], U[0], rtol=1e-6)
    assert (lone["outputs"].shape, lone["error"].shape) == ((1, 2), (1,))
    np.testing.assert_allclose(client.predict({"E": E[0], "flux": FLUX[:1]})["y"], U[:1], rtol=1e-3)
    for ask, message in [
        (lambda: client.predict(table), f"{50 * N} values to predict"),
        (lambda: client.solve(parameters=table), f"{50 * (N + 2)} values to solve for"),
        (lambda: client.solve(E=2), "flux is missing"),
        (lambda: client.solve(E=np.ones((99, 1)), flux=np.ones((1, 99))), "a number or a list"),
        (lambda: client.predict({"E": 2, "flux": 4, "nu": 1}), "nu is unknown"),
    ]:
        with pytest.raises(dm.InputError, match=message):
            ask()


def test_concurrent_requests_with_and_without_the_field_get_their_own(family_service):
    client = dm.Client(family_service[0])

    def ask(number):
        given, field = {"E": E[number], "flux": FLUX[number]}, number % 3 == 0
        return client.predict(given, field=field), client.solve(**given, field=field)

    with ThreadPoolExecutor(8) as pool:
        for number, (predicted, solved) in enumerate(pool.map(ask, range(24))):
            assert ("y" in predicted) == ("u" in solved) == (number % 3 == 0)
            y = predicted["y"] @ OUTPUTS.T if "y" in predicted else predicted["outputs"]
            np.testing.assert_allclose([*y, *solved["outputs"]], [OUTPUTS @ U[number]] * 2, 1e-4)


def test_outputs_that_need_a_large_mesh_go_to_the_slow_solver(family_service, monkeypatch):
    url, calls = family_service
    monkeypatch.setattr(pools, "SMALL_VALUES", 10 * N)
    for rtol, solvers in [(1e-4, ["small"]), (1e-13, ["small", "slow"])]:
        calls.clear()
        dm.Client(url).solve(E=E, flux=FLUX, field=False, rtol=rtol)
        assert calls == solvers


@pytest.mark.parametrize(
    ("name", "config"), [("predict", {}), ("solve", {"rtol": 1e-5}), ("solve", {"rtol": 1e-12})]
)
def test_um_bridge_maps_parameters_to_outputs_with_derivatives(family_service, name, config):
    def outputs(p):
        return (OUTPUTS @ exact(*p)).view(float)

    model, p = umbridge.HTTPModel(family_service[0], name), [2.0, 4.0]
    jacobian = np.array([outputs(p + h) - outputs(p - h) for h in 1e-6 * np.eye(2)]).T / 2e-6
    sens, vec = [1.0, -2.0, 3.0, 0.5], [0.3, -0.7]
    assert (model.get_input_sizes(config), model.get_output_sizes(config)) == ([2], [4])
    np.testing.assert_allclose(model([p], config)[0], outputs(p), rtol=1e-4)
    np.testing.assert_allclose(model.gradient(0, 0, [p], sens, config), sens @ jacobian, 1e-4)
    np.testing.assert_allclose(model.apply_jacobian(0, 0, [p], vec, config), jacobian @ vec, 1e-3)

    held = config | {"E": 2.0}
    assert model.get_input_sizes(held) == [1]
    np.testing.assert_allclose(
        model.gradient(0, 0, [[4.0]], sens, held), sens @ jacobian[:, 1:], 1e-4
    )
    np.testing.assert_allclose(
        model.apply_jacobian(0, 0, [[4.0]], [1.0], held), jacobian[:, 1], 1e-3
    )
    field = config | {"outputs": ["y" if name == "predict" else "u"]}
    np.testing.assert_allclose(np.array(model([p], field)[0]).view(complex), exact(*p), rtol=1e-3)

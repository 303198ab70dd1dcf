"""The service's queues of solves, with its own solver deployments called in this process."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distmono as dm
from distmono.core import devices
from distmono.problems.membrane import Membrane
from distmono.serving import batching, ingress, pools, solves, warming
from distmono.serving.batching import Batcher
from distmono.serving.settings import ServiceSettings

DARCY = dm.Darcy(dm.Grid((9, 9)))


def serving(model, folder, **limits):
    """A function that sends requests at once, and returns their answers and the solvers' calls."""
    model.save(folder)
    chosen, calls = ServiceSettings.of(model=str(folder), limits=limits), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pools, "keep_on_loopback", lambda: None)
        patch.setattr(pools.worker, "device", lambda: torch.device("cpu"))
        pool, experts = pools.SolverPool(chosen, False), pools.ExpertPool(chosen)

    def handle(name):
        def remote(version, solve, allowance):
            calls.append(name)
            return asyncio.ensure_future(pool(version, solve, allowance))

        return SimpleNamespace(remote=remote)

    async def together(requests):
        service = object.__new__(ingress.Ingress)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ingress, "keep_on_loopback", lambda: None)
            patch.setattr(ingress, "has_replica", lambda handle: True)
            await service.__init__(
                chosen,
                None,
                [SimpleNamespace(remote=experts)],
                handle("small"),
                handle("slow"),
                None,
            )
        asked = (
            one(service)
            if callable(one)
            else service.solve({k: np.array(v) for k, v in one.items()})
            for one in requests
        )
        return await asyncio.gather(*asked, return_exceptions=True)

    def ask(*requests):
        calls.clear()
        answers = asyncio.run(together(requests))
        return [one[0] if isinstance(one, tuple) else one for one in answers], list(calls)

    return ask


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    return serving(dm.Model(None, DARCY), tmp_path_factory.mktemp("darcy") / "model")


@pytest.fixture(scope="module", autouse=True)
def patient():
    """A first solve compiles, and would be taken for a slow one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(solves, "_SECONDS", 1e6)
        yield


def same(answer, alone):
    if isinstance(alone, Exception):
        assert (type(answer), str(answer)) == (dm.InputError, str(alone))
        return
    assert {k: v.shape for k, v in answer.items()} == {k: v.shape for k, v in alone.items()}
    assert answer["status"].tolist() == alone["status"].tolist()
    for name in answer.keys() - {"status", "steps", "residual", "error"}:
        np.testing.assert_allclose(answer[name], alone[name], atol=1e-6 * abs(alone["u"]).max())


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from(["plain", "flux", "side", "fixed", "tight"]))
def test_a_batch_changes_nobodys_answer_or_error(ask, seed, extra):
    rng = np.random.default_rng(seed)

    def request():
        samples = [(), (), (1,), (3,)][rng.integers(4)]
        a = np.exp(rng.normal(size=(*samples, 9, 9)) * rng.choice([0, 1, 6]))
        a[..., 4, :] *= rng.choice([1, 1, 1, 0, -1])
        return {"a": a, "f": rng.choice([1.0, 1.0, 2.0])} | {
            "plain": {},
            "flux": {"flux": True, "error": True},
            "side": {"boundary_x0": rng.random((*samples, 9)), "a": 2.0},
            "fixed": {"fixed": np.where(rng.random((9, 9)) < 0.1, 1.0, np.nan)},
            "tight": {"rtol": 1e-30},
        }[extra]

    requests = [request() for _ in range(5)]
    for answer, one in zip(ask(*requests)[0], requests, strict=True):
        same(answer, ask(one)[0][0])


def test_a_mask_and_a_number_keep_their_meanings_in_a_batch(tmp_path):
    ask = serving(dm.Model(None, dm.Darcy(DARCY.grid, values=(1, 20))), tmp_path / "model")
    mask = (np.random.default_rng(0).random((9, 9)) < 0.5).astype(float)
    given = [mask, 255 * mask, 2 + mask, 1.0, 2.0]
    meant = [1 + 19 * mask, 1 + 19 * mask, 2 + mask, 1.0, 2.0]
    answers, calls = ask(*({"a": a, "f": 1.0} for a in given))
    assert calls == ["small"] * 2  # one batch of fields, and one of numbers
    for answer, a in zip(answers, meant, strict=True):
        np.testing.assert_allclose(answer["u"], dm.solve(DARCY.system(a, 1.0)).u, atol=1e-8)


def test_one_requests_failure_of_any_kind_is_not_anothers():
    async def divide(numbers):
        return [({"y": np.array([2 // number])}, "") for number in numbers]

    async def together():
        batcher = Batcher(divide, 10)
        asked = [batcher.submit("", number, 1) for number in (1, 0, 2)]
        return await asyncio.gather(*asked, return_exceptions=True)

    first, failed, last = asyncio.run(together())
    assert (first[0]["y"], last[0]["y"]) == (2, 1)
    assert isinstance(failed, ZeroDivisionError)


def test_a_batch_waits_for_a_crowd_but_not_for_one_or_two_clients(monkeypatch):
    """Requests trickle in, as through a proxy, more slowly than a batch runs."""
    monkeypatch.setattr(batching, "_PATIENCE_IN_A_CROWD", 60)
    monkeypatch.setattr(batching, "_MEMORY", 60)

    async def sizes_after_a_burst_of(clients):
        async def run(requests):
            sizes.append(len(requests))
            return [({}, "")] * len(requests)

        sizes, batcher, asked = [], Batcher(run, 100), []
        await asyncio.gather(*(batcher.submit("", None, 1) for _ in range(clients)))
        for _ in range(8):
            asked.append(asyncio.ensure_future(batcher.submit("", None, 1)))
            for _ in range(20):
                await asyncio.sleep(0)
        await asyncio.gather(*asked)
        return sizes[1:]

    assert asyncio.run(sizes_after_a_burst_of(8)) == [4, 4]
    assert asyncio.run(sizes_after_a_burst_of(2)) == [1] * 8


def test_replicas_compile_one_at_a_time(monkeypatch):
    busy, overlaps = [], []

    def compile_slowly(*arguments, **options):
        overlaps.append(len(busy))
        busy.append(None)
        time.sleep(0.1)
        busy.pop()

    monkeypatch.setattr(warming, "solve", compile_slowly)
    with ThreadPoolExecutor(2) as replicas:
        list(replicas.map(warming.warm_solves, [dm.Model(None, DARCY)] * 2, [devices.CPU] * 2))
    assert overlaps == [0, 0]


def test_only_solves_that_can_share_a_method_are_joined(ask):
    requests = [{"a": a, "f": 1} for a in DARCY.draw(8, 0)["a"].numpy()]
    assert ask(*requests)[1] == ask(*[requests[0]] * 8)[1] == ["small"]
    assert ask(*[one | {"max_steps": 50} for one in requests])[1] == ["small"] * 8
    assert ask(requests[0], requests[1] | {"rtol": 1e-3})[1] == ["small"] * 2


def test_a_solve_that_is_large_or_turns_out_slow_goes_to_the_slow_solver(ask, monkeypatch):
    assert ask({"a": np.ones((2000, 9, 9)), "f": 1})[1] == ["slow"]
    monkeypatch.setattr(solves, "_SECONDS", 1e-9)
    monkeypatch.setattr(solves, "_SECONDS_A_VALUE", 0)
    answers, calls = ask({"a": 1, "f": 1}, {"a": 2, "f": 1})
    assert calls == ["small"] * 3 + ["slow"] * 2
    np.testing.assert_allclose(answers[0]["u"], 2 * answers[1]["u"])


def test_the_solver_keeps_what_it_learns_of_a_family(tmp_path):
    """The model was never timed, so it gives no help. A solve on the mesh would count a step."""
    outside, inside, mass = Membrane(60).family().matrices
    family = dm.Family([outside, inside], mass.sum(1), ranges=[(1, 1), (1, 10)])
    model = dm.fit_coarse(family, leaves=1, rank=4, samples=64, rtol=0.1)
    ask = serving(dm.Model(problem=family, accelerators=model.accelerators), tmp_path / "model")
    for modulus in np.geomspace(1, 10, 16):
        ask({"weights": [1, modulus]})
    (answer,), _ = ask({"weights": [1, 3.3]})
    residual = family.f - (outside + 3.3 * inside) @ answer["u"]
    assert np.linalg.norm(residual) <= 1e-8 * np.linalg.norm(family.f)
    assert not answer["steps"].any()


def test_a_model_answers_runs_in_time_up_to_the_limit_on_values(tmp_path):
    n, times = 20, np.linspace(0.01, 0.5, 50)
    stiffness = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))
    mass = scipy.sparse.diags_array([0.01, 0.04, 0.01], offsets=[-1, 0, 1], shape=(n, n))
    rod = dm.Family(
        [stiffness], np.ones(n), parameters={"k": (1, 2)}, outputs=np.ones(n), capacity=mass
    )
    model = dm.fit_coarse(rod, dt=0.01, duration=0.5, rtol=1e-3, leaves=1, samples=128)
    ask = serving(model, tmp_path / "model", solve_values=100 * len(times))
    run = {"times": times, "dt": 0.01, "rtol": 1e-3, "field": False}
    k = np.linspace(1, 2, 101)
    (answer, refused), _ = ask({"k": k[:100], **run}, {"k": k, **run})
    on_the_mesh = dm.evolve(rod.system(k=k[:100]), 0, times, dt=0.01, field=False)
    np.testing.assert_allclose(answer["outputs"], on_the_mesh.outputs, rtol=1e-2)
    assert not answer["steps"].any()
    assert "5050 values to solve for" in str(refused)


def test_a_family_is_served_by_its_weights(tmp_path):
    """A damped rod, whose weights and solutions are complex, against dense solves."""
    n, rng = 40, np.random.default_rng(0)
    stiffness = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))
    weights = np.stack([1 + rng.random(200), (0.1 + rng.random(200)) * (1 + 1j)], 1)
    family = dm.Family([stiffness, scipy.sparse.eye_array(n)], np.ones(n), weights=weights)
    model = dm.fit_coarse(family, leaves=1, samples=128, rtol=1e-6)
    ask = serving(model, tmp_path / "model", solve_values=10 * n, predict_values=10 * n)

    def exact(w):
        return np.linalg.solve(w[0] * stiffness.toarray() + w[1] * np.eye(n), np.ones(n))

    u = np.array([exact(w) for w in weights[:4]])
    (one, three, refused), calls = ask(
        *({"weights": w} for w in (weights[0], weights[1:4], weights))
    )
    assert calls == ["small"]
    np.testing.assert_allclose([one["u"], *three["u"]], u, rtol=1e-6)
    assert f"{200 * n} values to solve for" in str(refused)
    inputs = {"x": weights[0]}, {"weights": weights[1:4]}, {"x": weights}
    (one, three, refused), _ = ask(*(lambda service, x=x: service.predict(x) for x in inputs))
    np.testing.assert_allclose([*one["y"], *three["y"]], model.predict(weights[:4]), rtol=1e-9)
    assert f"{200 * n} values to predict" in str(refused)

    def post(route, **body):
        async def send(service):
            transport = httpx.ASGITransport(service.__serve_build_asgi_app__())
            async with httpx.AsyncClient(
                transport=transport, base_url="http://localhost"
            ) as client:
                return (await client.post(route, json=body)).json()

        return ask(send)[0][0]

    # The second sample lies far beyond the weights that the bases were trained on.
    x = np.stack([weights[0], 1e3 * weights[0] ** [1, -1]])
    answer = post("/v1/predict", weights={"real": x.real.tolist(), "imag": x.imag.tolist()})
    assert answer["unfamiliar"] == [False, True]
    assert answer["error"][0] < 1
    assert answer["error"][1] == np.finfo(float).max
    config = {"complex": ["weights"], "outputs": ["error"]}
    call = {"name": "predict", "input": [x[1].view(float).tolist()], "config": config}
    assert post("/Evaluate", **call) == {"output": [[np.finfo(float).max]]}
    assert "no gradient" in post("/Gradient", **call, sens=[1.0])["error"]["message"]

    w, sens, step = weights[0].view(float), rng.normal(size=2 * n), 1e-6 * np.eye(4)
    slopes = [(exact((w + h).view(complex)) - exact((w - h).view(complex))) / 2e-6 for h in step]
    for name, output in [("solve", "u"), ("predict", "y")]:
        call = {"name": name, "input": [w.tolist()], "config": {"complex": ["weights", output]}}
        assert post("/OutputSizes", **call) == {"outputSizes": [2 * n]}
        np.testing.assert_allclose(post("/Evaluate", **call)["output"][0], u[0].view(float), 1e-3)
        gradient = post("/Gradient", **call, sens=sens.tolist())["output"]
        np.testing.assert_allclose(gradient, np.array(slopes).view(float) @ sens, 1e-2, 1e-3)
        implied = post("/Evaluate", **call | {"config": {"complex": ["weights"]}})
        assert implied == post("/Evaluate", **call)

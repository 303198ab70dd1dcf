"""One real service, on an embedded Ray, called as its users would."""

import asyncio
import base64
import http.client
import io
import json
import os
import re
import select
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import quote

import numpy as np
import psutil
import pytest
import ray
import safetensors.torch
import torch
import umbridge
from fork_plugin import family
from ray import serve
from starlette.responses import Response

import distmono as dm
from distmono import files
from distmono.files import bodies
from distmono.mixture import Experts
from distmono.model.fitting import fit
from distmono.model.folder import digest
from distmono.runtime import session
from distmono.serving import listener
from distmono.serving.application import assemble
from distmono.serving.client import Client
from distmono.serving.lifetime import running
from distmono.serving.settings import ServiceSettings
from distmono.serving.versions import Reference
from distmono.trees import Envelopes, grow

pytestmark = pytest.mark.ray

TOKEN = "open sesame"
DARCY = dm.Darcy(dm.Grid((17, 17)))
DATA = {name: field.numpy() for name, field in DARCY.sample(64, 0).items()}
X = DATA["a"]
LIMITS = {"body_bytes": 10**6, "unpacked_bytes": 10**6, "samples": 100, "axis_points": 65}
LIMITS |= {"solve_values": 50_000, "pending_requests": 20, "seconds": 10, "steps": 10**5}


@pytest.fixture(scope="module")
def models():
    """Two versions, whose six experts all differ, so that any wrong one shows in the answer."""
    mono = fit(DATA, x="a", y="u", leaves=1, expert="coefficient", steps=20).mixture()
    tree = grow(mono.source.space, mono.source.encode(mono.source.arrange(X)), 6)
    weights = safetensors.torch.load(mono.experts.read(0))

    def version(offset):
        def read(leaf):
            factor = 1 + 0.02 * (leaf + offset)
            return safetensors.torch.save({name: w * factor for name, w in weights.items()})

        parts = {"tree": tree, "experts": Experts(mono.experts.blueprint, read)}
        parts |= {
            "leaves": mono.leaves * 6,
            "envelopes": Envelopes(torch.cat([mono.envelopes.rows] * 6)),
        }
        return dm.Model(replace(mono, **parts), problem=DARCY)

    return version(0), version(6)


@dataclass
class Service:
    port: int
    folder: str

    @property
    def client(self):
        return Client(f"http://127.0.0.1:{self.port}", TOKEN)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def send(self, path, body=None, kind=bodies.JSON, **headers):
        if isinstance(body, dict):
            body = json.dumps({k: np.asarray(v).tolist() for k, v in body.items()}).encode()
        headers = {"Content-Type": kind, "Authorization": f"Bearer {TOKEN}"} | headers
        connection = self.connect()
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, *request, **headers):
        connection = self.send(*request, **headers)
        response = connection.getresponse()
        response.body = response.read()
        connection.close()
        return response

    def metric(self, name):
        lines = re.findall(rf"^distmono_{name}\S* (\S+)$", self.ask("/metrics").body.decode(), re.M)
        return sum(map(float, lines))

    @contextmanager
    def stalled(self, length):
        """A request whose body never comes."""
        connection = self.connect()
        connection.putrequest("POST", "/v1/predict")
        connection.putheader("Authorization", f"Bearer {TOKEN}")
        connection.putheader("Content-Type", bodies.NPZ)
        connection.putheader("Content-Length", length)
        connection.endheaders()
        yield connection
        connection.close()


@pytest.fixture(scope="module")
def service(models, tmp_path_factory, free_port):
    service = Service(free_port(), str(tmp_path_factory.mktemp("served") / "model"))
    models[0].save(service.folder)
    settings = {"model": service.folder, "pools": 2, "replicas": 2, "gpus": 0, "limits": LIMITS}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTMONO_TOKEN", TOKEN)
        patch.delenv("RAY_ADDRESS", raising=False)
        with running(settings, "127.0.0.1", service.port, None):
            yield service


def processes(name):
    found = []
    for process in family(psutil.Process())[1:]:
        with suppress(psutil.NoSuchProcess):
            found += [process] * (name in "".join(process.cmdline()))
    return found


def close(y, expected):
    return y.shape == expected.shape and np.abs(y - expected).max() < 1e-4 * np.abs(expected).max()


@contextmanager
def under_load(service, judge):
    """Four clients that never retry. Yields the verdicts so far; any failed request raises."""
    stop, verdicts = threading.Event(), []

    def client(first):
        body = bodies.encode({"x": X[first::4]}, bodies.ARROW)
        while not stop.is_set():
            response = service.ask("/v1/predict", body, bodies.ARROW)
            assert response.status == 200, response.body
            y = bodies.decode(response.body, bodies.ARROW)["y"]
            verdicts.append(judge(y, slice(first, None, 4), response.headers["X-Model-Version"]))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, first) for first in range(4)]
        try:
            yield verdicts
        finally:
            stop.set()
            for finished in clients:
                finished.result()


@pytest.mark.parametrize("kind", bodies.TYPES)
def test_predictions_equal_the_librarys_in_the_callers_order(service, models, kind):
    response = service.ask("/v1/predict", bodies.encode({"x": X}, kind), kind)
    answer, expected = bodies.decode(response.body, kind), models[0].mixture().answer(X)
    assert response.headers["Content-Type"] == kind
    assert close(answer["y"], expected.y.numpy())
    assert answer["leaf"].tolist() == expected.leaf.tolist()
    assert answer["unfamiliar"].tolist() == expected.unfamiliar.tolist()
    assert len(set(answer["leaf"])) == 6


def test_the_client(service, models):
    client, coarse = service.client, X[:3, ::2, ::2]
    assert close(client.predict(coarse)["y"], models[0].predict(coarse))
    assert client.info() == json.loads(json.dumps(dm.load(service.folder).info()))
    for a in (X[:5], X[0], coarse):
        system = dm.Darcy(dm.Grid(a.shape[-2:])).system(a=a, f=1.0)
        answer, expected = client.solve(a=a, f=1.0, rtol=1e-10), dm.solve(system, rtol=1e-10)
        assert answer["status"].tolist() == expected.status.tolist()
        np.testing.assert_allclose(answer["u"], expected.u, atol=1e-9)
    with pytest.warns(dm.ConvergenceWarning):
        assert client.solve(a=X[0], f=1.0, max_steps=1)["status"].tolist() == ["max-steps"]
    with pytest.raises(dm.InputError, match="a must be zero or positive"):
        client.solve(a=-X[0], f=1.0)


@pytest.mark.parametrize("kind", bodies.TYPES)
def test_a_single_solve_in_every_format(service, kind):
    response = service.ask("/v1/solve", {"a": X[0], "f": 1}, Accept=kind)
    assert (response.status, response.headers["Content-Type"]) == (200, kind)
    assert b"converged" in response.body or "converged".encode("utf-32-le") in response.body


def test_real_media_over_http(service):
    fixed = np.where(np.eye(17), 1.0, np.nan)
    fields = {"a_x": X[:2], "a_y": 2.0, "f": 0, "fixed": fixed, "boundary_x1": 3}
    system = dm.Darcy(dm.Grid((17, 17))).system(
        {"x": X[:2], "y": 2.0}, 0, fixed=fixed, boundary={"x1": 3}
    )
    for more, wanted in [
        ({}, dm.solve(system)),
        ({"times": [0.1], "dt": 0.05}, dm.evolve(system, 0, [0.1], dt=0.05)),
    ]:
        found = json.loads(service.ask("/v1/solve", fields | more | {"flux": True}).body)
        np.testing.assert_allclose(found["u"], wanted.u, atol=1e-6)
        np.testing.assert_allclose(found["flux_fixed"], wanted.flux("fixed"), rtol=1e-5)
    assert service.ask("/v1/solve", fields | {"times": [1], "dt": 1e-6}).status == 413


def packed_zeros():
    body = io.BytesIO()
    np.savez_compressed(body, x=np.zeros((100, 64, 64)))
    return body.getvalue()


@pytest.mark.parametrize(
    ("route", "body", "kind", "status", "detail"),
    [
        ("predict", b'{"x": [', bodies.JSON, 400, "the body is damaged"),
        ("predict", b"[" * 10**5, bodies.JSON, 400, "the body is damaged"),
        ("predict", b"PK", bodies.NPZ, 400, "the body is damaged"),
        ("predict", b"", bodies.ARROW, 400, "the body is damaged"),
        ("predict", b"x", "text/plain", 415, "application/json"),
        ("predict", {"X": X}, bodies.JSON, 400, "x is missing, X is unknown"),
        ("predict", {"x": 1}, bodies.JSON, 400, r"x has shape \(\)"),
        ("predict", {"x": X[0]}, bodies.JSON, 400, r"x has shape \(17, 17\)"),
        ("predict", {"x": X[:1] * np.nan}, bodies.JSON, 400, "x holds NaN"),
        ("predict", {"x": np.ones((101, 2, 2))}, bodies.JSON, 413, "x has 101 samples"),
        ("predict", {"x": np.ones((1, 66, 2))}, bodies.JSON, 413, "x has 66 points"),
        ("predict", packed_zeros(), bodies.NPZ, 413, "unpacks to"),
        ("predict", [b"0" * 10**5] * 11, bodies.NPZ, 413, "over the limit"),
        ("solve", {"a": X[0]}, bodies.JSON, 400, "f is missing"),
        ("solve", {"a": X[:2], "f": X[:3]}, bodies.JSON, 400, "a has 2, f has 3"),
        ("solve", {"a": X[0], "f": np.nan}, bodies.JSON, 400, "f holds NaN"),
        ("solve", {"a": 1, "f": 1, "rtol": 0}, bodies.JSON, 400, "rtol must be"),
        ("solve", {"a": 1, "f": 1, "max_steps": 10**6}, bodies.JSON, 400, "max_steps must be"),
        ("solve", {"a": np.ones((65, 65)), "f": np.ones((50, 1, 1))}, bodies.JSON, 413, "a has"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(service, route, body, kind, status, detail):
    response = service.ask(f"/v1/{route}", body, kind)
    assert response.status == status, response.body
    assert re.search(detail, json.loads(response.body)["detail"])
    assert b"Traceback" not in response.body


def test_an_oversized_body_is_refused_before_it_is_sent(service):
    with service.stalled(10**10) as connection:
        assert connection.getresponse().status == 413


def test_the_token_guards_all_but_health_and_documentation(service):
    for path in ("/v1/model", "/metrics", "/v1/predict", "/v1/solve"):
        for header in ("", "Bearer wrong", f"Basic {TOKEN}", "Bearer é"):
            assert service.ask(path, Authorization=header).status == 401
    for path in ("/healthz", "/readyz", "/docs"):
        assert service.ask(path, Authorization="").status == 200
    paths = json.loads(service.ask("/openapi.json", Authorization="").body)["paths"]
    assert set(paths["/v1/predict"]["post"]["requestBody"]["content"]) == set(bodies.TYPES)


def test_every_process_listens_on_loopback_only(service):
    addresses = {
        connection.laddr.ip.removeprefix("::ffff:")
        for process in processes("")
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert addresses == {"127.0.0.1"}


def test_each_ingress_replica_listens_itself(service):
    for replica in (replicas := processes("ingress")):
        assert service.port in {c.laddr.port for c in replica.net_connections() if not c.raddr}
    assert (len(replicas), processes("ProxyActor")) == (2, [])


def test_a_request_that_offers_http_2_keeps_its_body(service, models):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    response = service.ask("/v1/predict", {"x": X[:2]}, **offer)
    assert close(np.array(json.loads(response.body)["y"]), models[0].predict(X[:2]))


def test_clients_share_batches_but_not_faults(service, models, wait_until):
    expected, names = models[0].predict(X), ("samples_total", "batches_total")
    # Each ingress replica reports every two seconds.
    threading.Event().wait(2.5)
    samples, batches = map(service.metric, names)

    def ask(number):
        x = X[number % 64, None] * (np.nan if number % 32 == 5 else 1)
        return service.ask("/v1/predict", bodies.encode({"x": x}, bodies.ARROW), bodies.ARROW)

    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(ask, range(128)))
    for number, response in enumerate(responses):
        if number % 32 == 5:
            assert (response.status, b"index (0, 0, 0)" in response.body) == (400, True)
        else:
            assert close(
                bodies.decode(response.body, bodies.ARROW)["y"], expected[number % 64, None]
            )
    wait_until(lambda: service.metric("samples_total") == samples + 124, 30)
    assert service.metric("batches_total") - batches < 124
    assert service.metric(r'requests_total\{route="/v1/predict",status="400"') >= 4
    assert service.metric(r'samples_total\{leaf="5"') > 0
    assert service.metric("request_seconds_count") >= 128


# Small by its size in a request, but minutes of work.
SLOW = {"a": np.exp(X[0].repeat(3, 0).repeat(3, 1)), "f": 1, "times": [1], "dt": 1e-5}


@pytest.fixture
def stepping(service, wait_until):
    """The kernel of a run in time has been compiled, which no cancelling can interrupt."""
    wait_until(lambda: service.ask("/v1/solve", SLOW | {"dt": 0.5}).status == 200, 180)


def slow_solvers_are_busy():
    niced = [
        (p, thread.id)
        for p in processes("slow-solver")
        for thread in p.threads()
        if os.getpriority(os.PRIO_PROCESS, thread.id) > p.nice()
    ]

    def spent():
        return [next(t.user_time for t in p.threads() if t.id == number) for p, number in niced]

    before = spent()
    threading.Event().wait(0.5)
    return spent() != before


@pytest.mark.usefixtures("stepping")
def test_slow_solves_leave_room_for_small_ones_and_stop_when_their_clients_go(service, wait_until):
    with ExitStack() as stack:
        sent = [stack.enter_context(closing(service.send("/v1/solve", SLOW))) for _ in range(30)]
        wait_until(slow_solvers_are_busy, 30)
        for _ in range(5):
            assert service.ask("/readyz").status == 200
            assert service.ask("/v1/solve", {"a": X[0], "f": 1}).status == 200
        answered = [one for one in sent if select.select([one.sock], [], [], 0)[0]]
        assert {one.getresponse().status for one in answered} == {503}
        assert len(sent) - len(answered) >= LIMITS["pending_requests"] // 2
    wait_until(lambda: not slow_solvers_are_busy(), 5)


@pytest.mark.usefixtures("stepping")
def test_overload_gets_503_and_a_stalled_request_or_an_endless_solve_504(service, wait_until):
    with ExitStack() as stack:
        endless = stack.enter_context(closing(service.send("/v1/solve", SLOW)))
        wait_until(slow_solvers_are_busy, 30)
        stalled = [stack.enter_context(service.stalled(10)) for _ in range(80)]
        assert service.ask("/healthz").status == service.ask("/readyz").status == 200
        responses = [connection.getresponse() for connection in stalled]
        assert endless.getresponse().status == 504
        wait_until(lambda: not slow_solvers_are_busy(), 5)
    refused = [response for response in responses if response.status == 503]
    assert {response.status for response in responses} == {503, 504}
    assert len(refused) >= 80 - 2 * LIMITS["pending_requests"]
    assert {response.headers["Retry-After"] for response in refused} == {"1"}
    assert service.ask("/v1/predict", {"x": X[:1]}).status == 200


def test_concurrent_solves_share_batches(service, wait_until):
    client, names = service.client, ("systems_total", "solve_batches_total")
    before = [service.metric(name) for name in names]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda a: client.solve(a=a, f=1.0), X))
    np.testing.assert_allclose([answer["u"] for answer in answers], DATA["u"], atol=1e-8)
    wait_until(lambda: service.metric(names[0]) >= before[0] + 64, 30)
    assert 0 < service.metric(names[1]) - before[1] < service.metric(names[0]) - before[0]


def test_um_bridges_own_client(service, models):
    url, a = f"http://any:{quote(TOKEN)}@127.0.0.1:{service.port}", X[0].ravel().tolist()
    assert umbridge.supported_models(url) == ["predict", "solve"]
    predict, solve = (umbridge.HTTPModel(url, name) for name in ("predict", "solve"))
    assert (solve.get_input_sizes(), solve.get_input_sizes({"f": 1})) == ([289, 289], [289])
    assert predict.get_input_sizes() == predict.get_output_sizes() == [289]
    assert close(np.reshape(predict([a]), (1, 17, 17)), models[0].predict(X[:1]))
    np.testing.assert_allclose(solve([a, [1] * 289])[0], DATA["u"][0].ravel(), atol=1e-8)

    sens, step = np.random.default_rng(0).normal(size=(2, 289))
    flux = {"f": 1, "rtol": 1e-12, "outputs": ["u", "flux_x1"]}
    assert solve.get_output_sizes(flux) == [289, 1]
    for model, config, output, weights, h, tolerance in [
        (solve, flux, 0, sens, 1e-4, 1e-5),
        (solve, flux, 1, np.ones(1), 1e-4, 1e-5),
        (predict, {}, 0, sens, 0.3, 1e-2),  # A short step would drown in float32's round-off.
    ]:
        ahead, behind = (model([(a + t * step).tolist()], config)[output] for t in (h, -h))
        gradient = model.gradient(output, 0, [a], weights.tolist(), config)
        slope = weights @ np.subtract(ahead, behind) / (2 * h)
        assert gradient @ step == pytest.approx(slope, rel=tolerance)

    for vectors, config, message in [
        ([a[1:]], {"f": 1}, "InvalidInput: the vector for a has 288 values, not 289"),
        ([a], {}, "InvalidInput: input has 1 vectors, but the model takes a, f"),
        ([a], {"f": 1, "max_steps": 1}, "InvalidOutput: the solve did not converge"),
        ([a], {"f": 1, "max_steps": 10**6}, "InvalidInput: max_steps must be"),
        ([a], {"f": np.ones((3, 17, 17)).tolist()}, "InvalidInput: .* one sample"),
        ([a * 1000], {}, "Too Large: the body is over the limit"),
    ]:
        with pytest.raises(Exception, match=message):
            solve(vectors, config)
    unknown = service.ask("/InputSizes", b'{"name": "other"}')
    assert json.loads(unknown.body)["error"]["type"] == "ModelNotFound"
    for path in ("/Info", "/Evaluate"):
        for header in ("", "Basic é", f"Basic {base64.b64encode(b'any:wrong').decode()}"):
            assert service.ask(path, Authorization=header).status == 401


def test_a_new_version_takes_over_with_no_failure_and_no_mixture(service, models, wait_until):
    expected = [model.predict(X) for model in models]

    def judge(y, rows, version):
        return version, tuple(close(y, whole[rows]) for whole in expected)

    with under_load(service, judge) as verdicts:
        for number in (1, 0):
            models[number].save(service.folder, overwrite=True)
            new = (digest(service.folder), (number == 0, number == 1))
            wait_until(lambda new=new: verdicts[-16:] == [new] * 16, 60)
    assert sorted(matches for _, matches in set(verdicts)) == [(False, True), (True, False)]


def test_a_pool_answers_an_ingress_that_was_deployed_with_another_folder(service, models, tmp_path):
    models[1].save(other := str(tmp_path / "model"))

    # In a task, since a handle's thread would outlive this Ray and start another.
    @ray.remote(num_cpus=0, max_calls=1)
    def ask(*arguments):
        return serve.get_deployment_handle("experts-0", "distmono").remote(*arguments).result()

    found = ray.get(ask.remote(Reference(other, digest(other)), {"x": X}, models[1].assign(X)[0]))
    assert close(found["y"], models[1].predict(X))


def test_a_damaged_manifest_leaves_the_old_version_serving(service, models):
    assert close(service.client.predict(X)["y"], models[0].predict(X))
    path = files.join(service.folder, "manifest.json")
    sound = files.read_bytes(path)
    files.write_bytes(path, sound[:50])
    threading.Event().wait(2.5)
    response = service.ask("/v1/model")
    files.write_bytes(path, sound)
    assert response.headers["X-Model-Version"] == digest(service.folder)


def test_a_killed_expert_replica_costs_no_request(service, models, wait_until):
    expected = models[0].predict(X)
    replicas = processes("experts-0")
    assert len(replicas) == 2
    with under_load(service, lambda y, rows, _: close(y, expected[rows])) as verdicts:
        wait_until(lambda: len(verdicts) > 20)
        # Held first, so that calls are certainly inside it when it dies.
        replicas[0].suspend()
        threading.Event().wait(0.3)
        replicas[0].kill()
        before = len(verdicts)
        wait_until(lambda: len(verdicts) > before + 40, 60)
    assert all(verdicts)


def test_what_cannot_be_served_is_refused_before_it_starts(service, monkeypatch, free_port):
    def refused(message, host="127.0.0.1", port=None, **settings):
        with pytest.raises(dm.InputError, match=message):
            running(
                {"model": service.folder} | settings, host, port or free_port(), None
            ).__enter__()

    monkeypatch.delenv("DISTMONO_TOKEN")
    refused("set DISTMONO_TOKEN, or add --allow-anonymous", host="0.0.0.0")
    refused("cannot listen on", port=service.port)
    refused("nowhere", model="nowhere")
    refused("poolz", poolz=1)
    refused("listens at 127.0.0.1")
    with pytest.raises(dm.InputError, match="cannot fit"):
        assemble(ServiceSettings.of(model=service.folder, gpus=1, replicas=10**4), None)


def test_a_lost_ingress_replica_leaves_the_other_and_a_lost_solver_is_reported(service, wait_until):
    (lost := processes("ingress")[0]).kill()
    psutil.wait_procs([lost], 10)
    assert [service.ask("/readyz").status for _ in range(8)] == [200] * 8

    def reported():
        # Serve may replace one replica before it misses the other, so the new ones go too.
        for replica in processes(":solver"):
            with suppress(psutil.NoSuchProcess):
                replica.kill()
        return b"solver has no running replica" in service.ask("/readyz").body

    wait_until(reported, 40, pause=0.2)
    assert service.ask("/healthz").status == 200


def test_a_port_is_taken_while_its_service_is_still_starting(
    models, tmp_path, monkeypatch, free_port
):
    models[0].save(folder := str(tmp_path / "model"))
    start = partial(running, {"model": folder}, "127.0.0.1", port := free_port(), None)

    def start_another(address):
        monkeypatch.setattr(session, "attach", lambda address: pytest.fail("both would start"))
        start().__enter__()

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(session, "attach", start_another)
    with pytest.raises(dm.InputError, match="cannot listen on"):
        start().__enter__()
    listener.claim("127.0.0.1", port).close()


def test_stopping_finishes_short_requests_and_refuses_endless_ones(monkeypatch, free_port):
    monkeypatch.setattr(listener, "_GRACE_SECONDS", 1)
    service = Service(free_port(), "")

    async def stop_under_requests():
        arrived = asyncio.Barrier(3)

        async def app(scope, receive, send):
            await arrived.wait()
            await asyncio.sleep(float(scope["path"][1:]))
            await Response()(scope, receive, send)

        server = listener.Listener(app, ("127.0.0.1", service.port))
        asked = asyncio.gather(*(asyncio.to_thread(service.ask, path) for path in ("/0.5", "/30")))
        await arrived.wait()
        await server.close()
        return [response.status for response in await asked]

    assert asyncio.run(stop_under_requests()) == [200, 503]


@pytest.mark.parametrize("url", ["host:8000", "http://host:port", "http://[::1"])
def test_the_client_refuses_a_malformed_address(url):
    with pytest.raises(dm.InputError, match="must be like"):
        Client(url)

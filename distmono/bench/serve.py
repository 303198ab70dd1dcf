"""Load tests of `distmono serve`, compared with an empty Serve application and with the library."""

import contextlib
import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import safetensors.torch
import torch
from ray import serve

from distmono import files
from distmono.bench.load import Load, load
from distmono.core.grid import Grid
from distmono.files import bodies
from distmono.job.report import Report, Row
from distmono.mixture import Experts, MoNO
from distmono.model.fitting import fit
from distmono.model.model import Model
from distmono.model.model import load as load_model
from distmono.problems import Darcy
from distmono.problems.random_fields import gaussian_field
from distmono.runtime import session
from distmono.runtime.ray_internals import keep_on_loopback
from distmono.serving.application import ONE_LOOP
from distmono.serving.client import Client
from distmono.serving.lifetime import deploy, listening, running
from distmono.solvers import solve
from distmono.trees import Envelopes, grow
from distmono.work.runner import Progress
from distmono.work.timing import Stopwatch, timed

CASES = ("leaves-16", "leaves-256", "solves", "crowded", "proxy", "start")

_GRID, _SMALL, _LARGE = Grid((64, 64)), Darcy(Grid((65, 65))), Darcy(Grid((513, 513)))
_CLIENTS, _BATCH, _BATCH_CLIENTS = 16, 1024, 2
_PROXY_TARGET = 0.85
_PREDICT, _SOLVE = ("/v1/predict", bodies.ARROW), ("/v1/solve", bodies.NPZ)


def run(out: str, seconds: float, progress: Progress, cases: Sequence[str] = CASES) -> list[Row]:
    """Run each load test for `seconds` after a warm-up, write the report, and return its rows."""
    sizes = [int(case.removeprefix("leaves-")) for case in cases if case.startswith("leaves-")]
    x = gaussian_field(_GRID, _BATCH, np.random.default_rng(0)).float().numpy()
    label, steps = "Serving under load", max(1, len(sizes)) + 1
    progress(label, 0, steps)
    rows: list[Row] = []
    if sizes or "solves" in cases:
        idle = _idle_application(seconds)
        rows.append(_row("Serve doing nothing, 16 clients", None, "requests/s", idle))
    # The first model also has a problem to solve, which saves starting another service.
    solves = {"solves", "crowded"} & set(cases)
    if solves and not sizes:
        sizes = [0]
    for done, leaves in enumerate(sizes, 1):
        progress(label, done, steps)
        with tempfile.TemporaryDirectory() as folder:
            path = files.join(folder, "model")
            Model(_mixture(x, leaves) if leaves else None, _SMALL if solves else None).save(path)
            with _service(path) as (port, service):
                if leaves:
                    rows += _predictions(path, port, service, x, idle, seconds)
                if "solves" in solves:
                    rows += _solves(port, idle, seconds)
                if "crowded" in solves:
                    rows += _crowded(port, seconds)
        solves = set()
    if "proxy" in cases:
        rows += _behind_the_proxy(seconds)
    if "start" in cases:
        rows += _start()
    progress(label, steps, steps)

    report = Report("Serving")
    report.text(
        "The clients share the machine with the service, and replicas do not autoscale here. "
        "The application that does nothing is behind Serve's proxy, which the service bypasses "
        "on its own Ray. The case behind the proxy takes the path that a cluster uses. "
        "Predictions are 64 x 64 in single precision, sent as Arrow, and the library uses all the "
        "cores. Each leaf has its own perturbation of one briefly fitted coefficient expert. "
        "Memory is summed over all the processes of the service after the load; PSS counts a "
        "shared page once and RSS once for each process. The replicas set glibc to keep freed "
        "memory; the library runs with its defaults."
    )
    report.text(
        "Solves are Darcy systems with different random coefficients, to 1e-8, sent as npz. A "
        "small one is 65 x 65. In the crowded case 16 clients keep the service full of 513 x 513 "
        "ones, and the ratio is the small solves' 99th percentile over their median when idle."
    )
    report.table(rows)
    report.write(out, rows)
    return rows


def _solve_bodies(problem: Darcy, count: int) -> list[bytes]:
    return [
        bodies.encode({"a": a, "f": 1.0}, bodies.NPZ) for a in problem.draw(count, 0)["a"].numpy()
    ]


def _solves(port: int, idle: Load, seconds: float) -> list[Row]:
    a, client = _SMALL.draw(_CLIENTS, 0)["a"].numpy(), Client(f"http://127.0.0.1:{port}")
    with ThreadPoolExecutor(_CLIENTS) as pool:
        u = np.stack(list(pool.map(lambda one: client.solve(a=one, f=1.0)["u"], a)))
    if np.abs(u - solve(_SMALL.system(a, 1.0)).u).max() > 1e-6 * np.abs(u).max():
        raise RuntimeError("the service's solutions differ from the library's")
    found = _warm_load(port, _solve_bodies(_SMALL, 256), _CLIENTS, seconds, _SOLVE)
    return [_row("one small solve, 16 clients", None, "requests/s", found, idle.per_second)]


def _behind_the_proxy(seconds: float) -> list[Row]:
    """Load an empty application and then the service, both behind the proxy of one Ray."""
    small, rows = _solve_bodies(_SMALL, 256), list[Row]()

    def measure(case: str, requests: Sequence[bytes], peer: float | None) -> Row:
        load(port, _SOLVE[0], requests, _SOLVE[1], _CLIENTS, max(1, seconds / 5))
        before, watch = _cpu_seconds(psutil.Process()), Stopwatch()
        found = load(port, _SOLVE[0], requests, _SOLVE[1], _CLIENTS, seconds)
        answered = found.per_second * watch.elapsed
        spent = _cpu_seconds(psutil.Process()) - before
        return _row(case, None, "requests/s", found, peer) | {"CPU ms": 1e3 * spent / answered}

    with tempfile.TemporaryDirectory() as folder, session.embedded(), _without_a_token():
        port = _free_port()
        with listening("127.0.0.1", port):
            deploy(_idle())
            rows.append(measure("Serve doing nothing, behind the proxy", [b""], None))
        path = files.join(folder, "model")
        Model(None, _SMALL).save(path)
        with running({"model": path, "max_replicas": 1}, "127.0.0.1", port, "auto"):
            ours = measure("one small solve, behind the proxy", small, rows[0]["value"])
    met = ours["ratio"] >= _PROXY_TARGET and not ours["failed"]
    return [*rows, {**ours, "target": _PROXY_TARGET, "met": "yes" if met else "no"}]


@contextlib.contextmanager
def _without_a_token() -> Iterator[None]:
    token = os.environ.pop("DISTMONO_TOKEN", None)
    try:
        yield
    finally:
        if token is not None:
            os.environ["DISTMONO_TOKEN"] = token


def _start() -> list[Row]:
    """Start the command, and ask it for one solve on a finer grid than its model's."""
    problem = Darcy(Grid((257, 257)))
    a, watch = problem.draw(1, 0)["a"].numpy()[0], Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        path = files.join(folder, "model")
        Model(None, _SMALL).save(path)
        with _service(path) as (port, service):
            starting, spent = watch.elapsed, _cpu_seconds(service)
            with watch:
                u = Client(f"http://127.0.0.1:{port}").solve(a=a, f=1.0)["u"]
    if np.abs(u - solve(problem.system(a, 1.0), device="cpu").u).max() > 1e-6 * np.abs(u).max():
        raise RuntimeError("the service's solution differs from the library's")
    return [
        {"case": "starting the service", "value": starting, "unit": "s", "CPU ms": 1e3 * spent},
        {"case": "its first solve, of 257 x 257", "value": watch.seconds, "unit": "s"},
    ]


def _cpu_seconds(parent: psutil.Process) -> float:
    """The CPU time so far of a process and of all under it, including those that have ended."""
    total = 0.0
    for process in [parent, *parent.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _crowded(port: int, seconds: float) -> list[Row]:
    small, large = _solve_bodies(_SMALL, 256), _solve_bodies(_LARGE, 4)
    alone, lead = _warm_load(port, small, 1, seconds, _SOLVE), min(seconds, 2)
    with ThreadPoolExecutor(2) as pool:
        crowd = pool.submit(load, port, _SOLVE[0], large, _SOLVE[1], _CLIENTS, seconds + lead)
        probes = pool.submit(_probe, port, crowd.done)
        time.sleep(lead)
        beside = load(port, _SOLVE[0], small, _SOLVE[1], 1, seconds)
    statuses = probes.result()
    return [
        _row("one small solve, idle", None, "requests/s", alone),
        _row("one small solve, crowded", None, "requests/s", beside)
        | {"ratio": beside.p99_ms / alone.median_ms},
        _row("the crowd's large solves", None, "requests/s", crowd.result()),
        {
            "case": "/readyz, crowded",
            "value": len(statuses),
            "unit": "probes",
            "failed": len(statuses) - statuses.count(200),
        },
    ]


def _probe(port: int, done: Callable[[], bool]) -> list[int]:
    """Poll /readyz five times a second until `done()`, and return the HTTP statuses."""
    statuses = []
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    ) as connection:
        while not done():
            connection.request("GET", "/readyz")
            with connection.getresponse() as response:
                response.read()
            statuses.append(response.status)
            time.sleep(0.2)
    return statuses


def _predictions(
    path: str, port: int, service: psutil.Process, x: np.ndarray, idle: Load, seconds: float
) -> list[Row]:
    model = load_model(path)
    leaves, expected = len(model.mixture().leaves), model.predict(x)
    own = len(x) / timed(lambda: model.answer(x), seconds=seconds / 2).seconds
    answer = Client(f"http://127.0.0.1:{port}").predict(x)["y"]
    if np.abs(answer - expected).max() > 1e-4 * np.abs(expected).max():
        raise RuntimeError("the service's answers differ from the library's")
    singles = [bodies.encode({"x": sample[None]}, bodies.ARROW) for sample in x]
    single = _warm_load(port, singles, _CLIENTS, seconds)
    batch = _warm_load(port, [bodies.encode({"x": x}, bodies.ARROW)], _BATCH_CLIENTS, seconds)
    memory = _memory(service)
    batch = batch._replace(per_second=batch.per_second * len(x))
    return [
        _row("one sample, 16 clients", leaves, "requests/s", single, idle.per_second),
        {
            "case": "batches of 1,024, in process",
            "leaves": leaves,
            "value": own,
            "unit": "samples/s",
        },
        _row("batches of 1,024, served", leaves, "samples/s", batch, own),
        *(
            {"case": f"memory, {k}", "leaves": leaves, "value": v, "unit": "GB"}
            for k, v in memory.items()
        ),
    ]


def _row(
    case: str, leaves: int | None, unit: str, found: Load, peer: float | None = None
) -> dict[str, Any]:
    return {
        "case": case,
        "leaves": leaves,
        "value": found.per_second,
        "unit": unit,
        "ratio": found.per_second / peer if peer else None,
        "median ms": found.median_ms,
        "99% ms": found.p99_ms,
        "failed": found.failed,
    }


def _warm_load(
    port: int,
    requests: Sequence[bytes],
    clients: int,
    seconds: float,
    route: tuple[str, str] = _PREDICT,
) -> Load:
    load(port, route[0], requests, route[1], clients, seconds / 5)
    return load(port, route[0], requests, route[1], clients, seconds)


def _mixture(x: np.ndarray, leaves: int) -> MoNO:
    """Build a mixture of `leaves` leaves, whose experts are perturbed copies of one fitted expert.

    The tree is grown here, because training would prune the splits that do not help.
    """
    mono = fit(
        {"x": x[:256], "y": np.tanh(x[:256])}, leaves=1, expert="coefficient", steps=20
    ).mixture()
    tree = grow(mono.source.space, mono.source.encode(mono.source.arrange(x)), leaves)
    count, weights = len(tree.leaves), safetensors.torch.load(mono.experts.read(0))

    def perturbed(leaf: int) -> bytes:
        generator = torch.Generator().manual_seed(leaf)
        noise = {
            k: 1 + 0.05 * torch.randn(w.shape, generator=generator) for k, w in weights.items()
        }
        return safetensors.torch.save({name: w * noise[name] for name, w in weights.items()})

    experts = Experts(mono.experts.blueprint, perturbed)
    envelopes = Envelopes(torch.cat([mono.envelopes.rows] * count))
    records = [*mono.leaves] * count
    return replace(mono, tree=tree, experts=experts, leaves=records, envelopes=envelopes)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def _service(path: str) -> Iterator[tuple[int, psutil.Popen]]:
    port = _free_port()
    command = [
        sys.executable,
        "-m",
        "distmono",
        "serve",
        path,
        f"--port={port}",
        "--max-replicas=1",
    ]
    own = {k: v for k, v in os.environ.items() if k not in ("DISTMONO_TOKEN", "RAY_ADDRESS")}
    # Its messages go to our standard error, where they are seen even if it hangs.
    with psutil.Popen(command, env=own, stdout=subprocess.PIPE) as service:
        try:
            if not service.stdout.readline():
                raise RuntimeError("the service did not start; its messages above say why")
            yield port, service
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                service.terminate()


def _memory(service: psutil.Process) -> dict[str, float]:
    found = []
    for process in [service, *service.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append(process.memory_full_info())
    kinds = [kind for kind in ("pss", "rss") if hasattr(found[0], kind)]
    return {kind.upper(): sum(getattr(one, kind) for one in found) / 1e9 for kind in kinds}


def _idle_application(seconds: float) -> Load:
    # The port is chosen once Ray has taken its own.
    with session.embedded(), listening("127.0.0.1", port := _free_port()):
        deploy(_idle())
        return _warm_load(port, [b""], _CLIENTS, seconds)


def _idle() -> serve.Application:
    """A Serve application of two chained deployments that do nothing.

    It has empty bodies, no access log and no limit that the clients reach.
    """

    # Defined here, so that its replicas need not import this module, and torch with it.
    class Idle:
        def __init__(self, behind: Any = None) -> None:
            keep_on_loopback()
            self._behind = behind

        async def __call__(self, request: Any = None) -> str:
            return await self._behind.remote() if self._behind else ""

    options = {"num_cpus": 0, "runtime_env": {"env_vars": ONE_LOOP}}
    idle = serve.deployment(Idle, max_ongoing_requests=100, ray_actor_options=options)
    front, back = idle.options(name="front"), idle.options(name="back")
    return front.bind(back.bind())

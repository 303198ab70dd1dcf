"""`distmono serve` under load, beside a Serve application that does nothing and the library."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch
from ray import serve

from distmono import files
from distmono.bench.load import Load, load
from distmono.bench.report import Report, Row
from distmono.core.grid import Grid
from distmono.core.runner import Progress
from distmono.core.timing import timed
from distmono.files import bodies
from distmono.mixture import Envelopes, Experts, grow
from distmono.model.fitting import fit
from distmono.model.model import Model
from distmono.model.model import load as load_model
from distmono.problems.random_fields import gaussian_field
from distmono.runtime import session
from distmono.runtime.client import Client
from distmono.runtime.ray_internals import keep_on_loopback
from distmono.runtime.serving.lifetime import deploy, listening

LEAVES = (16, 256)
_GRID = Grid((64, 64))
_CLIENTS, _BATCH, _BATCH_CLIENTS = 16, 1024, 2


def run(out: str, seconds: float, progress: Progress, sizes: Sequence[int] = LEAVES) -> list[Row]:
    """Measure each figure for `seconds`, after a warm-up."""
    x = gaussian_field(_GRID, _BATCH, np.random.default_rng(0)).float().numpy()
    label, steps = "Serving under load", len(sizes) + 1
    progress(label, 0, steps)
    idle = _idle_application(seconds)
    rows = [_row("Serve doing nothing, 16 clients", None, "requests/s", idle)]
    for done, leaves in enumerate(sizes, 1):
        progress(label, done, steps)
        with tempfile.TemporaryDirectory() as folder:
            path = files.join(folder, "model")
            _model(x, leaves).save(path)
            rows += _measure(path, x, idle, seconds)
    progress(label, steps, steps)

    report = Report("Serving")
    report.text(
        "Inputs and outputs are 64 x 64 in single precision, sent as Arrow. The clients share the "
        "machine with the service, and the library uses all its cores. Every leaf has its own copy "
        "of one briefly fitted coefficient expert, since speed does not depend on the weights. "
        "Replicas do not autoscale here. "
        "Memory is summed over all the processes of the service after the load; PSS counts a "
        "shared page once and RSS once for each process. The replicas set glibc to keep freed "
        "memory; the library runs with its defaults."
    )
    report.table(rows)
    report.write(out, rows)
    return rows


def _measure(path: str, x: np.ndarray, idle: Load, seconds: float) -> list[Row]:
    model = load_model(path)
    leaves, expected = len(model.mixture().leaves), model.predict(x)
    own = len(x) / timed(lambda: model.answer(x), seconds=seconds / 2).seconds
    with _service(path) as (port, service):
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


def _row(case: str, leaves: int | None, unit: str, found: Load, peer: float | None = None) -> Row:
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


def _warm_load(port: int, requests: Sequence[bytes], clients: int, seconds: float) -> Load:
    load(port, "/v1/predict", requests, bodies.ARROW, clients, seconds / 5)
    return load(port, "/v1/predict", requests, bodies.ARROW, clients, seconds)


def _model(x: np.ndarray, leaves: int) -> Model:
    """Training would prune splits that do not help, so the tree is grown here."""
    mono = fit(
        {"x": x[:256], "y": np.tanh(x[:256])}, leaves=1, expert="coefficient", steps=20
    ).mixture()
    tree = grow(mono.source.space, mono.source.encode(mono.source.arrange(x)), leaves)
    count, content = len(tree.leaves), mono.experts.read(0)
    experts = Experts(mono.experts.blueprint, lambda leaf: content)
    envelopes = Envelopes(torch.cat([mono.envelopes.rows] * count))
    records = [*mono.leaves] * count
    return Model(replace(mono, tree=tree, experts=experts, leaves=records, envelopes=envelopes))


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
    with psutil.Popen(command, env=own, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as service:
        try:
            if not service.stdout.readline():
                raise RuntimeError(f"the service did not start: {service.stderr.read().decode()}")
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
    """Two deployments, with empty bodies, no access log and no limit that the clients reach."""

    # Defined here, so that its replicas need not import this module, and torch with it.
    class Idle:
        def __init__(self, behind: Any = None) -> None:
            keep_on_loopback()
            self._behind = behind

        async def __call__(self, request: Any = None) -> str:
            return await self._behind.remote() if self._behind else ""

    port = _free_port()
    idle = serve.deployment(Idle, max_ongoing_requests=100, ray_actor_options={"num_cpus": 0})
    front, back = idle.options(name="front"), idle.options(name="back")
    with session.embedded(), listening("127.0.0.1", port):
        deploy(front.bind(back.bind()))
        return _warm_load(port, [b""], _CLIENTS, seconds)

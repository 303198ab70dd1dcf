"""Prometheus metrics, summed over every ingress replica so that any of them can be scraped."""

from collections import Counter
from dataclasses import dataclass, field

import prometheus_client as prometheus

from distmono.runtime.ray_internals import keep_on_loopback

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


@dataclass
class Tally:
    """An ingress replica's counts since its last report."""

    requests: list[tuple[str, int, float]] = field(default_factory=list)
    leaves: Counter[int] = field(default_factory=Counter)
    statuses: Counter[str] = field(default_factory=Counter)
    unfamiliar: int = 0
    batches: int = 0
    solve_batches: int = 0


class Metrics:
    """The deployment that holds the Prometheus registry."""

    def __init__(self) -> None:
        keep_on_loopback()
        self._registry = prometheus.CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, labels, "distmono", registry=self._registry)

        self._requests = counter("requests", "Requests answered.", "route", "status")
        self._samples = counter("samples", "Samples predicted.", "leaf")
        self._unfamiliar = counter("unfamiliar", "Samples unlike their leaf's training data.")
        self._batches = counter("batches", "Batches that predictions were joined into.")
        self._solve_batches = counter("solve_batches", "Batches that small solves ran in.")
        self._systems = counter("systems", "Systems solved.", "status")
        self._seconds = prometheus.Histogram(
            "distmono_request_seconds",
            "Time in the ingress.",
            ["route"],
            registry=self._registry,
            buckets=_SECONDS,
        )

    async def add(self, tally: Tally) -> None:
        for route, status, seconds in tally.requests:
            self._requests.labels(route, status).inc()
            self._seconds.labels(route).observe(seconds)
        for leaf, count in tally.leaves.items():
            self._samples.labels(leaf).inc(count)
        for name, count in tally.statuses.items():
            self._systems.labels(name).inc(count)
        self._unfamiliar.inc(tally.unfamiliar)
        self._batches.inc(tally.batches)
        self._solve_batches.inc(tally.solve_batches)

    async def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

"""A closed-loop load on an HTTP service of this machine."""

import http.client
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from distmono.work.timing import Stopwatch


class Load(NamedTuple):
    """The throughput and latencies of a load test. They count only requests answered with 200."""

    per_second: float
    median_ms: float
    p99_ms: float
    failed: int


def load(
    port: int, path: str, bodies: Sequence[bytes], content_type: str, clients: int, seconds: float
) -> Load:
    """Run a load test, in which each client posts `bodies` in turn over one connection."""
    whole = Stopwatch()

    def client(turn: int) -> list[float | None]:
        latencies: list[float | None] = []
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        while whole.elapsed < seconds or not latencies:
            request = Stopwatch()
            connection.request(
                "POST", path, bodies[turn % len(bodies)], {"Content-Type": content_type}
            )
            response = connection.getresponse()
            response.read()
            latencies.append(request.elapsed if response.status == 200 else None)
            turn += clients
        connection.close()
        return latencies

    with ThreadPoolExecutor(clients) as pool:
        outcomes = [one for part in pool.map(client, range(clients)) for one in part]
    elapsed = whole.elapsed
    good = sorted(1000 * latency for latency in outcomes if latency is not None)
    if not good:
        raise RuntimeError(f"every request to {path} failed")
    p99 = good[int(0.99 * len(good))]
    return Load(len(good) / elapsed, statistics.median(good), p99, len(outcomes) - len(good))

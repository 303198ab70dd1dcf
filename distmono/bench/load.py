"""A closed-loop load on an HTTP service of this machine."""

import http.client
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple


class Load(NamedTuple):
    """Only requests answered with 200 count towards the rate and the latencies."""

    per_second: float
    median_ms: float
    p99_ms: float
    failed: int


def load(
    port: int, path: str, bodies: Sequence[bytes], content_type: str, clients: int, seconds: float
) -> Load:
    """Each client posts the bodies in turn, over one connection, until the time is up."""
    start = time.perf_counter()

    def client(turn: int) -> list[float | None]:
        latencies: list[float | None] = []
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        while (sent := time.perf_counter()) < start + seconds or not latencies:
            connection.request(
                "POST", path, bodies[turn % len(bodies)], {"Content-Type": content_type}
            )
            response = connection.getresponse()
            response.read()
            latencies.append(time.perf_counter() - sent if response.status == 200 else None)
            turn += clients
        connection.close()
        return latencies

    with ThreadPoolExecutor(clients) as pool:
        outcomes = [one for part in pool.map(client, range(clients)) for one in part]
    elapsed = time.perf_counter() - start
    good = sorted(1000 * latency for latency in outcomes if latency is not None)
    if not good:
        raise RuntimeError(f"every request to {path} failed")
    p99 = good[int(0.99 * len(good))]
    return Load(len(good) / elapsed, statistics.median(good), p99, len(outcomes) - len(good))

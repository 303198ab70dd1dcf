"""Work on Ray: connecting to a cluster, its tasks, and Ray Train.

Ray's helper processes import this package too, so importing it loads neither torch nor Ray.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distmono.runtime.runner import RayRunner
    from distmono.work.runner import Progress


@contextmanager
def connect(
    address: str | None = None,
    *,
    storage: str | None = None,
    progress: "Progress | None" = None,
    gpus: float | None = None,
    workers: int | None = None,
) -> "Iterator[RayRunner]":
    """Yield a `Runner` on a Ray cluster, or on an embedded Ray that stops with the block.

    Args:
        address: A cluster's HOST:PORT, or "auto". A Ray job needs none.
        storage: The folder that workers will use. Every node must reach it.
        progress: Called after each finished task or fit.
        gpus: The share of a GPU for each training worker. By default 1, if the cluster has any.
        workers: How many workers. By default as many as the cluster has room for.
    """
    import ray

    from distmono.runtime import resources, session
    from distmono.runtime.runner import RayRunner

    ray_stays = ray.is_initialized()
    with session.attach(address):
        demand = resources.Demand.checked(gpus, workers)
        if storage:
            resources.check_shared(storage)
        runner = RayRunner(demand, progress or (lambda label, done, total: None))
        try:
            yield runner
        finally:
            runner.close(ray_stays)

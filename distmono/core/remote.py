"""The cluster that `with cluster():` has opened, as the code that gives it work sees it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from distmono.core.runner import Item, Result, Runner


class Cluster(NamedTuple):
    """`room()` counts the solves that run at once. `folder()` lends a folder that all nodes see."""

    runner: Runner
    room: Callable[[], int]
    folder: Callable[[], AbstractContextManager[str]]


_current: ContextVar[Cluster | None] = ContextVar("cluster", default=None)
current = _current.get


@contextmanager
def using(cluster: Cluster | None) -> Iterator[None]:
    """With None, the block's work stays in this process, as it must if it is being timed."""
    token = _current.set(cluster)
    try:
        yield
    finally:
        _current.reset(token)


def each(
    label: str, function: Callable[[Item], Result], items: Sequence[Item], gpu: bool = False
) -> list[Result]:
    """`function` of each item: on the cluster, if one is open and there are several."""
    if (cluster := current()) and len(items) > 1:
        return list(cluster.runner.map(label, function, items, gpu=gpu))
    return [function(item) for item in items]

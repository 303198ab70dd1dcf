"""Access to the cluster that `with cluster():` has opened, for code that submits work to it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from distmono.work.runner import Item, Result, Runner


class Cluster(NamedTuple):
    """An open cluster and its runner.

    `room()` returns how many solves can run at once. `folder()` is a context manager that yields a
    temporary folder which all nodes can reach.
    """

    runner: Runner
    room: Callable[[], int]
    folder: Callable[[], AbstractContextManager[str]]


_current: ContextVar[Cluster | None] = ContextVar("cluster", default=None)
current = _current.get


@contextmanager
def using(cluster: Cluster | None) -> Iterator[None]:
    """Make `cluster` the current cluster inside the block.

    With None the block's work stays in this process, as it must if it is being timed.
    """
    token = _current.set(cluster)
    try:
        yield
    finally:
        _current.reset(token)


def each(
    label: str, function: Callable[[Item], Result], items: Sequence[Item], gpu: bool = False
) -> list[Result]:
    """Map `function` over `items`, on the cluster if one is open and there are several items."""
    if (cluster := current()) and len(items) > 1:
        return list(cluster.runner.map(label, function, items, gpu=gpu))
    return [function(item) for item in items]

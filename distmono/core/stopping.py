"""A way to stop a solve between its blocks and steps, for a process that runs one at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_checks: list[Callable[[], None]] = []


def check() -> None:
    for one in _checks:
        one()


@contextmanager
def checking(one: Callable[[], None]) -> Iterator[None]:
    """Inside the block, solves on every thread call `one`, which stops them by raising."""
    _checks.append(one)
    try:
        yield
    finally:
        _checks.remove(one)

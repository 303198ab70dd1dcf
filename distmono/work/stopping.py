"""Cooperative cancellation of a solve between blocks and steps, in a process that runs only one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_checks: list[Callable[[], None]] = []


def check() -> None:
    """Call the callbacks that `checking` has registered. They raise to cancel the current solve."""
    for one in _checks:
        one()


@contextmanager
def checking(one: Callable[[], None]) -> Iterator[None]:
    """Make solves on every thread call `one` inside the block. It cancels them by raising."""
    _checks.append(one)
    try:
        yield
    finally:
        _checks.remove(one)

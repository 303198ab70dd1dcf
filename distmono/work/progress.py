"""Showing how far a stage has got, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[str, int, int], None]
"""A callback that takes a stage's label, the number of pieces done and the total number."""

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress() -> Iterator[Progress]:
    """Yield a `Progress` that draws bars on a terminal, and writes a few plain lines in a log."""
    if not sys.stderr.isatty():
        yield _lines()
        return
    from rich import progress as rich
    from rich.console import Console

    bars = rich.Progress(
        rich.SpinnerColumn(),
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TimeElapsedColumn(),
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),
    )
    running: dict[str, rich.TaskID] = {}

    def draw(label: str, done: int, total: int) -> None:
        if label not in running:
            running[label] = bars.add_task(label, total=total)
        bars.update(running[label], completed=done, total=total)
        if done == total:
            del running[label]

    with bars:
        yield draw


def _lines() -> Progress:
    started: dict[str, float] = {}
    written = 0.0

    def write(label: str, done: int, total: int) -> None:
        nonlocal written
        now = time.monotonic()
        if label not in started or done == total or now - written > _SECONDS_BETWEEN_LINES:
            spent = now - started.setdefault(label, now)
            print(f"{label}: {done}/{total} ({spent:.0f} s)", file=sys.stderr, flush=True)
            written = now
        if done == total:
            del started[label]

    return write

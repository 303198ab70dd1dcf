"""Showing how far a stage has got, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

Progress = Callable[[str, int, int], None]
"""A callback that takes a stage's label, the number of pieces done and the total number."""

_SECONDS_BETWEEN_LINES = 10
_QUIET_SECONDS = 5

_shown: ContextVar[Progress | None] = ContextVar("shown", default=None)
_listener: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)


def advance(steps: float) -> None:
    """Tell whoever is `listening` that the work in hand has gone this many steps further."""
    if listener := _listener.get():
        listener(steps)


@contextmanager
def listening(listener: Callable[[float], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def counting(label: str, total: float) -> Iterator[None]:
    """Inside `when_slow`, show the steps that this block `advance`s as hundredths of `total`."""
    show, done, hundredths = _shown.get() or (lambda *_: None), 0.0, -1

    def count(steps: float) -> None:
        nonlocal done, hundredths
        done += steps
        if (now := min(int(100 * done / total), 99)) > hundredths:
            hundredths = now
            show(label, now, 100)

    with listening(count):
        yield
    show(label, 100, 100)


@contextmanager
def when_slow() -> Iterator[None]:
    """Show the progress of each `counting` block, once this one has lasted a few seconds."""
    start, stages = time.monotonic(), set[str]()
    with ExitStack() as stack:
        display = cache(lambda: stack.enter_context(progress()))

        def show(label: str, done: int, total: int) -> None:
            if time.monotonic() - start > _QUIET_SECONDS and (done < total or label in stages):
                stages.add(label)
                display()(label, done, total)

        stack.callback(_shown.reset, _shown.set(show))
        yield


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
        rich.TimeRemainingColumn(),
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
    started: dict[str, tuple[float, int]] = {}  # the time of a stage's first report, and its count
    written = 0.0

    def write(label: str, done: int, total: int) -> None:
        nonlocal written
        now = time.monotonic()
        if label not in started or done == total or now - written > _SECONDS_BETWEEN_LINES:
            then, first = started.setdefault(label, (now, done))
            line = f"{label}: {done}/{total} ({now - then:.0f} s)"
            if first < done < total:
                line += f", about {(now - then) * (total - done) / (done - first):.0f} s left"
            print(line, file=sys.stderr, flush=True)
            written = now
        if done == total:
            del started[label]

    return write

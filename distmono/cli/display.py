"""What commands show. Results go to standard output; progress and notes to standard error."""

import json
import logging
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distmono.core.runner import Progress

_SECONDS_BETWEEN_LINES = 10


def say(text: str = "") -> None:
    print(text, flush=True)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class _Notes(logging.Handler):
    """Shows each remark once, although a command may open a file several times."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._shown:
            self._shown.add(text)
            note(text)


@contextmanager
def remarks() -> Iterator[None]:
    """Show what the library logs, such as how it understood a file."""
    logger, handler = logging.getLogger("distmono"), _Notes()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def as_json(value: Any) -> None:
    say(json.dumps(value, indent=2))


def table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Show rows in aligned columns. Nothing is cut to fit, so a log holds every figure."""
    from distmono.bench.report import columns, display

    lines: list[list[str]] = [[] for _ in range(len(rows) + 1)]
    for name in columns(rows):
        cells = [name, *(display(row.get(name)) for row in rows)]
        numeric = any(isinstance(row.get(name), int | float) for row in rows)
        width = max(map(len, cells))
        for line, cell in zip(lines, cells, strict=True):
            line.append(cell.rjust(width) if numeric else cell.ljust(width))
    for line in lines:
        say("  ".join(line).rstrip())


@contextmanager
def progress() -> "Iterator[Progress]":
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


def _lines() -> "Progress":
    started: dict[str, float] = {}
    written = 0.0

    def write(label: str, done: int, total: int) -> None:
        nonlocal written
        now = time.monotonic()
        if label not in started or done == total or now - written > _SECONDS_BETWEEN_LINES:
            note(f"{label}: {done}/{total} ({now - started.setdefault(label, now):.0f} s)")
            written = now
        if done == total:
            del started[label]

    return write

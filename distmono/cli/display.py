"""What commands show. Results go to standard output; progress and notes to standard error."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from distmono.work.progress import progress as progress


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
    from distmono.job.report import columns, display

    lines: list[list[str]] = [[] for _ in range(len(rows) + 1)]
    for name in columns(rows):
        cells = [name, *(display(row.get(name)) for row in rows)]
        numeric = any(isinstance(row.get(name), int | float) for row in rows)
        width = max(map(len, cells))
        for line, cell in zip(lines, cells, strict=True):
            line.append(cell.rjust(width) if numeric else cell.ljust(width))
    for line in lines:
        say("  ".join(line).rstrip())

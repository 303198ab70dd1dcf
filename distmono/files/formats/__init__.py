"""Readers and writers of file formats, one module for each.

Each has `KIND`, its name in messages, and `read(path, stack)`, which returns a `Column` for each
array and leaves open files on the `ExitStack`. A name that cannot be read has an `InputError` in
place of its column. A format that takes results also has `writer(path)`, a context that yields a
function to append a block.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from distmono.core import memory
from distmono.files.storage import name_of

NamedArrays = dict[str, np.ndarray]

log = logging.getLogger("distmono.files")
"""The logger for how a file was interpreted and what was skipped. Commands show all of it."""

SPACE = ("x", "y", "z")


class Axis(NamedTuple):
    """What a file says about one axis of an array.

    Attributes:
        role: "x", "y", "z", "time" or "channels"; or "" if the file does not say.
        spacing: The distance between points, in a format that has no coordinates, or else None.
        unit: The unit of its coordinates, or "".
    """

    role: str = ""
    spacing: float | None = None
    unit: str = ""


class Column(NamedTuple):
    """An array that need not be in memory: `rows(start, stop)` reads a range of its samples."""

    shape: tuple[int, ...]
    rows: Callable[[int, int], np.ndarray]
    axes: tuple[Axis, ...] = ()
    """The last axes of the array, as far as the file describes them."""

    def last_axes(self, count: int) -> tuple[Axis, ...]:
        """Return the last `count` axes, with a blank `Axis` for each that is not described."""
        padded = (Axis(),) * count + self.axes
        return padded[len(padded) - count :]


def in_memory(array: np.ndarray, axes: tuple[Axis, ...] = ()) -> Column:
    def rows(start: int, stop: int) -> np.ndarray:
        return array[start:stop] if array.ndim else array

    return Column(array.shape, rows, axes=axes)


def stem(path: str) -> str:
    return os.path.splitext(name_of(path))[0]


@contextmanager
def collected(save: Callable[[NamedArrays], None]) -> Iterator[Callable[[NamedArrays], None]]:
    """Yield a function that collects blocks in memory, and `save` them joined at the end.

    This is the writer of any format that can only be saved whole.
    """
    blocks: list[NamedArrays] = []
    size = 0

    def append(block: NamedArrays) -> None:
        nonlocal size
        if blocks:  # Joining them will need as much again.
            size += sum(array.nbytes for array in block.values())
            memory.require(size, "use .h5 or .parquet: this format is written whole, and that")
        blocks.append(block)

    yield append
    if len(blocks) == 1:
        save(blocks[0])
    else:
        save({key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]})

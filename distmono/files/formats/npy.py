"""NumPy's single arrays."""

import math
import threading
from contextlib import ExitStack
from functools import cache
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from distmono.core.errors import InputError
from distmono.files.formats import Column, stem
from distmono.files.storage import open_input, shown

KIND = "a NumPy file"

# NumPy parses a header with `ast`, whose threads share a counter before Python 3.11.8 (gh-106905).
_PARSING = threading.Lock()


def read(path: str, stack: ExitStack) -> dict[str, Column]:
    file = stack.enter_context(open_input(path))
    size = file.seek(0, 2)
    file.seek(0)
    return {stem(path): column(file, size, f"{shown(path)}: the array")}


def column(file: IO[bytes], size: int, name: str) -> Column:
    """The array in an open `.npy` file of `size` bytes."""
    old = npy_format.read_magic(file) == (1, 0)
    read_header = npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0
    with _PARSING:
        shape, fortran, dtype = read_header(file)
    offset = file.tell()
    if dtype.hasobject:
        raise InputError(
            f"{name} is a pickle, which could run code and is never loaded; save its parts "
            "again as plain arrays, as in numpy.savez(path, x=x, y=y)"
        )
    if min(shape, default=0) < 0 or offset + math.prod(shape) * dtype.itemsize > size:
        raise InputError(f"{name} is cut short: its header gives shape {shape} in {size} bytes")

    def values(first: int, count: int) -> np.ndarray:
        file.seek(offset + first * dtype.itemsize)
        return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)

    @cache
    def whole() -> np.ndarray:
        return values(0, math.prod(shape)).reshape(shape, order="F")

    def rows(start: int, stop: int) -> np.ndarray:
        if not shape:
            return whole()
        if fortran:
            return whole()[start:stop]
        width = math.prod(shape[1:])
        return values(start * width, (stop - start) * width).reshape(stop - start, *shape[1:])

    return Column(shape, rows)

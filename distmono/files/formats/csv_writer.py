"""Results as a CSV table: a line for each sample, and a column for each of its values."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.csv

from distmono.core import limits
from distmono.core.errors import InputError
from distmono.files.formats import NamedArrays


@contextmanager
def writer(path: str) -> Iterator[Callable[[NamedArrays], None]]:
    """Write numbers with all their digits. An array `y` is headed `y_0, y_1, ...`.

    A complex one becomes `y_real` and `y_imag`, and true and false become 1 and 0.
    """
    with open(path, "wb") as file:

        def append(block: NamedArrays) -> None:
            options = pyarrow.csv.WriteOptions(include_header=file.tell() == 0)
            pyarrow.csv.write_csv(_table(block), file, options)

        yield append


def _table(block: NamedArrays) -> pa.Table:
    lengths = {array.shape[:1] for array in block.values()}
    if len(lengths) > 1 or () in lengths:
        raise InputError("these arrays are not one row for each sample; use .npz or .h5")
    parts = [part for key, array in block.items() for part in _real_parts(key, array)]
    width = sum(math.prod(array.shape[1:]) for _, array in parts)
    limits.CSV_COLUMNS.check(width, "use .h5, or --no-field for a family's outputs: the table")
    headings, columns = [], []
    for key, array in parts:
        for place in np.ndindex(array.shape[1:]):
            headings.append("_".join([key, *map(str, place)]))
            columns.append(pa.array(array[:, *place]))
    return pa.table(columns, headings)


def _real_parts(key: str, array: np.ndarray) -> list[tuple[str, np.ndarray]]:
    if array.dtype.kind == "c":
        return [(f"{key}_real", array.real), (f"{key}_imag", array.imag)]
    return [(key, array.astype(np.uint8) if array.dtype.kind == "b" else array)]

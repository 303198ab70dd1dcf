"""Tables, whose columns are picked by heading or taken side by side."""

import re
from collections.abc import Sequence

import numpy as np

from distmono.core.errors import InputError
from distmono.files.datasets import extension, open_arrays
from distmono.files.excerpts import Excerpt
from distmono.files.formats import csv, log
from distmono.files.formats.cells import is_quantity
from distmono.files.formats.headings import (
    ColumnTable,
    indices,
    is_label,
    is_note,
    places_of,
    without_unit,
)
from distmono.files.storage import about, is_folder, parsing, shown

_TEXT = (".csv", ".tsv", ".txt")
_IN_A_GROUP = re.compile(r"^[^(\[]*/")  # The slash of a unit, as in [m/s], is not a group's.


def read_columns(source: str | Excerpt, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the numbers under each name, (rows,), whatever else the file holds.

    A column is one of a table, a vector in a file of arrays, or a field of a file's one structured
    array. A lone number counts for every row. `places_of` says how names are matched.
    """
    excerpt = source if isinstance(source, Excerpt) else Excerpt(source)
    path = excerpt.path
    with about(path):
        if excerpt != Excerpt(path, excerpt.samples):
            raise InputError("it is a table; leave out --shape, --stride and --time")
        if extension(path) in _TEXT and not is_folder(path):
            from distmono.files.formats import csv_columns

            with parsing(path, csv.KIND):
                found = csv_columns.read(csv.text_of(path), names)
        else:
            found = _named_arrays(path, names)
        columns = _of_one_length(dict(zip(names, found, strict=True)))
        rows = excerpt.among(len(columns[names[0]]))
    return {name: column[rows.start : rows.stop] for name, column in columns.items()}


def _named_arrays(path: str, names: Sequence[str]) -> list[np.ndarray]:
    with open_arrays(path) as data:
        if data.only_key:
            fields = data.read(data.only_key, slice(0)).dtype.names
            if fields:
                records = data.read(data.only_key)
                return [records[fields[place]] for place in places_of(names, fields)]
        keys = [*data.shapes, *data.unreadable]
        headings = [_IN_A_GROUP.sub("", key) for key in keys]
        return [data.read(keys[place]) for place in places_of(names, headings)]


def _of_one_length(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Flatten vectors, which MATLAB stores as rows or columns, and repeat lone numbers."""
    for name, array in arrays.items():
        if array.dtype.kind not in "biufc":
            raise InputError(f"{name} does not hold numbers; save it as numbers")
        if array.size == 0 or array.size != max(array.shape, default=1):
            raise InputError(f"{name} has shape {array.shape}, but must hold one number a sample")
    length = max(array.size for array in arrays.values())
    if any(array.size not in (1, length) for array in arrays.values()):
        lengths = ", ".join(f"{name} has {array.size:,}" for name, array in arrays.items())
        raise InputError(f"the columns must have one length, but {lengths}")
    return {
        name: array.ravel() if array.size == length else np.repeat(array, length)
        for name, array in arrays.items()
    }


def read_table(path: str) -> ColumnTable | None:
    """Read a file's columns, or return None if it is no table of plain numbers and text."""
    if is_folder(path) or extension(path) == ".parquet":
        from distmono.files.formats import parquet

        with parsing(path, parquet.KIND):
            return parquet.table(path)
    if extension(path) in _TEXT:
        with parsing(path, csv.KIND):
            return csv.table(path)
    return None


def named(table: ColumnTable, name: str) -> list[int]:
    """The places of the array or the column of that name, or none. Units are no part of names.

    Another letter case will do if no name has this one.
    """
    groups = table.arrays()
    numeric = sorted(place for places in groups.values() for place in places)
    for spelling in (str, str.casefold):
        wanted = spelling(name)
        for key, places in groups.items():
            is_numbered = any(indices(table.headings[place]) for place in places)
            if is_numbered and spelling(key) == wanted:
                return places
        for form in (str, without_unit):
            if found := [p for p in numeric if spelling(form(table.headings[p])) == wanted]:
                return found
    return []


def side_by_side(table: ColumnTable, path: str) -> list[int]:
    """The places of all the columns of data, which leaves out text and the rows' labels."""
    data, passed = [], []
    for place, (heading, column) in enumerate(zip(*table, strict=True)):
        if column.dtype.kind == "U":
            if not (is_note(heading) or is_label(heading)) and all(map(is_quantity, column)):
                raise InputError(f"the column {heading} holds numbers as text; save it as numbers")
            passed.append(heading or f"column {place + 1}")
        elif is_label(heading) or is_note(heading):
            if (column != np.round(column)).any():
                raise InputError(
                    f"the column {heading} is headed as labels, but has fractions; rename it if "
                    "it is data, and otherwise delete it"
                )
            passed.append(heading)
        else:
            data.append(place)
    if not data:
        raise InputError("it holds no column of data")
    if passed:
        log.info(f"{shown(path)}: passed over {', '.join(passed)}: labels or text")
    return data


def refuse_shuffled_rows(table: ColumnTable) -> None:
    """Refuse a table whose rows are labelled by numbers that do not ascend."""
    for heading, column in zip(*table, strict=True):
        if is_label(heading) and column.dtype.kind != "U":
            if (column[1:] < column[:-1]).any():
                raise InputError(
                    f"the rows are not in the order of {heading}; sort them, or delete that "
                    "column if their order is right"
                )
            return  # Later labels, such as a node's freedoms, count within this one.

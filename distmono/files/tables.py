"""Tables, in CSV or Parquet, whose columns are picked by heading or taken side by side."""

import numpy as np

from distmono.core.errors import InputError
from distmono.files.datasets import extension
from distmono.files.formats import csv, log
from distmono.files.formats.cells import is_quantity
from distmono.files.formats.headings import Table, indices, is_label, is_note, without_unit
from distmono.files.storage import is_folder, parsing, shown


def read_table(path: str) -> Table | None:
    """Read a file's columns, or return None if it is no table of plain numbers and text."""
    if is_folder(path) or extension(path) == ".parquet":
        from distmono.files.formats import parquet

        with parsing(path, parquet.KIND):
            return parquet.table(path)
    if extension(path) in (".csv", ".tsv", ".txt"):
        with parsing(path, csv.KIND):
            return csv.table(path)
    return None


def named(table: Table, name: str) -> list[int]:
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


def side_by_side(table: Table, path: str) -> list[int]:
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
        raise InputError("it holds no column of numbers, other than labels")
    if passed:
        log.info(f"{shown(path)}: passed over {', '.join(passed)}: labels or text")
    return data


def refuse_shuffled_rows(table: Table) -> None:
    """Refuse a table whose rows are labelled by numbers that do not ascend."""
    for heading, column in zip(*table, strict=True):
        if is_label(heading) and column.dtype.kind != "U":
            if (column[1:] < column[:-1]).any():
                raise InputError(
                    f"the rows are not in the order of {heading}; sort them, or delete that "
                    "column if their order is right"
                )
            return  # Later labels, such as a node's freedoms, count within this one.

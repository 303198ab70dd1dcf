"""Some columns of a CSV file, picked by name, whatever the other columns hold.

The names say which line is the header. Arrow reads a long file that is regular. Any other is read
line by line, which gives the same numbers, or names the line that is at fault.
"""

import io
import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from distmono.core.errors import InputError
from distmono.files.formats import cells, csv
from distmono.files.formats.cells import Line, is_missing, is_number, is_quantity
from distmono.files.formats.headings import count_found, places_of

_START = 1 << 16
"""How many characters of a long file are read line by line, to learn its layout."""

_MOST_LINES_ABOVE = 1000
_BRACKETED = re.compile(r"[(\[].*[)\]]")


class _Layout(NamedTuple):
    lines: list[Line]
    delimiter: str
    width: int
    places: list[int]
    rows: list[Line]


def read(text: str, names: Sequence[str]) -> list[np.ndarray]:
    """Return the column under each of the names."""
    text = text.rstrip("\r\n")
    start = text[: text.rfind("\n", 0, _START) + 1]
    if len(text) > _START and start:
        last_line = text[text.rfind("\n") + 1 :]
        columns = _by_arrow(text, start, _layout(start + last_line, names))
        if columns is not None:
            return columns
    return _line_by_line(_layout(text, names))


def _layout(text: str, names: Sequence[str]) -> _Layout:
    lines, delimiter = csv.split(text)
    filled = [line for line in lines if line.cells]
    if not filled:
        raise InputError("it is empty")

    header = _header(filled[:_MOST_LINES_ABOVE], names, delimiter)
    headings = _headings(header, delimiter)
    places = places_of(names, headings)
    rows = [line for line in filled if line.number > header.number and not csv.is_comment(line)]
    if rows and _is_of_units(rows[0], places):
        del rows[0]
    if not rows:
        raise InputError(f"it has no rows under its header, line {header.number}")
    return _Layout(lines, delimiter, len(headings), places, rows)


def _header(lines: list[Line], names: Sequence[str], delimiter: str) -> Line:
    """Return the line above the samples that holds the most names, or the first if none has any.

    A title may hold the names too, but it comes before the header or is a comment.
    """
    header, best = lines[0], (0, True)
    for line in lines:
        is_plain = not csv.is_comment(line)
        found = count_found(names, _headings(line, delimiter))
        if found and (found, is_plain) >= best:
            header, best = line, (found, is_plain)
        elif best[0] == len(names) and is_plain and line.numeric_places():
            break
    return header


def _headings(line: Line, delimiter: str) -> list[str]:
    """Return a line's cells as headings. NumPy's `savetxt` writes its header as a comment."""
    headings = [line.cells[0].lstrip("# "), *line.cells[1:]]
    if delimiter == " ":  # A unit in brackets belongs to the word before it.
        return [word for word in headings if word and not _BRACKETED.fullmatch(word)]
    return headings


def _is_of_units(line: Line, places: list[int]) -> bool:
    def is_unit(cell: str) -> bool:
        if csv.NO_UNIT.fullmatch(cell) or re.match(r"\W?1/[^\W\d]", cell):
            return True
        return not is_missing(cell) and not is_quantity(cell)

    return not line.numeric_places() and all(is_unit(line.cell(place)) for place in places)


def _line_by_line(layout: _Layout) -> list[np.ndarray]:
    lines, delimiter, width, places, rows = layout
    for row in rows:
        has_surplus = any(map(is_quantity, row.cells[width:]))
        if has_surplus or (delimiter == " " and len(row.cells) != width):
            raise InputError(
                f"line {row.number}: {len(row.cells)} values, under {width} names. Give each "
                "column one name; with decimal commas, put semicolons between the values"
            )
    texts = [place for place, cell in enumerate(rows[-1].cells) if cell and not is_number(cell)]
    csv.refuse_lost_rows(lines, rows, texts)
    values = cells.numbers(rows, places)
    cells.refuse_grouping_points(rows, places, delimiter)
    return list(np.ascontiguousarray(values.T))


def _by_arrow(text: str, start: str, ends: _Layout) -> list[np.ndarray] | None:
    """Read a long file, given the layout of its two ends. Return None if anything is irregular."""
    first = ends.rows[0]
    above = "".join(islice(io.StringIO(start, newline=""), first.number - 1))
    keys = [str(place) for place in range(first.width)]
    wanted = sorted({keys[0], *(str(place) for place in ends.places)})
    try:
        _line_by_line(ends)
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text.encode())[len(above.encode()) :],
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=ends.delimiter),
            pyarrow.csv.ConvertOptions(
                include_columns=wanted, column_types=dict.fromkeys(wanted, pa.string())
            ),
        )
        has_comments = pc.any(pc.match_substring(table[keys[0]], "#")).as_py()
        has_every_line = len(table) == text.count("\n", len(above)) + 1
        if has_comments or not has_every_line or first.width != ends.width:
            return None
        columns = [pc.utf8_trim_whitespace(table[str(place)]) for place in ends.places]
        return _numbers(columns, ends)
    except (InputError, pa.ArrowInvalid):
        return None


def _numbers(columns: list[pa.ChunkedArray], layout: _Layout) -> list[np.ndarray] | None:
    """Convert columns of text, or return None if their points or commas may group thousands."""
    every = pa.chunked_array([chunk for column in columns for chunk in column.chunks])
    points, commas = (every.filter(pc.match_substring(every, mark)) for mark in ".,")

    def may_all_group(marked: pa.ChunkedArray) -> bool:
        pattern = f"^{cells.GROUPED.pattern}$"
        return all(pc.all(pc.match_substring_regex(c, pattern)).as_py() for c in marked.chunks)

    if len(commas):
        if len(points) or may_all_group(commas):
            return None
        columns = [pc.replace_substring(column, ",", ".") for column in columns]
    elif len(points) and may_all_group(points):
        wholes = every.filter(pc.match_substring_regex(every, r"^[+-]?\d+$"))
        largest = pc.max(pc.abs(wholes.cast(pa.float64()))).as_py()
        is_padded = pc.any(pc.ends_with(points, "0")).as_py()
        if cells.points_may_group(largest, is_padded, layout.delimiter, layout.width):
            return None
    return [column.cast(pa.float64()).to_numpy().copy() for column in columns]

"""A table of numbers, one sample a line, as people and spreadsheets save it."""

import csv
import io
import logging
import re
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from distmono.core import limits, memory
from distmono.core.errors import InputError
from distmono.files.formats import Column, in_memory, log, stem
from distmono.files.storage import decoded, open_input, shown

KIND = "CSV"

_BYTES_FOR_A_CELL = 100
_NUMERIC = re.compile(r"[+-]?([.,]*+\d[\d.,]*+([ed][+-]?\d++)?|nan|inf(inity)?)", re.IGNORECASE)
_PLAIN = str.maketrans(",dD", ".ee")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WHOLE = re.compile(r"[+-]?\d{1,18}")
_UNIT = re.compile(r"(?<=[\d\s\])])[(\[](?:-|%|(?=[^(\[]*[^\W\d_])[^(\[]*)[)\]]$")
_COORDINATE = re.compile(r"\d\.\d|\d,\d+$|[\W_]-\d|%")
_MISTYPED = re.compile(r"^\W+\d|^\d+[^\d]|\s[+-]?\d+[.,]\d")
_MISSING = re.compile(r"<?n[./]?[ad]\.?>?|null|none|nil|missing|err:\d+|\\n|\W*", re.IGNORECASE)


class _Line(NamedTuple):
    number: int
    cells: list[str]
    """The line's cells, without trailing empty ones."""
    width: int
    """The number of cells, including trailing empty ones."""


class _Table(NamedTuple):
    names: list[str]
    values: np.ndarray
    remarks: list[tuple[int, str]]
    """The messages to log, as (logging level, text)."""


def read(path: str, stack: ExitStack) -> dict[str, Column]:
    """Read a table as named arrays. Columns headed `x0, x1, ...` form the array `x`."""
    with open_input(path) as file:
        limits.CSV_BYTES.check(size := file.seek(0, 2), shown(path))
        memory.require(8 * size, f"reading {shown(path)}")
        file.seek(0)
        content = file.read()
    memory.require(
        _BYTES_FOR_A_CELL * sum(map(content.count, b",;\t| \n")), f"reading {shown(path)}"
    )
    try:
        names, table, remarks = _parse(decoded(content))
    except InputError as error:
        raise InputError(f"{shown(path)}, {error}") from error
    for level, remark in remarks:
        log.log(level, f"{shown(path)}: {remark}")
    arrays = {}
    for key, own in _groups(names, stem(path)).items():
        if own != list(range(own[0], own[0] + len(own))):
            order = ", ".join(names[column] for column in own[:8]) + ", ..." * (len(own) > 8)
            log.info(f"{shown(path)}: the array {key} is the columns {order}")
        values = table[:, own[0] if len(own) == 1 else own]
        arrays[key] = in_memory(values)._replace(places=tuple(own))
    return arrays


def _groups(names: list[str], unnamed: str) -> dict[str, list[int]]:
    """Group columns into arrays by name, and order each array's columns by their index suffixes.

    Suffixes that are coordinates, as in x_0.25, are not indices, and keep the file's order.
    """
    groups: dict[str, list[tuple[str, int]]] = {}
    spelling: dict[str, str] = {}
    for column, name in enumerate(_UNIT.sub("", name) for name in names):
        key = re.sub(r"^[\W_\d]*", "", name[::-1])[::-1]
        array = spelling.setdefault(key.casefold(), key) or unnamed
        groups.setdefault(array, []).append((name[len(key) :], column))
    for own in groups.values():
        if not any(_COORDINATE.search(ending) for ending, _ in own):
            own.sort(key=lambda one: [int(number) for number in re.findall(r"\d+", one[0])])
    return {key: [column for _, column in own] for key, own in groups.items()}


def _parse(text: str) -> _Table:
    everything, delimiter = _lines(text)
    lines = [line for line in everything if line.cells and not _is_comment(line)]
    if delimiter == " " and lines[1:] and _is_title(*lines[:2]):
        del lines[0]
    last = next((line for line in reversed(lines) if _has_number(line)), None)
    if last is None:
        if lines:
            raise InputError(
                f"line {lines[-1].number}: {lines[-1].cells[-1][:60]!r} is not a plain real "
                "number, nor is any other cell, so the file holds no arrays"
            )
        return _Table([], np.empty((0, 0)), [])
    first = next(i for i, line in enumerate(lines) if _starts_table(line, len(last.cells)))
    rows, width = lines[first:], len(lines[first].cells)
    if first and 1 < width < len(lines[first - 1].cells) and delimiter != " ":
        raise InputError(f"line {rows[0].number}: {width} values, under more names than that")
    # Under the names there may be a line of units.
    full = [line for line in lines[max(0, first - 2) : first] if len(line.cells) == width]
    apart = full[1:] and full[1].number - full[0].number > rows[0].number - full[1].number
    if apart and any(" " in cell for cell in full[0].cells):  # a title, and not names over units
        del full[0]
    header = full[0 if width > 1 else -1] if full else None
    if header and width > 1 and len(set(header.cells)) == 1 and len(header.cells[0]) > 1:
        raise InputError(
            f"line {header.number}: {header.cells[0]!r} in every column may be a name or a missing "
            "value; delete the line, or number the names as in x0, x1, ..."
        )
    if not header and not rows[0].cells[0] and _counts(rows[0].cells[1:]):  # pandas, with an index
        header, rows = rows[0], rows[1:]
    index = int(header is not None and not header.cells[0])
    if index and _has_labels(rows):
        rows = [row._replace(cells=["0", *row.cells[1:]]) for row in rows]
    values = _numbers(rows, width)
    remarks = _account(everything, header, rows)
    if delimiter == ";":
        remarks += _doubts_about_points(rows)
    if not header:
        remarks += _doubts_about_first_row(rows, values)
        if delimiter == "," and width == 2:
            _refuse_decimal_commas(rows)
        return _Table([""] * width, values, remarks)
    if all(map(_MISTYPED.search, header.cells[index:])):
        remark = f"line {header.number} is read as names; if it is data, write plain numbers"
        remarks.append((logging.WARNING, remark))
    return _Table(header.cells[index:], values[:, index:], remarks)


def _lines(text: str) -> tuple[list[_Line], str]:
    """Split the text into lines of cells, and return them with the delimiter.

    The delimiter is inferred from the last line that has a digit and is not a comment.
    """
    text = text.replace("\N{MINUS SIGN}", "-").rstrip("\x1a")
    backwards = (line.strip() for line in reversed(text.splitlines()))
    last = next((line for line in backwards if line[:1] != "#" and re.search(r"\d", line)), "")
    delimiter = next((mark for mark in ";\t|, " if mark in last), ",")
    if delimiter == "," and re.search(r"\d +[+-]?(?!\d{3}\b)\d", last):  # 1,5 2,5 but not 1 234,5
        delimiter = " "
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    lines, number = [], 1
    for raw in reader:
        if reader.line_num > number and any(re.search(r"\n[-+.]*\d", cell) for cell in raw):
            raise InputError(f"line {number}: a quotation mark is not closed on its line")
        cells = [cell.strip() for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        lines.append(_Line(number, cells, len(raw)))
        number = reader.line_num + 1
    return lines, delimiter


def _is_missing(cell: str) -> bool:
    """Whether a cell marks a missing value or a spreadsheet's error.

    Such an error is `#` and capitals, in any language: #N/A, #WERT!, #¡DIV/0!.
    """
    error = cell[:1] == "#" and cell == cell.upper() and not re.match(r"#\s|#[-+.]*\d", cell)
    return error or bool(_MISSING.fullmatch(cell))


def _is_comment(line: _Line) -> bool:
    first = line.cells[0]
    ruler = len(line.cells) == 1 and not any(map(str.isalpha, first))
    return first[:1] == "#" and (first == "#" or ruler or not _is_sample(line))


def _is_title(line: _Line, following: _Line) -> bool:
    """Whether a line is a title: mostly words, with a number, and followed by an empty line.

    A title may have as many words as the table has columns.
    """
    words = sum(
        cell[:1].isalpha() and not _NUMERIC.fullmatch(cell) and not _is_missing(cell)
        for cell in line.cells
    )
    return following.number > line.number + 1 and _has_number(line) and 2 * words > len(line.cells)


def _is_sample(line: _Line) -> bool:
    return all(_NUMERIC.fullmatch(cell) or _is_missing(cell) for cell in line.cells)


def _has_number(line: _Line) -> bool:
    return any(map(_NUMERIC.fullmatch, line.cells))


def _starts_table(line: _Line, width: int) -> bool:
    """Whether a line is meant as a sample, even a faulty one, and not as a title or a header."""
    if len(line.cells) == width:
        return _has_number(line) or _is_sample(line)
    return _has_number(line) and (_is_sample(line) or bool(_NUMERIC.fullmatch(line.cells[0])))


def _has_labels(rows: list[_Line]) -> bool:
    """Whether the first column is all text or all empty. A lone word may start a line of sums."""
    labels = [row.cells[0] for row in rows]
    return not any(labels) or (all(labels) and not any(map(_NUMERIC.fullmatch, labels)))


def _counts(cells: list[str]) -> bool:
    """Whether the cells are whole numbers that go up in ones."""
    return all(map(_WHOLE.fullmatch, cells)) and (np.diff(list(map(int, cells))) == 1).all().item()


def _numbers(rows: list[_Line], width: int) -> np.ndarray:
    commas = [cell for row in rows for cell in row.cells if "," in cell]

    def fault(cell: str) -> str | None:
        if _is_missing(cell):
            return "is a missing value; fill it in, or delete the line"
        if not _NUMERIC.fullmatch(cell) or cell.count(",") + cell.count(".") > 1:
            return "is not a plain number"
        if commas and "." in cell:
            return f"has a point, but {commas[0]!r} a comma; use one of them"
        return None

    table = np.empty((len(rows), width))
    for values, (number, cells, _) in zip(table, rows, strict=True):
        if len(cells) != width:
            remedy = (
                "With decimal commas, put semicolons between the values"
                if all(map(_NUMERIC.fullmatch, cells))
                else "If it is no sample, delete it or start it with #"
            )
            raise InputError(
                f"line {number}: {len(cells)} values, after lines of {width}. {remedy}"
            )
        for column, cell in enumerate(cells, 1):
            if found := fault(cell):
                raise InputError(f"line {number}, column {column}: {cell[:60]!r} {found}")
        values[:] = [float(cell.translate(_PLAIN)) for cell in cells]
    if commas and all(map(_GROUPED.fullmatch, commas)):
        number = next(row.number for row in rows if commas[0] in row.cells)
        raise InputError(
            f"line {number}: the comma in {commas[0]!r} may mark decimals or thousands; "
            "save with decimal points and without grouping"
        )
    return table


def _account(lines: list[_Line], header: _Line | None, rows: list[_Line]) -> list[tuple[int, str]]:
    """Return a remark on which lines were read and which were skipped.

    It is a warning if a skipped line is as wide as the table.
    """
    used = {line.number for line in rows} | {header.number if header else 0}
    width = len(rows[0].cells) if rows else 0
    inside = range(rows[0].number, rows[-1].number) if rows and width == 1 else range(0)
    passed = [x for x in lines if x.number not in used and (x.width or x.number in inside)]
    remark = f"read {len(rows):,} {'row' if len(rows) == 1 else 'rows'} of {width:,}"
    if header:
        remark += f", named by line {header.number}"
    if passed:
        numbers = ", ".join(str(line.number) for line in passed[:20])
        more = f" and {len(passed) - 20:,} more" if passed[20:] else ""
        remark += f"; passed over line{'s' if passed[1:] else ''} {numbers}{more}"
    wide = any(max(line.width, 1) >= width for line in passed)
    return [(logging.WARNING if wide else logging.INFO, remark)]


def _doubts_about_first_row(rows: list[_Line], values: np.ndarray) -> list[tuple[int, str]]:
    """Return a warning if the first row may be numeric labels, such as coordinates.

    If it looks like the columns' own numbers, raise `InputError` instead.
    """
    first, width = rows[0], values.shape[1]
    if len(rows) == 1 or (width > 1 and all(_counts(row.cells) for row in rows)):
        return []
    if _counts(first.cells) and (width > 2 or (width == 2 and first.cells[0] in ("0", "1"))):
        raise InputError(
            f"line {first.number} may be data or the columns' numbers; "
            f"delete it, or write its values as {first.cells[0]}.0, {first.cells[1]}.0, ..."
        )
    with np.errstate(all="ignore"):
        even = [
            (abs(steps - steps[:1]) < 0.01 * abs(steps[:1])).all() for steps in np.diff(values[:2])
        ]
    whole = [all(map(_WHOLE.fullmatch, row.cells)) for row in rows[:20]]
    if (width > 3 and even[0] and not even[1]) or (whole[0] and not any(whole[1:])):
        return [
            (logging.WARNING, f"line {first.number} is read as data; delete it if it is labels")
        ]
    return []


def _doubts_about_points(rows: list[_Line]) -> list[tuple[int, str]]:
    """Return a warning if the points in a semicolon-separated table may separate thousands.

    In such a table, 1.200 beside 950 is often twelve hundred.
    """
    cells = [cell for row in rows for cell in row.cells]
    points = [cell for cell in cells if "." in cell]
    if 0 < len(points) < len(cells) and all(map(_GROUPED.fullmatch, points)):
        remark = f"the point in {points[0]!r} is read as decimal; remove it if it marks thousands"
        return [(logging.WARNING, remark)]
    return []


def _refuse_decimal_commas(rows: list[_Line]) -> None:
    fraction = re.compile(r"\d+(e[+-]?\d+)?", re.IGNORECASE)
    if all(_WHOLE.fullmatch(row.cells[0]) and fraction.fullmatch(row.cells[1]) for row in rows):
        raise InputError(
            f"line {rows[0].number}: {','.join(rows[0].cells)!r} may be two numbers, or one with a "
            "decimal comma; write decimal points, or semicolons between the values"
        )

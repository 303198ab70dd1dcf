"""A table of numbers, one sample a line, as people and spreadsheets save it."""

import codecs
import csv
import io
import re
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from distmono.core.errors import InputError
from distmono.files.formats import Column, in_memory, stem
from distmono.files.storage import read_bytes, shown

KIND = "CSV"

_NUMERIC = re.compile(r"[+-]?([\d.,]*\d[\d.,]*(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]?$)")  # but not a spreadsheet's #N/A or #DIV/0!
_WHOLE = re.compile(r"[+-]?\d+")


class _Line(NamedTuple):
    number: int
    cells: list[str]


def read(path: str, stack: ExitStack) -> dict[str, Column]:
    """With a header, columns named like `x0, x1, ...` make the array `x`."""
    text = _decoded(read_bytes(path))
    try:
        names, table = _parse(text)
    except InputError as error:
        raise InputError(f"{shown(path)}, {error}") from error
    groups: dict[str, list[tuple[list[int], int]]] = {}
    spelling: dict[str, str] = {}
    for column, name in enumerate(names):
        key = re.sub(r"[\W_\d]*$", "", name)
        numbers = [int(number) for number in re.findall(r"\d+", name[len(key) :])]
        key = spelling.setdefault(key.casefold(), key) or stem(path)
        groups.setdefault(key, []).append((numbers, column))
    ordered = {key: [column for _, column in sorted(own)] for key, own in groups.items()}
    return {
        key: in_memory(table[:, own[0] if len(own) == 1 else own]) for key, own in ordered.items()
    }


def _decoded(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:  # Numbers are ASCII, so the code page matters only to names.
        return content.decode("cp1252", errors="replace")


def _parse(text: str) -> tuple[list[str], np.ndarray]:
    """The columns' names, empty without a header, and the numbers."""
    text = text.replace("\N{MINUS SIGN}", "-").rstrip("\x1a")
    last = next((line for line in reversed(text.splitlines()) if re.search(r"\d", line)), "")
    delimiter = next((mark for mark in ";\t|, " if mark in last.strip()), ",")
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    lines = [_Line(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    lines = [line for line in lines if any(line.cells) and not _COMMENT.match(line.cells[0])]
    for line in lines:
        while not line.cells[-1]:
            line.cells.pop()
    # Titles and the header have no number in them. A line that has one must be all numbers.
    first = next(
        (i for i, line in enumerate(lines) if any(map(_NUMERIC.fullmatch, line.cells))), None
    )
    if first is None:
        return [], np.empty((0, 0))
    rows, width = lines[first:], len(lines[first].cells)
    if first and 1 < width < len(lines[first - 1].cells) and delimiter != " ":
        raise InputError(f"line {rows[0].number}: {width} values, under more names than that")
    # Under the names there may be a line of units.
    full = [line.cells for line in lines[max(0, first - 2) : first] if len(line.cells) == width]
    header = full[0 if width > 1 else -1] if full else None
    counted = [str(i) for i in range(width)]
    if not header and rows[0].cells == ["", *counted[:-1]]:  # pandas' labels, with its index
        header, rows = rows[0].cells, rows[1:]
    elif not header and width > 1 and rows[0].cells == counted:
        raise InputError(
            f"line {rows[0].number} may be data or the columns' numbers; "
            "delete it, or write its values as 0.0, 1.0, ..."
        )
    table = _numbers(rows, width)
    if delimiter == "," and not header and width == 2:
        _refuse_decimal_commas(rows)
    if header and not header[0]:
        return header[1:], table[:, 1:]  # pandas' index
    return header or [""] * width, table


def _numbers(rows: list[_Line], width: int) -> np.ndarray:
    commas = [cell for row in rows for cell in row.cells if "," in cell]
    table = np.empty((len(rows), width))
    for values, (number, cells) in zip(table, rows, strict=True):
        if len(cells) != width:
            raise InputError(
                f"line {number}: {len(cells)} values, after lines of {width}. "
                "With decimal commas, put semicolons between the values"
            )
        for column, cell in enumerate(cells):
            where = f"line {number}, column {column + 1}: {cell!r}"
            if not _NUMERIC.fullmatch(cell) or cell.count(",") + cell.count(".") > 1:
                raise InputError(f"{where} is not a plain number")
            if commas and "." in cell:
                raise InputError(f"{where} has a point, but {commas[0]!r} a comma; use one of them")
            values[column] = float(cell.replace(",", "."))
    if commas and all(map(_GROUPED.fullmatch, commas)):
        number = next(row.number for row in rows if commas[0] in row.cells)
        raise InputError(
            f"line {number}: the comma in {commas[0]!r} may mark decimals or thousands; "
            "save with decimal points and without grouping"
        )
    return table


def _refuse_decimal_commas(rows: list[_Line]) -> None:
    fraction = re.compile(r"\d+(e[+-]?\d+)?", re.IGNORECASE)
    if all(_WHOLE.fullmatch(row.cells[0]) and fraction.fullmatch(row.cells[1]) for row in rows):
        raise InputError(
            f"line {rows[0].number}: {','.join(rows[0].cells)!r} may be two numbers, or one with a "
            "decimal comma; write decimal points, or semicolons between the values"
        )

"""The cells of a text table: which are numbers, and which numbers could be read in two ways."""

import re
from typing import NamedTuple

import numpy as np

from distmono.core.errors import InputError

_NUMERIC = re.compile(r"[+-]?([.,]*+\d[\d.,]*+([ed][+-]?\d++)?|nan|inf(inity)?)", re.IGNORECASE)
_PLAIN = str.maketrans(",dD", ".ee")
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_IN_GROUPS = re.compile(r"[+-]?\d{1,3}([.,'\s]\d{3})+([.,]\d+)?")
_WHOLE = re.compile(r"[+-]?\d{1,18}")
_MISSING = re.compile(r"<?n[./]?[ad]\.?>?|null|none|nil|missing|err:\d+|\\n|\W*", re.IGNORECASE)
_QUANTITY = re.compile(r"\W*+\d|[a-z]+ [+-]?\d+[.,]\d+$", re.IGNORECASE)
_DATE = re.compile(
    r"\d+([-./])(\d\d?|[a-z]{3})\1\d|\d\d?\.? [a-z]{3,9} \d{4}|\d\d?:\d\d", re.IGNORECASE
)


class Line(NamedTuple):
    number: int
    cells: list[str]
    """The line's cells, without trailing empty ones."""
    width: int
    """The number of cells, including trailing empty ones."""

    def cell(self, place: int) -> str:
        return self.cells[place] if place < len(self.cells) else ""

    def numeric_places(self) -> list[int]:
        return [place for place, cell in enumerate(self.cells) if is_number(cell)]


def is_number(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell))


def is_whole(cell: str) -> bool:
    return bool(_WHOLE.fullmatch(cell))


def is_missing(cell: str) -> bool:
    """Whether a cell marks a missing value or a spreadsheet's error.

    Such an error is `#` and capitals, in any language: #N/A, #WERT!, #¡DIV/0!.
    """
    error = cell[:1] == "#" and cell == cell.upper() and not re.match(r"#\s|#[-+.]*\d", cell)
    return error or bool(_MISSING.fullmatch(cell))


def is_quantity(cell: str) -> bool:
    """Whether a cell is meant as a number, though perhaps not a plain one: 5%, $3, 1.5 m."""
    return bool(_QUANTITY.match(cell)) and not is_date(cell)


def is_date(cell: str) -> bool:
    return bool(_DATE.match(cell))


def count_up(cells: list[str]) -> bool:
    """Whether the cells are whole numbers that go up in ones."""
    return all(map(is_whole, cells)) and bool((np.diff(list(map(int, cells))) == 1).all())


def numbers(rows: list[Line], places: list[int]) -> np.ndarray:
    """The cells at `places` of every row as numbers, (rows, places)."""
    commas = [cell for row in rows for cell in map(row.cell, places) if "," in cell]
    commas = [cell for cell in commas if is_number(cell) and "." not in cell]

    def fault(cell: str) -> str | None:
        if is_missing(cell):
            return "is a missing value; fill it in, or delete the line"
        if not is_number(cell) or cell.count(",") + cell.count(".") > 1:
            if _IN_GROUPS.fullmatch(cell):
                return "is not a plain number; save the table without grouping its digits"
            return (
                "is not a plain number; write it as one, start a line that is no sample with #, "
                "or head a column of text `notes`"
            )
        if commas and "." in cell:
            return f"has a point, but {commas[0]!r} a comma; use one of them"
        return None

    table = np.empty((len(rows), len(places)))
    for values, row in zip(table, rows, strict=True):
        cells = [row.cell(place) for place in places]
        for place, cell in zip(places, cells, strict=True):
            if found := fault(cell):
                raise InputError(f"line {row.number}, column {place + 1}: {cell[:60]!r} {found}")
        values[:] = [float(cell.translate(_PLAIN)) for cell in cells]
    if commas and all(map(GROUPED.fullmatch, commas)):
        raise InputError(
            f"line {_line_of(commas[0], rows)}: the comma in {commas[0]!r} may mark decimals or "
            "thousands; save with decimal points and without grouping"
        )
    return table


def refuse_grouping_points(rows: list[Line], places: list[int], delimiter: str) -> None:
    """Refuse a table in which every point, as in 1.200 beside 950, may separate thousands."""
    cells = [cell for row in rows for cell in map(row.cell, places)]
    points = [cell for cell in cells if "." in cell]
    if not points or not all(map(GROUPED.fullmatch, points)):
        return
    largest = max((abs(int(cell)) for cell in cells if is_whole(cell)), default=None)
    is_padded = any(cell.endswith("0") for cell in points)
    if points_may_group(largest, is_padded, delimiter, len(rows[0].cells)):
        point = points[0]
        raise InputError(
            f"line {_line_of(point, rows)}: the point in {point!r} may mark decimals or thousands; "
            f"save without grouping, or write {point}0 if it is a decimal point"
        )


def points_may_group(largest: float | None, is_padded: bool, delimiter: str, width: int) -> bool:
    """Whether to doubt points that all have three digits behind them.

    How much it takes to doubt them depends on who writes that delimiter.

    Args:
        largest: The largest size of a number that has no point, if there is any.
        is_padded: Whether some number with a point ends in a zero.
    """
    if largest is not None and largest >= 1000:  # This one would have had a point too.
        return False
    if delimiter == ";":  # Spreadsheets write this in the countries that group by points.
        return True
    if largest is None:
        return False
    if delimiter in "\t|" or width == 1:  # Spreadsheets write these anywhere.
        return True
    return largest >= 100 and is_padded  # A program would pad all its numbers or none.


def refuse_decimal_commas(rows: list[Line]) -> None:
    """Refuse two columns that commas part, if they may be one column with decimal commas."""
    fraction = re.compile(r"\d+(e[+-]?\d+)?", re.IGNORECASE)
    if all(is_whole(row.cells[0]) and fraction.fullmatch(row.cells[1]) for row in rows):
        raise InputError(
            f"line {rows[0].number}: {','.join(rows[0].cells)!r} may be two numbers, or one with a "
            "decimal comma; write decimal points, or semicolons between the values"
        )


def _line_of(cell: str, rows: list[Line]) -> int:
    return next(row.number for row in rows if cell in row.cells)

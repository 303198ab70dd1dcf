"""Harwell-Boeing and Rutherford-Boeing files: a matrix by columns, and any right-hand sides.

SciPy's reader takes neither the symmetric kind, which ANSYS writes, nor complex values,
right-hand sides, Fortran's D exponents or fields that touch.
"""

import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np
import scipy.sparse

from distmono.core import limits, memory
from distmono.core.errors import InputError
from distmono.files.formats import market

KIND = "a Harwell-Boeing file"

_SIZES = re.compile(r"\s*([RCIPQ])([SUHZR])([AE])((?:\s+\d{1,14}){3,4})\s*", re.IGNORECASE)
_FORMAT = re.compile(r"\((?:([+-]?\d+)P,?)?([1-9]\d*)?\(?([IEDFG])[SN]?([1-9]\d*)(?:\.(\d+))?.*")
_BARE_EXPONENT = re.compile(r"(?<=[\d.])(?=[+-]\d{3}$)")  # Fortran writes 0.1E-100 as 0.1-100.
_SYMMETRIES = {"S": "symmetric", "H": "hermitian", "Z": "skew-symmetric"}
_LINES_AT_ONCE = 1 << 14


class _Cards(NamedTuple):
    """A Fortran format such as (1P,4E20.12)."""

    scale: int
    per_line: int
    letter: str
    width: int
    decimals: int


class _Lines:
    """The lines of a file, and the number of the last one that was taken."""

    def __init__(self, text: IO[str]) -> None:
        self._lines: Iterator[str] = iter(lambda: text.readline(market.LONGEST_LINE), "")
        self.number = 0

    def take(self, count: int) -> list[str]:
        lines = list(islice(self._lines, count))
        self.number += len(lines)
        if len(lines) < count:
            raise InputError(f"it is cut short after line {self.number}")
        return lines


def is_start(lines: list[str]) -> bool:
    """Whether a file's first lines are this format's. The third gives the kind and the sizes."""
    return len(lines) > 3 and bool(_SIZES.fullmatch(lines[2])) and "(" in lines[3]


def read(text: IO[str], loads: bool) -> Any:
    """The sparse matrix or, with `loads`, the right-hand sides, as (n,) or (n, k)."""
    lines = _Lines(text)
    _, line_counts, sizes, formats = lines.take(4)
    if not (kind := _SIZES.fullmatch(sizes.upper())):
        raise InputError(f"line 3: {sizes.strip()[:60]!r} is not a kind such as RSA, and sizes")
    field, symmetry, assembly = kind[1], kind[2], kind[3]
    rows, columns, entries = map(int, kind[4].split()[:3])
    if field in "PQ":
        raise InputError("it gives only a pattern; export the matrix with its values")
    if assembly == "E":
        raise InputError("it holds the matrices of elements; export the assembled matrix")
    if symmetry in _SYMMETRIES and rows != columns:
        raise InputError(f"line 3: a {_SYMMETRIES[symmetry]} matrix cannot be {rows} x {columns}")
    limits.MATRIX_ROWS.check(max(rows, columns), "the matrix")
    limits.MATRIX_ENTRIES.check(entries, "the matrix")
    memory.require(96 * entries + 32 * max(rows, columns), f"a matrix of {entries:,} entries")
    has_loads = any(map(int, line_counts.split()[4:5]))
    about_loads = lines.take(1)[0] if has_loads else ""
    layouts = _layouts(formats, 4 if loads and has_loads else 3)
    starts = _numbers(lines, columns + 1, layouts[0]) - 1
    indices = _numbers(lines, entries, layouts[1]) - 1
    values = _values(lines, entries, layouts[2], field)
    if loads:
        count = _count_of_loads(about_loads)
        memory.require(32 * count * rows, f"{count:,} right-hand sides")
        found = _values(lines, count * rows, layouts[3], field)
        return found if count == 1 else found.reshape(count, rows).T
    if starts[0] != 0 or starts[-1] != entries or (np.diff(starts) < 0).any():
        raise InputError(f"its columns' pointers do not rise from 1 to {entries + 1:,}")
    if ((indices < 0) | (indices >= rows)).any():
        raise InputError(f"its rows' indices do not all lie between 1 and {rows:,}")
    stored = scipy.sparse.csc_array((values, indices, starts), shape=(rows, columns)).tocoo()
    return market.completed(stored, _SYMMETRIES[symmetry]) if symmetry in _SYMMETRIES else stored


def _layouts(line: str, count: int) -> list[_Cards]:
    layouts = []
    for text in re.findall(r"\((?:[^()]|\([^()]*\))*\)", line.upper().replace(" ", ""))[:count]:
        if found := _FORMAT.fullmatch(text):
            scale, per_line, letter, width, decimals = found.groups()
            layouts.append(
                _Cards(int(scale or 0), int(per_line or 1), letter, int(width), int(decimals or 0))
            )
    if len(layouts) < count or any(layout.letter != "I" for layout in layouts[:2]):
        raise InputError(
            f"line 4: {line.strip()[:72]!r} is not {count} formats such as (10I8) (10I8) (4E20.12)"
        )
    return layouts


def _count_of_loads(line: str) -> int:
    if not line:
        raise InputError("it holds no right-hand side; export one with it, or give another file")
    if not (found := re.match(r"\s*F[A-Z ]*?\s([1-9]\d*)", line.upper())):
        raise InputError(
            f"line 5: {line.strip()[:60]!r} does not announce full right-hand sides (F); give "
            "them in another file"
        )
    return int(found[1])


def _values(lines: _Lines, count: int, layout: _Cards, field: str) -> np.ndarray:
    if field == "C":
        return _numbers(lines, 2 * count, layout).astype(float).view(complex)
    return _numbers(lines, count, layout).astype(float)


def _numbers(lines: _Lines, count: int, layout: _Cards) -> np.ndarray:
    """Read `count` numbers, starting on a new line."""
    parse = int if layout.letter == "I" else lambda field: _real(field, layout)
    numbers, filled = np.empty(count, np.int64 if layout.letter == "I" else float), 0
    while filled < count:
        block = lines.take(min(_LINES_AT_ONCE, math.ceil((count - filled) / layout.per_line)))
        found: list[float] = []
        for number, line in enumerate(block, lines.number - len(block) + 1):
            if not line.endswith("\n") and len(line.rstrip("\x1a ")) % layout.width:
                raise InputError(f"it is cut short in line {number}")
            try:
                found += map(parse, _fields(line, layout))
            except ValueError:
                raise InputError(
                    f"line {number}: {line.strip()[:60]!r} is not up to {layout.per_line} numbers "
                    f"in the format {layout.letter}{layout.width} that line 4 gives"
                ) from None
        # The line that ends the right-hand sides may go on with guesses or solutions.
        found = found[: count - filled]
        numbers[filled : filled + len(found)] = found
        filled += len(found)
    return numbers


def _fields(line: str, layout: _Cards) -> list[str]:
    """Split a line at blanks, since some writers stray from their format, or else by width."""
    line = line.rstrip().rstrip("\x1a").upper().replace("D", "E").replace("E ", "E+")
    fields = line.split()
    if any(len(field) > layout.width for field in fields):
        fields = [line[at : at + layout.width] for at in range(0, len(line), layout.width)]
    if len(fields) > layout.per_line:
        raise ValueError
    return fields


def _real(field: str, layout: _Cards) -> float:
    if "E" not in field:
        field = _BARE_EXPONENT.sub("E", field)
    value = float(field)
    # Fortran would shift such a number by a power of ten, which its writer may not have meant.
    if value and (("." not in field and layout.decimals) or ("E" not in field and layout.scale)):
        raise ValueError
    return value

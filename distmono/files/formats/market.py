"""A strict reader of Matrix Market files.

SciPy's reader stops quietly at the first character that it does not expect, so that `1.5D+03`
becomes 1.5. Here every entry is read whole, or refused with its line number.
"""

import io
import re
import warnings
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import scipy.sparse

from distmono.core import limits, memory
from distmono.core.errors import InputError

KIND = "a Matrix Market file"

_BANNER = re.compile(
    r"%+ ?matrixmarket matrix (coordinate|array) (real|double|integer|complex|pattern) "
    r"(general|symmetric|skew-symmetric|hermitian)"
)
_BLOCK_BYTES = 1 << 20
LONGEST_LINE = 1 << 16


class _Header(NamedTuple):
    sparse: bool
    field: str
    symmetry: str
    shape: tuple[int, int]
    entries: int

    @property
    def indices(self) -> int:
        return 2 if self.sparse else 0

    @property
    def width(self) -> int:
        return self.indices + (2 if self.field == "complex" else 1)


def matrix(text: IO[str]) -> Any:
    """The matrix as a SciPy COO array. Triplets that are given twice are added."""
    header, number = _header(text)
    table = _table(text, header, number)
    values = table[:, header.indices]
    if header.field == "complex":
        values = values + 1j * table[:, -1]
    if header.sparse:
        rows, columns = (table[:, axis].astype(np.intp) - 1 for axis in (0, 1))
    elif header.symmetry == "general":
        return scipy.sparse.coo_array(values.reshape(header.shape, order="F"))
    else:
        columns, rows = np.triu_indices(header.shape[0], header.symmetry == "skew-symmetric")
    stored = scipy.sparse.coo_array((values, (rows, columns)), shape=header.shape)
    return stored if header.symmetry == "general" else completed(stored, header.symmetry)


def _header(text: IO[str]) -> tuple[_Header, int]:
    """The banner and the sizes, and the number of the line that gives the sizes."""
    lines = enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1)
    filled = ((number, " ".join(line.split())) for number, line in lines if line.strip())
    number, line = next(filled, (1, ""))
    if not (banner := _BANNER.fullmatch(line.lower())):
        raise InputError(
            f"line {number} is not a banner such as '%%MatrixMarket matrix coordinate real general'"
            f" in ASCII or UTF-8, but {line[:60]!r}"
        )
    sparse, field, symmetry = banner[1] == "coordinate", banner[2], banner[3]
    number, line = next(((n, line) for n, line in filled if line[0] != "%"), (number + 1, ""))
    if not re.fullmatch(" ".join([r"\d{1,30}"] * (3 if sparse else 2)), line):
        sizes = "rows, columns and entries" if sparse else "rows and columns"
        raise InputError(f"line {number}: {line[:60]!r} is not the numbers of {sizes}")
    rows, columns, *count = map(int, line.split())
    if symmetry != "general" and rows != columns:
        raise InputError(f"line {number}: a {symmetry} matrix cannot be {rows} x {columns}")
    if field == "pattern":
        raise InputError("it gives only a pattern; export the matrix with its values")
    if sparse:
        entries = count[0]
    elif symmetry == "general":
        entries = rows * columns
    else:
        diagonal = 0 if symmetry == "skew-symmetric" else rows
        entries = rows * (rows - 1) // 2 + diagonal
    limits.MATRIX_ROWS.check(max(rows, columns), "the matrix")
    limits.MATRIX_ENTRIES.check(entries, "the matrix")
    memory.require(64 * entries + 16 * rows, f"a matrix of {rows:,} rows and {entries:,} entries")
    return _Header(sparse, field, symmetry, (rows, columns), entries), number


def blocks(text: IO[str]) -> Iterator[str]:
    """Yield the rest of a file in blocks of whole lines."""
    while block := text.read(_BLOCK_BYTES) + text.readline(LONGEST_LINE):
        yield block


def _table(text: IO[str], header: _Header, number: int) -> np.ndarray:
    """Read the entries that follow line `number`, as an array of shape (entries, width)."""
    table, count = np.empty((header.entries, header.width)), 0
    for block in blocks(text):
        try:
            entries = _entries(block, header)
        except ValueError:
            raise InputError(next(_faults(block, header, number))) from None
        if count + len(entries) > header.entries:
            raise InputError(f"there are more entries than the {header.entries:,} declared")
        table[count : count + len(entries)] = entries
        count, number = count + len(entries), number + block.count("\n")
    if count < header.entries:
        raise InputError(f"it is cut short: {count:,} of its {header.entries:,} entries are there")
    return table


def _entries(lines: str, header: _Header) -> np.ndarray:
    plain = lines.rstrip("\x1a").replace("D", "e").replace("d", "e")  # Fortran's exponents
    with warnings.catch_warnings(action="ignore"):  # that there are only comments
        table = np.loadtxt(io.StringIO(plain), comments="%", ndmin=2)
    if not table.size:
        return np.empty((0, header.width))
    if table.shape[1] != header.width:
        raise ValueError
    where = table[:, : header.indices]
    if header.sparse and not ((where >= 1) & (where <= header.shape) & (where % 1 == 0)).all():
        raise ValueError
    return table


def _faults(block: str, header: _Header, before: int) -> Iterator[str]:
    form = "a real and an imaginary part" if header.field == "complex" else "a value"
    if header.sparse:
        form = f"a row from 1 to {header.shape[0]}, a column from 1 to {header.shape[1]}, {form}"
    for number, line in enumerate(block.split("\n"), before + 1):
        try:
            _entries(line, header)
        except ValueError:
            remedy = "; write decimal points, and no commas" if "," in line else ""
            yield f"line {number}: {line.strip()[:60]!r} is not {form}{remedy}"


def completed(stored: Any, symmetry: str) -> Any:
    """The whole matrix from one triangle, or from both if they agree."""

    def mirrored(part: Any) -> Any:
        if symmetry == "hermitian":
            return part.T.conj()
        return -part.T if symmetry == "skew-symmetric" else part.T

    lower, upper = scipy.sparse.tril(stored, -1, "csr"), scipy.sparse.triu(stored, 1, "csr")
    if (lower != 0).multiply(upper.T != 0).nnz:
        gap = abs(lower - mirrored(upper)).tocoo()
        if gap.nnz and gap.data.max() > 1e-12 * abs(lower).max():
            row, column = gap.row[gap.data.argmax()] + 1, gap.col[gap.data.argmax()] + 1
            raise InputError(
                f"it is said to be {symmetry}, but both triangles are given, and entries "
                f"({row}, {column}) and ({column}, {row}) disagree; give one, or drop the symmetry"
            )
        return stored
    others = mirrored(lower + upper).tocoo()
    values, rows, columns = (
        np.concatenate([getattr(stored, part), getattr(others, part)])
        for part in ("data", "row", "col")
    )
    return scipy.sparse.coo_array((values, (rows, columns)), shape=stored.shape)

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
from distmono.files.formats import log

KIND = "a Matrix Market file"

_BANNER = re.compile(
    r"%+ ?matrixmarket matrix (coordinate|array) (real|double|integer|complex|pattern) "
    r"(general|symmetric|skew-symmetric|hermitian)"
)
_BLOCK_BYTES = 1 << 20
_LONGEST_LINE = 1 << 16


class _Header(NamedTuple):
    sparse: bool
    field: str
    symmetry: str
    shape: tuple[int, int]
    entries: int

    @property
    def indices(self) -> int:
        return 2 * self.sparse

    @property
    def width(self) -> int:
        return self.indices + {"complex": 2, "pattern": 0}.get(self.field, 1)


def matrix(file: IO[bytes], name: str) -> Any:
    """The matrix as a SciPy COO array. Entries that are given twice are added."""
    text = io.TextIOWrapper(file, "utf-8-sig", "replace")
    header, number = _header(text)
    table = _table(text, header, number)
    if header.field == "pattern":
        log.warning(f"{name} gives only a pattern, so each entry is taken to be 1")
    values = table[:, header.indices] if header.field != "pattern" else np.ones(len(table))
    if header.field == "complex":
        values = values + 1j * table[:, -1]
    if header.sparse:
        rows, columns = (table[:, axis].astype(np.intp) - 1 for axis in (0, 1))
    elif header.symmetry == "general":
        return scipy.sparse.coo_array(values.reshape(header.shape, order="F"))
    else:
        columns, rows = np.triu_indices(header.shape[0], header.symmetry == "skew-symmetric")
    stored = scipy.sparse.coo_array((values, (rows, columns)), shape=header.shape)
    return stored if header.symmetry == "general" else _completed(stored, header.symmetry)


def _header(text: IO[str]) -> tuple[_Header, int]:
    """The banner and the sizes, and the number of the line that gives the sizes."""
    lines = enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1)
    filled = ((number, " ".join(line.split())) for number, line in lines if line.strip())
    number, line = next(filled, (1, ""))
    if not (banner := _BANNER.fullmatch(line.lower())):
        raise InputError(
            f"line {number} is not a banner such as '%%MatrixMarket matrix coordinate real general'"
            f" in ASCII or UTF-8, but {line[:60]!r}"
        )
    sparse, field, symmetry = banner[1] == "coordinate", banner[2], banner[3]
    number, line = next(((n, line) for n, line in filled if line[0] != "%"), (number + 1, ""))
    if not re.fullmatch(" ".join([r"\d{1,30}"] * (2 + sparse)), line):
        sizes = "rows, columns and entries" if sparse else "rows and columns"
        raise InputError(f"line {number}: {line[:60]!r} is not the numbers of {sizes}")
    rows, columns, *count = map(int, line.split())
    if symmetry != "general" and rows != columns:
        raise InputError(f"line {number}: a {symmetry} matrix cannot be {rows} x {columns}")
    if field == "pattern" and not sparse:
        raise InputError("the banner says array, which cannot be a pattern")
    triangle = rows * (rows - 1) // 2 + rows * (symmetry != "skew-symmetric")
    entries = count[0] if sparse else rows * columns if symmetry == "general" else triangle
    limits.MATRIX_ROWS.check(max(rows, columns), "the matrix")
    limits.MATRIX_ENTRIES.check(entries, "the matrix")
    memory.require(64 * entries + 16 * rows, f"a matrix of {rows:,} rows and {entries:,} entries")
    return _Header(sparse, field, symmetry, (rows, columns), entries), number


def _table(text: IO[str], header: _Header, number: int) -> np.ndarray:
    """Read the entries that follow line `number`, as an array of shape (entries, width)."""
    table, count = np.empty((header.entries, header.width)), 0
    while block := text.read(_BLOCK_BYTES) + text.readline(_LONGEST_LINE):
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
    parts = ["a row from 1 to {}, a column from 1 to {}".format(*header.shape)] * header.sparse
    parts += {"complex": ["a real and an imaginary part"], "pattern": []}.get(
        header.field, ["a value"]
    )
    for number, line in enumerate(block.split("\n"), before + 1):
        try:
            _entries(line, header)
        except ValueError:
            remedy = "; write decimal points, and no commas" if "," in line else ""
            yield f"line {number}: {line.strip()[:60]!r} is not {', '.join(parts)}{remedy}"


def _completed(stored: Any, symmetry: str) -> Any:
    """The whole matrix from one triangle, or from both if they agree."""

    def mirrored(part: Any) -> Any:
        return {"symmetric": 1, "skew-symmetric": -1, "hermitian": 1}[symmetry] * (
            part.T.conj() if symmetry == "hermitian" else part.T
        )

    lower, upper = scipy.sparse.tril(stored, -1, "csr"), scipy.sparse.triu(stored, 1, "csr")
    if (lower != 0).multiply(upper.T != 0).nnz:
        gap = abs(lower - mirrored(upper)).tocoo()
        if gap.nnz and gap.data.max() > 1e-12 * abs(lower).max():
            row, column = gap.row[gap.data.argmax()] + 1, gap.col[gap.data.argmax()] + 1
            raise InputError(
                f"the banner says {symmetry}, but both triangles are given, and entries "
                f"({row}, {column}) and ({column}, {row}) disagree; give one, or say general"
            )
        return stored
    others = mirrored(lower + upper).tocoo()
    values, rows, columns = (
        np.concatenate([getattr(stored, part), getattr(others, part)])
        for part in ("data", "row", "col")
    )
    return scipy.sparse.coo_array((values, (rows, columns)), shape=stored.shape)

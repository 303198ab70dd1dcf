"""The matrices and loads that Abaqus's `*MATRIX OUTPUT` writes as text.

With `FORMAT=MATRIX INPUT` an unknown is a node and a degree of freedom, and a symmetric matrix
gives one triangle. With `FORMAT=COORDINATE` it is an equation's number, and a matrix is whole.
A file mentions only the unknowns that it has entries for, so files that belong together must be
numbered together, by `unknowns`.
"""

import io
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import scipy.sparse

from distmono.core import limits, memory
from distmono.core.errors import InputError
from distmono.files.formats import market

KIND = "an Abaqus matrix file"

_FREEDOMS = 1000  # more than any node has
_LOAD = re.compile(r"\*CLOAD\b(.*)", re.IGNORECASE)
_EXPONENT = re.compile(r"[eE][+-]\d{2,3}$")
_FORMS = {
    (1, 2): "an equation and a load",
    (1, 3): "a node, a freedom and a load",
    (2, 3): "a row, a column and a value",
    (2, 5): "a node, a freedom, a node, a freedom and a value",
}
"""What a line holds, by the number of axes and the number of fields."""


class Triplets(NamedTuple):
    """A matrix or a load whose unknowns are labelled, and not yet numbered."""

    labels: np.ndarray
    """(axes, entries): equations from 1, or integers that sort by node and then by freedom."""
    values: np.ndarray
    by_node: bool

    def numbered(self, unknowns: np.ndarray) -> Any:
        """The sparse matrix or the dense load, over the sorted labels `unknowns`."""
        n, places = len(unknowns), np.searchsorted(unknowns, self.labels)
        if len(self.labels) == 1:
            if (strays := self.labels[~np.isin(self.labels, unknowns)]).size:
                node, freedom = divmod(strays[0], _FREEDOMS)
                where = f"node {node}, freedom {freedom}" if self.by_node else f"row {strays[0]}"
                raise InputError(
                    f"{where} has a load but is in no matrix; write both in one step of Abaqus"
                )
            load = np.zeros(n, self.values.dtype)
            np.add.at(load, places[0], self.values)
            return load
        rows, columns = places
        stored = scipy.sparse.coo_array((self.values, (rows, columns)), shape=(n, n))
        pattern = scipy.sparse.csr_array((rows != columns, (rows, columns)), shape=(n, n))
        if not pattern.count_nonzero() or pattern.multiply(pattern.T).count_nonzero():
            return stored
        if not self.by_node:
            raise InputError(
                "it gives one triangle, but does not say whether the other mirrors it; start it "
                "with the lines '%%MatrixMarket matrix coordinate real symmetric' (or general) "
                f"and '{n} {n} {len(rows)}', and part the numbers by spaces"
            )
        return market.completed(stored, "symmetric")


def unknowns(files: Sequence[Triplets], size: int = 0) -> np.ndarray:
    """The sorted labels of the unknowns of all the matrices among `files`.

    Numbered equations run from 1 to the highest one in a matrix, or to `size` if that is more.
    """
    if len({one.by_node for one in files}) > 1:
        raise InputError("some files count equations and others nodes; write all in one FORMAT")
    matrices = [one.labels for one in files if len(one.labels) == 2]
    if not files[0].by_node:
        return np.arange(1, 1 + max([size, *(labels.max() for labels in matrices)]))
    if not matrices:
        raise InputError("a load by nodes needs Abaqus's own matrix file, to number the unknowns")
    return np.unique(np.concatenate([np.unique(labels) for labels in matrices]))


def is_start(line: str) -> bool:
    """Whether a file's first line could be Abaqus's: a keyword, a comment or an entry."""
    return bool(re.match(r"\*|-?\d+[\s,]", line))


def read(text: IO[str]) -> Triplets:
    axes, width, factor = 2, 0, complex(1)
    factors, values = set(), []
    tables: list[np.ndarray] = []
    for number, block in _blocks(text):
        if block.startswith("*"):
            load, follows_a_matrix = _LOAD.match(block), axes == 2 and len(tables) > 0
            if not load or follows_a_matrix:
                raise InputError(
                    f"line {number}: {block[:60]!r} is no part of an assembled matrix or load; "
                    "write those with *MATRIX GENERATE and *MATRIX OUTPUT"
                )
            axes, factor = 1, 1j if "IMAG" in load[1].upper() else 1
            if factor in factors:
                raise InputError(f"line {number} starts a second load case; give each a file")
            factors.add(factor)
            continue
        width = width or _width(block, number, axes)
        memory.require(128 * sum(map(len, tables)), "the matrix")
        if _is_cut_short(block):
            raise InputError("it is cut short in its last line")
        try:
            table = _table(block, axes, width)
        except ValueError:
            raise InputError(next(_faults(block, number, axes, width))) from None
        tables.append(table[:, :-1].astype(np.int64))
        values.append(table[:, -1] * factor)
    if not tables:
        raise InputError("it has no entries")
    where, found = np.concatenate(tables).T, np.concatenate(values)
    found = found if found.imag.any() else found.real
    if len(where) == axes:
        limits.MATRIX_ROWS.check(int(where.max()), "the matrix")
        memory.require(32 * int(where.max()), f"a matrix of {where.max():,} rows")
        return Triplets(where, found, by_node=False)
    return Triplets(where[::2] * _FREEDOMS + where[1::2], found, by_node=True)


def _blocks(text: IO[str]) -> Iterator[tuple[int, str]]:
    """Yield keywords and runs of entries, each with the number of its first line."""
    number = 1
    for block in market.blocks(text):
        for part in re.split(r"(?m)^[ \t]*(\*.*)", block) if "*" in block else [block]:
            content = part.lstrip()
            if content.strip("\x1a") and not content.startswith("**"):
                yield number + part[: -len(content)].count("\n"), content
            number += part.count("\n")


def _width(block: str, number: int, axes: int) -> int:
    """The number of fields on each line, judged by the first."""
    line = block.partition("\n")[0]
    fields = line.replace(",", " ").split()
    if (axes, len(fields)) not in _FORMS:
        forms = ", nor ".join(form for key, form in _FORMS.items() if key[0] == axes)
        raise InputError(f"line {number}: {line[:60]!r} is not a Matrix Market banner, nor {forms}")
    if (axes, len(fields)) == (2, 3) and fields[2].isdigit():
        raise InputError(
            f"line {number}: {line[:60]!r} may be an entry or a matrix's sizes; put a banner such "
            "as '%%MatrixMarket matrix coordinate real general' above sizes, or write the entry's "
            f"value as {fields[2]}.0"
        )
    return len(fields)


def _is_cut_short(block: str) -> bool:
    """Whether the last line is unfinished: it lacks the exponent that the one before it has."""
    earlier, _, last = block.rstrip("\x1a").rpartition("\n")
    has_exponent = [bool(_EXPONENT.search(line.rstrip()[-5:])) for line in (earlier[-80:], last)]
    return bool(last.strip()) and has_exponent == [True, False]


def _table(lines: str, axes: int, width: int) -> np.ndarray:
    plain = lines.rstrip("\x1a").replace(",", " ").replace("D", "e").replace("d", "e")
    table = np.loadtxt(io.StringIO(plain), comments=None, ndmin=2)
    where = table[:, :-1]
    if table.shape[1] != width or not (abs(where) < 2**31).all() or (where % 1).any():
        raise ValueError
    if width == axes + 1:
        is_valid = where >= 1
    else:  # Abaqus gives its own, internal nodes negative numbers.
        is_valid = (where[:, 1::2] >= 0) & (where[:, 1::2] < _FREEDOMS)
    if not is_valid.all():
        raise ValueError
    return table


def _faults(block: str, first: int, axes: int, width: int) -> Iterator[str]:
    for number, line in enumerate(block.split("\n"), first):
        try:
            if line.strip(" \t,\x1a"):
                _table(line, axes, width)
        except ValueError:
            yield f"line {number}: {line.strip()[:60]!r} is not {_FORMS[axes, width]}"

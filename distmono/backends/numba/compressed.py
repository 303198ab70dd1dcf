"""Single passes over matrices in compressed rows: their `RowFacts`, and the norms of residuals."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.backends.numba.compiler import in_order, index, kernel, square, unsigned
from distmono.core.arrays import as_numpy
from distmono.linalg import Sparse
from distmono.linalg.matrix import ROUND_OFF, RowFacts


def sparse_survey(matrix: Any) -> RowFacts:
    return RowFacts(*_survey(*unsigned(matrix.indptr, matrix.indices), matrix.data))


def sparse_measure(sparse: Sparse, f: Tensor, u: Tensor | None) -> Tensor | None:
    if f.dtype != sparse.dtype or (u is not None and u.dtype != f.dtype):
        return None
    loads, values = as_numpy(f), None if u is None else as_numpy(u)
    sums = np.zeros((len(loads), 4), loads.dtype)
    for sample in range(len(loads)):
        load, facts = np.ascontiguousarray(loads[sample]), sparse.survey(sample)
        if values is None:
            _fit(sums[sample], load, facts.magnitudes, facts.sums)
        else:
            matrix, x = sparse.to_scipy(sample), np.ascontiguousarray(values[sample])
            pattern = unsigned(matrix.indptr, matrix.indices)
            _measure(sums[sample], load, x, facts.magnitudes, *pattern, matrix.data)
    return torch.from_numpy(sums)


@kernel
def _fit(out: np.ndarray, f: np.ndarray, magnitudes: np.ndarray, sums: np.ndarray) -> None:
    """Fill `out` with the `Matrix.residual_sums` of a `u` of zero."""
    plain, scaled, overlap, length = 0.0, 0.0, f.dtype.type(0), 0.0
    for i in range(len(f)):
        scale = 1 / magnitudes[i]
        scale = scale if scale < np.inf else 0.0
        r, s = scale * f[i], scale * sums[i]
        # The row sums of a floating piece are round-off, which must not pass for a boundary.
        s = s if square(s) > ROUND_OFF**2 else f.dtype.type(0)
        plain, scaled = plain + square(f[i]), scaled + square(r)
        overlap, length = overlap + np.conj(s) * r, length + square(s)
    out[0], out[1], out[2], out[3] = plain, scaled, overlap, length


@kernel
def _measure(
    out: np.ndarray,
    f: np.ndarray,
    u: np.ndarray,
    magnitudes: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    """Fill `out` with the first two `Matrix.residual_sums`."""
    plain = scaled = 0.0
    for i in range(len(f)):
        scale = 1 / magnitudes[i]
        r = f[i] - _row_times(values, columns, starts[i], starts[i + 1], u)
        plain, scaled = plain + square(r), scaled + square((scale if scale < np.inf else 0.0) * r)
    out[0], out[1] = plain, scaled


@in_order
def _row_times(values: np.ndarray, columns: np.ndarray, start: int, end: int, u: np.ndarray) -> Any:
    """Multiply a row by `u`, rounding as SciPy does. Rows are too short to gain from vectors."""
    total = u.dtype.type(0)
    for at in range(start, end):
        total += values[at] * u[columns[at]]
    return total


@kernel
def _survey(starts: np.ndarray, columns: np.ndarray, values: np.ndarray) -> tuple[Any, ...]:
    n = len(starts) - 1
    sums, magnitudes, anchored = np.empty(n, values.dtype), np.empty(n), np.empty(n, np.bool_)
    for i in range(n):
        sums[i], magnitudes[i] = _row_sums(values, starts[i], starts[i + 1])
        anchored[i] = abs(sums[i]) > ROUND_OFF * magnitudes[i]
    diagonal = np.zeros(n, values.dtype)
    symmetric, hermitian = _mirror(diagonal, starts, columns, values, magnitudes)
    if not symmetric:
        down, heights = np.zeros(n, values.dtype), np.zeros(n)
        for at in range(starts[n]):
            down[columns[at]] += values[at]
            heights[columns[at]] += abs(values[at])
        for i in range(n):
            anchored[i] |= abs(down[i]) > ROUND_OFF * heights[i]
    _spread(anchored, starts, columns, values)
    return diagonal, magnitudes, sums, anchored, symmetric, hermitian


@in_order
def _row_sums(values: np.ndarray, start: int, end: int) -> tuple[Any, float]:
    total, size = values.dtype.type(0), 0.0
    for at in range(start, end):
        total, size = total + values[at], size + abs(values[at])
    return total, size


@kernel
def _mirror(
    diagonal: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    magnitudes: np.ndarray,
) -> tuple[bool, bool]:
    """Fill the `diagonal`, and return whether the matrix is symmetric and whether it is Hermitian.

    Rows are visited in order, so each column's entries are met in the order of its own row's.
    """
    mirror, roots, one = starts[:-1].copy(), np.sqrt(ROUND_OFF * magnitudes), index(1)
    symmetric = hermitian = True
    for i in range(index(len(diagonal))):
        for at in range(mirror[i], starts[i + one]):
            j, other = columns[at], values.dtype.type(0)
            if j == i:
                diagonal[i] = other = values[at]
            elif j > i:
                place, end = index(mirror[j]), starts[j + one]
                while place < end and columns[place] < i:
                    negligible = abs(values[place]) <= roots[j] * roots[columns[place]]
                    symmetric, hermitian = symmetric and negligible, hermitian and negligible
                    place += one
                if place < end and columns[place] == i:
                    other, place = values[place], place + one
                mirror[j] = place
            symmetric &= abs(values[at] - other) <= roots[i] * roots[j]
            hermitian &= abs(values[at] - np.conj(other)) <= roots[i] * roots[j]
    return symmetric, hermitian


@kernel
def _spread(marks: np.ndarray, starts: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
    """Extend `marks` to every unknown that is connected to a marked one.

    Most unknowns have a marked neighbour by the time that a sweep comes to them, and the first one
    settles it. What two sweeps leave is reached by a search from the marked side.
    """
    n, one = len(marks), index(1)
    for sweep in range(2):
        for place in range(n):
            i = index(n - 1 - place if sweep else place)
            at = index(starts[i])
            while not marks[i] and at < starts[i + one]:
                marks[i], at = marks[columns[at]] and values[at] != 0, at + one
    queue, count = np.empty(n + 1, np.uint32), 0
    for i in range(n):
        queue[count], count = i, count + marks[i]
    for place in range(n):
        if place == count or count == n:
            break
        for at in range(starts[queue[place]], starts[queue[place] + 1]):
            new = ~marks[columns[at]] & (values[at] != 0)
            marks[columns[at]] |= new
            queue[count], count = columns[at], count + new

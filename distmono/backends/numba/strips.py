"""Substitution with sparse LU factors, for eight right-hand sides at a time.

The unknowns are put in a postorder of the elimination tree. Neighbouring rows of U, and columns of
L, then have nearly the same pattern, so four of them share each load of an unknown.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from distmono.backends.numba.analysis import by_subtrees
from distmono.backends.numba.compiler import index, kernel
from distmono.backends.numba.lanes import less_product, load, spread, store, times

_HEIGHT = 4


class Strips(NamedTuple):
    """A unit upper triangular matrix, stored in strips of four rows.

    Strip s has the 4 x 4 diagonal block `corners[s]`. Its other entries lie in the columns
    `columns[starts[s] : starts[s + 1]]`, each of which has a row of `values`, (columns, 4).
    """

    corners: np.ndarray
    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray


class StripFactors(NamedTuple):
    """LU factors in strips: `A[rows][:, columns] = lower.T @ diag(1 / pivots) @ upper`.

    `pivots` holds the inverse pivots, padded with zeros to a whole number of strips.
    """

    lower: Strips
    upper: Strips
    pivots: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


def in_strips(superlu: Any, symmetric: bool) -> StripFactors:
    """Convert SuperLU's factors to `StripFactors`.

    A symmetric matrix whose pivots stayed on the diagonal needs only one triangle.
    """
    lower, upper = superlu.L, superlu.U
    symmetric = symmetric and np.array_equal(superlu.perm_r, superlu.perm_c)
    order = by_subtrees((lower if symmetric else abs(lower) + abs(upper).T).tocsr())
    pivots = 1 / upper.diagonal()
    first = _strips(lower.T, order)
    second = first if symmetric else _strips(scipy.sparse.diags_array(pivots) @ upper, order)
    rows, columns = (
        np.argsort(own)[order].astype(np.uint32) for own in (superlu.perm_r, superlu.perm_c)
    )
    return StripFactors(
        first, second, np.pad(pivots[order], (0, -len(order) % _HEIGHT)), rows, columns
    )


def _strips(triangle: Any, order: np.ndarray) -> Strips:
    entries, n = triangle.tocsr()[order].tocoo(), len(order) + -len(order) % _HEIGHT
    rows, values = entries.row, entries.data
    columns = np.argsort(order).astype(rows.dtype)[entries.col]
    beyond = columns // _HEIGHT > rows // _HEIGHT
    corners = np.zeros((n, _HEIGHT), values.dtype)
    inside = ~beyond & (values != 0)
    corners[rows[inside], columns[inside] % _HEIGHT] = values[inside]
    rest = scipy.sparse.csr_array((values[beyond], (rows[beyond], columns[beyond])), (n, n))
    blocks = rest.tobsr((_HEIGHT, 1))
    return Strips(
        corners.reshape(-1, _HEIGHT, _HEIGHT),
        blocks.indptr.astype(np.uint32),
        blocks.indices.astype(np.uint32),
        blocks.data.reshape(-1, _HEIGHT),
    )


@kernel
def invert(z: np.ndarray, r: np.ndarray, work: np.ndarray, factors: StripFactors) -> None:
    """Solve `A z = r` with the factors, for lanes of shape (unknowns, 8). `z` may be `r`.

    `work` is scratch space, (len(factors.pivots), 8).
    """
    for i in range(len(r)):
        store(work, i, load(r, factors.rows[i]))
    work[len(r) :] = 0
    _forwards(work, factors.lower, factors.pivots)
    _backwards(work, factors.upper)
    for i in range(len(r)):
        store(z, factors.columns[i], load(work, i))


@kernel
def _less(total: Any, factor: Any, lanes: Any) -> Any:
    return less_product(total, spread(factor), lanes)


@kernel
def _forwards(x: np.ndarray, lower: Strips, pivots: np.ndarray) -> None:
    corners, starts, columns, values = lower
    for s in range(len(corners)):
        i = _HEIGHT * s
        a = load(x, i)
        b = _less(load(x, i + 1), corners[s, 0, 1], a)
        c = _less(_less(load(x, i + 2), corners[s, 0, 2], a), corners[s, 1, 2], b)
        d = _less(_less(load(x, i + 3), corners[s, 0, 3], a), corners[s, 1, 3], b)
        d = _less(d, corners[s, 2, 3], c)
        for at in range(index(starts[s]), index(starts[s + 1])):
            left = _less(_less(load(x, columns[at]), values[at, 0], a), values[at, 1], b)
            store(x, columns[at], _less(_less(left, values[at, 2], c), values[at, 3], d))
        store(x, i, times(spread(pivots[i]), a))
        store(x, i + 1, times(spread(pivots[i + 1]), b))
        store(x, i + 2, times(spread(pivots[i + 2]), c))
        store(x, i + 3, times(spread(pivots[i + 3]), d))


@kernel
def _backwards(x: np.ndarray, upper: Strips) -> None:
    corners, starts, columns, values = upper
    for s in range(len(corners) - 1, -1, -1):
        i = _HEIGHT * s
        a, b, c, d = load(x, i), load(x, i + 1), load(x, i + 2), load(x, i + 3)
        for at in range(index(starts[s]), index(starts[s + 1])):
            known = load(x, columns[at])
            a, b = _less(a, values[at, 0], known), _less(b, values[at, 1], known)
            c, d = _less(c, values[at, 2], known), _less(d, values[at, 3], known)
        c = _less(c, corners[s, 2, 3], d)
        b = _less(_less(b, corners[s, 1, 3], d), corners[s, 1, 2], c)
        a = _less(_less(_less(a, corners[s, 0, 3], d), corners[s, 0, 2], c), corners[s, 0, 1], b)
        store(x, i, a)
        store(x, i + 1, b)
        store(x, i + 2, c)
        store(x, i + 3, d)

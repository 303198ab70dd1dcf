"""The symbolic analysis of a sparsity pattern: its ordering, its fill and its supernodes.

The elimination tree and the row subtrees are Liu's. A pattern is first made symmetric.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from distmono.backends.numba.compiler import kernel, unsigned
from distmono.backends.numba.ordering import minimum_fill

WIDEST = 16
"""The most columns of a supernode. Two blocks of this width stay in the first-level cache."""

_MOST_ZEROS = 10  # that a column may store in order to join a supernode, which saves on indexing


class Supernodes(NamedTuple):
    """The pattern of the factor L, in runs of columns that have nearly the same rows.

    Supernode s has the columns `firsts[s]` to `firsts[s + 1]` and the rows `rows[tops[s] : tops[s
    + 1]]`, which begin with those columns. Its values are a dense panel, row after row, from
    `panels[s]` on. It is updated by the supernodes `sources[needs[s] : needs[s + 1]]`, whose rows
    from place `begins` to place `ends` are columns of s.
    """

    firsts: np.ndarray
    tops: np.ndarray
    rows: np.ndarray
    panels: np.ndarray
    needs: np.ndarray
    sources: np.ndarray
    begins: np.ndarray
    ends: np.ndarray


class Elimination:
    """A fill-reducing ordering of a CSR pattern, and the size of the factors that it gives.

    Attributes:
        order: The unknowns in the order of their elimination. `place` is the inverse permutation.
        entries: The number of entries in L, with its diagonal.
        operations: The number of multiply-adds that computing L takes.
    """

    def __init__(self, starts: np.ndarray, columns: np.ndarray) -> None:
        self._graph = _symmetrised(starts, columns)
        order = minimum_fill(*self._graph)
        self.order, self.place, self._parents = _by_subtrees(order, _parents(*self._graph, order))
        self._counts = _column_counts(*self._graph, self.order, self.place, self._parents)
        self.entries = int(self._counts.sum())
        self.operations = float(np.square(self._counts, dtype=float).sum() / 2)

    def supernodes(self) -> Supernodes:
        firsts, tops, panels = _partition(self._parents, self._counts)
        tree = self.order, self.place, self._parents
        rows, *updates = _rows_and_updates(*self._graph, *tree, firsts, tops)
        return Supernodes(firsts, tops, rows, panels, *updates)


def by_subtrees(lower: scipy.sparse.csr_array) -> np.ndarray:
    """Return a postorder of the elimination tree of a lower triangular matrix.

    It keeps the matrix triangular, and puts rows that depend on each other close together.
    """
    order = np.arange(lower.shape[0], dtype=np.int32)
    return _by_subtrees(order, _parents(*unsigned(lower.indptr, lower.indices), order))[0]


def _symmetrised(starts: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the union of a CSR pattern and its transpose."""
    graph = unsigned(starts, columns)
    if _is_symmetric(*graph):
        return graph
    shape = (len(starts) - 1,) * 2
    pattern = scipy.sparse.csr_array((np.ones(len(columns), bool), columns, starts), shape)
    both = pattern + pattern.T
    return unsigned(both.indptr, both.indices)


@kernel
def _is_symmetric(starts: np.ndarray, columns: np.ndarray) -> bool:
    """Whether a pattern with sorted columns equals its transpose."""
    mirrors = starts[:-1].copy()  # A column's entries are met in the order of its own row's.
    for i in range(len(mirrors)):
        for at in range(starts[i], starts[i + 1]):
            j = columns[at]
            if mirrors[j] == starts[j + 1] or columns[mirrors[j]] != i:
                return False
            mirrors[j] += 1
    return True


@kernel
def _parents(starts: np.ndarray, columns: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The elimination tree, with n for the parent of a root."""
    n = len(order)
    place, parents, ancestors = np.empty(n, np.int32), np.empty(n, np.int32), np.empty(n, np.int32)
    for i in range(n):
        place[order[i]], parents[i], ancestors[i] = i, n, n
    for i in range(n):
        for at in range(starts[order[i]], starts[order[i] + 1]):
            j = place[columns[at]]
            while j < i:
                above, ancestors[j] = ancestors[j], i
                if above == n:
                    parents[j] = i
                j = above
    return parents


@kernel
def _by_subtrees(order: np.ndarray, parents: np.ndarray) -> tuple[np.ndarray, ...]:
    """Rearrange `order` so that each subtree of its tree is contiguous, and ends at its root.

    Returns the new order, its inverse, and the tree in the new numbering.
    """
    n = len(parents)
    sizes, ends, moved = np.ones(n + 1, np.int32), np.empty(n + 1, np.int32), np.empty_like(order)
    places, place, tree = np.empty(n + 1, np.int32), np.empty_like(order), np.empty_like(parents)
    for j in range(n):
        sizes[parents[j]] += sizes[j]
    ends[n] = places[n] = n
    for j in range(n - 1, -1, -1):
        at = places[j] = ends[j] = ends[parents[j]] - 1
        moved[at], place[order[j]], tree[at] = order[j], at, places[parents[j]]
        ends[parents[j]] -= sizes[j]
    return moved, place, tree


@kernel
def _column_counts(
    starts: np.ndarray,
    columns: np.ndarray,
    order: np.ndarray,
    place: np.ndarray,
    parents: np.ndarray,
) -> np.ndarray:
    """Count the entries in each column of L, by the method of Gilbert, Ng and Peyton (1994).

    Row i of L is the union of the tree's paths from the row's entries up to i. One is added at the
    foot of each path, and taken off where it meets the last one, and above i. A column's count is
    then the sum over its subtree.
    """
    n = len(order)
    counts, latest, above = np.zeros(n + 1, np.int64), np.full(n, -1), np.arange(n + 1)
    for j in range(n):
        counts[j] += latest[j] < 0  # A leaf's row is only its diagonal.
        for at in range(starts[order[j]], starts[order[j] + 1]):
            i = place[columns[at]]
            if i > j:
                meeting, latest[i] = latest[i], j
                counts[j] += 1
                if meeting >= 0:
                    while above[meeting] != meeting:
                        above[meeting] = above[above[meeting]]
                        meeting = above[meeting]
                    counts[meeting] -= 1
        above[j] = parents[j]
        counts[parents[j]] += counts[j] - 1
    return counts[:n]


@kernel
def _partition(parents: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the `firsts`, `tops` and `panels` of the `Supernodes`.

    A supernode's columns all descend from its last, and so have no row below it that it lacks.
    """
    n = len(parents)
    begins, last = np.ones(n + 1, np.bool_), n - 1
    for j in range(n - 2, -1, -1):
        zeros = last - j + counts[last] - counts[j]
        if parents[j] <= last and last - j < WIDEST and zeros <= _MOST_ZEROS:
            begins[j + 1] = False
        else:
            last = j
    firsts = np.flatnonzero(begins)
    tops, panels = np.zeros_like(firsts), np.zeros_like(firsts)
    for s in range(len(firsts) - 1):
        width = firsts[s + 1] - firsts[s]
        height = counts[firsts[s + 1] - 1] + width - 1
        tops[s + 1], panels[s + 1] = tops[s] + height, panels[s] + height * width
    return firsts, tops, panels


@kernel
def _rows_and_updates(
    starts: np.ndarray,
    columns: np.ndarray,
    order: np.ndarray,
    place: np.ndarray,
    parents: np.ndarray,
    firsts: np.ndarray,
    tops: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the `rows`, `needs`, `sources`, `begins` and `ends` of the `Supernodes`.

    Row i lies in the supernodes of its row subtree. Each run of a supernode's rows that are columns
    of one later supernode is an update of that one.
    """
    n, count, size = len(order), len(firsts) - 1, tops[-1]
    owner, above = np.full(n + 1, count, np.uint32), np.empty(count, np.uint32)
    for s in range(count - 1, -1, -1):
        for j in range(firsts[s], firsts[s + 1]):
            owner[j] = s
        above[s] = owner[parents[firsts[s + 1] - 1]]
    rows, filled, seen = np.empty(size, np.uint32), tops.copy(), np.full(count, -1, np.int32)
    needs, latest, updates = np.zeros(count + 1, np.int64), np.full(count, -1, np.int64), 0
    sources, begins = np.empty(size, np.int32), np.empty(size, np.int32)
    ends = np.empty(size, np.int32)
    for i in range(n):
        own = owner[i]
        rows[filled[own]] = i
        filled[own] += 1
        for at in range(starts[order[i]], starts[order[i] + 1]):
            s = owner[place[columns[at]]]
            while s < own and seen[s] != i:
                if latest[s] < needs[own]:
                    latest[s], sources[updates], begins[updates] = updates, s, filled[s] - tops[s]
                    updates += 1
                rows[filled[s]], seen[s] = i, i
                filled[s] += 1
                ends[latest[s]], s = filled[s] - tops[s], above[s]
        needs[own + 1] = updates
    return rows, needs, sources[:updates], begins[:updates], ends[:updates]

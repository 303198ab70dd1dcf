"""The symbolic analysis of a sparsity pattern: its ordering, its fill and its supernodes.

The elimination tree and the row subtrees are Liu's. A pattern is first made symmetric.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import spilu

from distmono.backends.numba.compiler import kernel

WIDEST = 16
"""The most columns of a supernode. Two blocks of this width stay in the first-level cache."""


class Supernodes(NamedTuple):
    """The pattern of the factor L, in runs of columns that have the same rows.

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
    """A minimum-degree ordering of a CSR pattern, and the size of the factors that it gives.

    Attributes:
        order: The unknowns in the order of their elimination. `place` is the inverse permutation.
        entries: The number of entries in L, with its diagonal.
        operations: The number of multiply-adds that computing L takes.
    """

    def __init__(self, starts: np.ndarray, columns: np.ndarray) -> None:
        n = len(starts) - 1
        pattern = scipy.sparse.csr_array((np.ones(len(columns)), columns, starts), (n, n))
        both = pattern + pattern.T + scipy.sparse.eye_array(n)
        self._graph = both.indptr.astype(np.int32), both.indices.astype(np.int32)
        order = _minimum_degree(*self._graph)
        self.order = order[_postorder(_parents(*self._graph, order))]
        self.place = np.argsort(self.order).astype(np.int32)
        self._parents = _parents(*self._graph, self.order)
        self._counts = _column_counts(*self._graph, self.order, self.place, self._parents)
        self.entries = int(self._counts.sum())
        self.operations = float(np.square(self._counts, dtype=float).sum() / 2)

    def supernodes(self) -> Supernodes:
        columns = self.order, self.place, self._parents, self._counts
        return Supernodes(*_supernodes(*self._graph, *columns))


def by_subtrees(lower: scipy.sparse.csr_array) -> np.ndarray:
    """Return a postorder of the elimination tree of a lower triangular matrix.

    It keeps the matrix triangular, and puts rows that depend on each other close together.
    """
    graph = lower.indptr.astype(np.int32), lower.indices.astype(np.int32)
    return _postorder(_parents(*graph, np.arange(len(lower.indptr) - 1, dtype=np.int32)))


def _minimum_degree(starts: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return SuperLU's multiple minimum-degree ordering of a symmetric pattern.

    SciPy offers it only with a factorisation, so this runs an ILU that drops every entry.
    """
    n = len(starts) - 1
    identity = (columns == np.repeat(np.arange(n), np.diff(starts))).astype(float)
    matrix = scipy.sparse.csc_array((identity, columns, starts), (n, n))
    options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "panel_size": 1, "relax": 1}
    factors = spilu(matrix, 1, 1, "basic", **options, options={"SymmetricMode": True})
    return np.argsort(factors.perm_c).astype(np.int32)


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
def _postorder(parents: np.ndarray) -> np.ndarray:
    """Return a postorder of the tree: each subtree is contiguous, and ends at its root."""
    n = len(parents)
    sizes, ends, order = np.ones(n + 1, np.int64), np.empty(n + 1, np.int64), np.empty(n, np.int64)
    for j in range(n):
        sizes[parents[j]] += sizes[j]
    ends[n] = n
    for j in range(n - 1, -1, -1):
        ends[j] = ends[parents[j]] - 1
        order[ends[j]] = j
        ends[parents[j]] -= sizes[j]
    return order


@kernel
def _column_counts(
    starts: np.ndarray,
    columns: np.ndarray,
    order: np.ndarray,
    place: np.ndarray,
    parents: np.ndarray,
) -> np.ndarray:
    counts, seen = np.ones(len(order), np.int64), np.empty(len(order), np.int32)
    for i in range(len(order)):
        seen[i] = i
        for at in range(starts[order[i]], starts[order[i] + 1]):
            j = place[columns[at]]
            while j < i and seen[j] != i:
                counts[j] += 1
                seen[j], j = i, parents[j]
    return counts


@kernel
def _supernodes(
    starts: np.ndarray,
    columns: np.ndarray,
    order: np.ndarray,
    place: np.ndarray,
    parents: np.ndarray,
    counts: np.ndarray,
) -> tuple[np.ndarray, ...]:
    n, count = len(order), 0
    owner = np.empty(n + 1, np.int32)
    firsts, tops, panels = (
        np.zeros(n + 1, np.int64),
        np.zeros(n + 1, np.int64),
        np.zeros(n + 1, np.int64),
    )
    for j in range(n):
        follows = j > 0 and parents[j - 1] == j and counts[j - 1] == counts[j] + 1
        if not follows or j - firsts[count - 1] == WIDEST:
            firsts[count], tops[count + 1] = j, tops[count] + counts[j]
            panels[count + 1] = panels[count]
            count += 1
        owner[j] = count - 1
        panels[count] += tops[count] - tops[count - 1]
    firsts[count] = n

    # Row i lies in the supernodes of its row subtree. Each run of a supernode's rows that are
    # columns of one later supernode is an update of that one.
    rows, filled, seen = np.empty(tops[count], np.int32), tops.copy(), np.full(count, -1, np.int32)
    needs, latest, updates = np.zeros(count + 1, np.int64), np.full(count, -1, np.int64), 0
    sources, begins, ends = np.empty((3, tops[count]), np.int64)
    for i in range(n):
        own = owner[i]
        rows[filled[own]], seen[own] = i, i
        filled[own] += 1
        for at in range(starts[order[i]], starts[order[i] + 1]):
            j = place[columns[at]]
            while j < i and seen[owner[j]] != i:
                s = owner[j]
                if latest[s] < needs[own]:
                    latest[s], sources[updates], begins[updates] = updates, s, filled[s] - tops[s]
                    updates += 1
                rows[filled[s]], seen[s] = i, i
                filled[s] += 1
                ends[latest[s]], j = filled[s] - tops[s], parents[firsts[s + 1] - 1]
        needs[own + 1] = updates
    whole, some = slice(0, count + 1), slice(0, updates)
    return (
        firsts[whole],
        tops[whole],
        rows,
        panels[whole],
        needs,
        sources[some],
        begins[some],
        ends[some],
    )

"""Supernodal factors of matrices that share a pattern, eight at a time, one in each vector lane.

The method is left-looking, with no pivoting: A = L D^-1 U, where L and U both have the diagonal D.
The transpose of U has the pattern of L, and of a symmetric matrix it is L itself.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from distmono.backends.numba.analysis import WIDEST, Elimination, Supernodes
from distmono.backends.numba.compiler import kernel
from distmono.backends.numba.lanes import (
    LANES,
    gather,
    less_product,
    load,
    plus,
    reciprocal,
    scatter,
    store,
    times,
    zero,
)
from distmono.core.memory import empty

LaneSamples = tuple[int, ...]


class LaneFactors(NamedTuple):
    """The panels of L and of the transpose of U, and the inverse of D, each (entries, 8)."""

    lower: np.ndarray
    upper: np.ndarray
    pivots: np.ndarray
    nodes: Supernodes


class Analysis(Elimination):
    """The symbolic factorisation of a CSR pattern, shared by all the matrices that have it."""

    lanes = LANES

    def __init__(self, starts: np.ndarray, columns: np.ndarray) -> None:
        super().__init__(starts, columns)
        self._pattern = starts, columns

    @cached_property
    def _plan(self) -> tuple[Supernodes, tuple[np.ndarray, np.ndarray]]:
        return self.supernodes(), _entries_by_column(*self._pattern, self.place)

    def factorise(
        self, values: Tensor, symmetric: bool
    ) -> Callable[[Tensor, Tensor, LaneSamples], None]:
        """Factorise up to eight matrices, given their CSR `values`, (samples, entries).

        Returns `solve(out, f, rows)`, in which lane k solves for `f[rows[k]]` and writes
        `out[rows[k]]`. It uses matrix k, or the last matrix if there are fewer. Where `rows`
        repeat, the last lane's result is kept.
        """
        factors = self.factors(values, symmetric)

        def solve(out: Tensor, f: Tensor, rows: LaneSamples) -> None:
            x = empty((len(self.order), LANES), values).numpy()
            _solve(out.numpy(), f.numpy(), rows, x, self.place, factors)

        return solve

    def factors(self, values: Tensor, symmetric: bool) -> LaneFactors:
        """The factors themselves, for a kernel that calls `substitute`."""
        nodes, entries = self._plan
        size, n = int(nodes.panels[-1]), len(self.order)
        lower, pivots = (empty((rows, LANES), values).numpy() for rows in (size, n))
        upper = lower if symmetric else empty((size, LANES), values).numpy()
        samples = tuple(min(lane, len(values) - 1) for lane in range(LANES))
        _factorise(lower, upper, pivots, symmetric, values.numpy(), samples, *entries, nodes)
        return LaneFactors(lower, upper, pivots, nodes)


@kernel
def _entries_by_column(
    starts: np.ndarray, columns: np.ndarray, place: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Group the entries of a CSR pattern by the column of L or the row of U that they fall in.

    Returns `bounds` and `items`, (entries, 2). Group g is `items[bounds[g] : bounds[g + 1]]`, with
    the n columns of L first and then the rows of U. An item holds an entry's CSR index, and its
    other coordinate in the order of elimination.
    """
    n = len(place)
    bounds, items = np.zeros(2 * n + 2, np.int64), np.empty((len(columns), 2), np.int32)
    for fill in (False, True):
        for row in range(n):
            for at in range(starts[row], starts[row + 1]):
                i, j = place[row], place[columns[at]]
                line = j if i >= j else n + i
                if fill:
                    items[bounds[line + 1], 0], items[bounds[line + 1], 1] = at, max(i, j)
                bounds[line + 2 - fill] += 1
        if not fill:
            bounds = np.cumsum(bounds)
    return bounds, items


@kernel
def _factorise(
    lower: np.ndarray,
    upper: np.ndarray,
    pivots: np.ndarray,
    symmetric: bool,
    values: np.ndarray,
    samples: LaneSamples,
    bounds: np.ndarray,
    items: np.ndarray,
    nodes: Supernodes,
) -> None:
    """Fill the panels of L and of the transpose of U, and `pivots` with the inverse of D."""
    firsts, tops, rows, panels, needs, sources, begins, ends = nodes
    n = len(pivots)
    starts = np.empty(n, np.int64)  # of each row of the panel at hand
    scaled = np.empty((2 * WIDEST * WIDEST, LANES), lower.dtype)
    for s in range(len(firsts) - 1):
        first, width, height = firsts[s], firsts[s + 1] - firsts[s], tops[s + 1] - tops[s]
        for i in range(height):
            starts[rows[tops[s] + i]] = panels[s] + i * width - first
        for side in range(2 - symmetric):
            own, other = (upper, lower) if side else (lower, upper)
            for at in range(panels[s], panels[s + 1]):
                store(own, at, zero(own))
            for j in range(first, first + width):
                for at in range(bounds[side * n + j], bounds[side * n + j + 1]):
                    store(own, starts[items[at, 1]] + j, gather(values, samples, items[at, 0]))
            for update in range(needs[s], needs[s + 1]):
                d, begin, end = sources[update], begins[update], ends[update]
                depth, top, last = firsts[d + 1] - firsts[d], tops[d], tops[d + 1] - tops[d] - 1
                for j in range(end - begin):
                    for k in range(depth):
                        entry = load(other, panels[d] + (begin + j) * depth + k)
                        store(scaled, j * depth + k, times(entry, load(pivots, firsts[d] + k)))
                # Four rows at a time, for independent sums. A short block repeats its last row.
                for i in range(begin, last + 1, 4):
                    i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
                    a0, a1 = panels[d] + i * depth, panels[d] + i1 * depth
                    a2, a3 = panels[d] + i2 * depth, panels[d] + i3 * depth
                    c0, c1 = starts[rows[top + i]], starts[rows[top + i1]]
                    c2, c3 = starts[rows[top + i2]], starts[rows[top + i3]]
                    for j in range(min(end, i + 4) - begin):
                        column = rows[top + begin + j]
                        t0, t1 = load(own, c0 + column), load(own, c1 + column)
                        t2, t3 = load(own, c2 + column), load(own, c3 + column)
                        for k in range(depth):
                            b = load(scaled, j * depth + k)
                            t0 = less_product(t0, load(own, a0 + k), b)
                            t1 = less_product(t1, load(own, a1 + k), b)
                            t2 = less_product(t2, load(own, a2 + k), b)
                            t3 = less_product(t3, load(own, a3 + k), b)
                        store(own, c0 + column, t0)
                        store(own, c1 + column, t1)
                        store(own, c2 + column, t2)
                        store(own, c3 + column, t3)
        _finish_panel(lower, upper, pivots, symmetric, scaled, panels[s], first, width, height)


@kernel
def _finish_panel(
    lower: np.ndarray,
    upper: np.ndarray,
    pivots: np.ndarray,
    symmetric: bool,
    scaled: np.ndarray,
    panel: int,
    first: int,
    width: int,
    height: int,
) -> None:
    """Factorise a supernode's dense panel, once the earlier supernodes have updated it."""
    for j in range(width):
        for side in range(2 - symmetric):
            own, other = (upper, lower) if side else (lower, upper)
            for k in range(j):
                store(scaled, k, times(load(other, panel + j * width + k), load(pivots, first + k)))
            for i in range(j, height if j else 0):
                at = panel + i * width
                total = load(own, at + j)
                for k in range(j):
                    total = less_product(total, load(own, at + k), load(scaled, k))
                store(own, at + j, total)
        store(pivots, first + j, reciprocal(load(lower, panel + j * width + j)))


@kernel
def _solve(
    out: np.ndarray,
    f: np.ndarray,
    samples: LaneSamples,
    x: np.ndarray,
    place: np.ndarray,
    factors: LaneFactors,
) -> None:
    for i in range(len(place)):
        store(x, place[i], gather(f, samples, i))
    substitute(x, factors)
    for i in range(len(place)):
        scatter(out, samples, i, load(x, place[i]))


@kernel
def substitute(x: np.ndarray, factors: LaneFactors) -> None:
    """Replace the lanes `x`, (n, 8), by the solutions. Its rows are in the order of elimination."""
    lower, upper, pivots, nodes = factors
    firsts, tops, rows, panels = nodes.firsts, nodes.tops, nodes.rows, nodes.panels
    for s in range(len(firsts) - 1):
        first, width = firsts[s], firsts[s + 1] - firsts[s]
        for i in range(tops[s + 1] - tops[s]):
            row, at = rows[tops[s] + i], panels[s] + i * width
            total = load(x, row)
            for k in range(min(i, width)):
                total = less_product(total, load(lower, at + k), load(x, first + k))
            store(x, row, times(total, load(pivots, row)) if i < width else total)
    sums = np.empty((WIDEST, LANES), x.dtype)
    for s in range(len(firsts) - 2, -1, -1):
        first, width = firsts[s], firsts[s + 1] - firsts[s]
        for k in range(width):
            store(sums, k, zero(x))
        for i in range(tops[s + 1] - tops[s] - 1, -1, -1):
            row, at = rows[tops[s] + i], panels[s] + i * width
            known = load(x, row)
            if i < width:
                known = plus(known, times(load(sums, i), load(pivots, row)))
                store(x, row, known)
            for k in range(min(i, width)):
                store(sums, k, less_product(load(sums, k), load(upper, at + k), known))

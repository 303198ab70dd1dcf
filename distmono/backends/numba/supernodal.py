"""The kernels that factorise in supernodes and solve with the factors, on arrays of `lanes`.

The method is left-looking, with no pivoting: A = L D^-1 U, where L and U both have the diagonal D.
The transpose of U has the pattern of L, and of a symmetric matrix it is L itself.

Four rows or columns are taken at a time, so that their sums are independent. A last block that is
short repeats its last one.
"""

from typing import Any, NamedTuple

import numpy as np

from distmono.backends.numba.analysis import WIDEST, Supernodes
from distmono.backends.numba.compiler import index, kernel, small
from distmono.backends.numba.lanes import (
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

LaneSamples = tuple[int, ...]
Four = tuple[Any, Any, Any, Any]


class LaneFactors(NamedTuple):
    """The panels of L and of the transpose of U, which may be one array, and the inverse of D."""

    lower: np.ndarray
    upper: np.ndarray
    pivots: np.ndarray
    nodes: Supernodes


class GroupedEntries(NamedTuple):
    """The entries of a CSR pattern, grouped by the column of L or the row of U that they fall in.

    Group g is `items[bounds[g] : bounds[g + 1]]`, with the n columns of L first and then the rows
    of U. An item holds an entry's CSR index, and its other coordinate in the order of elimination.
    """

    bounds: np.ndarray
    items: np.ndarray


@kernel
def group_entries(starts: np.ndarray, columns: np.ndarray, place: np.ndarray) -> tuple[Any, Any]:
    """Return the arrays of a pattern's `GroupedEntries`."""
    n = len(place)
    bounds, items = np.zeros(2 * n + 2, np.uint32), np.empty((len(columns), 2), np.uint32)
    for row in range(n):
        for at in range(starts[row], starts[row + 1]):
            i, j = place[row], place[columns[at]]
            bounds[index((j if i >= j else n + i) + 2)] += 1
    for line in range(2 * n):
        bounds[line + 2] += bounds[line + 1]
    for row in range(n):
        for at in range(starts[row], starts[row + 1]):
            i, j = place[row], place[columns[at]]
            end = index((j if i >= j else n + i) + 1)
            items[bounds[end], 0], items[bounds[end], 1] = at, max(i, j)
            bounds[end] += 1
    return bounds, items


@kernel
def factorise(
    factors: LaneFactors,
    sides: int,
    values: np.ndarray,
    samples: LaneSamples,
    entries: GroupedEntries,
) -> None:
    """Factorise the matrices `values[samples]`, which have one side if symmetric and else two."""
    (lower, upper, pivots, nodes), (bounds, items) = factors, entries
    scaled = np.empty((WIDEST * WIDEST, *lower.shape[1:]), lower.dtype)
    firsts, tops, rows, panels = nodes.firsts, nodes.tops, nodes.rows, nodes.panels
    n = len(pivots)
    starts = np.empty(n, np.int64)  # of each row of the panel at hand, less its first column
    for s in range(len(firsts) - 1):
        first, width, height = firsts[s], firsts[s + 1] - firsts[s], tops[s + 1] - tops[s]
        for i in range(height):
            starts[rows[index(tops[s] + i)]] = panels[s] + i * width - first
        for side in range(sides):
            own, other = (upper, lower) if side else (lower, upper)
            for at in range(panels[s], panels[s + 1]):
                store(own, at, zero(own))
            for j in range(first, first + width):
                for at in range(bounds[side * n + j], bounds[side * n + j + 1]):
                    store(own, starts[items[at, 1]] + j, gather(values, samples, items[at, 0]))
            for update in range(nodes.needs[s], nodes.needs[s + 1]):
                _update(own, other, pivots, scaled, starts, nodes, update)
        _finish(factors, sides, scaled, panels[s], first, width, height)


@small
def _four(first: int, last: int) -> Four:
    return first, min(first + 1, last), min(first + 2, last), min(first + 3, last)


@small
def _spaced(start: int, step: int, i: Four) -> Four:
    return start + i[0] * step, start + i[1] * step, start + i[2] * step, start + i[3] * step


@small
def _looked_up(table: np.ndarray, start: int, i: Four) -> Four:
    a, b = table[index(start + i[0])], table[index(start + i[1])]
    return a, b, table[index(start + i[2])], table[index(start + i[3])]


@small
def _load(x: np.ndarray, at: Four, shift: int) -> Four:
    a, b = load(x, at[0] + shift), load(x, at[1] + shift)
    return a, b, load(x, at[2] + shift), load(x, at[3] + shift)


@small
def _store(x: np.ndarray, at: Four, shift: int, values: Four) -> None:
    store(x, at[0] + shift, values[0])
    store(x, at[1] + shift, values[1])
    store(x, at[2] + shift, values[2])
    store(x, at[3] + shift, values[3])


@small
def _less(totals: Four, a: Four, b: Any) -> Four:
    first, second = less_product(totals[0], a[0], b), less_product(totals[1], a[1], b)
    return first, second, less_product(totals[2], a[2], b), less_product(totals[3], a[3], b)


@small
def _update(
    own: np.ndarray,
    other: np.ndarray,
    pivots: np.ndarray,
    scaled: np.ndarray,
    starts: np.ndarray,
    nodes: Supernodes,
    update: int,
) -> None:
    """Subtract an earlier supernode's share from the panel whose rows lie at `starts`."""
    d, begin, end = nodes.sources[update], nodes.begins[update], nodes.ends[update]
    first, top, panel, rows = nodes.firsts[d], nodes.tops[d], nodes.panels[d], nodes.rows
    depth, last = nodes.firsts[d + 1] - first, nodes.tops[d + 1] - top - 1
    for j in range(end - begin):
        for k in range(depth):
            entry = load(other, panel + (begin + j) * depth + k)
            store(scaled, j * depth + k, times(entry, load(pivots, first + k)))
    for i in range(begin, last + 1, 4):
        block = _four(i, last)
        sources = _spaced(panel, depth, block)
        targets = _looked_up(starts, 0, _looked_up(rows, top, block))
        for j in range(min(end, i + 4) - begin):
            column = rows[index(top + begin + j)]
            totals = _load(own, targets, column)
            for k in range(depth):
                totals = _less(totals, _load(own, sources, k), load(scaled, j * depth + k))
            _store(own, targets, column, totals)


@small
def _finish(
    factors: LaneFactors,
    sides: int,
    scaled: np.ndarray,
    panel: int,
    first: int,
    width: int,
    height: int,
) -> None:
    """Factorise a supernode's dense panel, once the earlier supernodes have updated it."""
    lower, upper, pivots, _ = factors
    store(pivots, first, reciprocal(load(lower, panel)))
    for j in range(1, width):
        for side in range(sides):
            own, other = (upper, lower) if side else (lower, upper)
            for k in range(j):
                store(scaled, k, times(load(other, panel + j * width + k), load(pivots, first + k)))
            for i in range(j, height, 4):
                block = _spaced(panel, width, _four(i, height - 1))
                totals = _load(own, block, j)
                for k in range(j):
                    totals = _less(totals, _load(own, block, k), load(scaled, k))
                _store(own, block, j, totals)
        store(pivots, first + j, reciprocal(load(lower, panel + j * width + j)))


@kernel
def solve(
    out: np.ndarray,
    rows: LaneSamples,
    f: np.ndarray,
    loads: LaneSamples,
    x: np.ndarray,
    place: np.ndarray,
    factors: LaneFactors,
) -> None:
    """Set `out[rows]` to the solutions for `f[loads]`, with the lanes `x` as scratch space."""
    for i in range(len(place)):
        store(x, place[i], gather(f, loads, i))
    substitute(x, factors)
    for i in range(len(place)):
        scatter(out, rows, i, load(x, place[i]))


@kernel
def substitute(x: np.ndarray, factors: LaneFactors) -> None:
    """Replace the lanes `x` by the solutions. Its rows are in the order of elimination.

    Factors with a single lane serve every lane of `x`.
    """
    count, sums = len(factors.nodes.firsts) - 1, np.empty_like(x[:WIDEST])
    for s in range(count):
        _forwards(x, factors, s)
    for s in range(count - 1, -1, -1):
        _backwards(x, factors, s, sums)


@small
def _forwards(x: np.ndarray, factors: LaneFactors, s: int) -> None:
    """Solve for supernode s in `L y = x`, and take its share off the later unknowns."""
    lower, _, pivots, nodes = factors
    first, top, panel = nodes.firsts[s], nodes.tops[s], nodes.panels[s]
    width, height = nodes.firsts[s + 1] - first, nodes.tops[s + 1] - top
    for i in range(width):
        total = load(x, first + i)
        for k in range(i):
            total = less_product(total, load(lower, panel + i * width + k), load(x, first + k))
        store(x, first + i, times(load(pivots, first + i), total))
    for i in range(width, height, 4):
        block = _four(i, height - 1)
        sources, targets = _spaced(panel, width, block), _looked_up(nodes.rows, top, block)
        totals = _load(x, targets, 0)
        for k in range(width):
            totals = _less(totals, _load(lower, sources, k), load(x, first + k))
        _store(x, targets, 0, totals)


@small
def _backwards(x: np.ndarray, factors: LaneFactors, s: int, sums: np.ndarray) -> None:
    """Solve for supernode s in `D^-1 U u = x`, given the later unknowns."""
    _, upper, pivots, nodes = factors
    first, top, panel = nodes.firsts[s], nodes.tops[s], nodes.panels[s]
    width, height = nodes.firsts[s + 1] - first, nodes.tops[s + 1] - top
    for k in range(0, width, 4):
        block, totals = _four(k, width - 1), (zero(x), zero(x), zero(x), zero(x))
        for i in range(height - 1, width - 1, -1):
            known = load(x, nodes.rows[index(top + i)])
            totals = _less(totals, _load(upper, block, panel + i * width), known)
        _store(sums, block, 0, totals)
    for k in range(width - 1, -1, -1):
        total = load(sums, k)
        for i in range(width - 1, k, -1):
            total = less_product(total, load(upper, panel + i * width + k), load(x, first + i))
        store(x, first + k, plus(load(x, first + k), times(load(pivots, first + k), total)))

"""One matrix's supernodal factors, stored by columns, so that a solve's loops are long.

Factors in lanes that outgrow the cache are read from memory at every solve. One sample's stay in
it, so many solves with large factors are faster a sample at a time.
"""

from typing import NamedTuple

import numpy as np

from distmono.backends.numba.analysis import Supernodes
from distmono.backends.numba.compiler import index, kernel
from distmono.backends.numba.factors import LaneFactors
from distmono.backends.numba.lanes import LANES


class ColumnFactors(NamedTuple):
    """A = L D U, where L and U have unit diagonals.

    Supernode s has its columns one after another from `panels[s]` on, each of its full height.
    `lower` holds L, `upper` the transpose of U, and `pivots` the inverse of D.
    """

    lower: np.ndarray
    upper: np.ndarray
    pivots: np.ndarray
    firsts: np.ndarray
    tops: np.ndarray
    rows: np.ndarray
    panels: np.ndarray
    room: np.ndarray


def of_lane(factors: LaneFactors, lane: int) -> ColumnFactors:
    nodes, pivots = factors.nodes, _numbers(factors.pivots, lane)
    lower = upper = _by_columns(_numbers(factors.lower, lane), pivots, nodes)
    if factors.upper is not factors.lower:
        upper = _by_columns(_numbers(factors.upper, lane), pivots, nodes)
    firsts, tops, panels = (
        one.astype(np.uint64) for one in (nodes.firsts, nodes.tops, nodes.panels)
    )
    room = np.empty(np.diff(nodes.tops).max(), pivots.dtype)
    rows = nodes.rows.view(np.uint32)
    return ColumnFactors(lower, upper, pivots, firsts, tops, rows, panels, room)


def _numbers(rows: np.ndarray, lane: int) -> np.ndarray:
    """One lane of an array, as ordinary numbers."""
    return np.ascontiguousarray(rows.view(np.float64)[:, lane::LANES]).view(rows.dtype).ravel()


@kernel
def _by_columns(values: np.ndarray, pivots: np.ndarray, nodes: Supernodes) -> np.ndarray:
    """Transpose each panel, and divide its columns by their pivots. The diagonal becomes zero."""
    out = np.zeros_like(values)
    for s in range(len(nodes.firsts) - 1):
        first, panel = nodes.firsts[s], nodes.panels[s]
        width, height = nodes.firsts[s + 1] - first, nodes.tops[s + 1] - nodes.tops[s]
        for k in range(width):
            for i in range(k + 1, height):
                out[panel + k * height + i] = values[panel + i * width + k] * pivots[first + k]
    return out


@kernel
def substitute(x: np.ndarray, factors: ColumnFactors) -> None:
    """Replace `x`, (n,), by the solution. Its rows are in the order of elimination."""
    lower, upper, pivots, firsts, tops, rows, panels, room = factors
    one, two, three, four = index(1), index(2), index(3), index(4)
    for s in range(len(firsts) - 1):
        first, top, panel = firsts[s], tops[s], panels[s]
        width, height = firsts[s + 1] - first, tops[s + 1] - top
        if width == one:
            known = x[first]
            for i in range(one, height):
                x[rows[top + i]] -= lower[panel + i] * known
            continue
        for k in range(width):
            known = x[first + k]
            for i in range(k + one, width):
                x[first + i] -= lower[panel + k * height + i] * known
        for i in range(width, height):
            room[i] = 0
        k = index(0)
        while k + four <= width:
            a, b = panel + k * height, panel + (k + one) * height
            c, d = panel + (k + two) * height, panel + (k + three) * height
            xa, xb, xc, xd = (
                x[first + k],
                x[first + k + one],
                x[first + k + two],
                x[first + k + three],
            )
            for i in range(width, height):
                room[i] += (
                    lower[a + i] * xa + lower[b + i] * xb + lower[c + i] * xc + lower[d + i] * xd
                )
            k += four
        for last in range(k, width):
            known = x[first + last]
            for i in range(width, height):
                room[i] += lower[panel + last * height + i] * known
        for i in range(width, height):
            x[rows[top + i]] -= room[i]
    for s in range(len(firsts) - 2, -1, -1):
        first, top, panel = firsts[s], tops[s], panels[s]
        width, height = firsts[s + 1] - first, tops[s + 1] - top
        if width == one:
            total = x[first] * pivots[first]
            for i in range(one, height):
                total -= upper[panel + i] * x[rows[top + i]]
            x[first] = total
            continue
        for i in range(width, height):
            room[i] = x[rows[top + i]]
        k = index(0)
        while k + four <= width:
            a, b = panel + k * height, panel + (k + one) * height
            c, d = panel + (k + two) * height, panel + (k + three) * height
            ta = tb = tc = td = x.dtype.type(0)
            for i in range(width, height):
                ta, tb = ta + upper[a + i] * room[i], tb + upper[b + i] * room[i]
                tc, td = tc + upper[c + i] * room[i], td + upper[d + i] * room[i]
            room[k], room[k + one], room[k + two], room[k + three] = ta, tb, tc, td
            k += four
        for last in range(k, width):
            total = x.dtype.type(0)
            for i in range(width, height):
                total += upper[panel + last * height + i] * room[i]
            room[last] = total
        for back in range(width):
            k = width - one - back
            total = x[first + k] * pivots[first + k] - room[k]
            for i in range(k + one, width):
                total -= upper[panel + k * height + i] * x[first + i]
            x[first + k] = total

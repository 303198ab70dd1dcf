"""The flat storage of the multigrid levels, and the kernels that transfer between them.

A level is a box of unknowns inside one layer of ghosts, stored flat. A neighbour is then a fixed
offset away, and a sweep is one long loop that vectorises whatever the box's shape. Ghosts hold
zero, or a copy of the far end on a periodic axis. All levels lie end to end in the rows of a
*table*: a row for each axis's faces, each stored at the point after it, and then the three below.

A *view* is (start, outer, n, inner): the level seen as `outer` lines of `n` unknowns and two
ghosts, each entry being `inner` values long.

A kernel that takes a `Gang` does one thread's part, and leaves it to its caller to meet the others.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from distmono.backends.coarsening import plan
from distmono.backends.numba.compiler import index, routine, small
from distmono.backends.numba.gangs import Gang, meet, portion
from distmono.core.grid import Grid

SHIFT, INVERSE, WEIGHT = 0, 1, 2
"""The indices of a table's rows, counted from the end of the faces' rows.

SHIFT is the stencil's shift, INVERSE is one over the diagonal (zero at ghosts), and WEIGHT holds
the interpolation weights.
"""

CACHE_LINE = 16
"""The length of a cache line, in single-precision numbers."""

START, SMOOTH, DOWN, UP, SOLVE = range(5)
"""The operations of a cycle."""


class FlatLevels(NamedTuple):
    """The memory layout of a grid's multigrid levels, and the schedule of a cycle.

    Attributes:
        views: Each level's view along each axis, (levels, axes, 4).
        axes: The axis that each level halves, (levels,); -1 on the coarsest.
        sweeps: The weights of the two Jacobi sweeps, (levels, 2); zero for no smoothing.
        program: The cycle as rows of (operation, level).
        length: The length of a table's row, which holds every level.
    """

    views: np.ndarray
    axes: np.ndarray
    sweeps: np.ndarray
    program: np.ndarray
    length: int


@lru_cache(maxsize=64)
def flat_levels(grid: Grid, visits: int) -> FlatLevels:
    levels = plan(grid)
    views, start, finest = [], 0, math.prod(n + 2 for n in levels[0].shape[1:])
    for level in levels:
        box = [n + 2 for n in level.shape]
        # Every level's first line of unknowns then lies alike in its cache line.
        start += (finest - math.prod(box[1:]) - start) % CACHE_LINE
        views.append(
            [
                (start, math.prod(box[:axis]), n, math.prod(box[axis + 1 :]))
                for axis, n in enumerate(level.shape)
            ]
        )
        start += math.prod(box)

    def descend(depth: int) -> list[tuple[int, int]]:
        if levels[depth].axis < 0:
            return [(SOLVE, depth)]
        coarse = [(DOWN, depth), *descend(depth + 1), (UP, depth)]
        if not levels[depth].sweeps:
            return coarse
        again = [(SMOOTH, depth), *coarse, (SMOOTH, depth)] * (visits - 1 if depth else 0)
        return [(START, depth), *coarse, (SMOOTH, depth), *again]

    return FlatLevels(
        np.array(views),
        np.array([level.axis for level in levels]),
        np.array([level.sweeps or (0, 0) for level in levels], np.float32),
        np.array(descend(0)),
        start + -start % CACHE_LINE,
    )


def aligned_zeros(rows: int, length: int, dtype: type, levels: FlatLevels) -> np.ndarray:
    """Return zeros, (rows, at least length), aligned so that kernels' loops start on a cache line.

    That makes the loops a fifth faster.
    """
    length += -length % CACHE_LINE
    room: np.ndarray = np.zeros(rows * length + CACHE_LINE, dtype)
    start = -(room.ctypes.data // room.itemsize + levels.views[0, 0, 3]) % CACHE_LINE
    return room[start : start + rows * length].reshape(rows, length)


@routine
def span(view: np.ndarray) -> tuple[int, int]:
    """Return the flat start and stop of a level, ghosts included."""
    return index(view[0]), index(view[0] + view[1] * (view[2] + 2) * view[3])


@routine
def copy_layer(x: np.ndarray, view: np.ndarray, to: int, source: int) -> None:
    start, outer, n, inner = view[0], view[1], view[2], view[3]
    for line in range(start, start + outer * (n + 2) * inner, (n + 2) * inner):
        here, there = index(line + to * inner), index(line + source * inner)
        for k in range(index(inner)):
            x[here + k] = x[there + k]


@routine
def fill_layer(x: np.ndarray, view: np.ndarray, layer: int, value: float) -> None:
    start, outer, n, inner = view[0], view[1], view[2], view[3]
    for line in range(start, start + outer * (n + 2) * inner, (n + 2) * inner):
        here = index(line + layer * inner)
        for k in range(index(inner)):
            x[here + k] = value


@routine
def wrap(x: np.ndarray, views: np.ndarray, periodic: tuple[bool, ...], gang: Gang) -> None:
    """Bring a level's periodic ghosts up to date."""
    for axis in range(len(periodic)):
        if periodic[axis]:
            if gang.member == 0:
                copy_layer(x, views[axis], 0, views[axis, 2])
                copy_layer(x, views[axis], views[axis, 2] + 1, 1)
            meet(gang)


@small
def lines_for(outer: int, layers: int, gang: Gang) -> tuple[int, int, int, int]:
    """Return this thread's range of a view's `outer` lines, and its range of `layers` in each."""
    if outer == 1:
        low, high = portion(layers, gang)
        return 0, 1, low, high
    first, last = portion(outer, gang)
    return first, last, 0, layers


@routine
def _origin(views: np.ndarray, i: int, j: int) -> int:
    """Return the flat index at which line (i, j) of the finest level starts.

    A grid with fewer than three axes lacks the first ones.
    """
    axes = len(views)
    at = 1
    if axes > 1:
        at += (j + 1) * views[axes - 2, 3]
    if axes > 2:
        at += (i + 1) * views[0, 3]
    return index(at)


@routine
def pack(flat: np.ndarray, box: np.ndarray, views: np.ndarray, scale: float, gang: Gang) -> None:
    """Copy `scale * box`, a three-axis array, into the finest level of `flat`."""
    first, last, low, high = lines_for(box.shape[0], box.shape[1], gang)
    for i in range(first, last):
        for j in range(low, high):
            at = _origin(views, i, j)
            for k in range(index(box.shape[2])):
                flat[at + k] = scale * box[index(i), index(j), k]


@routine
def unpack(box: np.ndarray, flat: np.ndarray, views: np.ndarray, scale: float, gang: Gang) -> None:
    first, last, low, high = lines_for(box.shape[0], box.shape[1], gang)
    for i in range(first, last):
        for j in range(low, high):
            at = _origin(views, i, j)
            for k in range(index(box.shape[2])):
                box[index(i), index(j), k] = scale * flat[at + k]


@routine
def restrict(
    coarse: np.ndarray,
    fine: np.ndarray,
    weight: np.ndarray,
    view: np.ndarray,
    to: int,
    wraps: bool,
    gang: Gang,
) -> None:
    """Restrict `fine`, on the level of `view`, to the next coarser level of `coarse`.

    That level starts at index `to`, in both `coarse` and `weight`. Counting ghosts, coarse point j
    is fine point 2 j. Interpolation gives fine point 2 j + 1 the share `weight[j]` of it, and the
    rest from coarse point j + 1.
    """
    start, outer, n, inner = view[0], view[1], view[2], view[3]
    half, step, one = n // 2, index(inner), np.float32(1)
    first, last, low, high = lines_for(outer, half, gang)
    for o in range(first, last):
        line, out = start + o * (n + 2) * inner, to + o * (half + 2) * inner
        if inner == 1:
            for j in range(index(half)):
                c, f = index(out) + j, index(line) + j + j + index(1)
                coarse[c + index(1)] = (
                    (one - weight[c]) * fine[f]
                    + fine[f + index(1)]
                    + weight[c + index(1)] * fine[f + index(2)]
                )
        else:
            for j in range(low, high):
                c, f = index(out + j * inner), index(line + (2 * j + 1) * inner)
                for k in range(step):
                    coarse[c + k + step] = (
                        (one - weight[c + k]) * fine[f + k]
                        + fine[f + k + step]
                        + weight[c + k + step] * fine[f + k + step + step]
                    )
        if wraps and high == half:
            for k in range(inner):
                coarse[out + half * inner + k] += weight[out + k] * fine[line + inner + k]


@routine
def add_prolonged(
    fine: np.ndarray,
    coarse: np.ndarray,
    weight: np.ndarray,
    view: np.ndarray,
    source: int,
    gang: Gang,
) -> None:
    """Interpolate the coarse level that starts at `source`, and add it to the level of `view`.

    This is the transpose of `restrict`. `fine` and `coarse` may be one array, but under one name
    the loops would not vectorise.
    """
    start, outer, n, inner = view[0], view[1], view[2], view[3]
    half, step, one = n // 2, index(inner), index(1)
    first, last, low, high = lines_for(outer, half + 1, gang)
    for o in range(first, last):
        line, origin = start + o * (n + 2) * inner, source + o * (half + 2) * inner
        if inner == 1:
            for j in range(index(half + 1)):
                c, f = index(origin) + j, index(line) + j + j
                before, after = coarse[c], coarse[c + one]
                between = after + weight[c] * (before - after)
                fine[f], fine[f + one] = fine[f] + before, fine[f + one] + between
        else:
            for j in range(low, high):
                c, f = index(origin + j * inner), index(line + 2 * j * inner)
                for k in range(step):
                    before, after = coarse[c + k], coarse[c + k + step]
                    fine[f + k] += before
                    fine[f + k + step] += after + weight[c + k] * (before - after)

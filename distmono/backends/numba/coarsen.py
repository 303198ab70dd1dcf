"""The kernels that fill a table with the coarse levels, as the reference's `_halve` does."""

import numpy as np

from distmono.backends.numba.compiler import index, inlined, routine
from distmono.backends.numba.gangs import Gang, for_level, meet, share
from distmono.backends.numba.levels import (
    INVERSE,
    SHIFT,
    WEIGHT,
    FlatLevels,
    copy_layer,
    fill_layer,
    lines_for,
    pack,
    restrict,
    span,
)


@inlined
def build(
    table: np.ndarray,
    scratch: np.ndarray,
    parts: tuple[np.ndarray, ...],
    shifted: bool,
    sample: int,
    levels: FlatLevels,
    periodic: np.ndarray,
    gang: Gang,
) -> float:
    """Fill a table with a sample's levels, scaled to suit single precision, and return the scale.

    The table must be zero, or hold the finite levels of another sample.
    """
    scale = 1 / _typical(parts, sample)
    axes = len(periodic)
    for row in range(axes + shifted):
        pack(table[row], parts[row][sample % len(parts[row])], levels.views[0], scale, gang)
    meet(gang)
    shift, weight = table[axes + SHIFT], table[axes + WEIGHT]
    for level, axis in enumerate(levels.axes):
        views = levels.views[level]
        start, stop = span(views[0])
        own, takes_part = for_level(gang, stop - start)
        if not takes_part:
            break
        if axis < 0 or levels.sweeps[level, 0]:
            _invert_diagonal(table, views, own)
        if axis >= 0:
            coarse = levels.views[level + 1]
            _halve(table, scratch, views[axis], coarse, axis, periodic, own)
            if shifted:
                restrict(shift, shift, weight, views[axis], coarse[0, 0], periodic[axis], own)
            meet(own)
    meet(gang)
    return scale


@inlined
def _typical(parts: tuple[np.ndarray, ...], sample: int) -> float:
    """Return a typical entry of a sample's matrix, by which to scale it.

    It is the first nonzero of its parts, searching each from the middle of the domain.
    """
    for part in parts:
        values = part[sample % len(part)].ravel()
        for i in range(-len(values) // 2, len(values) // 2):
            if values[i]:
                return values[i]
    return 1.0


@inlined
def _invert_diagonal(table: np.ndarray, views: np.ndarray, gang: Gang) -> None:
    axes = len(views)
    inverse, shift = table[axes + INVERSE], table[axes + SHIFT]
    start, stop = span(views[0])
    start, stop = share(start, stop - index(views[0, 3]), gang)
    for i in range(start, stop):
        inverse[i] = shift[i]
    for axis in range(axes):
        face, step = table[axis], index(views[axis, 3])
        for i in range(start, stop):
            inverse[i] += face[i] + face[i + step]
    for i in range(start, stop):
        inverse[i] = np.float32(1) / inverse[i] if inverse[i] > 0 else np.float32(0)
    meet(gang)
    if gang.member == 0:
        for view in views:
            fill_layer(inverse, view, 0, 0.0)
            fill_layer(inverse, view, view[2] + 1, 0.0)


@inlined
def _halve(
    table: np.ndarray,
    scratch: np.ndarray,
    fine: np.ndarray,
    coarse: np.ndarray,
    axis: int,
    periodic: np.ndarray,
    gang: Gang,
) -> None:
    face, weight, first, second = table[axis], table[len(coarse) + WEIGHT], scratch[0], scratch[1]
    view, step, one = coarse[axis], index(coarse[axis, 3]), np.float32(1)
    half, (start, stop) = view[2], span(view)
    leads = gang.member == 0

    _every_other(first, face, fine, view[0], 1, gang)
    _every_other(second, face, fine, view[0], 2, gang)
    meet(gang)
    if leads and fine[2] % 2 == 0:
        fill_layer(second, view, half, np.inf)
    elif leads and periodic[axis]:
        fill_layer(second, view, half, 0.0)
        for line in range(view[0], np.int64(stop), (half + 2) * view[3]):
            for i in range(line, line + view[3]):
                first[i] = one / (one / first[i] + one / first[i + half * view[3]])
    meet(gang)
    for i in range(*share(start, stop - step, gang)):
        weight[i] = first[i] / (first[i] + second[i]) if first[i] > 0 else np.float32(0)
        face[i + step] = one / (one / first[i] + one / second[i])
    meet(gang)

    for other, side in enumerate(coarse):
        if other != axis:
            n, across, half_ = side[2], index(side[3]), np.float32(0.5)
            if leads:
                copy_layer(weight, side, 0, n if periodic[other] else 1)
                copy_layer(weight, side, n + 1, 1 if periodic[other] else n)
            _every_other(first, table[other], fine, view[0], 1, gang)
            meet(gang)
            for i in range(*share(start + across, stop, gang)):
                second[i] = half_ * (weight[i] + weight[i - across])
                first[i] *= half_ * (weight[i] - weight[i - across]) ** 2
            meet(gang)
            for i in range(*share(start, stop - step - across, gang)):
                face[i + step] += first[i] + first[i + across]
            restrict(table[other], table[other], second, fine, view[0], periodic[axis], gang)
            meet(gang)
    if leads and periodic[axis]:
        if half == 1:
            fill_layer(face, view, 1, 0.0)
        copy_layer(face, view, half + 1, 1)


@routine
def _every_other(
    out: np.ndarray, x: np.ndarray, view: np.ndarray, to: int, offset: int, gang: Gang
) -> None:
    """Set coarse point j to fine point 2 j + offset, and to zero where there is none."""
    start, outer, n, inner = view[0], view[1], view[2], view[3]
    layers, found = n // 2 + 2, (n + 1 - offset) // 2 + 1
    first, last, low, high = lines_for(outer, found, gang)
    for o in range(first, last):
        line, into = start + (o * (n + 2) + offset) * inner, to + o * layers * inner
        if inner == 1:
            for j in range(index(found)):
                out[index(into) + j] = x[index(line) + j + j]
        else:
            for j in range(low, high):
                for k in range(index(inner)):
                    out[index(into + j * inner) + k] = x[index(line + 2 * j * inner) + k]
        if high == found:
            for i in range(index(into + found * inner), index(into + layers * inner)):
                out[i] = 0

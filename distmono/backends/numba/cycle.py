"""The kernels of a multigrid cycle, in single precision.

`periodic` is a tuple, so that its length, the dimension, is known when a kernel is compiled.
"""

import numpy as np

from distmono.backends.numba.compiler import index, inlined, kernel, routine, small
from distmono.backends.numba.gangs import Gang, for_level, meet, share
from distmono.backends.numba.levels import (
    DOWN,
    INVERSE,
    SHIFT,
    SMOOTH,
    SOLVE,
    START,
    WEIGHT,
    FlatLevels,
    add_prolonged,
    pack,
    restrict,
    span,
    unpack,
    wrap,
)

Axes = tuple[bool, ...]


@routine
def reach(views: np.ndarray, periodic: Axes) -> tuple[int, int, int, int]:
    """Return the flat start and stop of a level's unknowns, and its first two axes' strides."""
    start, stop = span(views[0])
    first = index(views[0, 3])
    return start + first, stop - first, first, index(views[min(1, len(periodic) - 1), 3])


@small
def outflow(a: np.ndarray, x: np.ndarray, i: int, first: int, second: int, periodic: Axes) -> float:
    """Entry i of `A x` without the shift, in the precision of the faces `a`."""
    last, one, here = len(periodic) - 1, index(1), a.dtype.type(x[i])
    total = a[last, i] * (here - x[i - one]) + a[last, i + one] * (here - x[i + one])
    if last > 0:
        total += a[0, i] * (here - x[i - first]) + a[0, i + first] * (here - x[i + first])
    if last > 1:
        total += a[1, i] * (here - x[i - second]) + a[1, i + second] * (here - x[i + second])
    return total


@routine
def sweep(
    out: np.ndarray,
    x: np.ndarray,
    f: np.ndarray,
    table: np.ndarray,
    weight: float,
    views: np.ndarray,
    periodic: Axes,
    shifted: bool,
    gang: Gang,
) -> None:
    """Write a weighted Jacobi sweep from `x` to `out`, or the residual if `weight` is zero."""
    wrap(x, views, periodic, gang)
    start, stop, first, second = reach(views, periodic)
    shift, inverse = table[len(periodic) + SHIFT], table[len(periodic) + INVERSE]
    for i in range(*share(start, stop, gang)):
        residual = f[i] - outflow(table, x, i, first, second, periodic)
        if shifted:
            residual -= shift[i] * x[i]
        out[i] = x[i] + weight * inverse[i] * residual if weight else residual
    meet(gang)


@inlined
def cycle(
    work: np.ndarray,
    table: np.ndarray,
    levels: FlatLevels,
    periodic: Axes,
    shifted: bool,
    everyone: Gang,
) -> None:
    """Turn the residual in the finest level of `work[1]` into a correction in `work[0]`."""
    x, f, spare, residual = work[0], work[1], work[2], work[3]
    inverse, weight = table[len(periodic) + INVERSE], table[len(periodic) + WEIGHT]
    for step in range(len(levels.program)):
        operation, level = levels.program[step, 0], levels.program[step, 1]
        views, axis = levels.views[level], levels.axes[level]
        one, two = levels.sweeps[level, 0], levels.sweeps[level, 1]
        start, stop = span(views[0])
        gang, takes_part = for_level(everyone, stop - start)
        if not takes_part:
            continue
        if operation == SOLVE:
            for i in range(start, stop):
                x[i] = inverse[i] * f[i]
        elif operation == START:
            start, stop = reach(views, periodic)[:2]
            for i in range(*share(start, stop, gang)):
                spare[i] = one * inverse[i] * f[i]
            meet(gang)
            sweep(x, spare, f, table, two, views, periodic, shifted, gang)
        elif operation == SMOOTH:
            sweep(spare, x, f, table, one, views, periodic, shifted, gang)
            sweep(x, spare, f, table, two, views, periodic, shifted, gang)
        elif operation == DOWN:
            if one:
                sweep(residual, x, f, table, np.float32(0), views, periodic, shifted, gang)
            coarse = levels.views[level + 1, 0, 0]
            restrict(f, residual if one else f, weight, views[axis], coarse, periodic[axis], gang)
            meet(gang)
        else:
            if not one:
                for i in range(*share(start, stop, gang)):
                    x[i] = 0
            meet(gang)
            wrap(x, levels.views[level + 1], periodic, gang)
            add_prolonged(x, x, weight, views[axis], levels.views[level + 1, 0, 0], gang)
            meet(gang)


@kernel
def correct(
    out: np.ndarray,
    residuals: np.ndarray,
    tables: np.ndarray,
    scales: np.ndarray,
    samples: np.ndarray,
    levels: FlatLevels,
    periodic: Axes,
    shifted: bool,
    alone: Gang,
) -> None:
    """Apply one multigrid cycle to each `residuals[i]`, with the levels `tables[samples[i]]`."""
    work = np.empty((4, levels.length), np.float32)
    for row, sample in enumerate(samples):
        work[:] = 0
        size = np.sqrt(dot(residuals[row].ravel(), residuals[row].ravel()))
        pack(work[1], residuals[row], levels.views[0], 1 / size if size else 0.0, alone)
        cycle(work, tables[sample], levels, periodic, shifted, alone)
        unpack(out[row], work[0], levels.views[0], size * scales[sample], alone)


@routine
def dot(x: np.ndarray, y: np.ndarray) -> float:
    total = 0.0
    for i in range(index(len(x))):
        total += x[i] * y[i]
    return total

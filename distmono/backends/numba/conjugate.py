"""Multigrid-preconditioned conjugate gradients in double precision, with the cycle in single."""

from typing import NamedTuple

import numpy as np

from distmono.backends.numba.coarsen import build
from distmono.backends.numba.compiler import gives_up, inlined, kernel, routine
from distmono.backends.numba.cycle import Axes, cycle, dot, outflow, reach
from distmono.backends.numba.gangs import Gang, cut, meet, portion, share, totals
from distmono.backends.numba.levels import INVERSE, FlatLevels, pack, unpack, wrap


class Workspace(NamedTuple):
    """The work arrays of one system's solve. They start at zero, and are reused for the next.

    Attributes:
        table: The levels' matrices and weights, (axes + 3, length), as `levels` describes.
        scratch: Space for coarsening, (2, length).
        work: The vectors of a cycle, (4, length).
        direction: The search direction on the finest level.
        matrix: The finest level's faces and shift in double precision, (parts, points).
        vectors: The iterate, the residual and `A @ direction` in double precision, (3, points).
    """

    table: np.ndarray
    scratch: np.ndarray
    work: np.ndarray
    direction: np.ndarray
    matrix: np.ndarray
    vectors: np.ndarray


@kernel
def solve(
    out: np.ndarray,
    residuals: np.ndarray,
    goals: np.ndarray,
    max_steps: np.ndarray,
    patience: float,
    parts: tuple[np.ndarray, ...],
    space: Workspace,
    levels: FlatLevels,
    periodic: Axes,
    gang: Gang,
) -> tuple[np.ndarray, np.ndarray]:
    """Solve `A out = residuals`, one system after another so that each stays in the cache.

    Returns each system's steps, and whether it was given up. This is `FlexibleCG` preconditioned
    by a multigrid cycle. Directions p are kept in single precision, which costs no accuracy: `A p`
    and the step lengths are in double, so the residual is too. A system's levels are built on the
    spot, which takes no longer than fetching them would.
    """
    table, scratch, work, p, a, vectors = space
    views, shifted, wraps = levels.views[0], len(a) > len(periodic), np.array(periodic)
    u, r, q, z = vectors[0], vectors[1], vectors[2], work[0]
    start, stop = reach(views, periodic)[:2]
    shared, built = max([len(part) for part in parts]) == 1, False
    inverse = table[len(periodic) + INVERSE]
    steps, given_up = np.zeros(len(residuals), np.int64), np.zeros(len(residuals), np.bool_)
    for sample in range(len(residuals)):
        if goals[sample, 0] == np.inf:
            out[sample] = 0
            continue
        if not (shared and built):
            scale = build(table, scratch, parts, shifted, sample, levels, wraps, gang)
            for row in range(len(a)):
                pack(a[row], parts[row][sample % len(parts[row])], views, 1.0, gang)
            built = True
        pack(r, residuals[sample], views, 1.0, gang)
        for i in range(*share(start, stop, gang)):
            u[i], p[i] = 0, 0
        meet(gang)
        length, curvature = np.sqrt(_dot(r, r, start, stop, gang)), 1.0
        pack(work[1], residuals[sample], views, 1 / length if length else 0.0, gang)
        meet(gang)
        excess = earlier = np.inf if length else 0.0
        while excess > 1 and steps[sample] < max_steps[sample]:
            cycle(work, table, levels, periodic, shifted, gang)
            overlap = np.float32(_dot(z, q, start, stop, gang) / curvature if steps[sample] else 0)
            for i in range(*share(start, stop, gang)):
                p[i] = z[i] - overlap * p[i]
            meet(gang)
            curvature, slope = _apply(q, p, r, a, table, views, periodic, gang)
            if not 0 < curvature < np.inf:
                break
            along = slope / curvature
            length, scaled = _advance(
                u, r, work[1], p, q, inverse, along, 1 / length, start, stop, gang
            )
            excess = max(length / goals[sample, 0], scaled * scale / 2 / goals[sample, 1])
            step = steps[sample] = steps[sample] + 1
            if excess > 1 and step & (step - 1) == 0:
                given_up[sample], earlier = gives_up(step, excess, earlier, patience), excess
                if given_up[sample]:
                    break
        unpack(out[sample], u, views, 1.0, gang)
        meet(gang)
        if not (steps[sample] and excess <= 1):
            # Single precision may have overflowed. Leave no NaN behind for the next system.
            if gang.member == 0:
                table[:], scratch[:], work[:], vectors[:] = 0, 0, 0, 0
            meet(gang)
            built = False
    return steps, given_up


@routine
def _dot(x: np.ndarray, y: np.ndarray, start: int, stop: int, gang: Gang) -> float:
    for piece in range(*portion(gang.pieces, gang)):
        low, high = cut(start, stop, piece, gang), cut(start, stop, piece + 1, gang)
        gang.sums[piece, 0] = dot(x[low:high], y[low:high])
    return totals(gang)[0]


@inlined
def _apply(
    q: np.ndarray,
    p: np.ndarray,
    r: np.ndarray,
    a: np.ndarray,
    table: np.ndarray,
    views: np.ndarray,
    periodic: Axes,
    gang: Gang,
) -> tuple[float, float]:
    """Set `q = A p`, with zero at ghosts, and return `p.q` and `p.r`."""
    wrap(p, views, periodic, gang)
    start, stop, first, second = reach(views, periodic)
    inverse, shifted = table[len(periodic) + INVERSE], len(a) > len(periodic)
    low, high = portion(gang.pieces, gang)
    for piece in range(low, high):
        curvature = slope = 0.0
        for i in range(cut(start, stop, piece, gang), cut(start, stop, piece + 1, gang)):
            image = outflow(a, p, i, first, second, periodic)
            if shifted:
                image += a[len(periodic), i] * p[i]
            image *= inverse[i] != 0
            q[i] = image
            curvature += image * p[i]
            slope += r[i] * p[i]
        gang.sums[piece, 0], gang.sums[piece, 1] = curvature, slope
    return totals(gang)


@inlined
def _advance(
    u: np.ndarray,
    r: np.ndarray,
    single: np.ndarray,
    p: np.ndarray,
    q: np.ndarray,
    inverse: np.ndarray,
    length: float,
    scale: float,
    start: int,
    stop: int,
    gang: Gang,
) -> tuple[float, float]:
    """Update `u` and `r` by a step of `length` along `p`, and return `|r|` and `|r / diagonal|`.

    `single` receives `scale * r` in single precision, for the next cycle.
    """
    low, high = portion(gang.pieces, gang)
    for piece in range(low, high):
        squares = scaled = 0.0
        for i in range(cut(start, stop, piece, gang), cut(start, stop, piece + 1, gang)):
            u[i] += length * p[i]
            residual = r[i] - length * q[i]
            r[i], single[i] = residual, scale * residual
            squares += residual * residual
            scaled += (residual * inverse[i]) ** 2
        gang.sums[piece, 0], gang.sums[piece, 1] = squares, scaled
    squares, scaled = totals(gang)
    return np.sqrt(squares), np.sqrt(scaled)

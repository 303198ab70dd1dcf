"""Which axis each level halves, and how it smooths."""

import math
from functools import lru_cache
from typing import NamedTuple

from distmono.grid import Grid

_STRONG = 0.4  # of the strongest coupling; below a quarter, halving would leave it the strongest


class Level(NamedTuple):
    """`sweeps` holds the weights of two Jacobi sweeps, or nothing where a level does not smooth."""

    shape: tuple[int, ...]
    axis: int
    sweeps: tuple[float, ...]


@lru_cache(maxsize=64)
def plan(grid: Grid) -> tuple[Level, ...]:
    """The levels from the finest to the last, which has one unknown and the axis -1."""
    shape = [kept.stop - kept.start for kept in grid.unknowns]
    coupling = [h**-2 for h in grid.spacing]
    levels = []
    while axes := [axis for axis, n in enumerate(shape) if n > 1]:
        strongest = max(coupling[axis] for axis in axes)
        halved = [axis for axis in axes if coupling[axis] >= _STRONG * strongest]
        # The lowest eigenvalue of A / diagonal among modes that the coarser grid cannot hold.
        lowest = min(coupling[axis] for axis in halved) / sum(coupling[axis] for axis in axes)
        for axis in halved:
            sweeps = _chebyshev(lowest, 2.0) if axis == halved[0] else ()
            levels.append(Level(tuple(shape), axis, sweeps))
            shape[axis] //= 2
            coupling[axis] /= 4
    return (*levels, Level(tuple(shape), -1, ()))


def _chebyshev(low: float, high: float) -> tuple[float, ...]:
    middle, offset = (high + low) / 2, (high - low) / 2 * math.cos(math.pi / 4)
    return 1 / (middle + offset), 1 / (middle - offset)

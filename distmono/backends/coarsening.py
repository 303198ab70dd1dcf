"""The levels of geometric multigrid for definite stencils, which every backend follows.

Each level halves one axis, so one set of rules serves every dimension, size and boundary:

- Of each pair of unknowns the second is kept. The first is interpolated from its neighbours in
  proportion to its two conductances, which follows jumps in the coefficient.
- The coarse matrix is a stencil again. Along the axis conductances join in series, and across it
  in parallel. Where neighbouring lines interpolate differently, the energy that this costs is
  added to the series term, as a Galerkin product would add it.
- Only strongly coupled axes are halved, which deals with stretched cells. Smoothing comes once
  for each round of them, by two Chebyshev sweeps before and two after.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from distmono.core.grid import Grid

_STRONG = 0.4  # of the strongest coupling; below a quarter, halving would leave it the strongest


class Level(NamedTuple):
    """One multigrid level.

    Attributes:
        shape: The shape of its unknowns.
        axis: The axis that is halved to give the next level, or -1 on the coarsest.
        sweeps: The weights of the two Jacobi sweeps of Chebyshev smoothing; empty if the level does
            not smooth.
    """

    shape: tuple[int, ...]
    axis: int
    sweeps: tuple[float, ...]


@lru_cache(maxsize=64)
def plan(grid: Grid) -> tuple[Level, ...]:
    """Return a grid's levels, finest first. The last has one unknown and the axis -1."""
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

"""The tensor interface to the numba multigrid kernels."""

import math
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from distmono.backends.numba import coarsen, conjugate, cycle
from distmono.backends.numba.compiler import as_boxes
from distmono.backends.numba.gangs import alone, in_a_gang
from distmono.backends.numba.levels import FlatLevels, aligned_zeros, flat_levels
from distmono.backends.outcome import FusedSolve, Goal, Iterates
from distmono.core.grid import Grid
from distmono.core.memory import empty
from distmono.linalg.matrix import Product, Rows, take
from distmono.linalg.stencil import Stencil

_KEPT_BETWEEN_SOLVES = 300_000  # unknowns, whose workspace takes about 40 MB a thread


def multigrid_cycle(matrix: Stencil, visits: int) -> Product:
    levels, parts = flat_levels(matrix.grid, visits), _parts(matrix)
    tables = np.zeros((matrix.samples, len(matrix.shape) + 3, levels.length), np.float32)
    scratch, periodic = np.zeros((2, levels.length), np.float32), np.array(matrix.periodic)
    shifted = matrix.shift is not None
    scales = np.array(
        [
            coarsen.build(t, scratch, parts, shifted, i, levels, periodic, alone())
            for i, t in enumerate(tables)
        ]
    )

    def correct(residual: Tensor, rows: Rows) -> Tensor:
        samples = take(torch.arange(len(tables)), rows).expand(len(residual)).contiguous().numpy()
        boxes = as_boxes(residual)
        out = np.empty_like(boxes)
        cycle.correct(
            out, boxes, tables, scales, samples, levels, matrix.periodic, shifted, alone()
        )
        return torch.from_numpy(out).view(residual.shape)

    return correct


def multigrid_cg(like: Stencil) -> FusedSolve:
    """Return a solve by multigrid-preconditioned CG, for any stencil on the grid of `like`.

    Several threads may call it at once.
    """
    # Coarse cells join pores that are apart, which a W-cycle mends. In space it costs little more.
    levels = flat_levels(like.grid, 2 if like.holes and len(like.shape) == 3 else 1)
    # New memory costs a page fault for each 4 kB, about a third of a solve, so it is reused.
    idle = _kept(like.grid, len(like.parts)) if like.size <= _KEPT_BETWEEN_SOLVES else []

    def solve(matrix: Stencil, f: Tensor, goal: Goal) -> Iterates:
        try:
            space = idle.pop()
        except IndexError:
            space = _allocate(matrix, levels)
        boxes, parts = as_boxes(f), _parts(matrix)
        out = empty(boxes.shape, f).numpy()
        limits = goal.sizes.contiguous().numpy(), goal.max_steps.contiguous().numpy(), goal.patience
        work = partial(conjugate.solve, out, boxes, *limits, parts, space, levels, matrix.periodic)
        steps, given_up = in_a_gang(work, matrix.shape)[0]
        idle.append(space)
        return Iterates(
            torch.from_numpy(out).view(f.shape), *map(torch.from_numpy, (steps, given_up))
        )

    return solve


def _parts(matrix: Stencil) -> tuple[np.ndarray, ...]:
    """Return the faces and any shift as arrays, repeated to make a tuple of four.

    numba would compile the kernels again for each length of tuple.
    """
    return (tuple(map(as_boxes, matrix.parts)) * 4)[:4]


def _allocate(matrix: Stencil, levels: FlatLevels) -> conjugate.Workspace:
    finest = math.prod(n + 2 for n in matrix.shape)
    single = (
        aligned_zeros(n, levels.length, np.float32, levels) for n in (len(matrix.shape) + 3, 2, 4)
    )
    double = (aligned_zeros(n, finest, np.float64, levels) for n in (len(matrix.parts), 3))
    direction = aligned_zeros(1, finest, np.float32, levels)[0]
    return conjugate.Workspace._make((*single, direction, *double))


@lru_cache(maxsize=1)
def _kept(grid: Grid, parts: int) -> list[conjugate.Workspace]:
    """Return the pool of idle workspaces for a grid. Only the last grid's pool is kept."""
    return []

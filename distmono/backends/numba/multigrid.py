"""The multigrid kernels, behind tensors."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from distmono.backends.numba import coarsen, conjugate, cycle
from distmono.backends.numba.levels import flat_levels
from distmono.backends.torch.multigrid import FusedSolve
from distmono.core.arrays import as_numpy
from distmono.core.grid import Grid
from distmono.linalg.matrix import Product, Rows, take
from distmono.linalg.stencil import Stencil

_KEPT_BETWEEN_SOLVES = 300_000  # unknowns, whose workspace takes about 40 MB a thread


def multigrid_cycle(matrix: Stencil, visits: int) -> Product:
    levels, parts = flat_levels(matrix.grid, visits), tuple(map(_boxes, matrix.parts))
    tables = np.zeros((matrix.samples, len(matrix.shape) + 3, levels.length), np.float32)
    scratch, periodic = np.zeros((2, levels.length), np.float32), np.array(matrix.periodic)
    scales = np.array(
        [coarsen.build(one, scratch, parts, i, levels, periodic) for i, one in enumerate(tables)]
    )

    def correct(residual: Tensor, rows: Rows) -> Tensor:
        samples = take(torch.arange(len(tables)), rows).expand(len(residual)).contiguous().numpy()
        boxes, shifted = _boxes(residual), matrix.shift is not None
        out = np.empty_like(boxes)
        cycle.correct(out, boxes, tables, scales, samples, levels, matrix.periodic, shifted)
        return torch.from_numpy(out).view(residual.shape)

    return correct


def multigrid_cg(like: Stencil) -> FusedSolve:
    """The function that it returns serves any stencil of this grid, on any number of threads."""
    levels = flat_levels(like.grid, 1)
    # New memory costs a page fault for each 4 kB, about a third of a solve, so it is reused.
    idle = _kept(like.grid, len(like.parts)) if like.size <= _KEPT_BETWEEN_SOLVES else []

    def solve(matrix: Stencil, f: Tensor, goal: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
        try:
            space = idle.pop()
        except IndexError:
            space = _allocate(matrix, levels.length)
        boxes, parts = _boxes(f), tuple(map(_boxes, matrix.parts))
        out, steps = np.empty_like(boxes), np.zeros(len(boxes), np.int64)
        limits = goal.contiguous().numpy(), most.contiguous().numpy()
        conjugate.solve(out, steps, boxes, *limits, parts, space, levels, matrix.periodic)
        idle.append(space)
        return torch.from_numpy(out).view(f.shape), torch.from_numpy(steps)

    return solve


def _allocate(matrix: Stencil, length: int) -> conjugate.Workspace:
    finest = math.prod(n + 2 for n in matrix.shape)
    single = (np.zeros((n, length), np.float32) for n in (len(matrix.shape) + 3, 2, 4))
    double = (np.zeros((n, finest)) for n in (len(matrix.parts), 3))
    return conjugate.Workspace._make((*single, np.zeros(finest, np.float32), *double))


@lru_cache(maxsize=1)
def _kept(grid: Grid, parts: int) -> list[conjugate.Workspace]:
    """The idle workspaces of the last grid that was solved on."""
    return []


def _boxes(batch: Tensor) -> np.ndarray:
    """A batch as a contiguous array with three grid axes, so that one kernel serves 1D to 3D."""
    shape = (len(batch), *[1] * (4 - batch.ndim), *batch.shape[1:])
    return as_numpy(batch.contiguous()).reshape(shape)

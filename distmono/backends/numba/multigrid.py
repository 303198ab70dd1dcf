"""The multigrid kernels, behind tensors."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from distmono.backends.numba import coarsen, conjugate, cycle
from distmono.backends.numba.levels import flat_levels
from distmono.core.arrays import as_numpy
from distmono.core.grid import Grid
from distmono.linalg.matrix import Rows
from distmono.linalg.stencil import Stencil

_KEPT_BETWEEN_SOLVES = 300_000  # unknowns, whose workspace takes about 40 MB a thread


class CompiledHierarchy:
    """The levels of a batch of definite stencils. `visits` is 1 for a V-cycle and 2 for a W."""

    def __init__(self, matrix: Stencil, visits: int) -> None:
        self._levels, self._periodic = flat_levels(matrix.grid, visits), matrix.periodic
        self._shifted = matrix.shift is not None
        parts, length = tuple(map(_boxes, matrix.parts)), self._levels.length
        self._tables = np.zeros((matrix.samples, len(matrix.shape) + 3, length), np.float32)
        scratch, periodic = np.zeros((2, length), np.float32), np.array(matrix.periodic)
        self._scales = np.array(
            [
                coarsen.build(table, scratch, parts, sample, self._levels, periodic)
                for sample, table in enumerate(self._tables)
            ]
        )

    def cycle(self, residual: Tensor, rows: Rows) -> Tensor:
        """One cycle from zero on each residual."""
        shared = len(self._tables) == 1
        samples = torch.zeros(len(residual)) if shared else torch.arange(len(self._tables))[rows]
        boxes = _boxes(residual)
        out = np.empty_like(boxes)
        cycle.correct(
            out,
            boxes,
            self._tables,
            self._scales,
            samples.long().contiguous().numpy(),
            self._levels,
            self._periodic,
            self._shifted,
        )
        return torch.from_numpy(out).view(residual.shape)


class CompiledCG:
    """Conjugate gradients around a V-cycle, for stencils of one grid, on any number of threads."""

    def __init__(self, like: Stencil) -> None:
        self._levels, self._parts = flat_levels(like.grid, 1), len(like.parts)
        # New memory costs a page fault for each 4 kB, about a third of a solve, so it is reused.
        small = like.size <= _KEPT_BETWEEN_SOLVES
        self._idle = _kept(like.grid, self._parts) if small else []

    def solve(
        self, matrix: Stencil, residual: Tensor, goal: Tensor, max_steps: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The solutions, and how many steps each took."""
        try:
            space = self._idle.pop()
        except IndexError:
            space = self._allocate(matrix.shape)
        boxes = _boxes(residual)
        out, steps = np.empty_like(boxes), np.zeros(len(boxes), np.int64)
        conjugate.conjugate_gradients(
            out,
            steps,
            boxes,
            goal.contiguous().numpy(),
            max_steps.contiguous().numpy(),
            tuple(map(_boxes, matrix.parts)),
            space,
            self._levels,
            matrix.periodic,
        )
        self._idle.append(space)
        return torch.from_numpy(out).view(residual.shape), torch.from_numpy(steps)

    def _allocate(self, shape: tuple[int, ...]) -> conjugate.Workspace:
        length, finest = self._levels.length, math.prod(n + 2 for n in shape)
        table, scratch, work = (np.zeros((n, length), np.float32) for n in (len(shape) + 3, 2, 4))
        matrix, vectors = np.zeros((self._parts, finest)), np.zeros((3, finest))
        return conjugate.Workspace(
            table, scratch, work, np.zeros(finest, np.float32), matrix, vectors
        )


@lru_cache(maxsize=1)
def _kept(grid: Grid, parts: int) -> list[conjugate.Workspace]:
    """The idle workspaces of the last grid that was solved on."""
    return []


def _boxes(batch: Tensor) -> np.ndarray:
    """A batch as a contiguous array with three grid axes, so that one kernel serves 1D to 3D."""
    shape = (len(batch), *[1] * (4 - batch.ndim), *batch.shape[1:])
    return as_numpy(batch.contiguous()).reshape(shape)

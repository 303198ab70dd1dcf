"""The multigrid kernels, behind tensors."""

import numpy as np
import torch
from torch import Tensor

from distmono.arrays import as_numpy
from distmono.linalg.matrix import Rows
from distmono.linalg.multigrid import coarsen, cycle
from distmono.linalg.multigrid.layout import layout
from distmono.linalg.stencil import Stencil


class CompiledHierarchy:
    """The levels of a batch of definite stencils. `visits` is 1 for a V-cycle and 2 for a W."""

    def __init__(self, matrix: Stencil, visits: int) -> None:
        self._layout, self._periodic = layout(matrix.grid, visits), matrix.periodic
        self._parts = tuple(map(_boxes, matrix.parts))
        self._shifted = matrix.shift is not None
        rows = len(matrix.shape) + 3
        self._tables = np.zeros((matrix.samples, rows, self._layout.length), np.float32)
        self._scales = np.empty(matrix.samples)
        periodic = np.array(matrix.periodic)
        coarsen.build(self._tables, self._scales, self._parts, self._layout, periodic)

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
            self._layout,
            self._periodic,
            self._shifted,
        )
        return torch.from_numpy(out).view(residual.shape)

    def solve(self, residual: Tensor, goal: Tensor, max_steps: Tensor) -> tuple[Tensor, Tensor]:
        """Conjugate gradients around the cycle. Returns the solutions and their step counts."""
        boxes = _boxes(residual)
        out, steps = np.empty_like(boxes), np.zeros(len(boxes), np.int64)
        cycle.conjugate_gradients(
            out,
            steps,
            boxes,
            goal.contiguous().numpy(),
            max_steps.contiguous().numpy(),
            self._parts,
            self._tables,
            self._layout,
            self._periodic,
        )
        return torch.from_numpy(out).view(residual.shape), torch.from_numpy(steps)


def _boxes(batch: Tensor) -> np.ndarray:
    """A batch as a contiguous array with three grid axes, so that one kernel serves 1D to 3D."""
    shape = (len(batch), *[1] * (4 - batch.ndim), *batch.shape[1:])
    return as_numpy(batch.contiguous()).reshape(shape)

"""The lower triangles of a batch of matrices, which Gauss-Seidel and SOR solve with."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distmono.linalg.matrix import Matrix


class LowerTriangle(NamedTuple):
    """The entries below the diagonal in compressed rows, with the unknowns in C order.

    Attributes:
        values: (samples or 1, entries).
        inverse_diagonal: (samples or 1, unknowns). It need not be the matrices' own.
    """

    starts: np.ndarray
    columns: np.ndarray
    values: Tensor
    inverse_diagonal: Tensor

    @classmethod
    def of(cls, matrix: Matrix, inverse_diagonal: Tensor) -> "LowerTriangle":
        entries = matrix.compressed()
        below = np.flatnonzero(entries.rows > entries.columns)
        starts = np.searchsorted(below, entries.starts)
        columns = entries.columns[below].astype(np.int64)
        values = entries.values[:, torch.from_numpy(below)].contiguous()
        return cls(starts, columns, values, inverse_diagonal.flatten(1).contiguous())

    def copy_of(self, b: Tensor) -> Tensor:
        """Copy the right-hand sides `b` to (samples, unknowns), in the solutions' dtype."""
        own = torch.promote_types(self.values.dtype, self.inverse_diagonal.dtype)
        dtype = torch.promote_types(b.dtype, own)
        return b.flatten(1).to(dtype, copy=True, memory_format=torch.contiguous_format)

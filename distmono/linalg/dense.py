"""Batches of small dense matrices."""

import torch
from torch import Tensor

from distmono.linalg.matrix import ALL, Rows, take


class Factors:
    """LU factors. A singular matrix gives solutions that are not finite, rather than an error."""

    def __init__(self, matrices: Tensor) -> None:
        # One by one: torch's batched LU on the CPU can hang once threads have been limited.
        pairs = [torch.linalg.lu_factor_ex(matrix)[:2] for matrix in matrices]
        self._lu, self._pivots = (torch.stack(part) for part in zip(*pairs, strict=True))

    def solve(self, vectors: Tensor, rows: Rows = ALL) -> Tensor:
        """Solve for a vector, of any shape, for each of the samples `rows`."""
        lu, pivots = take(self._lu, rows), take(self._pivots, rows)
        return torch.linalg.lu_solve(lu, pivots, vectors.flatten(1)[..., None]).reshape(
            vectors.shape
        )

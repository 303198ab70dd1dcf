"""Batches of small dense matrices."""

from collections.abc import Iterable

import torch
from torch import Tensor

from distmono.linalg.matrix import ALL, Rows


class Factors:
    """The LU factors of a batch of dense matrices.

    A singular matrix gives solutions that are not finite, rather than an error. The factors are
    kept one by one: torch's batched LU on the CPU can hang once threads have been limited, and
    picking samples out of a stack would copy their factors at every step.
    """

    def __init__(self, matrices: Iterable[Tensor]) -> None:
        self._pairs = [torch.linalg.lu_factor_ex(matrix)[:2] for matrix in matrices]

    def solve(self, vectors: Tensor, rows: Rows = ALL) -> Tensor:
        """Solve for `vectors`, (samples, n), with the matrices `rows`, or with the only one."""
        if len(self._pairs) == 1:
            return torch.linalg.lu_solve(*self._pairs[0], vectors.T).T
        pairs = (
            self._pairs[rows]
            if isinstance(rows, slice)
            else [self._pairs[i] for i in rows.tolist()]
        )
        columns = zip(pairs, vectors[..., None], strict=True)
        return torch.stack([torch.linalg.lu_solve(*pair, f)[:, 0] for pair, f in columns])

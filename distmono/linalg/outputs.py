"""A few linear outputs of a solution."""

from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy
from distmono.core.devices import resident

NO_OUTPUTS = "field=False keeps only outputs, so it needs a Family with outputs="

_CACHED_VALUES = 2**15


class Outputs:
    """The map `u -> C u`, for a sparse matrix C of shape (outputs, unknowns)."""

    def __init__(self, matrix: scipy.sparse.csr_array) -> None:
        self.matrix, self.count = matrix, matrix.shape[0]

    def __call__(self, u: Tensor) -> Tensor:
        """The outputs, (samples, outputs), of `u`, (samples, unknowns), with their gradients."""
        if u.is_cpu and not u.requires_grad:
            used, matrix = self._on_used_columns
            count = max(1, _CACHED_VALUES // len(used))
            # A few samples at a time, so that their transpose stays in the cache.
            parts = [(matrix @ as_numpy(some).T[used]).T for some in u.split(count)]
            return torch.from_numpy(np.ascontiguousarray(np.concatenate(parts)))
        rows, columns, values = (resident(part, u.device) for part in self._entries)
        products = values * u[:, columns]
        return products.new_zeros(len(u), self.count).index_add(1, rows, products)

    def adjoint(self, y: Tensor) -> Tensor:
        """Return `C* y`, (samples, unknowns), for `y` of shape (samples, outputs)."""
        return torch.from_numpy((self.matrix.conj().T @ as_numpy(y).T).T.copy()).to(y.device)

    @cached_property
    def _on_used_columns(self) -> tuple[np.ndarray, scipy.sparse.csr_array]:
        """The unknowns that some output reads, which are often few, and their columns of C."""
        used = np.unique(self.matrix.indices)
        return used, self.matrix[:, used]

    @cached_property
    def _entries(self) -> tuple[Tensor, Tensor, Tensor]:
        entries = self.matrix.tocoo()
        rows, columns = (torch.tensor(index, dtype=torch.long) for index in entries.coords)
        return rows, columns, torch.tensor(entries.data)

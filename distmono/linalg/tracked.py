"""Sparse matrices that were given as torch's sparse tensors, and whose entries get gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from distmono.core.arrays import needs_gradient
from distmono.core.errors import InputError
from distmono.linalg.matrix import ALL, Matrix, Products, Rows
from distmono.linalg.sparse import Sparse, as_several, coalesced, is_sparse

_LARGEST_DENSE = 2048  # rows


class _Entries(NamedTuple):
    """Entries of one matrix, each (entries,). Only `values` carries gradients."""

    rows: Tensor
    columns: Tensor
    values: Tensor

    def change(self, u: Tensor) -> Tensor:
        """Return zeros like `u`, (samples, n), that have the gradients of `A u` for the entries."""
        terms = (self.values - self.values.detach()) * u.detach()[:, self.columns]
        return torch.zeros_like(u).index_add(1, self.rows, terms)


class Tracked(Sparse):
    """`Sparse` matrices, with the entries of each that get gradients.

    A product costs, and keeps for the backward pass, a few numbers for each of those entries.
    """

    _entries: Sequence[_Entries] = ()

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return tuple(entries.values for entries in self._entries)

    def apply(self, u: Tensor, rows: Rows = ALL) -> Tensor:
        image = super().apply(u, rows)
        if not needs_gradient(*self.parts):
            return image
        u = u.to(image.dtype)
        if self.samples == 1:
            return image + self._entries[0].change(u)
        pairs = zip(self._chosen(rows), u.split(1), strict=True)
        return image + torch.cat([entries.change(x) for entries, x in pairs])

    def select(self, rows: Rows) -> Self:
        if self.samples == 1 or not self._entries:
            return super().select(rows)
        return super().select(rows)._tracking(self._chosen(rows))

    def to(self, device: torch.device, products: Products) -> Self:
        moved = [_Entries._make(part.to(device) for part in one) for one in self._entries]
        return super().to(device, products)._tracking(moved)

    def plus_diagonal(self, diagonal: Tensor) -> Self:
        total = super().plus_diagonal(diagonal)
        return total._tracking(list(self._entries) * (total.samples // self.samples))

    def _chosen(self, rows: Rows) -> list[_Entries]:
        samples = torch.arange(self.samples, device=self.device)[rows]
        return [self._entries[sample] for sample in samples.tolist()]

    def _tracking(self, entries: Sequence[_Entries]) -> Self:
        self._entries = entries
        return self


def tensors_in(matrix: Any) -> list[Tensor]:
    """Return the sparse tensors among a caller's matrix, or sequence of matrices."""
    return [one for one in as_several(matrix) if isinstance(one, Tensor) and is_sparse(one)]


def as_matrix(matrix: Any, device: torch.device, products: Products) -> Matrix:
    """Check and copy a caller's matrix or matrices, as `Sparse.of` does, keeping any gradients."""
    if not needs_gradient(*tensors_in(matrix)):
        return Sparse.of(matrix, device, products)
    plain, entries = [], []
    for one in as_several(matrix):
        places, values = torch.empty(2, 0, dtype=torch.long), torch.empty(0)
        if tensors_in(one):
            _refuse_a_dense_gradient(one)
            summed = coalesced(one)
            one, places, values = summed.detach(), summed.indices(), summed.values()
        plain.append(one)
        entries.append(_Entries._make(part.to(device) for part in (*places, values)))
    return Tracked.of(plain, device, products)._tracking(entries)


def _refuse_a_dense_gradient(matrix: Tensor) -> None:
    """Torch passes a gradient to the values of a compressed tensor through a dense matrix."""
    source = "" if matrix.grad_fn is None else matrix.grad_fn.name()
    if source.startswith("SparseCompressedTensor") and matrix.shape[0] > _LARGEST_DENSE:
        raise InputError(
            "torch would make the gradient of this compressed tensor dense; "
            "build the matrix with torch.sparse_coo_tensor"
        )

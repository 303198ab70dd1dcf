"""A family's equations projected on a basis: small dense systems for the basis's coefficients."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Self

import torch
from torch import Tensor

from distmono import backends
from distmono.core.arrays import dot, needs_gradient


@dataclass(frozen=True, eq=False)
class Projected:
    """The equations for the coefficients x of `u = x V`, where the rows of V are a basis.

    Galerkin's equations have a matrix `V* A_q V` for each term, and a load `V* f_l` for each term
    of `f`. The normal equations of least squares, with row scales D, have `(D A_p V)* (D A_q V)`
    for each pair of terms, and `(D A_p V)* (D f_l)` for each term and load. The first index of a
    pair varies slowest.

    Attributes:
        matrices: (terms or pairs, rank, rank).
        loads: (loads or pairs, rank).
    """

    matrices: Tensor
    loads: Tensor
    least_squares: bool = False

    @property
    def rank(self) -> int:
        return self.matrices.shape[1]

    @cached_property
    def _has_symmetric_terms(self) -> bool:
        skew = (self.matrices - self.matrices.mT).abs().amax((1, 2))
        return bool((skew <= 1e-12 * self.matrices.abs().amax((1, 2))).all())

    def is_symmetric(self, dtype: torch.dtype) -> bool:
        """Whether the sum of `matrices` equals its transpose, for any weights of this type."""
        return not dtype.is_complex if self.least_squares else self._has_symmetric_terms

    def truncated(self, rank: int) -> Self:
        """The equations of the basis's first `rank` vectors."""
        matrices = self.matrices[:, :rank, :rank].contiguous()
        return replace(self, matrices=matrices, loads=self.loads[:, :rank].contiguous())

    def inside(self, z: Tensor) -> Self:
        """The equations of the smaller basis `z V`, where `z` is (new rank, rank)."""
        return replace(self, matrices=z.conj() @ self.matrices @ z.T, loads=self.loads @ z.mH)

    def coefficients(self, weights: Tensor, shares: Tensor) -> Tensor:
        """Solve for the family's own right-hand sides, giving (samples, rank).

        `weights` are those of the matrix's terms, and `shares` those of the terms of `f`.
        """
        weights, shares, loads = promoted(weights, shares, self.loads)
        return self.solve(weights, self.tested(weights, shares) @ loads)

    def solve(self, weights: Tensor, loads: Tensor) -> Tensor:
        """Solve for right-hand sides that are already projected, (samples, rank).

        Either `weights` or `loads` may be one row for all the samples.
        """
        matrices, weights, loads = promoted(self.matrices, weights, loads)
        factors, symmetric = self.tested(weights, weights), self.is_symmetric(loads.dtype)
        return _solve(matrices, factors, loads, symmetric)

    def tested(self, weights: Tensor, factors: Tensor) -> Tensor:
        """The weights of the projected terms, given the `factors` of the terms on the mesh."""
        if not self.least_squares:
            return factors
        return (weights.conj()[..., :, None] * factors[..., None, :]).flatten(-2)


def _solve(matrices: Tensor, weights: Tensor, loads: Tensor, symmetric: bool) -> Tensor:
    if needs_gradient(weights, loads):
        return _AdjointSolve.apply(matrices, weights, loads, symmetric)
    return backends.for_device(loads.device).dense_solve(matrices, weights, loads, symmetric)


class _AdjointSolve(torch.autograd.Function):
    """A solve whose gradients take one more solve, so that no sample's matrix is kept for them."""

    @staticmethod
    def forward(
        context: Any, matrices: Tensor, weights: Tensor, loads: Tensor, symmetric: bool
    ) -> Tensor:
        x = _solve(matrices, weights, loads, symmetric)
        context.save_for_backward(matrices, weights, x)
        context.symmetric, context.loads_shape = symmetric, loads.shape
        return x

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        matrices, weights, x = context.saved_tensors
        z = _solve(matrices.mH, weights.conj(), slope, context.symmetric)
        of_weights = torch.stack([-dot(x @ matrix.T, z) for matrix in matrices], 1)
        return None, of_weights.sum_to_size(weights.shape), z.sum_to_size(context.loads_shape), None


def promoted(*tensors: Tensor) -> list[Tensor]:
    """Convert tensors to their common type, which is complex if any of them is."""
    kind = reduce(torch.promote_types, [one.dtype for one in tensors])
    return [one.to(kind) for one in tensors]


def inner_products(rows: Tensor, vectors: Tensor) -> Tensor:
    """Return `conj(vectors[j]) . rows[i]` as (rows, vectors), without copying `vectors`."""
    return (rows.conj() @ vectors.to(rows.dtype).T).conj().resolve_conj()

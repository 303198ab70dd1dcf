"""Extend a basis by new vectors, and project a family's terms on it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono import backends
from distmono.core.arrays import as_numpy, norm, ratio
from distmono.linalg import ALL, Affine
from distmono.solvers.correctors.one_factorisation import middle
from distmono.solvers.projection.basis import Basis
from distmono.solvers.projection.projected import Projected, inner_products
from distmono.solvers.projection.residuals import row_scales

Operator = Callable[[Tensor], Tensor]

_INDEPENDENT = 1e-10  # the least part of a unit vector outside the basis that is worth adding
_MOST_TERMS_TO_PAIR = 16  # The normal equations have a matrix for each pair of terms.


class Reductor:
    """Builds a `Basis` for `matrices` and the terms of `f`, `loads`, a few vectors at a time.

    The projection is Galerkin's where that is stable, and otherwise least squares on the scaled
    rows. The vectors are orthonormal in a norm that keeps the projected matrices well conditioned
    whatever the scales of the rows: one weighted by the rows' sizes for Galerkin's method, and that
    of the scaled residual for least squares.

    Args:
        exact: Whether the terms give the systems exactly. Least squares needs that.

    Attributes:
        typical: The `typical_matrix`. `centre` is the matrix at the middle of the weights.
    """

    def __init__(self, matrices: Affine, loads: Tensor, exact: bool = True) -> None:
        terms, device = matrices.terms, matrices.device
        backend = backends.for_device(device)
        self.typical = typical = typical_matrix(matrices)
        self.centre = terms.sum(as_numpy(middle(matrices.weights.detach())[0]))

        def operator(matrix: scipy.sparse.csr_array) -> Operator:
            product = backend.sparse_product([matrix], device)
            return lambda vectors: product(vectors, ALL)

        self.terms = [operator(one) for one in terms.matrices]
        adjoints = [operator(one) for one in terms.adjoint.matrices]
        loads, scales = loads.to(device, torch.promote_types(loads.dtype, matrices.dtype)), None
        pairable = exact and len(terms) <= _MOST_TERMS_TO_PAIR
        if pairable and not _suits_galerkin(self.centre):
            scales, centre = row_scales(typical), operator(self.centre)
            self._metric: Operator = lambda vectors: scales * centre(vectors)
            pairs = [(p, q) for p in range(len(terms)) for q in range(len(terms))]
            normal = partial(_normal_term, scales.square())
            self._forward = [normal(adjoints[p], self.terms[q]) for p, q in pairs]
            self._backward = [normal(adjoints[q], self.terms[p]) for p, q in pairs]
            loads = torch.cat([adjoint(scales.square() * loads) for adjoint in adjoints])
        else:
            roots = typical.magnitudes[0].sqrt()
            self._metric = lambda vectors: roots * vectors
            self._forward, self._backward = self.terms, adjoints
        self._loads, self._measured = loads, loads[:0]
        projected = loads.new_zeros(len(self._forward), 0, 0)
        equations = Projected(projected, loads[:, :0], scales is not None)
        self.basis = Basis(loads[:0], equations, scales=scales)

    @property
    def rank(self) -> int:
        return len(self.basis.vectors)

    def add(self, vectors: Tensor) -> None:
        """Add the part of `vectors`, (count, unknowns), that lies outside the basis."""
        old, new = self.basis.vectors, self._orthonormal(vectors.nan_to_num(0, 0, 0))
        if not len(new):
            if len(old):
                return
            new = torch.ones_like(vectors[:1])  # Every solution is zero, so any vector serves.
        rank, every = len(old), torch.cat([old, new])
        matrices = torch.nn.functional.pad(self.basis.equations.matrices, (0, len(new)) * 2)
        for matrix, forward, backward in zip(matrices, self._forward, self._backward, strict=True):
            matrix[:, rank:] = inner_products(forward(new), every).T
            matrix[rank:, :rank] = inner_products(backward(new), old).conj()
        loads = inner_products(self._loads, every)
        equations = replace(self.basis.equations, matrices=matrices, loads=loads)
        self.basis = replace(self.basis, vectors=every, equations=equations)
        self._measured = torch.cat([self._measured, self._metric(new)])

    def truncate(self, rank: int) -> None:
        self.basis, self._measured = self.basis.truncated(rank), self._measured[:rank]

    def _orthonormal(self, new: Tensor) -> Tensor:
        """Block Gram-Schmidt, done twice, which drops the directions that are already spanned."""
        new = ratio(new, norm(self._metric(new))[:, None])
        for _ in range(2):
            new = new - inner_products(self._metric(new), self._measured) @ self.basis.vectors
            triangle = torch.linalg.qr(self._metric(new).T, mode="r").R
            mixes, strengths, _ = torch.linalg.svd(triangle.T, full_matrices=False)
            kept = strengths > _INDEPENDENT
            new = (mixes[:, kept] / strengths[kept]).mH @ new
            if not len(new):
                break
        return new


def typical_matrix(matrices: Affine) -> Affine:
    """The one matrix whose weights have the batch's typical sizes. It gives the rows' scales."""
    return matrices.with_parts([middle(matrices.weights.detach().abs())])


def _normal_term(squares: Tensor, adjoint: Operator, term: Operator) -> Operator:
    return lambda vectors: adjoint(squares * term(vectors))


def _suits_galerkin(matrix: scipy.sparse.csr_array) -> bool:
    """Whether the unknowns can be tested against their own equations.

    That fails for a saddle point, whose diagonal has zeros or both signs. It also fails where rows
    were replaced to hold boundary values, which leaves the pattern unsymmetric.
    """
    pattern = matrix != 0
    diagonal = matrix.diagonal()[np.diff(pattern.indptr) > 0]
    one_signed = (diagonal.real > 0).all() or (diagonal.real < 0).all()
    return bool(one_signed) and not (pattern != pattern.T).nnz

"""Users' own matrices, kept in SciPy's compressed rows."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.core.arrays import as_double, as_numpy
from distmono.core.errors import InputError
from distmono.linalg.matrix import ALL, Matrix, Product, Products, Rows

_ROUND_OFF = 1e-13
_LARGEST_TO_FACTORISE_AS_A_TEST = 50_000


class Sparse(Matrix):
    """Square sparse matrices of one size. Their patterns may differ."""

    def __init__(
        self, matrices: Sequence[scipy.sparse.csr_array], device: torch.device, products: Products
    ) -> None:
        self.matrices, self.products = list(matrices), products
        self.shape = (matrices[0].shape[0],)
        self.samples = len(matrices)
        complex_ = any(matrix.dtype.kind == "c" for matrix in matrices)
        self.dtype = torch.complex128 if complex_ else torch.float64
        self.device = device

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_product"}

    @classmethod
    def of(cls, matrix: Any, device: torch.device, products: Products) -> Self:
        """Check and copy a sparse or dense matrix, or a sequence of sparse ones."""
        several = isinstance(matrix, list | tuple) and any(map(scipy.sparse.issparse, matrix))
        matrices = [_checked(one) for one in (matrix if several else [matrix])]
        if len(shapes := {one.shape for one in matrices}) > 1:
            raise InputError(f"the matrices of a batch must have one size, not {sorted(shapes)}")
        return cls(matrices, device, products)

    @cached_property
    def symmetric(self) -> bool:
        return all(abs(a - a.T).max() <= _ROUND_OFF * abs(a).max() for a in self.matrices)

    @cached_property
    def shares_pattern(self) -> bool:
        first, *others = self.matrices
        return all(same_pattern(first, other) for other in others)

    @cached_property
    def definite(self) -> bool:
        return all(map(_is_definite, self.matrices))

    @cached_property
    def has_constant_nullspace(self) -> Tensor | None:
        floating = [
            all((abs(a.sum(axis)) <= _ROUND_OFF / 100 * abs(a).sum(axis)).all() for axis in (0, 1))
            for a in self.matrices
        ]
        return torch.tensor(floating, device=self.device) if any(floating) else None

    def apply(self, u: Tensor, rows: Rows = ALL) -> Tensor:
        u = u.to(torch.promote_types(u.dtype, self.dtype))
        return self._product(u, rows)

    @cached_property
    def _product(self) -> Product:
        return self.products.sparse_product(self.matrices, self.device)

    def select(self, rows: Rows) -> Self:
        if self.samples == 1:
            return self
        chosen = torch.arange(self.samples, device=self.device)[rows].tolist()
        return type(self)([self.matrices[row] for row in chosen], self.device, self.products)

    def adjoint(self) -> Self:
        return type(self)([a.conj().T.tocsr() for a in self.matrices], self.device, self.products)

    def to_scipy(self, sample: int = 0) -> scipy.sparse.csr_array:
        return self.matrices[sample % self.samples]

    def magnitudes(self) -> Tensor:
        sums = np.stack([abs(matrix).sum(1) for matrix in self.matrices])
        return torch.from_numpy(sums).to(self.device)


def same_pattern(a: Any, b: Any) -> bool:
    """Whether two compressed matrices have the same index arrays."""
    return np.array_equal(a.indptr, b.indptr) and np.array_equal(a.indices, b.indices)


def _checked(matrix: Any) -> scipy.sparse.csr_array:
    if not scipy.sparse.issparse(matrix):
        if isinstance(matrix, Tensor) and (matrix.requires_grad or matrix.layout != torch.strided):
            raise InputError("give the matrix as a SciPy sparse matrix; it gets no gradient")
        matrix = as_numpy(as_double(matrix, "the matrix"))
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.shape[0] == 0:
        raise InputError(f"the matrix must be square and not empty, but has shape {matrix.shape}")
    dtype = np.complex128 if matrix.dtype.kind == "c" else np.float64
    matrix = scipy.sparse.csr_array(matrix.astype(dtype))
    matrix.sum_duplicates()
    if not np.isfinite(matrix.data).all():
        raise InputError("the matrix holds NaN or infinity; every entry must be finite")
    if max(matrix.nnz, *matrix.shape) < 2**31:  # SuperLU and pyamg take only 32-bit indices
        matrix.indices, matrix.indptr = matrix.indices.astype("i4"), matrix.indptr.astype("i4")
    return matrix


def _is_definite(matrix: scipy.sparse.csr_array) -> bool:
    from scipy.sparse.linalg import splu

    diagonal = matrix.diagonal().real
    if diagonal.min() <= 0 or abs(matrix - matrix.conj().T).max() > _ROUND_OFF * diagonal.max():
        return False
    if (abs(matrix).sum(1) <= (2 + _ROUND_OFF) * diagonal).all():
        return True  # by Gershgorin's discs
    if matrix.shape[0] > _LARGEST_TO_FACTORISE_AS_A_TEST:
        return False
    try:
        factors = splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    except RuntimeError:
        return False
    unpivoted = np.array_equal(factors.perm_r, factors.perm_c)
    return unpivoted and bool((factors.U.diagonal().real > 0).all())  # by Sylvester's law

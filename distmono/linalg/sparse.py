"""Users' own matrices, kept in SciPy's compressed rows."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.backends.numba.compiler import runs_compiled
from distmono.core.arrays import as_double, as_numpy
from distmono.core.errors import InputError
from distmono.linalg.matrix import ALL, Matrix, Rows

_ROUND_OFF = 1e-13
_LARGEST_TO_FACTORISE_AS_A_TEST = 50_000


class Sparse(Matrix):
    """Square sparse matrices of one size. Their patterns may differ."""

    def __init__(self, matrices: Sequence[scipy.sparse.csr_array], device: torch.device) -> None:
        self.matrices = list(matrices)
        self.shape = (matrices[0].shape[0],)
        self.samples = len(matrices)
        complex_ = any(matrix.dtype.kind == "c" for matrix in matrices)
        self.dtype = torch.complex128 if complex_ else torch.float64
        self.device = device

    @classmethod
    def of(cls, matrix: Any, device: torch.device) -> Self:
        """Check and copy a sparse or dense matrix, or a sequence of sparse ones."""
        several = isinstance(matrix, list | tuple) and any(map(scipy.sparse.issparse, matrix))
        matrices = [_checked(one) for one in (matrix if several else [matrix])]
        if len(shapes := {one.shape for one in matrices}) > 1:
            raise InputError(f"the matrices of a batch must have one size, not {sorted(shapes)}")
        return cls(matrices, device)

    @cached_property
    def definite(self) -> bool:
        return all(map(_is_definite, self.matrices))

    @cached_property
    def floating(self) -> Tensor | None:
        floating = [
            all((abs(a.sum(axis)) <= _ROUND_OFF / 100 * abs(a).sum(axis)).all() for axis in (0, 1))
            for a in self.matrices
        ]
        return torch.tensor(floating, device=self.device) if any(floating) else None

    def apply(self, u: Tensor, rows: Rows = ALL) -> Tensor:
        u = u.to(torch.promote_types(u.dtype, self.dtype))
        if runs_compiled(u):
            if self.samples == 1:
                return torch.from_numpy((self.matrices[0] @ as_numpy(u).T).T)
            pairs = zip(self.select(rows).matrices, as_numpy(u), strict=True)
            return torch.from_numpy(np.stack([matrix @ x for matrix, x in pairs]))
        joined = self._joined.to(u.dtype)
        if self.samples == 1:
            return (joined @ u.T).T
        spread = u.new_zeros(self.samples, self.size)
        spread[rows] = u
        return (joined @ spread.reshape(-1, 1)).reshape(spread.shape)[rows]

    @cached_property
    def _joined(self) -> Tensor:
        """All the matrices down the diagonal of one, on the device."""
        joined = scipy.sparse.block_diag(self.matrices, format="csr")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")
            starts, columns, values = map(
                torch.tensor, (joined.indptr, joined.indices, joined.data)
            )
            return torch.sparse_csr_tensor(starts, columns, values, joined.shape).to(self.device)

    def select(self, rows: Rows) -> Self:
        if self.samples == 1:
            return self
        if isinstance(rows, slice):
            return type(self)(self.matrices[rows], self.device)
        return type(self)([self.matrices[row] for row in rows.tolist()], self.device)

    def adjoint(self) -> Self:
        return type(self)([matrix.conj().T.tocsr() for matrix in self.matrices], self.device)

    def to_scipy(self, sample: int = 0) -> scipy.sparse.csr_array:
        return self.matrices[sample % self.samples]

    def magnitudes(self) -> Tensor:
        sums = np.stack([abs(matrix).sum(1) for matrix in self.matrices])
        return torch.from_numpy(sums).to(self.device)

    def _find_diagonal(self) -> Tensor:
        diagonals = np.stack([matrix.diagonal() for matrix in self.matrices])
        return torch.from_numpy(diagonals).to(self.device)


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

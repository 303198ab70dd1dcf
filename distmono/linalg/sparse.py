"""Users' own matrices, kept in SciPy's compressed rows."""

import copy
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.core.arrays import as_double, as_numpy, needs_gradient
from distmono.core.errors import InputError
from distmono.core.memory import available
from distmono.linalg.balance import UNEVEN, Balance, balanced, mixes_units
from distmono.linalg.matrix import (
    ALL,
    Compressed,
    Matrix,
    Product,
    Products,
    RowFacts,
    Rows,
)
from distmono.linalg.nullspace import Nullspace, floating_labels

_LARGEST_TO_FACTORISE_AS_A_TEST = 50_000


class Sparse(Matrix):
    """Square sparse matrices of one size, each with sorted columns. Their patterns may differ.

    Attributes:
        cache: What has been found out about the matrices and their patterns. A selection shares
            it, so that nothing is found twice.
    """

    def __init__(
        self, matrices: Sequence[scipy.sparse.csr_array], device: torch.device, products: Products
    ) -> None:
        self.matrices, self.device, self.products = list(matrices), device, products
        self.shape, self.samples = (matrices[0].shape[0],), len(matrices)
        complex_ = any(matrix.dtype.kind == "c" for matrix in matrices)
        self.dtype = torch.complex128 if complex_ else torch.float64
        self.cache: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        derived = "_product", "_values"
        kept = {name: value for name, value in vars(self).items() if name not in derived}
        return kept | {"cache": {}}

    @classmethod
    def of(cls, matrix: Any, device: torch.device, products: Products) -> Self:
        """Check and copy a sparse or dense matrix, or a sequence of sparse ones."""
        matrices: list[scipy.sparse.csr_array] = []
        patterns: dict[int, scipy.sparse.csr_array] = {}
        for one in as_several(matrix):
            matrices.append(own := _checked(one, patterns))
            patterns[own.nnz] = own
        if len(shapes := {one.shape for one in matrices}) > 1:
            raise InputError(f"the matrices of a batch must have one size, not {sorted(shapes)}")
        batch = cls(_on_one_pattern(matrices), device, products)
        # So far the values may be the caller's own arrays.
        kind = complex if batch.dtype.is_complex else float
        copies = batch._values if batch.shares_pattern else [a.data.astype(kind) for a in matrices]
        for one, values in zip(matrices, copies, strict=True):
            if not np.isfinite(values).all():
                raise InputError("the matrix holds NaN or infinity; every entry must be finite")
            one.data = values
        return batch

    @cached_property
    def _values(self) -> np.ndarray:
        """The entries of matrices that share a pattern, (samples, entries)."""
        kind = complex if self.dtype.is_complex else float
        return np.array([matrix.data for matrix in self.matrices], kind)

    def survey(self, sample: int) -> RowFacts:
        matrix = self.to_scipy(sample)
        if (key := ("survey", id(matrix))) not in self.cache:
            self.cache[key] = self.products.sparse_survey(matrix)
        return self.cache[key]

    @cached_property
    def _surveys(self) -> list[RowFacts]:
        return [self.survey(sample) for sample in range(self.samples)]

    @property
    def symmetric(self) -> bool:
        return all(survey.symmetric for survey in self._surveys)

    @property
    def suits_gpus(self) -> bool:
        return False

    @cached_property
    def shares_pattern(self) -> bool:
        first, *others = self.matrices
        return all(same_pattern(first, other) for other in others)

    @cached_property
    def sign(self) -> int:
        sign = int(np.sign(self._surveys[0].diagonal.real.sum()))
        pairs = zip(self.matrices, self._surveys, strict=True)
        return sign if all(self._is_definite(sign, *pair) for pair in pairs) else 0

    @cached_property
    def nullspace(self) -> Nullspace | None:
        from scipy.sparse.csgraph import connected_components

        if all(survey.anchored.all() for survey in self._surveys):
            return None
        labels = []
        for matrix, survey in zip(self.matrices, self._surveys, strict=True):
            pieces = connected_components(matrix != 0, directed=False)[1]
            empty = (survey.magnitudes == 0) & (np.bincount(pieces)[pieces] == 1)
            labels.append(floating_labels(pieces, survey.anchored, empty))
        return Nullspace.of(torch.stack(labels).to(self.device))

    def apply(self, u: Tensor, rows: Rows = ALL) -> Tensor:
        return self._product(u.to(torch.promote_types(u.dtype, self.dtype)), rows)

    @cached_property
    def _product(self) -> Product:
        return self.products.sparse_product(self.matrices, self.device)

    def select(self, rows: Rows) -> Self:
        if self.samples == 1:
            return self
        if isinstance(rows, slice):
            chosen = self.matrices[rows]
        else:
            chosen = [self.matrices[row] for row in rows.tolist()]
        part = type(self)(chosen, self.device, self.products)
        part.cache = self.cache
        if isinstance(rows, slice) and "_values" in vars(self):
            part._values = np.ascontiguousarray(self._values[rows])
        return part

    def residual_sums(self, f: Tensor, u: Tensor | None) -> Tensor | None:
        return None if needs_gradient(f, u) else self.products.sparse_measure(self, f, u)

    def to(self, device: torch.device, products: Products) -> Self:
        return type(self)(self.matrices, device, products)

    def adjoint(self) -> Self:
        return type(self)([a.conj().T.tocsr() for a in self.matrices], self.device, self.products)

    def plus_diagonal(self, diagonal: Tensor) -> Self:
        if diagonal.requires_grad:
            raise InputError("what is added to a SciPy matrix gets no gradient")
        added = [scipy.sparse.diags_array(one) for one in as_numpy(diagonal)]
        count = max(self.samples, len(added))
        sums = [self.to_scipy(sample) + added[sample % len(added)] for sample in range(count)]
        return self.of(sums, self.device, self.products)

    def to_scipy(self, sample: int = 0) -> scipy.sparse.csr_array:
        return self.matrices[sample % self.samples]

    def compressed(self) -> Compressed:
        if not self.shares_pattern:
            return super().compressed()
        values = torch.from_numpy(self._values)
        return Compressed(self.matrices[0].indptr, self.matrices[0].indices, values.to(self.device))

    @cached_property
    def magnitudes(self) -> Tensor:
        return torch.from_numpy(np.stack([one.magnitudes for one in self._surveys])).to(self.device)

    @cached_property
    def balance(self) -> Balance | None:
        if all((UNEVEN * abs(one.diagonal) >= one.magnitudes).all() for one in self._surveys):
            return None

        @cache
        def absolute(transposed: bool) -> Sparse:
            each = [abs(one.T.tocsr() if transposed else one) for one in self.matrices]
            return Sparse(each, self.device, self.products)

        products = (lambda u: absolute(False).apply(u)), (lambda u: absolute(True).apply(u))
        mixed = mixes_units(self.diagonal().abs(), self.magnitudes, *products)
        return balanced(mixed, self.magnitudes, *products)

    def _find_diagonal(self) -> Tensor:
        return torch.from_numpy(np.stack([one.diagonal for one in self._surveys])).to(self.device)

    def _is_definite(self, sign: int, matrix: scipy.sparse.csr_array, survey: RowFacts) -> bool:
        from scipy.sparse.linalg import splu

        diagonal = sign * survey.diagonal.real
        if not survey.hermitian or diagonal.min() < 0:
            return False
        if (survey.magnitudes <= (2 + 1e-13) * diagonal).all():
            return True  # by Gershgorin's discs
        if self.size > _LARGEST_TO_FACTORISE_AS_A_TEST or self.envelope_bytes > available():
            return False
        try:
            factors = splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        except RuntimeError:
            return False
        unpivoted = np.array_equal(factors.perm_r, factors.perm_c)
        pivots = sign * factors.U.diagonal().real
        return unpivoted and bool((pivots > 0).all())  # by Sylvester's law of inertia


def as_several(matrix: Any) -> Sequence[Any]:
    """Return a sequence of sparse matrices as it is, and any one matrix as a list of one."""
    if isinstance(matrix, list | tuple) and any(map(is_sparse, matrix)):
        return matrix
    return [matrix]


def is_sparse(matrix: Any) -> bool:
    if isinstance(matrix, Tensor):
        return matrix.layout != torch.strided
    return bool(scipy.sparse.issparse(matrix))


def coalesced(matrix: Tensor) -> Tensor:
    """Return a sparse tensor in COO form, with its duplicates summed in double precision."""
    if matrix.ndim != 2 or matrix.dense_dim():
        raise InputError(
            f"a sparse tensor of shape {tuple(matrix.shape)} is not one matrix with two sparse "
            "axes; give a batch as a list of matrices"
        )
    if matrix.layout == torch.sparse_csr:  # Torch's own conversion has no complex gradient.
        rows = torch.repeat_interleave(matrix.crow_indices().diff())
        places = torch.stack([rows, matrix.col_indices()]).long()
        matrix = torch.sparse_coo_tensor(
            places, matrix.values(), matrix.shape, check_invariants=True
        )
    entries = matrix if matrix.is_sparse else matrix.to_sparse_coo()
    return entries.to(torch.complex128 if matrix.is_complex() else torch.float64).coalesce()


def same_pattern(a: Any, b: Any) -> bool:
    """Whether two compressed matrices have the same index arrays."""
    pairs = (a.indptr, b.indptr), (a.indices, b.indices)
    return all(x is y or np.array_equal(x, y) for x, y in pairs)


def _on_one_pattern(matrices: list[scipy.sparse.csr_array]) -> list[scipy.sparse.csr_array]:
    """Pad the matrices with explicit zeros to one shared pattern, if their patterns are close.

    Patterns differ a little when an assembly drops its zeros.
    """
    kinds = {id(one.indices): one for one in matrices}
    if len(kinds) == 1:
        return matrices
    union = scipy.sparse.csr_array(matrices[0].shape, dtype=bool)
    marks = {
        key: type(union)((np.ones(one.nnz, bool), one.indices, one.indptr), one.shape)
        for key, one in kinds.items()
    }
    for mark in marks.values():
        if (union := union + mark).nnz > 1.25 * mark.nnz:
            return matrices
    present = {key: (union.astype(np.int8) + mark).data == 2 for key, mark in marks.items()}
    for one in matrices:
        data = one.data
        if len(data) < union.nnz:
            data = np.zeros(union.nnz, one.dtype)
            data[present[id(one.indices)]] = one.data
        one.data, one.indices, one.indptr = data, union.indices, union.indptr
    return matrices


def _checked(matrix: Any, patterns: Mapping[int, scipy.sparse.csr_array]) -> scipy.sparse.csr_array:
    """Validate a matrix and return it in canonical CSR form, with index arrays of our own.

    Those are the arrays of `patterns[nnz]` if the two patterns are equal.
    """
    if isinstance(matrix, Tensor) and needs_gradient(matrix):
        raise InputError(
            "this matrix would get no gradient; only a sparse tensor given to System does"
        )
    if isinstance(matrix, Tensor) and is_sparse(matrix):
        entries = coalesced(matrix.detach())
        places = tuple(as_numpy(entries.indices()))
        matrix = scipy.sparse.coo_array((as_numpy(entries.values()), places), matrix.shape)
    elif not is_sparse(matrix):
        matrix = as_numpy(as_double(matrix, "the matrix"))
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.shape[0] == 0:
        raise InputError(f"the matrix must be square and not empty, but has shape {matrix.shape}")
    given = matrix if getattr(matrix, "format", None) == "csr" else scipy.sparse.csr_array(matrix)
    if (first := patterns.get(given.nnz)) is not None and same_pattern(given, first):
        own = copy.copy(first)
        own.data = given.data[: given.nnz]
        return own
    if given.nnz >= 2**31:  # SuperLU and pyamg take only 32-bit indices.
        raise InputError(f"the matrix has {given.nnz} entries; the limit is {2**31 - 1}")
    values = given.data.astype(complex if given.dtype.kind == "c" else float)
    arrays = values, given.indices.astype("i4"), given.indptr.astype("i4")
    own = scipy.sparse.csr_array(arrays, given.shape)
    own.sum_duplicates()
    return own

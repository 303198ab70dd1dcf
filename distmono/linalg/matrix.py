"""The interface of a batch of matrices: its operations and its declared properties."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.core.arrays import dot, norm, ratio
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.linalg.balance import Balance
from distmono.linalg.nullspace import Nullspace

Rows: TypeAlias = slice | Tensor
"""Some of a batch's samples: a slice, or a tensor of their numbers."""

ALL = slice(None)


def take(batch: Tensor, rows: Rows) -> Tensor:
    """Index the first axis, unless it has one entry that every sample shares."""
    return batch if len(batch) == 1 else batch[rows]


Product: TypeAlias = Callable[[Tensor, Rows], Tensor]
"""A batched linear map `product(u, rows)`; `u` has a vector for each of the samples `rows`."""

PROPERTIES = {
    "symmetric": "a symmetric matrix",
    "definite": "a positive definite matrix",
    "singular": "a singular matrix",
    "grid": "a grid",
    "shares_pattern": "matrices of one sparsity pattern",
}
"""The attributes that a matrix declares, and that a corrector may list as its `needs`."""


class Compressed(NamedTuple):
    """Matrices of one pattern in CSR form, with sorted columns. `values` is (samples, entries)."""

    starts: np.ndarray
    columns: np.ndarray
    values: Tensor

    @property
    def rows(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(len(self.starts) - 1, dtype=np.int32), np.diff(self.starts))


class RowFacts(NamedTuple):
    """The diagonal, row norms and symmetry of a sparse matrix. The arrays are (unknowns,).

    Attributes:
        magnitudes: The sum of a row's absolute values, and `sums` that of its values.
        anchored: Whether the row or the column has a sum that is more than round-off. Others
            in the same connected piece may be marked too.
    """

    diagonal: np.ndarray
    magnitudes: np.ndarray
    sums: np.ndarray
    anchored: np.ndarray
    symmetric: bool
    hermitian: bool


ROUND_OFF = 1e-14
"""The share of the entries' magnitudes below which a row sum or an asymmetry counts as zero."""


class Products(Protocol):
    """The kernels of a backend that matrices use. `backends.torch.products` describes each."""

    def stencil_product(self, stencil: Any, u: Tensor, /) -> Tensor: ...
    def stencil_measure(self, stencil: Any, f: Tensor, u: Tensor | None, /) -> Tensor | None: ...
    def stencil_pieces(self, stencil: Any, /) -> Tensor: ...
    def sparse_product(self, matrices: Sequence[Any], device: torch.device, /) -> Product: ...
    def sparse_survey(self, matrix: Any, /) -> RowFacts: ...
    def sparse_measure(self, sparse: Any, f: Tensor, u: Tensor | None, /) -> Tensor | None: ...


class Matrix(ABC):
    """A matrix for each sample of a batch, or one that all samples share.

    A property that is false may only be unknown. Vectors are (samples, *shape).

    Attributes:
        shape: The shape of one sample's unknowns.
        samples: How many matrices there are.
        grid: The grid of a `Stencil`, and None for any other matrix.
    """

    shape: tuple[int, ...]
    samples: int
    dtype: torch.dtype
    device: torch.device
    grid: Grid | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def symmetric(self) -> bool:
        """Whether every matrix equals its transpose. A complex one is not then Hermitian."""
        return False

    @property
    def sign(self) -> int:
        """1 if every matrix is positive semidefinite, -1 if negative semidefinite, and else 0."""
        return 0

    @property
    def definite(self) -> bool:
        return self.sign > 0

    @property
    def shares_pattern(self) -> bool:
        """Whether all the matrices have their entries in the same places."""
        return self.samples == 1

    @property
    def stored_entries(self) -> int:
        """How many entries the first matrix has in its sparse form."""
        return self.to_scipy().nnz

    @property
    def suits_gpus(self) -> bool:
        """Whether a GPU would help: false if solves need sparse factors, made on the host."""
        return True

    @property
    def nullspace(self) -> Nullspace | None:
        """The part of the null space that is known, if any is."""
        return None

    @property
    def singular(self) -> bool:
        return self.nullspace is not None

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """The differentiable tensors that define the matrices; empty if there are none."""
        return ()

    def with_parts(self, parts: Sequence[Tensor]) -> Self:
        """Return matrices of the same form with new `parts`. A matrix is linear in its parts."""
        raise NotImplementedError

    def to(self, device: torch.device, products: Products) -> Self:
        """The same matrices on another device, whose kernels are `products`."""
        raise InputError(f"a {type(self).__name__} cannot be moved to {device}")

    @abstractmethod
    def apply(self, u: Tensor, rows: Rows = ALL) -> Tensor:
        """Multiply `u`, which holds a vector for each of the samples `rows`."""

    @abstractmethod
    def select(self, rows: Rows) -> Self:
        """The matrices of some samples."""

    @abstractmethod
    def adjoint(self) -> Self:
        """The conjugate transposes."""

    @abstractmethod
    def to_scipy(self, sample: int = 0) -> scipy.sparse.csr_array:
        """One sample's matrix, with the unknowns in C order."""

    def compressed(self) -> Compressed:
        """The entries on the union of the samples' patterns."""
        each = [self.to_scipy(sample).tocoo() for sample in range(self.samples)]
        keys = [one.row.astype(np.int64) * self.size + one.col for one in each]
        pattern = np.unique(np.concatenate(keys))
        values = torch.zeros(self.samples, len(pattern), dtype=self.dtype)
        for row, key, one in zip(values.numpy(), keys, each, strict=True):
            row[np.searchsorted(pattern, key)] = one.data
        starts = np.searchsorted(pattern, self.size * np.arange(self.size + 1))
        indices = (index.astype(np.int32) for index in (starts, pattern % self.size))
        return Compressed(next(indices), next(indices), values.to(self.device))

    def plus_diagonal(self, diagonal: Tensor) -> "Matrix":
        """The matrices with `diagonal`, (samples or 1, *shape), added."""
        raise NotImplementedError

    def _find_diagonal(self) -> Tensor:
        diagonals = np.stack([self.to_scipy(sample).diagonal() for sample in range(self.samples)])
        return torch.from_numpy(diagonals).view(-1, *self.shape).to(self.device)

    @cached_property
    def _diagonal(self) -> Tensor:
        return self._find_diagonal()

    def diagonal(self, rows: Rows = ALL) -> Tensor:
        """The diagonals, shaped to broadcast against the vectors of the samples `rows`."""
        return take(self._diagonal, rows)

    @cached_property
    def magnitudes(self) -> Tensor:
        """The sum of each row's absolute values, or an estimate of it, (samples or 1, *shape)."""
        sums = np.stack([abs(self.to_scipy(sample)).sum(1) for sample in range(self.samples)])
        return torch.from_numpy(sums).view(-1, *self.shape).to(self.device)

    @cached_property
    def row_scales(self) -> Tensor:
        """The row equilibration `1 / magnitudes`, (samples or 1, *shape); zero for an empty row."""
        return self.magnitudes.reciprocal().nan_to_num(0, 0, 0)

    @property
    def balance(self) -> Balance | None:
        """Scales for the rows and columns, or None if `row_scales` alone serve every sample."""
        return None

    @cached_property
    def is_z_matrix(self) -> Tensor:
        """Mark the real matrices with no positive entry off the diagonal, (samples,)."""

        def is_so(matrix: scipy.sparse.csr_array) -> bool:
            entries = matrix.tocoo()
            allowed = ROUND_OFF * abs(matrix).sum(1)[entries.row]
            coupling = entries.data.real * (entries.row != entries.col)
            return not (entries.data.imag.any() or (coupling > allowed).any())

        marks = [is_so(self.to_scipy(sample)) for sample in range(self.samples)]
        return torch.tensor(marks, device=self.device)

    def residual_sums(self, f: Tensor, u: Tensor | None) -> Tensor | None:
        """Return the inner products r.r, Wr.Wr, Ws.Wr and Ws.Ws from one kernel, as (samples, 4).

        Here r = f - A u, W holds the `row_scales` and s the row sums. A `u` of None stands for
        zero, and only then are the last two computed. The result is None if no kernel suits.
        """
        return None

    def sizes(self, residual: Tensor) -> Tensor:
        """Return each residual's 2-norm and its 2-norm after `row_scales`, as (samples, 2)."""
        return torch.stack([norm(residual), norm(self.row_scales * residual)], 1)

    def measure(self, f: Tensor, u: Tensor) -> Tensor:
        """Return the plain and row-scaled norms of the residual `f - A u`, as (samples, 2)."""
        if (sums := self.residual_sums(f, u)) is not None:
            return sums[:, :2].real.sqrt()
        return self.sizes(f - self.apply(u))

    def best_constant(self, f: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Fit the constant `u` that minimises the row-scaled residual norm.

        Returns the `sizes` of `f`, (samples, 2); the constant, (samples,); and the fraction of the
        squared row-scaled norm of `f` that it removes, (samples,).
        """
        if (sums := self.residual_sums(f, None)) is not None:
            sizes = sums[:, :2].real.sqrt()
            return sizes, *fitted_constant(sums[:, 2], sums[:, 3].real.sqrt(), sizes[:, 1])
        ones = torch.ones(self.samples, *self.shape, dtype=self.dtype, device=self.device)
        sums, sizes = (self.row_scales * self.apply(ones)).to(f.dtype), self.sizes(f)
        # The row sums of a floating piece are round-off, which must not pass for a boundary.
        sums = sums.where(sums.abs() > ROUND_OFF, 0)
        return sizes, *fitted_constant(dot(sums, self.row_scales * f), norm(sums), sizes[:, 1])

    def project(self, u: Tensor, rows: Rows = ALL) -> Tensor:
        """Remove the part of `u` in the known null space."""
        return u if self.nullspace is None else self.nullspace.select(rows).project(u)

    @cached_property
    def width(self) -> float:
        """An estimate of the first matrix's bandwidth after reordering, which predicts fill.

        It is the mean size of a level in a breadth-first search of the matrix's graph.
        """
        from scipy.sparse.csgraph import breadth_first_order

        starts, columns, _ = self.select(slice(1)).compressed()
        graph = scipy.sparse.csr_array((np.ones(len(columns)), columns, starts), (self.size,) * 2)
        outwards, _ = breadth_first_order(graph, np.diff(starts).argmax(), directed=True)
        reached_most = 2 * len(outwards) > self.size
        order, parents = breadth_first_order(graph, outwards[-1], directed=reached_most)
        places = np.empty(self.size, np.int64)
        places[order] = np.arange(len(order))
        return float((places[order[1:]] - places[parents[order[1:]]]).sum() / len(order)) + 1

    @property
    def envelope_bytes(self) -> float:
        """The memory of one matrix's banded LU factors, which a good ordering stays well under."""
        return 2 * self.size * self.width * (self.dtype.itemsize + 4)


def fitted_constant(overlap: Tensor, length: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a multiple of a vector v to a vector b by least squares, for each sample.

    The arguments are `overlap` = v.b, `length` = |v| and `size` = |b|. Returns the coefficient, and
    the fraction of |b|^2 that the fit explains.
    """
    along = ratio(overlap, length)
    return ratio(along, length), ratio(along.abs(), size).square()

"""What every batch of matrices can do, and what it declares about itself."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.core.arrays import per_sample
from distmono.core.grid import Grid

Rows: TypeAlias = slice | Tensor
"""Some of a batch's samples: a slice, or a tensor of their numbers."""

ALL = slice(None)


def take(batch: Tensor, rows: Rows) -> Tensor:
    """Index the first axis, unless it has one entry that every sample shares."""
    return batch if len(batch) == 1 else batch[rows]


Product: TypeAlias = Callable[[Tensor, Rows], Tensor]
"""A linear map of a batch. It is given one vector for each of the samples `rows`."""

PROPERTIES = {
    "symmetric": "a symmetric matrix",
    "definite": "a positive definite matrix",
    "singular": "a singular matrix",
    "grid": "a grid",
    "shares_pattern": "matrices of one sparsity pattern",
}
"""The attributes that a matrix declares, and that a corrector may list as its `needs`."""


class Products(Protocol):
    """The kernels of a backend that matrices use."""

    def stencil_product(
        self, faces: Sequence[Tensor], shift: Tensor | None, periodic: Sequence[bool], u: Tensor
    ) -> Tensor:
        """`A u` for the parts of a `Stencil`."""

    def sparse_product(self, matrices: Sequence[Any], device: torch.device) -> Product:
        """Prepare to multiply by SciPy's CSR `matrices`: one for each sample, or one for all."""


class Entries(NamedTuple):
    """A batch's entries on one pattern: row `i`, column `j` and `values`, (samples, entries)."""

    i: np.ndarray
    j: np.ndarray
    values: Tensor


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
    def definite(self) -> bool:
        """Whether every matrix is Hermitian and has no negative eigenvalue."""
        return False

    @property
    def shares_pattern(self) -> bool:
        """Whether all the matrices have their entries in the same places."""
        return self.samples == 1

    @property
    def has_constant_nullspace(self) -> Tensor | None:
        """Marks the matrices whose rows and columns sum to zero; None if there is none."""
        return None

    @property
    def singular(self) -> bool:
        return self.has_constant_nullspace is not None

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """The tensors that hold the matrices, if gradients can reach them."""
        return ()

    def with_parts(self, parts: Sequence[Tensor]) -> Self:
        """Matrices of the same form with other `parts`, in which they are linear."""
        raise NotImplementedError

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

    def entries(self) -> Entries:
        """The entries on the union of the samples' patterns, each place once."""
        each = [self.to_scipy(sample).tocoo() for sample in range(self.samples)]
        keys = [one.row.astype(np.int64) * self.size + one.col for one in each]
        pattern = np.unique(np.concatenate(keys))
        values = torch.zeros(self.samples, len(pattern), dtype=self.dtype)
        for row, key, one in zip(values.numpy(), keys, each, strict=True):
            row[np.searchsorted(pattern, key)] = one.data
        return Entries(pattern // self.size, pattern % self.size, values.to(self.device))

    def _find_diagonal(self) -> Tensor:
        diagonals = np.stack([self.to_scipy(sample).diagonal() for sample in range(self.samples)])
        return torch.from_numpy(diagonals).view(-1, *self.shape).to(self.device)

    @cached_property
    def _diagonal(self) -> Tensor:
        return self._find_diagonal()

    def diagonal(self, rows: Rows = ALL) -> Tensor:
        """The diagonals, shaped to broadcast against the vectors of the samples `rows`."""
        return take(self._diagonal, rows)

    def magnitudes(self) -> Tensor:
        """About the sum of each row's absolute values, which says how large round-off is."""
        return 2 * self._diagonal.abs()

    def project(self, u: Tensor, rows: Rows = ALL) -> Tensor:
        """Remove the mean from each sample whose matrix has the constants as its null space."""
        if self.has_constant_nullspace is None:
            return u
        return u - per_sample(take(self.has_constant_nullspace, rows) * u.flatten(1).mean(1), u)

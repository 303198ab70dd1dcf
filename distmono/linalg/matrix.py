"""What every batch of matrices can do."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Self, TypeAlias

import scipy.sparse
import torch
from torch import Tensor

from distmono.core.arrays import per_sample

Rows: TypeAlias = slice | Tensor
"""Some of a batch's samples: a slice, or a tensor of their numbers."""

ALL = slice(None)


def take(batch: Tensor, rows: Rows) -> Tensor:
    """Index the first axis, unless it has one entry that every sample shares."""
    return batch if len(batch) == 1 else batch[rows]


class Matrix(ABC):
    """A matrix for each sample of a batch, or one that all samples share.

    Attributes:
        shape: The shape of one sample's unknowns.
        samples: How many matrices there are.
    """

    shape: tuple[int, ...]
    samples: int
    dtype: torch.dtype
    device: torch.device

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    @abstractmethod
    def definite(self) -> bool:
        """Whether every matrix is known to be Hermitian with no negative eigenvalue."""

    @property
    @abstractmethod
    def floating(self) -> Tensor | None:
        """Marks the matrices whose rows and columns sum to zero; None if there is none."""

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

    @abstractmethod
    def _find_diagonal(self) -> Tensor: ...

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
        """Remove the mean wherever a floating matrix leaves it undetermined."""
        if self.floating is None:
            return u
        return u - per_sample(take(self.floating, rows) * u.flatten(1).mean(1), u)

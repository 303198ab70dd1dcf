"""Null spaces spanned by constants on connected components of a matrix's graph."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

ANCHORED, EMPTY = 0, 1
"""The labels of unknowns that are determined, and of those whose row and column are zero."""


@dataclass(frozen=True, eq=False)
class Nullspace:
    """A null space spanned by the constant vector on each floating piece.

    A piece is a connected component of the matrix's graph. It floats if its rows and columns all
    sum to zero, as with pure Neumann conditions. An empty row and column adds a unit vector.

    Attributes:
        labels: (samples or 1, unknowns). Floating pieces are numbered from 2, in each sample.
    """

    labels: Tensor

    @classmethod
    def of(cls, labels: Tensor) -> "Nullspace | None":
        return cls(labels) if labels.any() else None

    @cached_property
    def _count(self) -> int:
        return int(self.labels.max()) + 1

    def select(self, rows: slice | Tensor) -> "Nullspace":
        whole = len(self.labels) == 1 or (isinstance(rows, slice) and rows == slice(None))
        return self if whole else Nullspace(self.labels[rows])

    def project(self, u: Tensor, weights: Tensor | None = None) -> Tensor:
        """Remove each floating piece's mean, weighted if asked, and zero the empty unknowns."""
        flat, labels = u.flatten(1), self.labels.expand(len(u), -1)
        weights = flat.new_ones(()) if weights is None else weights.flatten().to(flat)
        bins = flat.new_zeros(len(u), self._count)
        sums = bins.scatter_add(1, labels, flat * weights)
        sizes = bins.scatter_add(1, labels, weights.expand_as(flat))
        means = sums / sizes.where(sizes != 0, 1)
        means[:, ANCHORED] = 0
        return (flat - means.gather(1, labels)).masked_fill(labels == EMPTY, 0).view(u.shape)

    def pins(self, sample: int) -> np.ndarray:
        """Return the unknowns to fix at zero so that a sample's matrix becomes nonsingular.

        They are all the empty unknowns, and the first of each floating piece.
        """
        labels = self.labels[sample % len(self.labels)].numpy(force=True)
        pieces, firsts = np.unique(labels, return_index=True)
        return np.concatenate([np.flatnonzero(labels == EMPTY), firsts[pieces > EMPTY]])


def floating_labels(pieces: np.ndarray, anchored: np.ndarray, empty: np.ndarray) -> Tensor:
    """Return one sample's `Nullspace` labels, (unknowns,).

    Each argument is (unknowns,). `pieces` numbers the connected components, `anchored` marks the
    rows or columns with a nonzero sum, and `empty` those that are all zero.
    """
    floats = np.ones(pieces.max() + 1, bool)
    floats[pieces[anchored | empty]] = False
    numbers = np.where(floats, floats.cumsum() + EMPTY, ANCHORED)
    return torch.from_numpy(np.where(empty, EMPTY, numbers[pieces]))

"""The null space of matrices that leave the level of `u` open on some pieces of their graph."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

ANCHORED, EMPTY = 0, 1
"""The labels of unknowns that are determined, and of those whose row and column are zero."""


@dataclass(frozen=True, eq=False)
class Nullspace:
    """Spanned by a constant on each floating piece: one whose rows and columns all sum to zero.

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
        """Unknowns that, tied to zero, make the matrix regular: one a piece, and all the empty."""
        labels = self.labels[sample % len(self.labels)].numpy(force=True)
        pieces, firsts = np.unique(labels, return_index=True)
        return np.concatenate([np.flatnonzero(labels == EMPTY), firsts[pieces > EMPTY]])


def floating_labels(pieces: np.ndarray, anchored: np.ndarray, empty: np.ndarray) -> Tensor:
    """A sample's labels, from each unknown's connected piece and what its own row is like."""
    floats = np.ones(pieces.max() + 1, bool)
    floats[pieces[anchored | empty]] = False
    numbers = np.where(floats, floats.cumsum() + EMPTY, ANCHORED)
    return torch.from_numpy(np.where(empty, EMPTY, numbers[pieces]))

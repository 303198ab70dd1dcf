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
    def _empty(self) -> Tensor:
        return self.labels == EMPTY

    @cached_property
    def _floating(self) -> tuple[Tensor, Tensor, int]:
        """The floating unknowns' places among all the labels, a bin for each, and the bins' count.

        Each piece of each sample has a bin.
        """
        places = (self.labels > EMPTY).flatten().nonzero()[:, 0]
        samples, unknowns = self.labels.shape
        own = self.labels.flatten()[places]
        pieces = int(own.max()) + 1 if len(own) else 1
        return places, places // unknowns * pieces + own, samples * pieces

    def select(self, rows: slice | Tensor) -> "Nullspace":
        whole = len(self.labels) == 1 or (isinstance(rows, slice) and rows == slice(None))
        return self if whole else Nullspace(self.labels[rows])

    def project(self, u: Tensor, weights: Tensor | None = None) -> Tensor:
        """Remove each floating piece's mean, weighted if asked, and zero the empty unknowns."""
        places, bins, count = self._floating
        rest = torch.where(self._empty, 0, u.flatten(1)).reshape(-1, self.labels.numel())
        values = rest.index_select(1, places)
        if weights is None:
            shares = values.new_ones(len(places))
        else:
            shares = weights.flatten().to(values)[places % self.labels.shape[1]]
        sums = values.new_zeros(len(rest), count).index_add(1, bins, values * shares)
        sizes = values.new_zeros(count).index_add(0, bins, shares)
        means = sums / sizes.where(sizes != 0, 1)
        return rest.index_copy_(1, places, values - means.index_select(1, bins)).view(u.shape)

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

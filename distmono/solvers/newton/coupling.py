"""The blocks of unknowns that may be in different units, and so are judged separately."""

from typing import Self

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

_GAP = 6  # powers of two


class CoupledBlocks:
    """A partition of the unknowns, and of their equations, by the `labels` that they share."""

    def __init__(self, labels: np.ndarray) -> None:
        _, self.labels, self.sizes = np.unique(labels, return_inverse=True, return_counts=True)
        self._starts = self.sizes.cumsum() - self.sizes
        self._order = self.labels.argsort(kind="stable")

    @classmethod
    def of(cls, matrix: scipy.sparse.csr_array) -> Self:
        """The diagonal blocks of a matrix's block triangular form.

        Balancing cannot find the units of a field that is decoupled, or coupled one way only, as a
        passive tracer is. Connected blocks of one unknown each count as one, as boundary values or
        the cells of an upwind scheme do.
        """
        graph = matrix != 0
        count, strong = connected_components(graph, connection="strong")
        if count == 1:
            return cls(strong)
        _, weak = connected_components(graph, connection="weak")
        is_alone = np.bincount(strong)[strong] == 1
        return cls(np.where(is_alone, count + weak, strong))

    def split_at_gaps(self, terms: np.ndarray) -> Self:
        """Split the blocks at each wide gap in the sizes of the equations' `terms`.

        Such a gap sets apart a field in tiny units, however it is coupled. A field that decays
        smoothly leaves none.
        """
        exponents = np.frexp(terms)[1]
        exponents[terms == 0] = np.frexp(terms.max())[1]
        exponents -= exponents.min()
        present = np.flatnonzero(np.bincount(exponents))
        cuts = present[1:][np.diff(present) > _GAP]
        if not len(cuts):
            return self
        return type(self)(self.labels + len(self) * cuts.searchsorted(exponents, side="right"))

    def __len__(self) -> int:
        return len(self.sizes)

    def norms(self, x: np.ndarray) -> np.ndarray:
        """The 2-norm of each block's part of `x`, without overflow or underflow."""
        return np.hypot.reduceat(abs(x)[self._order], self._starts)

    def diagonal_part(self, matrix: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        """The matrix with zeros for the entries that join two blocks."""
        inside = self.labels.repeat(np.diff(matrix.indptr)) == self.labels[matrix.indices]
        entries = np.where(inside, matrix.data, 0)
        return scipy.sparse.csr_array((entries, matrix.indices, matrix.indptr), matrix.shape)

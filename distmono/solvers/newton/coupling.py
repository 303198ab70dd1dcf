"""The blocks of unknowns whose units a Jacobian does not relate to one another."""

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components


class CoupledBlocks:
    """The diagonal blocks of a matrix's block triangular form.

    Balancing a matrix finds the relative units of unknowns that depend on each other. It cannot
    find those of a field that is decoupled, or coupled one way only, as a passive tracer is.

    Connected blocks of one unknown each count as one, as boundary values or an upwind scheme do.
    """

    def __init__(self, matrix: scipy.sparse.csr_array) -> None:
        graph = matrix != 0
        count, strong = connected_components(graph, connection="strong")
        labels = strong
        if count > 1:
            _, weak = connected_components(graph, connection="weak")
            is_alone = np.bincount(strong)[strong] == 1
            labels = np.where(is_alone, count + weak, strong)
        _, self.labels, self.sizes = np.unique(labels, return_inverse=True, return_counts=True)
        self._starts = self.sizes.cumsum() - self.sizes
        self._order = self.labels.argsort(kind="stable")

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

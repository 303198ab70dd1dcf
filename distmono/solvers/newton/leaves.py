"""The leaves of a batch: the Jacobians at a few solved centres, and their blend for the rest."""

from collections import deque
from statistics import median

import numpy as np
import scipy.sparse

from distmono.solvers.newton.kernel import MaternKernel
from distmono.solvers.newton.kriging import Kriging
from distmono.solvers.newton.linearisation import Linearisation

_BYTES_OF_FILL = 4  # for its index, beside the value
_OBSERVED = 16  # recent steps by which the blend's accuracy is judged
_MARGIN = 6  # A linear solve is made this much more accurate than the blend.


class LeafJacobians:
    """Jacobians at up to `most` centres. A system's leaf is that of the nearest centre.

    The frozen Jacobian of a system interpolates all of them, entry by entry, and its leaf's factors
    precondition that. A step thus gains several digits, and calls only the user's residual.

    The entries and the factors each take at most `room` bytes, though one leaf is always kept.
    """

    def __init__(self, kernel: MaternKernel, most: int, room: int) -> None:
        self._kernel, self._most, self._room = kernel, most, room
        self._factorised: list[Linearisation] = []
        self._entries: Kriging | None = None
        self._most_factorised = 1
        self._contractions = deque([0.01], maxlen=_OBSERVED)

    def __len__(self) -> int:
        return 0 if self._entries is None else len(self._entries)

    @property
    def is_full(self) -> bool:
        return self._entries is not None and self._entries.is_full

    def at(self, point: np.ndarray) -> Linearisation | None:
        """The frozen Jacobian for the system at `point`, or None if there is no leaf yet."""
        if self._entries is None:
            return None
        leaf = self._factorised[self._entries.distances(point)[: len(self._factorised)].argmin()]
        if len(self._entries) == 1:
            return leaf
        blend = (self._entries(point), self._pattern.indices, self._pattern.indptr)
        matrix = scipy.sparse.csr_array(blend, self._pattern.shape)
        accuracy = min(median(self._contractions), 0.1) / _MARGIN
        return Linearisation(matrix, None, leaf.columns, leaf.blocks, leaf, accuracy)

    def observe(self, contraction: float) -> None:
        """Note the factor by which a frozen step has reduced a residual."""
        self._contractions.append(contraction)

    def add(self, point: np.ndarray, jacobian: scipy.sparse.csr_array | Linearisation) -> None:
        """Make a leaf with its centre at `point`, and factorise its Jacobian if there is room."""
        matrix = jacobian.matrix if isinstance(jacobian, Linearisation) else jacobian
        if len(self._factorised) < self._most_factorised:
            own = jacobian if isinstance(jacobian, Linearisation) else Linearisation.of(matrix)
            if own.factors is None or not matrix.nnz:
                return
            self._factorised.append(own)
        if self._entries is None:
            self._begin(self._factorised[0])
        assert self._entries is not None
        self._entries.add(point, self._on_the_pattern(matrix))

    def _begin(self, first: Linearisation) -> None:
        matrix, each = first.matrix, first.matrix.dtype.itemsize
        fill = 2 * first.factors.L.nnz + matrix.nnz
        self._most_factorised = self._room // (fill * (each + _BYTES_OF_FILL))
        most = max(1, min(self._most, self._room // (matrix.nnz * each)))
        self._entries = Kriging(self._kernel, most, matrix.nnz, matrix.dtype)
        self._pattern, self._places = matrix, _places(matrix)

    def _on_the_pattern(self, matrix: scipy.sparse.csr_array) -> np.ndarray:
        """Lay a matrix's entries out on the common pattern, which first grows to hold them."""
        places = _places(matrix)
        if np.array_equal(places, self._places):
            return matrix.data
        if len(new := np.setdiff1d(places, self._places, assume_unique=True)):
            self._widen(new)
        entries = np.zeros(len(self._places), matrix.dtype)
        entries[self._places.searchsorted(places)] = matrix.data
        return entries

    def _widen(self, new: np.ndarray) -> None:
        assert self._entries is not None
        before, old = self._places.searchsorted(new), self._entries.vectors
        self._places = np.insert(self._places, before, new)
        self._entries.vectors = np.empty((len(old), len(self._places)), old.dtype)
        for leaf in range(len(self._entries)):
            self._entries.vectors[leaf] = np.insert(old[leaf], before, 0)
        coordinates = np.divmod(self._places, self._pattern.shape[1])
        ones = np.ones(len(self._places), bool)
        self._pattern = scipy.sparse.csr_array((ones, coordinates), self._pattern.shape)


def _places(matrix: scipy.sparse.csr_array) -> np.ndarray:
    """Each entry's index in the flattened matrix. They ascend."""
    rows = np.repeat(np.arange(matrix.shape[0], dtype=np.int64), np.diff(matrix.indptr))
    return rows * matrix.shape[1] + matrix.indices

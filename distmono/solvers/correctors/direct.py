"""Factorisations: sparse LU, and least squares for a singular matrix."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from distmono.backends import Host, for_device
from distmono.core import memory
from distmono.core.arrays import as_numpy
from distmono.core.devices import CPU
from distmono.linalg import Matrix, Sparse
from distmono.linalg.balance import UNEVEN
from distmono.linalg.sparse import same_pattern
from distmono.solvers.correctors.fill import fill
from distmono.solvers.correctors.on_host import Inverse, OnHost

_LARGEST_DENSE = 2000
_SMALL = 16 << 20
_HEADROOM = 2  # SuperLU grows its arrays by halves, and pivots can add fill.
# This ordering halves the fill, as long as pivots mostly stay on the diagonal.
_SYMMETRIC_PATTERN = {
    "permc_spec": "MMD_AT_PLUS_A",
    "diag_pivot_thresh": 1e-3,
    "options": {"SymmetricMode": True},
    "panel_size": 4,
    "relax": 4,
}


def superlu(matrix: scipy.sparse.csr_array) -> Any:
    """Return SuperLU's factors of the matrix, or None if it cannot be factorised.

    SuperLU chooses pivots by their size, so a badly scaled matrix is equilibrated for it.
    """
    one = Sparse([matrix], CPU, for_device(CPU))
    if one.balance is not None:
        rows, columns = (as_numpy(scales[0]) for scales in one.balance)
    else:
        rows, columns = as_numpy(one.row_scales[0]), np.ones(one.size)
        if rows.max() <= UNEVEN * rows.min():
            return _pivoted(matrix)
    rows, columns = _powers_of_two(rows), _powers_of_two(columns)
    scaled = matrix.copy()
    scaled.data *= np.repeat(rows, np.diff(matrix.indptr)) * columns[matrix.indices]
    factors = _pivoted(scaled)
    return None if factors is None else _Unscaled(factors, rows, columns)


def _powers_of_two(scales: np.ndarray) -> np.ndarray:
    """Round scales to factors that cost no digit. Zero becomes one."""
    return np.ldexp(1.0, np.frexp(scales)[1])


class _Unscaled:
    """The factors of a matrix A in SuperLU's form, given those of `diag(rows) A diag(columns)`."""

    def __init__(self, factors: Any, rows: np.ndarray, columns: np.ndarray) -> None:
        self._factors, self._rows, self._columns = factors, rows, columns
        self.perm_r, self.perm_c = factors.perm_r, factors.perm_c

    def solve(self, f: np.ndarray) -> np.ndarray:
        """Solve for the columns of `f`, (n, k)."""
        return self._columns[:, None] * self._factors.solve(self._rows[:, None] * f)

    @property
    def L(self) -> scipy.sparse.csc_array:
        rows = self._rows[np.argsort(self.perm_r)]
        return _between(1 / rows, self._factors.L, rows)

    @property
    def U(self) -> scipy.sparse.csc_array:
        rows, columns = self._rows[np.argsort(self.perm_r)], self._columns[np.argsort(self.perm_c)]
        return _between(1 / rows, self._factors.U, 1 / columns)


def _between(left: np.ndarray, matrix: Any, right: np.ndarray) -> scipy.sparse.csc_array:
    """Return `diag(left) @ matrix @ diag(right)` for a CSC matrix, with its pattern unchanged."""
    scaled = matrix.copy()
    scaled.data *= left[matrix.indices] * np.repeat(right, np.diff(matrix.indptr))
    return scaled


def _pivoted(matrix: scipy.sparse.csr_array) -> Any:
    """Run SuperLU. An exactly singular matrix is factorised with a tiny shift of its diagonal."""
    from scipy.sparse.linalg import splu

    columns, options = matrix.tocsc(), {}
    if same_pattern(matrix, columns) and matrix.diagonal().all():
        options = _SYMMETRIC_PATTERN
    with suppress(RuntimeError):  # which says that it is exactly singular
        return splu(columns, **options)
    nudge = 1e-10 * (abs(matrix).max() or 1) * scipy.sparse.eye_array(matrix.shape[0])
    with suppress(RuntimeError):
        return splu((columns + nudge).tocsc(), **options)
    return None


@dataclass(frozen=True)
class Direct(OnHost):
    """A solve with SuperLU's factors."""

    def check(self, matrix: Matrix) -> None:
        """Raise `OutOfMemory` unless SuperLU's factors of one matrix fit.

        The fill is counted exactly, unless even banded factors would leave room to spare.
        """
        if matrix.envelope_bytes > _SMALL and 4 * matrix.envelope_bytes > memory.available():
            what, size = "SuperLU's factors", 2 * (matrix.dtype.itemsize + 4)
            if matrix.grid is not None:  # Far too large a grid is not worth the time of counting.
                memory.require(size * fill(matrix).entries / 2, what)
            starts, columns, _ = matrix.select(slice(1)).compressed()
            memory.require(_HEADROOM * size * Host.analyse(starts, columns).entries, what)

    def invert(self, matrix: scipy.sparse.csr_array) -> Inverse:
        factors = superlu(matrix)
        return np.zeros_like if factors is None else factors.solve


@dataclass(frozen=True)
class LeastSquares(OnHost):
    """The minimum-norm least-squares solution: by dense SVD if small, and otherwise by LSMR."""

    def invert(self, matrix: scipy.sparse.csr_array) -> Inverse:
        from scipy.sparse.linalg import lsmr

        if matrix.shape[0] <= _LARGEST_DENSE:
            return lambda columns: np.linalg.lstsq(matrix.toarray(), columns)[0]
        return lambda columns: np.column_stack(
            [
                lsmr(matrix, f, atol=1e-13, btol=1e-13, conlim=0, maxiter=10_000)[0]
                for f in columns.T
            ]
        )

"""Factorisations: sparse LU, and least squares for a singular matrix."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from distmono.linalg.sparse import same_pattern
from distmono.solvers.correctors.on_host import Inverse, OnHost

_LARGEST_DENSE = 2000
# This ordering halves the fill, as long as pivots mostly stay on the diagonal.
_SYMMETRIC_PATTERN = {
    "permc_spec": "MMD_AT_PLUS_A",
    "diag_pivot_thresh": 1e-3,
    "options": {"SymmetricMode": True},
    "panel_size": 4,
    "relax": 4,
}


@dataclass(frozen=True)
class Direct(OnHost):
    """A solve with SuperLU's factors."""

    def invert(self, matrix: scipy.sparse.csr_array) -> Inverse:
        from scipy.sparse.linalg import splu

        columns, options = matrix.tocsc(), {}
        if same_pattern(matrix, columns) and matrix.diagonal().all():
            options = _SYMMETRIC_PATTERN
        with suppress(RuntimeError):  # which says that it is exactly singular
            return splu(columns, **options).solve
        nudge = 1e-10 * (abs(matrix).max() or 1) * scipy.sparse.eye_array(matrix.shape[0])
        with suppress(RuntimeError):
            return splu((columns + nudge).tocsc(), **options).solve
        return np.zeros_like


@dataclass(frozen=True)
class LeastSquares(OnHost):
    """The least-squares solution of least norm."""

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

"""Algebraic multigrid, by pyamg."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from distmono.solvers.correctors.on_host import Inverse, OnHost


@dataclass(frozen=True)
class AlgebraicMultigrid(OnHost):
    """One V-cycle, which finds its coarse levels in the matrix and so follows any coefficient."""

    def invert(self, matrix: scipy.sparse.csr_array) -> Inverse:
        import pyamg

        if not matrix.diagonal().all():
            return np.zeros_like  # Its smoothers divide by the diagonal.
        if (matrix.diagonal().real < 0).all():
            negated = self.invert(-matrix)
            return lambda columns: -negated(columns)
        matrix = matrix.copy()
        matrix.eliminate_zeros()
        off_diagonal = matrix - scipy.sparse.diags_array(matrix.diagonal())
        options = {"max_coarse": 200, "coarse_solver": "splu"}
        try:
            with np.errstate(all="ignore"):
                if matrix.dtype.kind == "f" and off_diagonal.max() <= 0:
                    # The second pass is what keeps steps few at high contrast.
                    levels = pyamg.ruge_stuben_solver(
                        matrix, CF=("RS", {"second_pass": True}), **options
                    )
                else:
                    # Local weights need no spectral radius, whose estimate is random.
                    smooth = ("jacobi", {"weighting": "local"})
                    levels = pyamg.smoothed_aggregation_solver(matrix, smooth=smooth, **options)
                cycle = levels.aspreconditioner()
                cycle @ np.ones(matrix.shape[0], matrix.dtype)  # factorises the coarsest level
        except (ArithmeticError, RuntimeError, ValueError):  # a singular or non-finite level
            return np.zeros_like

        def inverse(columns: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                return np.column_stack([cycle @ np.ascontiguousarray(f) for f in columns.T])

        return inverse

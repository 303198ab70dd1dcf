"""Algebraic multigrid: pyamg's methods, and pairwise aggregation."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch

from distmono.backends import Host, for_device
from distmono.core.devices import CPU
from distmono.core.errors import InputError
from distmono.linalg import Matrix, Sparse
from distmono.linalg.matrix import ROUND_OFF
from distmono.solvers.correctors.on_host import Inverse, OnHost


@dataclass(frozen=True)
class AlgebraicMultigrid(OnHost):
    """One V-cycle of pyamg's algebraic multigrid: Ruge-Stuben, or else smoothed aggregation.

    It finds its coarse levels in the matrix, and so follows any coefficient.
    """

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


@dataclass(frozen=True)
class Aggregates(OnHost):
    """One K-cycle of aggregation multigrid, as a preconditioner for flexible CG.

    The matrix or its negative must be a symmetric, diagonally dominant M-matrix: a network of
    conductances.

    Args:
        strict: Whether any other matrix is refused. Otherwise it gets corrections of zero, which
            leaves it to the next method.
    """

    strict: bool = True

    def invert(self, matrix: scipy.sparse.csr_array) -> Inverse:
        if not is_network(Sparse([matrix], CPU, for_device(CPU))):
            if not self.strict:
                return np.zeros_like
            raise InputError("aggregation needs a symmetric, diagonally dominant M-matrix; use amg")
        sign = np.sign(matrix[0, 0])
        try:
            cycle = Host.aggregate(matrix if sign > 0 else -matrix)
        except (ArithmeticError, RuntimeError):  # no aggregates, or a singular level
            return np.zeros_like
        return lambda columns: np.stack([cycle(sign * f) for f in columns.T]).T


def is_network(matrix: Matrix) -> bool:
    """Whether one matrix, or its negative, is a symmetric, diagonally dominant M-matrix."""
    if matrix.grid or matrix.dtype.is_complex or not matrix.symmetric:
        return matrix.definite and matrix.grid is not None
    diagonal = matrix.diagonal()
    sums = matrix.apply(torch.ones_like(diagonal)) * diagonal.sum().sign()
    noise = 10 * ROUND_OFF * matrix.magnitudes
    dominant = sums > -noise
    # An entry off the diagonal cancels in this sum only if its sign is not the diagonal's.
    opposed = sums + matrix.magnitudes <= 2 * diagonal.abs() + noise
    empty = matrix.magnitudes == 0
    return bool(((dominant & opposed) | empty).all())

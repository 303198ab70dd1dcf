"""Algebraic multigrid: pyamg's methods, and pairwise aggregation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.backends import FusedSolve, Goal, Host, Iterates, for_device
from distmono.core.arrays import as_numpy
from distmono.core.devices import CPU
from distmono.core.errors import InputError
from distmono.linalg import Matrix, Sparse, Stencil
from distmono.linalg.matrix import ROUND_OFF
from distmono.solvers.correctors.on_host import Inverse, OnHost, by_columns, once_each, regular
from distmono.solvers.method import Fused, Method
from distmono.solvers.state import Correct
from distmono.solvers.system import System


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
class Aggregates:
    """One K-cycle of aggregation multigrid, as a preconditioner for flexible CG.

    The matrix or its negative must be a symmetric, diagonally dominant M-matrix: a network of
    conductances.

    Args:
        strict: Whether any other matrix is refused. Otherwise it gets corrections of zero, which
            leaves it to the next method.
    """

    strict: bool = True

    def method(self) -> Method:
        return Fused([self], max_steps=500, name="aggregation", kernel=self._kernel)

    def prepare(self, system: System) -> Correct:
        hierarchy = self._hierarchies(system.matrix)

        def inverse(sample: int, columns: np.ndarray) -> np.ndarray:
            cycle, sign = hierarchy(sample)
            if cycle is None:
                return np.zeros_like(columns)
            return np.stack([cycle(sign * f) for f in columns.T]).T

        return by_columns(system.matrix, lambda sample: partial(inverse, sample))

    def _kernel(self, system: System) -> FusedSolve | None:
        if system.dtype.is_complex:
            return None
        hierarchy, samples = self._hierarchies(system.matrix), system.matrix.samples

        def solve(_: Matrix, f: Tensor, goal: Goal) -> Iterates:
            loads, sizes, limits = map(as_numpy, (f.flatten(1), goal.sizes, goal.max_steps))
            u, steps, given_up = np.zeros(loads.shape), np.zeros_like(limits), np.ones(len(f), bool)
            for row in np.flatnonzero(np.isfinite(sizes[:, 0])).tolist():
                cycle, sign = hierarchy(row % samples)
                if cycle is not None:
                    load = loads[row] if sign > 0 else -loads[row]
                    u[row], steps[row], given_up[row] = cycle.conjugate_gradients(
                        load, sizes[row], max(0, int(limits[row])), float(goal.patience)
                    )
            found = u.reshape(f.shape), steps, given_up
            return Iterates._make(torch.from_numpy(one).to(f.device) for one in found)

        return solve

    def _hierarchies(self, matrix: Matrix) -> Callable[[int], tuple[Any, int]]:
        """Return a function from a sample to its hierarchy, or None, and its matrix's sign."""

        def build(sample: int) -> tuple[Any, int]:
            one: Any = matrix.select(slice(sample, sample + 1))
            if not is_network(one):
                if not self.strict:
                    return None, 1
                raise InputError(
                    "aggregation needs a symmetric, diagonally dominant M-matrix; use amg"
                )
            if isinstance(one, Stencil):
                network, sign = one.to(CPU, for_device(CPU)) if one.device != CPU else one, 1
            else:
                entries = regular(one, 0)
                sign = 1 if entries.diagonal().sum() > 0 else -1
                network = entries if sign > 0 else -entries
            try:
                return Host.aggregate(network), sign
            except (ArithmeticError, RuntimeError):  # no aggregates, or a singular level
                return None, sign

        return once_each(build, matrix.samples)


def is_network(matrix: Matrix) -> bool:
    """Whether one matrix, or its negative, is a symmetric, diagonally dominant M-matrix."""
    if matrix.grid or matrix.dtype.is_complex or not matrix.symmetric:
        return matrix.definite and matrix.grid is not None
    if not isinstance(matrix, Sparse):
        matrix = Sparse([matrix.to_scipy()], CPU, for_device(CPU))
    diagonal, magnitudes, sums = matrix.survey(0)[:3]
    sums, noise = sums * np.sign(diagonal.sum()), 10 * ROUND_OFF * magnitudes
    # An entry off the diagonal cancels in this sum only if its sign is not the diagonal's.
    opposed = sums + magnitudes <= 2 * abs(diagonal) + noise
    return bool((opposed & (sums >= -noise)).all())

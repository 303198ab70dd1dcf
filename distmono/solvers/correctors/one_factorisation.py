"""The LU factors of one matrix, as a preconditioner for many nearby matrices."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.backends import FusedSolve, Host
from distmono.core import devices
from distmono.core.arrays import as_numpy
from distmono.linalg import Affine, Matrix, Rows
from distmono.solvers.correctors.direct import Direct, superlu
from distmono.solvers.correctors.on_host import regular
from distmono.solvers.correctors.shared_factors import LANES
from distmono.solvers.method import Fused, Method
from distmono.solvers.state import Correct, by_parts
from distmono.solvers.system import System


class OneFactorisation:
    """A corrector that solves with one fixed `matrix()`, which is factorised on first use.

    A GPU keeps a small matrix's dense inverse instead, which makes a correction one product.
    """

    together = LANES

    def __init__(self, matrix: Callable[[], Matrix]) -> None:
        self._matrix, self._lock = matrix, threading.Lock()
        self._kept: tuple[Any, torch.dtype] | None = None
        self._inverses: dict[torch.device, Tensor | None] = {}

    def method(self, name: str) -> Method:
        """Return a Krylov method preconditioned by these factors.

        It is conjugate gradients as one kernel for a symmetric family, and otherwise GMRES.
        """
        return Fused([self], update="gmres", max_steps=300, name=name, kernel=self._kernel)

    def prepare(self, system: System) -> Correct:
        if is_inverted(system.matrix) and (inverse := self._inverse(system.device)) is not None:

            def multiply(residual: Tensor, rows: Rows) -> Tensor:
                return (residual.flatten(1).to(inverse.dtype) @ inverse.T).view(residual.shape)

            return multiply if inverse.is_complex() else by_parts(multiply)
        triangles, dtype = self._factors()

        def correct(residual: Tensor, rows: Rows) -> Tensor:
            if triangles is None:
                return torch.zeros_like(residual)
            return triangles.solve(residual.flatten(1).to("cpu", dtype)).view(residual.shape)

        return correct if dtype.is_complex else by_parts(correct)

    def _kernel(self, system: System) -> FusedSolve | None:
        if not system.f.is_cpu:
            return None
        matrix, (triangles, dtype) = system.matrix, self._factors()
        fits = triangles and dtype == matrix.dtype and is_fused(matrix)
        return triangles.conjugate_gradients if fits else None

    def _inverse(self, device: torch.device) -> Tensor | None:
        """Return the matrix's dense inverse on `device`, which is computed once.

        It is None if the matrix is singular, or would take over a sixteenth of the free memory.
        """
        with self._lock:
            if device not in self._inverses:
                matrix, found = self._matrix(), None
                if 16 * matrix.size**2 * matrix.dtype.itemsize <= devices.free_bytes(device):
                    entries = regular(matrix, 0).tocoo()
                    rows, columns, values = (
                        torch.from_numpy(part).to(device)
                        for part in (*entries.coords, entries.data)
                    )
                    dense = values.new_zeros(entries.shape)
                    dense[rows, columns] = values
                    inverse = torch.linalg.inv_ex(dense).inverse
                    found = inverse if inverse.isfinite().all() else None
                self._inverses[device] = found
            return self._inverses[device]

    def _factors(self) -> tuple[Any, torch.dtype]:
        """Return the triangular factors, or None if there are none, and their type."""
        with self._lock:
            if self._kept is None:
                matrix = self._matrix()
                Direct().check(matrix)
                factors = superlu(regular(matrix, 0))
                triangles = None if factors is None else Host.triangles(factors, matrix.symmetric)
                self._kept = triangles, matrix.dtype
            return self._kept


def is_inverted(matrix: Matrix) -> bool:
    """Whether `OneFactorisation` prefers a dense inverse: for a small matrix on a GPU."""
    return matrix.device.type == "cuda" and matrix.size <= devices.MOST_TO_INVERT


def is_fused(matrix: Matrix) -> bool:
    """Whether the matrices suit the kernel that runs preconditioned CG in one call."""
    return isinstance(matrix, Affine) and matrix.symmetric and not matrix.singular


def middle(weights: Tensor) -> Tensor:
    """Average `weights`, (samples, terms), over the samples, giving (1, terms).

    The mean is geometric for a term whose weights are all positive, and otherwise arithmetic.
    """
    rows = as_numpy(weights)
    positive = ((rows.real > 0) & (rows.imag == 0)).all(0)
    geometric = np.exp(np.log(np.where(positive, rows.real, 1)).mean(0))
    return torch.from_numpy(np.where(positive, geometric, rows.mean(0)))[None].to(weights.device)


def digits_a_step(weights: Tensor) -> float:
    """Estimate the digits that a CG step gains when preconditioned by the `middle` matrix.

    This is CG's convergence bound at the median sample's condition number, which is estimated from
    `weights`, (samples, terms). It holds for positive weights of semidefinite terms, and is
    otherwise only a rough guide.
    """
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(abs(as_numpy(weights) / as_numpy(middle(weights))), nan=1)
        root = np.sqrt(np.median(np.fmin(ratios.max(1) / ratios.min(1), 1e4)).clip(1.01))
    return math.log10((root + 1) / (root - 1))

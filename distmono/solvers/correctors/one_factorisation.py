"""The factors of one matrix, as the corrector of many that lie near it."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.backends import FusedSolve, Host
from distmono.core.arrays import as_numpy
from distmono.linalg import Affine, Matrix, Rows
from distmono.solvers.correctors.direct import Direct, superlu
from distmono.solvers.correctors.on_host import regular
from distmono.solvers.correctors.shared_factors import LANES
from distmono.solvers.method import Fused, Method
from distmono.solvers.state import Correct, by_parts
from distmono.solvers.system import System


class OneFactorisation:
    """Factorises `matrix()` when it is first needed, and keeps the factors."""

    together = LANES

    def __init__(self, matrix: Callable[[], Matrix]) -> None:
        self._matrix, self._lock, self._kept = matrix, threading.Lock(), list[Any]()

    def method(self, name: str) -> Method:
        """Conjugate gradients as one kernel for a symmetric family, and otherwise GMRES."""
        return Fused([self], update="gmres", max_steps=300, name=name, kernel=self._kernel)

    def prepare(self, system: System) -> Correct:
        triangles, dtype = self._factors()

        def correct(residual: Tensor, rows: Rows) -> Tensor:
            if triangles is None:
                return torch.zeros_like(residual)
            return triangles.solve(residual.flatten(1).to("cpu", dtype)).view(residual.shape)

        return correct if dtype.is_complex else by_parts(correct)

    def _kernel(self, system: System) -> FusedSolve | None:
        matrix, (triangles, dtype) = system.matrix, self._factors()
        fits = triangles and system.f.is_cpu and dtype == matrix.dtype and is_fused(matrix)
        return triangles.conjugate_gradients if fits else None

    def _factors(self) -> tuple[Any, torch.dtype]:
        with self._lock:
            if not self._kept:
                Direct().check(matrix := self._matrix())
                factors = superlu(regular(matrix, 0))
                self._kept += [factors and Host.triangles(factors), matrix.dtype]
            return self._kept[0], self._kept[1]


def is_fused(matrix: Matrix) -> bool:
    return isinstance(matrix, Affine) and matrix.symmetric and not matrix.singular


def middle(weights: Tensor) -> Tensor:
    """The mean of (samples, terms), as one row. It is geometric for a positive weight."""
    rows = as_numpy(weights)
    positive = ((rows.real > 0) & (rows.imag == 0)).all(0)
    geometric = np.exp(np.log(np.where(positive, rows.real, 1)).mean(0))
    return torch.from_numpy(np.where(positive, geometric, rows.mean(0)))[None].to(weights.device)


def digits_a_step(weights: Tensor) -> float:
    """What conjugate gradients gain around the `middle` of a batch's weights, by their bound.

    The bound holds for positive weights of semidefinite terms. For others it is only a first idea.
    """
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(abs(as_numpy(weights) / as_numpy(middle(weights))), nan=1)
        root = np.sqrt(np.median(ratios.max(1) / ratios.min(1)).clip(1.01, 1e4))
    return math.log10((root + 1) / (root - 1))

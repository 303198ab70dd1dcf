"""The classical relaxations, as correctors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from distmono.core.arrays import ratio
from distmono.core.errors import InputError
from distmono.linalg import take
from distmono.linalg.triangle import LowerTriangle
from distmono.solvers.state import Correct
from distmono.solvers.system import System


@dataclass(frozen=True)
class Jacobi:
    """Weighted Jacobi, whose correction is `weight * r / diagonal`.

    With a weight of 1 it does not converge on an even periodic grid.
    """

    weight: float = 1.0

    def __post_init__(self) -> None:
        _check_weight(self.weight, "Jacobi")

    def prepare(self, system: System) -> Correct:
        scale = self.weight * _inverse_diagonal(system, "Jacobi")
        return lambda residual, rows: take(scale, rows) * residual


@dataclass(frozen=True)
class GaussSeidel:
    """One forward sweep over the unknowns in C order, on every device."""

    def prepare(self, system: System) -> Correct:
        return _sweep(system, _inverse_diagonal(system, "Gauss-Seidel"))


@dataclass(frozen=True)
class SOR:
    """Successive over-relaxation: a Gauss-Seidel sweep that takes `weight` times each change."""

    weight: float = 1.5

    def __post_init__(self) -> None:
        _check_weight(self.weight, "SOR")

    def prepare(self, system: System) -> Correct:
        return _sweep(system, self.weight * _inverse_diagonal(system, "SOR"))


def _sweep(system: System, inverse_diagonal: Tensor) -> Correct:
    return system.backend.forward_substitution(LowerTriangle.of(system.matrix, inverse_diagonal))


def _check_weight(weight: float, name: str) -> None:
    if not 0 < weight < 2:
        raise InputError(f"{name} converges only with a weight between 0 and 2, not {weight}")


def _inverse_diagonal(system: System, name: str) -> Tensor:
    diagonal = system.matrix.diagonal()
    if (missing := (diagonal == 0) & (system.matrix.magnitudes != 0)).any():
        sample, row = missing.flatten(1).nonzero()[0].tolist()
        raise InputError(
            f"{name} divides by the diagonal, which is zero in row {row} of matrix {sample}; "
            "reorder the rows or use another corrector"
        )
    return ratio(torch.ones_like(diagonal), diagonal)  # An empty row is left alone.

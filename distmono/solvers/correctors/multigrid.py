"""Geometric multigrid, as a corrector and as the method that `solve` reaches for first."""

import math
from dataclasses import dataclass

import numpy as np

from distmono.backends import FusedSolve
from distmono.core.arrays import as_numpy
from distmono.core.errors import InputError
from distmono.linalg import Matrix, Stencil
from distmono.solvers.method import Fused
from distmono.solvers.state import Correct, by_parts, stencil_for
from distmono.solvers.system import System

_VISITS = {"V": 1, "W": 2}
_SAMPLES, _LINES = 4, 24  # by which the media of a batch are judged
_ROUGHEST = 100.0


@dataclass(frozen=True)
class Multigrid:
    """One V- or W-cycle, for a definite problem on a grid."""

    cycle: str = "V"
    needs = ("grid", "definite")

    def __post_init__(self) -> None:
        if self.cycle not in _VISITS:
            raise InputError(f'a cycle is "V" or "W", not {self.cycle!r}')

    def prepare(self, system: System) -> Correct:
        matrix = stencil_for(self, system)
        return by_parts(system.backend.multigrid_cycle(matrix, _VISITS[self.cycle]))


def roughness(matrix: Matrix) -> float:
    """Measure how much the islands of a medium will slow multigrid down.

    It is the mean of `sqrt(contrast) - 1` between successive conducting faces, on a few lines. The
    smoothest axis counts, since the interpolation follows layers exactly. So does the smoothest of
    a few samples: the router corrects too good an opinion of a method, but never tries a bad one.
    """
    if not isinstance(matrix, Stencil) or len(matrix.shape) == 1 or matrix.device.type != "cpu":
        return 0.0
    means = []
    for axis, face in enumerate(matrix.faces, 1):
        lines = np.moveaxis(as_numpy(face)[:: math.ceil(len(face) / _SAMPLES)], axis, -1)
        across = lines.shape[1:-1]
        step = max(1, math.floor((math.prod(across) / _LINES) ** (1 / len(across))))
        roots = np.sqrt(lines[:, *[slice(None, None, step)] * len(across), 1:-1])
        before, after = roots[..., :-1], roots[..., 1:]
        least = np.minimum(before, after)
        jumps = np.divide(abs(after - before), least, np.zeros_like(least), where=least > 0)
        means.append(jumps.reshape(len(jumps), -1).sum(1).min() / max(1, jumps[0].size))
    return min(float(min(means)), _ROUGHEST)


def _kernel(system: System) -> FusedSolve | None:
    return system.backend.multigrid_cg(stencil_for(Multigrid(), system))


MULTIGRID = Fused([Multigrid()], update="cg", max_steps=500, name="multigrid", kernel=_kernel)

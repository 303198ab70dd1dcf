"""Geometric multigrid, as a corrector and as the method that `solve` reaches for first."""

from dataclasses import dataclass

from distmono.backends import FusedSolve
from distmono.core.errors import InputError
from distmono.solvers.method import Fused
from distmono.solvers.state import Correct, by_parts, stencil_for
from distmono.solvers.system import System

_VISITS = {"V": 1, "W": 2}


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


def _kernel(system: System) -> FusedSolve | None:
    return system.backend.multigrid_cg(stencil_for(Multigrid(), system))


MULTIGRID = Fused([Multigrid()], update="cg", max_steps=500, name="multigrid", kernel=_kernel)

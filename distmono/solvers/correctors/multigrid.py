"""Geometric multigrid, as a corrector and as the method that `solve` reaches for first."""

from dataclasses import dataclass
from functools import cache

from torch import Tensor

from distmono.core.errors import InputError
from distmono.solvers.method import Method, Run, Task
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


class MultigridCG(Method):
    """Conjugate gradients around a V-cycle, as one kernel if the backend has it."""

    def __init__(self, system: System, max_steps: int) -> None:
        super().__init__([Multigrid()], update="cg", max_steps=max_steps, name="multigrid")
        self._fused = system.backend.multigrid_cg(stencil_for(Multigrid(), system))

    def prepare(self, system: System) -> Run:
        matrix = stencil_for(Multigrid(), system)
        stepwise = cache(lambda: Method.prepare(self, system))

        def run(task: Task) -> tuple[Tensor, Tensor]:
            f = task.system.f
            if task.trace is not None or f.is_complex() or self._fused is None:
                return stepwise()(task)
            residual = f if task.u is None else task.system.residual(task.u)
            change, steps = self._fused(matrix, residual, task.goal, task.max_steps)
            return (change if task.u is None else change.add_(task.u)), steps

        return run

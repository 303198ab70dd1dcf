"""Geometric multigrid, as a corrector and as the method that `solve` reaches for first."""

from dataclasses import dataclass
from functools import cache

from torch import Tensor

from distmono.backends.numba.compiler import runs_compiled
from distmono.backends.numba.multigrid import CompiledCG, CompiledHierarchy
from distmono.backends.torch.multigrid import TorchHierarchy
from distmono.core.errors import InputError
from distmono.linalg import Stencil
from distmono.solvers.method import Method, Run, Task
from distmono.solvers.state import Correct, by_parts
from distmono.solvers.system import System

_VISITS = {"V": 1, "W": 2}


@dataclass(frozen=True)
class Multigrid:
    """One V- or W-cycle, for a definite problem on a grid."""

    cycle: str = "V"

    def __post_init__(self) -> None:
        if self.cycle not in _VISITS:
            raise InputError(f'a cycle is "V" or "W", not {self.cycle!r}')

    def prepare(self, system: System) -> Correct:
        matrix = _suitable(system)
        kind = CompiledHierarchy if runs_compiled(system.f) else TorchHierarchy
        return by_parts(kind(matrix, _VISITS[self.cycle]).cycle)


class MultigridCG(Method):
    """Conjugate gradients around a V-cycle, whose whole loop is one kernel where that can be."""

    def __init__(self, system: System, max_steps: int) -> None:
        super().__init__([Multigrid()], update="cg", max_steps=max_steps, name="multigrid")
        self._compiled = CompiledCG(_suitable(system))

    def prepare(self, system: System) -> Run:
        stepwise = cache(lambda: Method.prepare(self, system))

        def run(task: Task) -> tuple[Tensor, Tensor]:
            f = task.system.f
            if task.trace is not None or f.is_complex() or not runs_compiled(f):
                return stepwise()(task)
            residual = f if task.u is None else task.system.residual(task.u)
            change, steps = self._compiled.solve(
                _suitable(system), residual, task.goal, task.max_steps
            )
            return (change if task.u is None else change.add_(task.u)), steps

        return run


def _suitable(system: System) -> Stencil:
    if not isinstance(system.matrix, Stencil) or not system.matrix.definite:
        raise InputError(
            "multigrid needs a definite problem on a grid, such as darcy; "
            'for other systems use the method "amg" or "direct"'
        )
    return system.matrix

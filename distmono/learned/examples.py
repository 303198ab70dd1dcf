"""Systems with their solutions: the training and validation data of correctors and routers."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from distmono.core.arrays import norm
from distmono.core.errors import ConvergenceWarning, InputError
from distmono.solvers import Correct, State, System
from distmono.solvers.placement import placed
from distmono.solvers.solver import Solver

ROUND_OFF = 1e-11
"""A relative error below this is round-off, and is left out of training."""

_RTOL = 1e-8


@dataclass(frozen=True, eq=False)
class Examples:
    """`solution` holds the unknowns that solve `system`, shaped like its `f`."""

    system: System
    solution: Tensor

    @classmethod
    def of(cls, system: System) -> "Examples":
        """Solve the systems to round-off, by one round of iterative refinement."""
        solver, matrix = Solver(system), system.matrix
        u = torch.zeros_like(system.f)
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            for _ in range(2):
                u = matrix.project(u + solver.invert(matrix.project(system.residual(u)), _RTOL))
        missed = ~(norm(system.residual(u)) <= _RTOL * norm(system.f))
        if missed.any():
            raise InputError(
                f"{int(missed.sum())} of {len(system)} systems have no accurate solution to learn "
                "from; distmono.solve gives the reason for each"
            )
        return cls(system, u)

    def placed(self) -> "Examples":
        """On the device that has been chosen for this work, as a Ray task's GPU is."""
        system = placed(self.system)
        return Examples(system, self.solution.to(system.device))

    def __len__(self) -> int:
        return len(self.system)

    @property
    def update(self) -> str:
        """The router paper's plain step, unless the smoothers would diverge with it."""
        return "plain" if self.system.matrix.definite else "guarded"

    def start(self, ensemble: Sequence[Correct], u: Tensor | None = None) -> State:
        return State(self.system, ensemble, self.update, u)

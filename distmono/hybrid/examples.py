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
    """A batch of systems with their solutions. `solution` is shaped like `system.f`."""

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
        """The examples on the device chosen for this work, such as a Ray task's GPU."""
        system = placed(self.system)
        return Examples(system, self.solution.to(system.device))

    def __len__(self) -> int:
        return len(self.system)

    @property
    def update(self) -> str:
        """The name of the update rule for roll-outs.

        It is the router paper's plain step for a definite matrix. Otherwise the smoothers would
        diverge with that step, so it is the guarded one.
        """
        return "plain" if self.system.matrix.definite else "guarded"

    def start(self, ensemble: Sequence[Correct], u: Tensor | None = None) -> State:
        return State(self.system, ensemble, self.update, u)

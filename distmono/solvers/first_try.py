"""The usual small solve: one run of one method, and one check, with no further bookkeeping.

Whatever does not pass that check is left to `Attempts`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from distmono.backends import Goal, Iterates
from distmono.solvers.accuracy import Respond
from distmono.solvers.attempts import residual_sizes, usual_sizes
from distmono.solvers.method import Method, Run, Task
from distmono.solvers.solution import CONVERGED, Origin, Solution
from distmono.solvers.system import System

SMALL = 2**17
"""The most unknowns of a batch, beside whose arithmetic the bookkeeping of a solve counts."""


class FirstTry(NamedTuple):
    """What a `run` has `found`. `residual` is None unless every sample has converged."""

    method: Method
    run: Run
    found: Iterates
    residual: np.ndarray | None

    @classmethod
    def of(
        cls,
        system: System,
        method: Method,
        prepare: Callable[[], Run],
        rtol: float,
        patience: float,
    ) -> "FirstTry | None":
        """Give `method` the very task that `Attempts` would, if every sample is a usual one."""
        if rtol >= 1 or (sizes := usual_sizes(system)) is None:
            return None
        wanted, limits, run = rtol * sizes, np.array([method.max_steps] * len(sizes)), prepare()
        goal = Goal(torch.from_numpy(wanted), torch.from_numpy(limits), patience)
        found = run(Task(system, None, goal))
        left = residual_sizes(system, found.u)
        if left is None or not (left <= wanted).all():
            return cls(method, run, found, None)
        return cls(method, run, found, left[:, 0] / sizes[:, 0])

    def record(self) -> dict[str, Any]:
        assert self.residual is not None
        return {
            "status": np.array([CONVERGED] * len(self.residual)),
            "residual": torch.from_numpy(self.residual),
            "steps": self.found.steps,
            "method": np.array([self.method.name] * len(self.residual)),
        }

    def resumed(self) -> Run:
        """Return the run, with the result of its first task known already."""
        known = [self.found]
        return lambda task: known.pop() if known else self.run(task)


class KeptFactors(NamedTuple):
    """The direct method that a solver has chosen and set up for its one matrix."""

    method: Method
    run: Run

    def solve(self, own: System, f: Any, rtol: float, respond: Respond) -> Solution | None:
        """Solve for `f`, or return None unless it is one NumPy vector that the first try solves."""
        if type(f) is not np.ndarray or f.ndim != 1:
            return None
        system = own.with_data(f)
        if system.returns_tensors or not system.f.is_cpu:
            return None
        tried = FirstTry.of(system, self.method, lambda: self.run, rtol, np.inf)
        if tried is None or tried.residual is None:
            return None
        whole, steps, _ = tried.found
        status, method = np.array([CONVERGED]), np.array([self.method.name])
        u, origin = whole.numpy()[0].copy(), Origin(system, whole, respond)
        return Solution(u, status, tried.residual, steps.numpy(), method, _origin=origin)

"""An iterative method, and the loop that runs it to a tolerance."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from distmono.backends import FusedSolve, Goal, Iterates
from distmono.core.errors import InputError
from distmono.solvers.state import Correct, Corrector, Router, State, check_needs
from distmono.solvers.system import System
from distmono.solvers.updates import UPDATES
from distmono.work import stopping

DIVERGED = 1e6
"""The factor of growth in a residual norm at which an iteration counts as diverged."""

_STEPS_BETWEEN_CHECKS = 4  # on a GPU, where each check makes the host wait


class Task(NamedTuple):
    """A block of systems for a method to solve, with the initial guess and the stopping rule.

    Attributes:
        u: Where to start; None for zero.
        trace: Takes each step's residual norms and choices, with -1 for a sample at rest.
    """

    system: System
    u: Tensor | None
    goal: Goal
    trace: Callable[[Tensor, Tensor], None] | None = None


Run = Callable[[Task], Iterates]
"""A method after its set-up: a function from a `Task` to its `Iterates`."""


@dataclass(frozen=True)
class Method:
    """An ensemble of correctors, the router that chooses among them, and how steps are taken.

    Args:
        correctors: One corrector, or several.
        router: Needed for several.
        update: "cg" or "gmres" for flexible Krylov acceleration, "guarded" for a line search along
            each correction, or "plain" to add it as it is. "auto" is "cg" for a definite matrix
            and otherwise "gmres". Only "plain" lets a correction do harm.
        max_steps: When to give up.
        name: What `Solution.method` calls it.
    """

    correctors: Sequence[Corrector]
    router: Router | None = None
    update: str = "auto"
    max_steps: int = field(default=1000, kw_only=True)
    name: str = field(default="custom", kw_only=True)

    def __post_init__(self) -> None:
        given = self.correctors
        correctors = tuple(given) if isinstance(given, Sequence) else (given,)
        object.__setattr__(self, "correctors", correctors)
        if not correctors or not all(hasattr(one, "prepare") for one in correctors):
            raise InputError("a method needs correctors, each with a prepare(system) method")
        if len(correctors) > 1 and self.router is None:
            raise InputError(f"{len(correctors)} correctors need a router to choose among them")
        if self.update not in ("auto", *UPDATES):
            raise InputError(f"unknown update {self.update!r}; use auto, {', '.join(UPDATES)}")

    def prepare(self, system: System) -> Run:
        for corrector in self.correctors:
            check_needs(corrector, system.matrix)
        if self.update == "cg" and not system.matrix.sign:
            raise InputError('"cg" needs a matrix known to be definite; use "gmres"')
        return partial(self._iterate, [one.prepare(system) for one in self.correctors])

    def _iterate(self, ensemble: list[Correct], task: Task) -> Iterates:
        state = State(task.system, ensemble, self.update, task.u)
        goal, max_steps, patience = task.goal
        choose = (lambda _: 0) if self.router is None else self.router.start(task.system)
        interval = _STEPS_BETWEEN_CHECKS if task.system.backend.asynchronous else 1
        sizes = task.system.matrix.sizes(state.residual)
        ceiling, earlier = DIVERGED * sizes, sizes[:, 0]
        steps, given_up = torch.zeros_like(max_steps), torch.zeros_like(max_steps, dtype=torch.bool)
        while True:
            stopping.check()
            state.active = (sizes > goal).any(1) & (sizes <= ceiling).any(1) & (steps < max_steps)
            if patience < math.inf and state.steps.bit_count() == 1:
                excess = (sizes / goal).amax(1)
                given_up |= state.active & gives_up(state.steps, excess, earlier, patience)
                earlier = excess
            state.active &= ~given_up
            # Exact methods end within two steps, and must not be made to take more.
            if (state.steps <= 2 or state.steps % interval == 0) and not state.active.any():
                return Iterates(state.u, steps, given_up)
            state.step(choose(state))
            sizes = task.system.matrix.sizes(state.residual)
            steps += state.active
            if task.trace is not None and state.choice is not None:
                task.trace(sizes[:, 0], torch.where(state.active, state.choice, -1))


def gives_up(steps: int, excess: Tensor, earlier: Tensor, patience: float) -> Tensor:
    """Mark the samples that are predicted to need more than `patience` further steps.

    The prediction uses the convergence rate over the last half of the steps. `excess` is the
    residual norm divided by its goal, (samples,), and `earlier` is the same after half the steps. A
    Krylov method often stagnates and then speeds up, so half the patience is spent before any
    judgement.
    """
    left = steps / 2 * excess.log() / (earlier / excess).log()
    return ~((left >= 0) & (left <= patience)) & (steps >= max(4, patience / 2))


@dataclass(frozen=True)
class Fused(Method):
    """A method whose whole iteration runs as one kernel, the one that `kernel(system)` returns.

    It runs step by step if there is no such kernel, if a history is recorded, or if `f` and the
    matrix differ in dtype.
    """

    kernel: Callable[[System], FusedSolve | None] = field(kw_only=True)

    def prepare(self, system: System) -> Run:
        stepwise, fused = cache(lambda: Method.prepare(self, system)), self.kernel(system)

        def run(task: Task) -> Iterates:
            stopping.check()
            f, matrix = task.system.f, task.system.matrix
            if fused is None or task.trace is not None or f.dtype != matrix.dtype:
                return stepwise()(task)
            if task.u is None:
                return fused(matrix, f, task.goal)
            change = fused(matrix, task.system.residual(task.u), task.goal)
            return change._replace(u=change.u.add_(task.u))

        return run


def for_unfinished(method: Method, system: System) -> Run:
    """Defer a method's set-up to its first task, and do it only for the unfinished samples."""
    prepared: list[tuple[Tensor | None, Run]] = []

    def run(task: Task) -> Iterates:
        goal, max_steps, patience = task.goal
        if not prepared:
            unfinished = goal[:, 0].isfinite().nonzero()[:, 0]
            if len(unfinished) == len(system) or task.trace is not None:
                prepared.append((None, method.prepare(system)))
            else:
                prepared.append((unfinished, method.prepare(system.select(unfinished))))
        rows, inner = prepared[0]
        if rows is None:
            return inner(task)
        u = torch.zeros_like(task.system.f) if task.u is None else task.u.clone()
        steps, given_up = torch.zeros_like(max_steps), torch.zeros_like(max_steps, dtype=torch.bool)
        start = None if task.u is None else u[rows]
        part = Goal(goal[rows], max_steps[rows], patience)
        u[rows], steps[rows], given_up[rows] = inner(Task(task.system.select(rows), start, part))
        return Iterates(u, steps, given_up)

    return run

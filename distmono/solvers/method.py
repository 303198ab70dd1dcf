"""An iterative method, and the loop that runs it to a tolerance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from distmono.core.arrays import norm
from distmono.core.errors import InputError
from distmono.solvers.state import Correct, Corrector, Router, State, check_needs
from distmono.solvers.system import System
from distmono.solvers.updates import UPDATES

DIVERGED = 1e6
"""A residual that grows by this factor will not come back."""

_STEPS_BETWEEN_CHECKS = 4  # on a GPU, where each check makes the host wait


class Task(NamedTuple):
    """What a method is asked to do with a block of systems.

    Attributes:
        u: Where to start; None for zero.
        goal: For each sample, the norm of the residual at which to stop. Infinity leaves it alone.
        max_steps: For each sample.
        trace: Takes each step's residual norms and choices, with -1 for a sample at rest.
    """

    system: System
    u: Tensor | None
    goal: Tensor
    max_steps: Tensor
    trace: Callable[[Tensor, Tensor], None] | None = None


Run = Callable[[Task], tuple[Tensor, Tensor]]
"""A prepared method. It returns the iterates and the steps that each took."""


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
        if self.update == "cg" and not system.matrix.definite:
            raise InputError('"cg" needs a matrix known to be positive definite; use "gmres"')
        return partial(self._iterate, [one.prepare(system) for one in self.correctors])

    def _iterate(self, ensemble: list[Correct], task: Task) -> tuple[Tensor, Tensor]:
        state = State(task.system, ensemble, self.update, task.u)
        choose = (lambda _: 0) if self.router is None else self.router.start(task.system)
        interval = _STEPS_BETWEEN_CHECKS if task.system.backend.asynchronous else 1
        size = norm(state.residual)
        ceiling = DIVERGED * size
        steps = torch.zeros_like(task.max_steps)
        while True:
            state.active = (size > task.goal) & (size <= ceiling) & (steps < task.max_steps)
            if state.steps % interval == 0 and not state.active.any():
                return state.u, steps
            state.step(choose(state))
            size = norm(state.residual)
            steps += state.active
            if task.trace is not None and state.choice is not None:
                task.trace(size, torch.where(state.active, state.choice, -1))


def for_unfinished(method: Method, system: System) -> Run:
    """Prepare a method only for the samples that its first task leaves open, when it comes."""
    prepared: list[tuple[Tensor | None, Run]] = []

    def run(task: Task) -> tuple[Tensor, Tensor]:
        if not prepared:
            unfinished = task.goal.isfinite().nonzero()[:, 0]
            if len(unfinished) == len(system) or task.trace is not None:
                prepared.append((None, method.prepare(system)))
            else:
                prepared.append((unfinished, method.prepare(system.select(unfinished))))
        rows, inner = prepared[0]
        if rows is None:
            return inner(task)
        u = torch.zeros_like(task.system.f) if task.u is None else task.u.clone()
        steps, start = torch.zeros_like(task.max_steps), None if task.u is None else u[rows]
        part = Task(task.system.select(rows), start, task.goal[rows], task.max_steps[rows])
        u[rows], steps[rows] = inner(part)
        return u, steps

    return run

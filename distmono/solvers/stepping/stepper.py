"""SDIRK steps in which every stage is a `Solver`'s solve: for any device, method or gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import needs_gradient, per_sample, ratio
from distmono.solvers.rounding import EPSILON
from distmono.solvers.solution import CONVERGED, combined
from distmono.solvers.solver import Solver
from distmono.solvers.stepping.extremes import Extremes
from distmono.solvers.stepping.runs import Runs
from distmono.solvers.stepping.schedule import GAMMA, Stretch

NOISE = 30
"""How far a stage may be off at a point, as a multiple of its tolerance."""

_INSTANT = 1e-9  # of the shortest time scale of any row with mass


class Stepper:
    """Takes the steps of some `runs`, and keeps the combined record of their solves.

    Each stage solves for the change of `u`, so a large constant offset in `u` costs no accuracy.

    Args:
        extremes: Keeps the maximum principle. Without it, the steps are linear.
    """

    def __init__(self, runs: Runs, rtol: float, extremes: Extremes | None) -> None:
        self._runs, self._system, self._rtol = runs, runs.batch, rtol
        self._extremes = extremes if extremes and extremes.applies.any() else None
        self._slope = torch.zeros_like(runs.start)
        zeros = torch.zeros(len(runs), dtype=torch.float64, device=runs.u0.device)
        self.record: dict[str, Any] = {
            "residual": zeros,
            "steps": zeros.long(),
            "status": np.full(len(runs), CONVERGED),
            "method": np.full(len(runs), "none"),
        }

    def kept(self, view: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Take every step. Returns `view(u)` as (samples, kept steps, ...) for each stretch."""
        u, forcing, found = self._runs.start, self._runs.forcing, []
        for stretch in self._runs.schedule.stretches():
            self._set_up(stretch.rate, 2 * len(stretch.kept))
            frames = []
            for (first, second), is_kept in zip(
                forcing.stages[stretch.steps], stretch.kept, strict=True
            ):
                u = self._step(u, forcing.at(first), forcing.at(second), stretch)
                if is_kept:
                    frames.append(view(u))
            found.append(torch.stack(frames, 1))
        return found

    def consistent_start(self) -> Tensor:
        """The start, changed so that the rows without mass hold, and with the same `M u`.

        That is the limit of very short backward Euler steps. It takes two, since in the first a
        multiplier such as a pressure carries the impulse that enforces its constraint.
        """
        runs, u = self._runs, self._runs.start
        masses, sizes = runs.capacity.magnitudes, runs.system.matrix.magnitudes.detach()
        if not ((masses == 0) & (sizes > 0)).any():
            return u
        self._set_up((float(ratio(sizes, masses).max()) or 1) / _INSTANT, 2)
        f = runs.forcing.at(runs.forcing.start)
        for _ in range(2):
            u = u + self._solved(f - self._system.matrix.apply(u), torch.zeros_like(u))
        return u

    def _set_up(self, rate: float, solves: int) -> None:
        self._rate = rate
        matrix = self._runs.capacity.added_to(self._system.matrix, rate)
        self._stage = self._system.with_unknowns(self._system.f, matrix)
        self._solver = Solver(self._stage)
        self._solver.expected_solves = solves

    def _inertia(self, change: Tensor) -> Tensor:
        return self._rate * self._runs.capacity.apply(change)

    def _step(self, u: Tensor, f1: Tensor, f2: Tensor, stretch: Stretch) -> Tensor:
        image, length = self._system.matrix.apply(u), stretch.length
        first = self._change(f1 - image, GAMMA * length)
        change = self._change(f2 - image + (1 / GAMMA - 1) * self._inertia(first), length)
        new = u + change
        if self._extremes is None:
            return new
        bounds = self._extremes.bounds(u, f1, f2, length)
        excess = self._extremes.excess(new, *bounds)
        noise = NOISE * (self._rtol * _peak(change) + EPSILON * _peak(u))
        breaks = per_sample(_peak(excess) > noise, u)
        if breaks.any():
            by_euler = self._by_backward_euler(first * breaks, (f2 - f1) * breaks)
            new = torch.where(breaks, u + by_euler, new)
            excess = self._extremes.excess(new, *bounds)
        return new - excess  # What is left is the error of the solves, which has no gradient.

    def _by_backward_euler(self, first: Tensor, rise: Tensor) -> Tensor:
        """Return the change of `u` over a whole step by backward Euler, given the `first` stage.

        That stage is itself a backward Euler step of `GAMMA` times the length. More such steps
        need no new set-up, and the last is cut short, which averages two states within the bounds.
        They take the right-hand side of the step's end, which is greater by `rise`.
        """
        change = self._solved(self._inertia(first) + rise, first)
        total = first + change
        for share in (1, 1 / GAMMA - 3):
            change = self._solved(self._inertia(change), change)
            total = total + share * change
        return total

    def _change(self, f: Tensor, time: float) -> Tensor:
        change = self._solved(f, time * self._slope)
        self._slope = change.detach() / time
        return change

    def _solved(self, f: Tensor, guess: Tensor) -> Tensor:
        with torch.no_grad():
            change, new = self._solver.solve_unknowns(f, self._rtol, guess.detach())
        self.record = combined(self.record, new)
        if needs_gradient(f, *self._stage.matrix.parts):
            return self._solver.differentiable(self._stage.with_unknowns(f), change, self._rtol)
        return change


def _peak(values: Tensor) -> Tensor:
    return values.detach().abs().flatten(1).amax(1)

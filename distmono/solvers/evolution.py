"""Time stepping for `capacity du/dt + A u = f`."""

import math
import numbers
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import Array, as_double, as_numpy, needs_gradient, per_sample
from distmono.core.errors import ConvergenceWarning, InputError
from distmono.solvers.extremes import Extremes
from distmono.solvers.placement import placed
from distmono.solvers.rounding import EPSILON
from distmono.solvers.solution import CONVERGED, Origin, Solution, combined, complaint, solution_of
from distmono.solvers.solver import Solver, check_options
from distmono.solvers.system import System

MOST_STEPS = 10_000_000

_GAMMA = 1 - 1 / math.sqrt(2)
_NOISE = 30  # how far a stage may be off at a point, as a multiple of its tolerance
_WORKING_ARRAYS = 8


def evolve(
    system: System, u0: Array, times: Any, *, dt: float, capacity: Any = 1, rtol: float = 1e-8
) -> Solution:
    """Follow `capacity du/dt + A u = f` from `u0` at time zero, and return `u` at `times`.

    The method is Alexander's two-stage SDIRK, which is of second order and L-stable. Both stages
    solve with one matrix, whose set-up is kept, and each starts from the last one's result.

    No linear method of second order keeps the maximum principle at every step length. So if the
    matrix has one, a sample whose step would break it takes that step by backward Euler.

    Args:
        u0: Shaped like a solution, or a number. `capacity` is alike, and positive.
        times: Rising, from zero or later. `u` has their axis after that of the samples.
        dt: The longest step. The time up to each of `times` is cut into equal steps.
        rtol: For the change of `u` in each stage.

    A sample's `residual` is the worst of its stages, and its `steps` are summed over them.
    """
    if not isinstance(system, System):
        raise InputError("evolve takes a System: use System(matrix, f) or problem.system(...)")
    check_options(rtol)
    system = placed(system)
    lengths, counts = intervals(times, dt)
    mass = system.weighted(capacity, "capacity")
    if mass.is_complex() or ((mass <= 0) & (system.weighted(1.0, "capacity") != 0)).any():
        raise InputError("capacity must be real and positive")
    start = as_double(u0, "u0")
    if start.ndim:
        u = system.unknowns_of(start, "u0")
    else:
        u = start.to(mass.device).expand(1, *mass.shape[1:])
    system = system.broadcast({"u0": u0, "capacity": capacity}, u, mass)
    system.check_room(2 * len(counts) + _WORKING_ARRAYS, f"u at {len(counts):,} times")
    u = (u * (mass != 0)).to(system.f.dtype).expand_as(system.f)

    stepper, frames = _Stepper(system, mass, Extremes(system, mass, u), rtol), []
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for length, count in zip(lengths, counts, strict=True):
            if count:
                stepper.resize(length, int(counts[lengths == length].sum()))
            for _ in range(count):
                u = stepper.step(u)
            whole, unknowns = system.blank()
            unknowns.copy_(u)
            frames.append(system.completed(whole))
    record, whole = stepper.record, torch.stack(frames, 1)
    frames.clear()  # The caller's copy of u takes their place in memory.
    if (record["status"] != CONVERGED).any():
        warnings.warn(complaint(record["status"]), ConvergenceWarning, stacklevel=2)
    return solution_of(record, Origin(system, whole, None))


def intervals(times: Any, dt: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the step length and the number of steps in the interval before each of `times`."""
    if not (isinstance(dt, numbers.Real) and 0 < float(dt) < math.inf):
        raise InputError(f"dt must be a positive number, not {dt!r}")
    moments = np.atleast_1d(as_numpy(as_double(times, "times")))
    if moments.ndim > 1 or moments.dtype.kind == "c" or (np.diff(moments, prepend=0) < 0).any():
        raise InputError("times must be a list of numbers that rise from zero or later")
    spans = np.diff(moments, prepend=0)
    counts = np.ceil(spans / dt * (1 - 1e-9))
    if counts.sum() > MOST_STEPS:
        raise InputError(f"that takes {counts.sum():.3g} steps of dt; the limit is {MOST_STEPS:,}")
    # Lengths that differ by round-off are made equal, so that they share their set-up.
    return np.array([float(f"{h:.11g}") for h in spans / counts.clip(1)]), counts.astype(int)


class _Stepper:
    """Takes the SDIRK steps, and keeps the combined record of their solves.

    Each stage solves for the change of `u`, so a large constant offset in `u` costs no accuracy.
    """

    def __init__(self, system: System, mass: Tensor, extremes: Extremes, rtol: float) -> None:
        self._system, self._mass, self._extremes, self._rtol = system, mass, extremes, rtol
        self._length, self._slope = 0.0, torch.zeros_like(system.f)
        zeros = torch.zeros(len(system), dtype=torch.float64, device=mass.device)
        self.record: dict[str, Any] = {"residual": zeros, "steps": zeros.long()}
        self.record |= {
            "status": np.full(len(system), CONVERGED),
            "method": np.full(len(system), "none"),
        }

    def resize(self, length: float, steps: int) -> None:
        """Set the step to `length`, and set up a solver that expects `steps` such steps."""
        if length != self._length:
            self._length, self._inertia = length, self._mass / (_GAMMA * length)
            matrix = self._system.matrix.plus_diagonal(self._inertia)
            self._stage = self._system.with_unknowns(self._system.f, matrix)
            self._solver = Solver(self._stage)
            self._solver.expected_solves = 2 * steps

    def step(self, u: Tensor) -> Tensor:
        residual = self._system.residual(u)
        first = self._change(residual, _GAMMA * self._length)
        change = self._change(residual + (1 / _GAMMA - 1) * self._inertia * first, self._length)
        new = u + change
        if not self._extremes.apply_to_any:
            return new
        excess = self._extremes.excess(u, new, self._length)
        noise = _NOISE * (self._rtol * _peak(change) + EPSILON * _peak(u))
        breaks = per_sample(_peak(excess) > noise, u)
        if breaks.any():
            new = torch.where(breaks, u + self._by_backward_euler(first * breaks), new)
            excess = self._extremes.excess(u, new, self._length)
        return new - excess  # What is left is the error of the solves, which has no gradient.

    def _by_backward_euler(self, first: Tensor) -> Tensor:
        """Return the change of `u` over a whole step by backward Euler, given the `first` stage.

        That stage is itself a backward Euler step of `_GAMMA` times the length. More such steps
        need no new set-up, and the last is cut short, which averages two states within the bounds.
        """
        total = change = first
        for share in (1, 1, 1 / _GAMMA - 3):
            change = self._solved(self._inertia * change, change)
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

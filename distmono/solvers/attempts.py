"""Runs a chain of methods on one block of systems, and recomputes each residual itself."""

import math

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy, norm, per_sample, ratio
from distmono.solvers.method import DIVERGED, Method, Run, Task
from distmono.solvers.solution import CONVERGED
from distmono.solvers.system import System

_EPSILON = torch.finfo(torch.float64).eps
_RESTARTS = 4
_MOST_GROWTH = 1e-2 / _EPSILON  # of u over f, in rows of unit size; beyond it no digit is left


class Attempts:
    """The best iterates so far for a block, and their record.

    Args:
        alone: Whether one method was asked for. Its iterate then stands unless it diverged;
            otherwise an iterate is kept only if it is better than the last.
        guesser: The name that `guess` goes by among the methods, if it has one.
    """

    def __init__(
        self,
        system: System,
        rtol: float,
        max_steps: int | None,
        history: bool,
        alone: bool,
        guess: Tensor | None,
        guesser: str | None,
    ) -> None:
        self._rtol, self._max_steps, self._alone = rtol, max_steps, alone
        f = system.f.contiguous()
        self._size = norm(f)
        self._scale = _rescaling(f, self._size)
        if self._scale is not None:
            f, guess = f * self._scale, None if guess is None else guess * self._scale
            self._size = norm(f)
        self._asked = self._system = system.with_unknowns(f)
        self._goal = rtol * self._size
        self._inconsistent = torch.zeros_like(self._size, dtype=torch.bool)
        self._error = self._size
        if system.matrix.has_constant_nullspace is not None:
            self._leave_out_the_mean()
        self._methods: list[list[str]] = [[] for _ in range(len(f))]
        self._u: Tensor | None = None
        if guess is not None:
            self._start_from(system.centred(guess), guesser)
        self.steps = torch.zeros_like(self._size, dtype=torch.long)
        self._open = self._error > self._goal
        self._failure = np.full(len(f), "stalled", object)
        self._correctors = 0
        self._trace = [(self._error, torch.zeros_like(self.steps))] if history else None

    @property
    def finished(self) -> bool:
        return not self._open.any()

    def attempt(self, method: Method, run: Run, afresh: bool = False) -> None:
        """Run a method on the unfinished systems, from their iterates or `afresh` from zero.

        A method's own running residual can drift from the true one, so it is restarted for as
        long as that helps.
        """
        limit = self.steps + method.max_steps
        if self._max_steps is not None:
            limit = limit.clamp(self._max_steps if self._alone else 0, self._max_steps)
        going = self._open
        for sample in going.nonzero()[:, 0].tolist():
            self._methods[sample].append(method.name)
        for _ in range(_RESTARTS):
            goal = torch.where(going, self._goal, math.inf)
            trace = None if self._trace is None else self._record
            start, before = None if afresh else self._u, self._error
            u, steps = run(Task(self._system, start, goal, limit - self.steps, trace))
            self.steps += steps
            self._consider(self._system.centred(u), going)
            going = going & self._open & (self._error < before / 2) & (self.steps < limit)
            if not going.any():
                break
        self._correctors += len(method.correctors)
        if self._alone or self._max_steps is not None:
            spent = self._open & (self.steps >= (self._max_steps or limit))
            self._close(spent, "max-steps")

    def result(self) -> tuple[Tensor, Tensor, np.ndarray, list[str]]:
        """The solutions, their relative residuals, their statuses and the methods used."""
        u, error, scale = self._iterates(), self._error, self._scale
        if scale is not None:
            u = torch.where(per_sample(self._size.isfinite(), u), u / scale, math.nan)
            error = norm(self._asked.residual(u * scale))  # Scaling back may have lost digits.
            self._close(~error.isfinite() | (error > 2 * self._error + self._goal), "overflow")
        elif self._asked is not self._system:
            error = norm(self._asked.residual(u))
        residual = torch.where(error == 0, 0, error / self._size)
        self._close(self._inconsistent, "inconsistent")
        if (matrix := self._asked.matrix).grid is None and not self.finished:
            # A residual that the adjoint takes to zero has no part in the matrix's range.
            slope = matrix.adjoint().apply(self._asked.residual(self._iterates()))
            flat = norm(ratio(slope, matrix.magnitudes().amax(1, keepdim=True))) <= 1e-9 * error
            self._close(self._open & flat, "inconsistent")
        status = np.where(as_numpy(residual <= self._rtol), CONVERGED, self._failure)
        methods = ["+".join(names) or "none" for names in self._methods]
        return u, residual, status, methods

    def history(self) -> list[tuple[Tensor, Tensor]]:
        """Each sample's relative residuals and choices."""
        errors, choices = (torch.stack(part, 1) for part in zip(*self._trace or (), strict=True))
        relative = ratio(errors, self._size[:, None])
        return [(r[c >= 0], c[c >= 0][1:]) for r, c in zip(relative, choices, strict=True)]

    def _leave_out_the_mean(self) -> None:
        """No `u` can touch the part of `f` in the null space, so methods never see it."""
        f = self._system.matrix.project(self._asked.f)
        lost = ratio(norm(self._asked.f - f), self._goal)
        self._inconsistent = lost >= 1
        self._goal = self._goal * torch.where(self._inconsistent, 1, (1 - lost**2).sqrt())
        self._system, self._error = self._asked.with_unknowns(f), norm(f)

    def _start_from(self, guess: Tensor, guesser: str | None) -> None:
        error = norm(self._system.residual(guess))
        # Digits lost to a wild guess would have to be won back; zero is the better start.
        sane = error <= DIVERGED * self._size
        self._u = guess if sane.all() else torch.where(per_sample(sane, guess), guess, 0)
        for sample in (sane & (error != self._error)).nonzero()[:, 0].tolist():
            self._methods[sample] += [guesser] if guesser else []
        self._error = torch.where(sane, error, self._error)

    def _consider(self, u: Tensor, tried: Tensor) -> None:
        residual = self._system.residual(u)
        error = norm(residual)
        met = error <= self._goal
        if not met.all():
            magnitudes, old = self._system.matrix.magnitudes(), self._iterates()
            # A singular matrix can give an enormous u, whose residual is nothing but round-off.
            noise, old_noise = (_EPSILON * norm(magnitudes * x) for x in (u, old))
            allowed = (self._error + old_noise) * (DIVERGED / 2 if self._alone else 1)
            # Row by row, u may be as good as the arithmetic allows, whatever its residual's norm.
            left, load = (
                norm(x / magnitudes.clamp_min(1e-300)) for x in (residual, self._system.f)
            )
            exact = (left <= 2 * _EPSILON * norm(u)) & (norm(u) < _MOST_GROWTH * load)
            exact &= error.isfinite()
            kept = tried & (met | exact | (error + noise <= allowed))
            if self._alone:
                self._close(tried & ~kept, "diverged")
            self._close(tried & exact & (error > self._error / 2), "round-off")
            u, error = (
                torch.where(per_sample(kept, u), u, old),
                torch.where(kept, error, self._error),
            )
        self._u, self._error = u, error
        self._open = self._open & (error > self._goal)

    def _iterates(self) -> Tensor:
        return torch.zeros_like(self._system.f) if self._u is None else self._u

    def _close(self, samples: Tensor, reason: str) -> None:
        self._failure[as_numpy(samples)] = reason
        self._open = self._open & ~samples

    def _record(self, error: Tensor, choice: Tensor) -> None:
        assert self._trace is not None
        self._trace.append((error, torch.where(choice < 0, choice, choice + self._correctors)))


def _rescaling(f: Tensor, size: Tensor) -> Tensor | None:
    """Powers of two that keep the squares of `f` in range, if it needs them."""
    if ((size > 1e-100) & (size < 1e100)).all():
        return None
    exponent = torch.frexp(f.abs().flatten(1).amax(1)).exponent.clamp(-1000, 1000)
    return per_sample(2.0 ** -exponent.double(), f)

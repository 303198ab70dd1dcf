"""Runs a chain of methods on one block of systems, and recomputes each residual itself."""

import math

import numpy as np
import torch
from torch import Tensor

from distmono.backends import Goal
from distmono.core.arrays import as_numpy, norm, per_sample, ratio
from distmono.core.memory import copied
from distmono.linalg.matrix import ROUND_OFF
from distmono.linalg.nullspace import ANCHORED
from distmono.solvers.method import DIVERGED, Method, Run, Task
from distmono.solvers.solution import CONVERGED
from distmono.solvers.system import System

_EPSILON = torch.finfo(torch.float64).eps
_RESTARTS = 4
_DATUM_SHARE = 0.75  # A constant is a datum if it removes half the scaled residual's norm.
_MOST_GROWTH = 1e-2 / _EPSILON  # the largest |u| / |row-scaled f| that leaves a correct digit


class Attempts:
    """The best iterates so far for a block of systems, with their residuals, steps and statuses.

    A sample is finished when two norms of its residual meet `rtol`: the plain one, and one with
    every row scaled to unit size. If a constant offset (a *datum*, such as a reservoir's pressure)
    explains most of `f`, both are relative to the residual of that constant. Otherwise a few large
    rows, or a large datum, would pass a wrong answer for converged.

    Args:
        alone: Whether one method was asked for. Its iterate then stands unless it diverged;
            otherwise an iterate is kept only if it is better than the last.
        guesser: The name under which `guess` is listed among the methods used, if it has one.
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
        f, matrix = system.f, system.matrix
        f = copied(f) if matrix.grid and not f.is_contiguous() else f
        self._sizes, datum, share = matrix.best_constant(f)
        self._scale = _rescaling(f, self._sizes[:, 0])
        if self._scale is not None:
            f, guess = f * self._scale, None if guess is None else guess * self._scale
            self._sizes, datum, share = matrix.best_constant(f)
        self._asked = self._system = system.with_unknowns(f)
        self._size, self._goal = self._sizes[:, 0], rtol * self._sizes
        self._inconsistent = torch.zeros_like(self._size, dtype=torch.bool)
        self._exact = torch.zeros_like(self._inconsistent)
        if matrix.nullspace is not None:
            self._leave_out_the_null_space()
        self._methods: list[list[str]] = [[] for _ in range(len(f))]
        self._u: Tensor | None = None
        has_datum = share > _DATUM_SHARE
        if has_datum.any():
            self._start_from_datum(datum.where(has_datum, 0))
        if guess is not None:
            self._start_from(system.centred(guess), guesser, has_datum)
        self.steps = torch.zeros_like(self._size, dtype=torch.long)
        self._open = (self._sizes > self._goal).any(1)
        self._failure = np.full(len(f), "stalled", object)
        self._correctors = torch.zeros_like(self.steps)
        self._trace = [(self._sizes[:, 0], torch.zeros_like(self.steps))] if history else None

    @property
    def finished(self) -> bool:
        return not self._open.any()

    def unfinished(self) -> np.ndarray:
        return as_numpy(self._open).copy()

    def digits_to_go(self) -> np.ndarray:
        """Return the powers of ten by which each residual must still fall, (samples,)."""
        return as_numpy((self._sizes / self._goal).amax(1).log10().nan_to_num(16).clamp(0.01, 16))

    def attempt(
        self,
        method: Method,
        run: Run,
        patience: float,
        among: np.ndarray | None = None,
        afresh: bool = False,
    ) -> None:
        """Run a method on the unfinished systems, or on those of them that `among` marks.

        It starts from the current iterates, or from zero if `afresh`. A method's recursively
        updated residual can drift from the true one, so it is restarted for as long as that helps.
        """
        limit = self.steps + method.max_steps
        if self._max_steps is not None:
            limit = limit.clamp(self._max_steps if self._alone else 0, self._max_steps)
        going = tried = self._open
        if among is not None:
            going = tried = going & torch.from_numpy(among).to(going.device)
        for _ in range(_RESTARTS):
            goal = Goal(self._goal.where(going[:, None], math.inf), limit - self.steps, patience)
            trace = None if self._trace is None else self._record
            u, steps, given_up = run(Task(self._system, None if afresh else self._u, goal, trace))
            self.steps += steps
            gained = self._consider(self._system.centred(u), going)
            going = going & self._open & gained & ~given_up & (self.steps < limit)
            if not going.any():
                break
        for sample in tried.nonzero()[:, 0].tolist():
            self._methods[sample].append(method.name)
        self._correctors += len(method.correctors) * tried
        if self._alone or self._max_steps is not None:
            spent = self._open & (self.steps >= (self._max_steps or limit))
            self._close(spent, "max-steps")

    def result(self, final: bool = True) -> tuple[Tensor, Tensor, np.ndarray, list[str]]:
        """Return the solutions, their relative residuals, their statuses and the methods used.

        Only a `final` result spends an adjoint product on testing whether the unfinished systems
        are inconsistent.
        """
        u, error, scale = self._iterates(), self._sizes[:, 0], self._scale
        if scale is not None:
            u = torch.where(per_sample(self._size.isfinite(), u), u / scale, math.nan)
            error = norm(self._asked.residual(u * scale))  # Scaling back may have lost digits.
            self._close(
                ~error.isfinite() | (error > 2 * self._sizes[:, 0] + self._goal[:, 0]), "overflow"
            )
        elif self._asked is not self._system:
            error = self._asked.matrix.measure(self._asked.f, u)[:, 0]
        residual = torch.where(error == 0, 0, error / self._size)
        self._close(self._open & self._exact, "round-off")
        self._close(self._inconsistent, "inconsistent")
        if (matrix := self._asked.matrix).grid is None and final and not self.finished:
            # A residual that the adjoint takes to zero has no part in the matrix's range.
            slope = matrix.adjoint().apply(self._asked.residual(self._iterates()))
            flat = norm(ratio(slope, matrix.magnitudes.amax(1, keepdim=True))) <= 1e-9 * error
            self._close(self._open & flat, "inconsistent")
        trusted = (self._exact | ~(self._sizes[:, 1] > self._goal[:, 1])) & ~self._inconsistent
        status = np.where(as_numpy(trusted & (residual <= self._rtol)), CONVERGED, self._failure)
        methods = ["+".join(names) or "none" for names in self._methods]
        return u, residual, status, methods

    def history(self) -> list[tuple[Tensor, Tensor]]:
        """Return each sample's relative residuals, (steps + 1,), and correctors, (steps,)."""
        errors, choices = (torch.stack(part, 1) for part in zip(*self._trace or (), strict=True))
        relative = ratio(errors, self._size[:, None])
        return [(r[c >= 0], c[c >= 0][1:]) for r, c in zip(relative, choices, strict=True)]

    def _leave_out_the_null_space(self) -> None:
        """Project the null space out of `f`, and mark the systems that are inconsistent.

        No `u` can reduce that part of the residual, so methods never see it.
        """
        matrix = self._system.matrix
        f = matrix.project(self._asked.f)
        lost = ratio(norm(self._asked.f - f), self._goal[:, 0])
        # A source in a sealed pore counts against that pore's own `f`, however large the rest is.
        assert matrix.nullspace is not None
        own = self._asked.f * (matrix.nullspace.labels != ANCHORED).view(-1, *matrix.shape)
        floor = torch.maximum(self._rtol * matrix.sizes(own)[:, 1], ROUND_OFF * self._sizes[:, 1])
        self._inconsistent = (lost >= 1) | (matrix.sizes(self._asked.f - f)[:, 1] > 10 * floor)
        self._system, self._sizes = self._asked.with_unknowns(f), matrix.best_constant(f)[0]
        plain = self._goal[:, 0] * torch.where(self._inconsistent, 1, (1 - lost**2).sqrt())
        self._goal = torch.stack([plain, self._rtol * self._sizes[:, 1]], 1)

    def _start_from_datum(self, datum: Tensor) -> None:
        """Start from the constants `datum`, and tighten the goal to `rtol` of their residual."""
        matrix, f = self._system.matrix, self._system.f
        self._u = self._system.centred(per_sample(datum, f).expand_as(f).contiguous())
        self._sizes = matrix.measure(f, self._u)
        reachable = torch.maximum(self._rtol * self._sizes, self._noise(self._u))
        self._goal = torch.minimum(self._goal, reachable)

    def _start_from(self, guess: Tensor, guesser: str | None, has_datum: Tensor) -> None:
        sizes = self._system.matrix.measure(self._system.f, guess)
        # Digits lost to a wild guess would have to be won back; zero is the better start.
        sane = (sizes[:, 0] <= DIVERGED * self._size) & (norm(guess) > 0)
        sane &= ~has_datum | (sizes[:, 1] < self._sizes[:, 1])
        self._u = guess if sane.all() else guess.where(per_sample(sane, guess), self._iterates())
        for sample in sane.nonzero()[:, 0].tolist():
            self._methods[sample] += [guesser] if guesser else []
        self._sizes = sizes.where(sane[:, None], self._sizes)

    def _consider(self, u: Tensor, tried: Tensor) -> Tensor:
        """Accept the iterates `u` for the `tried` samples that they improve.

        Returns a mask, (samples,), of those in which a residual norm above its goal was halved.
        """
        matrix, f, before = self._system.matrix, self._system.f, self._sizes
        sizes = matrix.measure(f, u)
        met, gained = (
            (sizes <= self._goal).all(1),
            ((sizes < before / 2) & (before > self._goal)).any(1),
        )
        if not met.all():
            old = self._iterates()
            # A singular matrix can give an enormous u, whose residual is nothing but round-off.
            noise, allowed = self._noise(u), before + self._noise(old)
            better = (sizes + noise <= allowed * (DIVERGED / 2 if self._alone else 1)).any(1)
            # Row by row, u may be as good as the arithmetic allows, whatever its residual's norm.
            exact = (sizes[:, 1] <= 2 * noise[:, 1]) & sizes[:, 0].isfinite()
            exact &= norm(u) < _MOST_GROWTH * matrix.sizes(f)[:, 1]
            kept = tried & (met | exact | (better & ~self._exact)) & sizes[:, 0].isfinite()
            if self._alone:
                self._close(tried & ~kept, "diverged")
            self._close(tried & exact & ~gained, "round-off")
            self._exact = exact.where(kept, self._exact)
            u, sizes = u.where(per_sample(kept, u), old), sizes.where(kept[:, None], before)
        self._u, self._sizes = u, sizes
        self._open = self._open & (sizes > self._goal).any(1)
        return gained

    def _noise(self, u: Tensor) -> Tensor:
        """Bound the two residual norms that rounding `u` alone would cause, as (samples, 2)."""
        return _EPSILON * torch.stack([norm(self._system.matrix.magnitudes * u), norm(u)], 1)

    def _iterates(self) -> Tensor:
        return torch.zeros_like(self._system.f) if self._u is None else self._u

    def _close(self, samples: Tensor, reason: str) -> None:
        self._failure[as_numpy(samples)] = reason
        self._open = self._open & ~samples

    def _record(self, error: Tensor, choice: Tensor) -> None:
        assert self._trace is not None
        self._trace.append((error, torch.where(choice < 0, choice, choice + self._correctors)))


def _rescaling(f: Tensor, size: Tensor) -> Tensor | None:
    """Return a power of two for each sample that keeps the squares of `f` in range.

    It is None if no sample risks overflow or underflow.
    """
    if ((size > 1e-100) & (size < 1e100)).all():
        return None
    exponent = torch.frexp(f.abs().flatten(1).amax(1)).exponent.clamp(-1000, 1000)
    return per_sample(2.0 ** -exponent.double(), f)

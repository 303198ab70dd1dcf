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
from distmono.solvers import accuracy, rounding
from distmono.solvers.method import DIVERGED, Method, Run, Task
from distmono.solvers.solution import CONVERGED
from distmono.solvers.system import System

_RESTARTS = 4
_DATUM_SHARE = 0.75  # A constant is a datum if it removes half the scaled residual's norm.
_MOST_GROWTH = 1e-2 / rounding.EPSILON  # the largest |u| / |scaled f| that leaves a correct digit
_ALIKE = 10  # Two relative residuals within this factor say the same.
_FEW_DIGITS = 1e-3
_SAFE = 1e-100, 1e100  # the range of norms whose squares are in no danger


class Attempts:
    """The best iterates so far for a block of systems, with their residuals, steps and statuses.

    A sample is finished when two norms of its residual meet `rtol`: the plain one, and one with
    every row scaled to unit size, after the columns if they need a `Matrix.balance`. If a constant
    offset (a *datum*, such as a reservoir's pressure) explains most of `f`, both are relative to
    the residual of that constant. Otherwise a few large rows, or a large datum, would pass a wrong
    answer for converged.

    Where the rows' scales keep one norm above `rtol` although the scaled residual is round-off, a
    sample has converged if the estimated error of its `u` is below `rtol`.

    Args:
        alone: Whether one method was asked for. Its iterate then stands unless it diverged;
            otherwise an iterate is kept only if it is better than the last.
        guesser: The name under which `guess` is listed among the methods used, if it has one.
    """

    def __init__(
        self,
        system: System,
        rtol: float,
        max_steps: int | None = None,
        history: bool = False,
        alone: bool = False,
        guess: Tensor | None = None,
        guesser: str | None = None,
    ) -> None:
        self._rtol, self._max_steps, self._alone = rtol, max_steps, alone
        f, matrix = system.f, system.matrix
        f = copied(f) if matrix.grid and not f.is_contiguous() else f
        self._sizes, datum, share = matrix.best_constant(f)
        self._scale = _rescaling(f, self._sizes[:, 0])
        if self._scale is not None:
            f = f * self._scale
            guess = None if guess is None else guess * self._scale
            self._sizes, datum, share = matrix.best_constant(f)
        self._asked = self._system = system.with_unknowns(f)
        if matrix.balance is not None:
            self._sizes = self._sizes_of(f)
        self._whole = self._sizes
        self._size, self._goal = self._sizes[:, 0], rtol * self._sizes
        self._inconsistent = torch.zeros_like(self._size, dtype=torch.bool)
        self._exact = torch.zeros_like(self._inconsistent)
        self._accurate = torch.zeros_like(self._inconsistent)
        self._has_missed = False
        if matrix.nullspace is not None:
            self._leave_out_the_null_space()
        self._methods: list[list[str]] = [[] for _ in range(len(f))]
        self._u: Tensor | None = None
        has_datum = share > _DATUM_SHARE
        if has_datum.any():
            self._start_from_datum(datum, has_datum)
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

    def end_at_round_off(self) -> None:
        """Finish the systems whose scaled residual is round-off."""
        if self._has_missed:
            self._close(self._open & self._exact, "round-off")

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
            wanted = self._goal_for_methods().where(going[:, None], math.inf)
            goal = Goal(wanted, limit - self.steps, patience)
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
        if self._has_missed:
            self._judge_round_off(run, tried, method.max_steps, patience)
        if self._alone or self._max_steps is not None:
            spent = self._open & (self.steps >= (self._max_steps or limit))
            self._close(spent & ~self._exact, "max-steps")
            if self._has_missed:
                self._close(spent & self._exact, "round-off")

    def result(self, final: bool = True) -> tuple[Tensor, Tensor, np.ndarray, list[str]]:
        """Return the solutions, their relative residuals, their statuses and the methods used.

        Only a `final` result spends an adjoint product on testing whether the unfinished systems
        are inconsistent.
        """
        u, error, scale = self._iterates(), self._sizes[:, 0], self._scale
        accurate = self._accurate
        if scale is not None:
            u = torch.where(per_sample(self._size.isfinite(), u), u / scale, math.nan)
            error = norm(self._asked.residual(u * scale))  # Scaling back may have lost digits.
            lost = (error > 2 * self._sizes[:, 0] + self._goal[:, 0]) & (scale.flatten() != 1)
            overflow = lost | ~error.isfinite()
            self._close(overflow, "overflow")
            accurate = accurate & ~overflow
        elif self._asked is not self._system:
            error = self._asked.matrix.measure(self._asked.f, u)[:, 0]
        residual = torch.where(error == 0, 0, error / self._size)
        self.end_at_round_off()
        self._close(self._inconsistent, "inconsistent")
        if (matrix := self._asked.matrix).grid is None and final and not self.finished:
            # A residual that the adjoint takes to zero has no part in the matrix's range.
            slope = matrix.adjoint().apply(self._asked.residual(self._iterates()))
            flat = norm(ratio(slope, matrix.magnitudes.amax(1, keepdim=True))) <= 1e-9 * error
            self._close(self._open & flat, "inconsistent")
        scaled = self._sizes[:, 1]
        nearly = self._exact & (scaled <= _ALIKE * self._rtol * self._whole[:, 1])
        met = (residual <= self._rtol) & (nearly | ~(scaled > self._goal[:, 1]))
        converged = (met | accurate) & ~self._inconsistent
        status = np.where(as_numpy(converged), CONVERGED, self._failure)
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
        if torch.equal(f, self._asked.f):
            return
        lost = ratio(norm(self._asked.f - f), self._goal[:, 0])
        # A source in a sealed pore counts against that pore's own `f`, however large the rest is.
        assert matrix.nullspace is not None
        own = self._asked.f * (matrix.nullspace.labels != ANCHORED).view(-1, *matrix.shape)
        floor = torch.maximum(self._rtol * self._sizes_of(own)[:, 1], ROUND_OFF * self._sizes[:, 1])
        self._inconsistent = (lost >= 1) | (self._sizes_of(self._asked.f - f)[:, 1] > 10 * floor)
        self._system, self._sizes = self._asked.with_unknowns(f), self._sizes_of(f)
        plain = self._goal[:, 0] * torch.where(self._inconsistent, 1, (1 - lost**2).sqrt())
        self._goal = torch.stack([plain, self._rtol * self._sizes[:, 1]], 1)

    def _start_from_datum(self, datum: Tensor, has_datum: Tensor) -> None:
        """Start from the constants `datum`, and tighten the goal to `rtol` of their residual."""
        matrix, f = self._system.matrix, self._system.f
        constants = per_sample(datum.where(has_datum, 0), f).expand_as(f)
        self._u = self._system.centred(constants.contiguous())
        self._sizes = self._measure(self._u)
        reachable = torch.maximum(self._rtol * self._sizes, rounding.noise(matrix, self._u))
        self._goal = torch.minimum(self._goal, reachable.where(has_datum[:, None], math.inf))

    def _start_from(self, guess: Tensor, guesser: str | None, has_datum: Tensor) -> None:
        sizes = self._measure(guess)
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
        sizes = self._measure(u)
        met = (sizes <= self._goal).all(1)
        gained = ((sizes < before / 2) & (before > self._goal)).any(1)
        if not met.all():
            old, self._has_missed = self._iterates(), True
            # A singular matrix can give an enormous u, whose residual is nothing but round-off.
            noise, allowed = rounding.noise(matrix, u), before + rounding.noise(matrix, old)
            better = (sizes + noise <= allowed * (DIVERGED / 2 if self._alone else 1)).any(1)
            # Row by row, u may be as good as the arithmetic allows, whatever its residual's norm.
            exact = (sizes[:, 1] <= 2 * noise[:, 1]) & sizes[:, 0].isfinite()
            exact &= norm(rounding.unitless(matrix, u)) < _MOST_GROWTH * self._sizes_of(f)[:, 1]
            kept = tried & (met | exact | (better & ~self._exact)) & sizes[:, 0].isfinite()
            if self._alone:
                self._close(tried & ~kept, "diverged")
            self._close(tried & exact & ~gained, "round-off")
            self._exact = exact.where(kept, self._exact)
            u, sizes = u.where(per_sample(kept, u), old), sizes.where(kept[:, None], before)
        self._u, self._sizes = u, sizes
        self._open = self._open & (sizes > self._goal).any(1)
        return gained

    def _judge_round_off(self, run: Run, tried: Tensor, steps: int, patience: float) -> None:
        """Finish the samples that are accurate, though their rows' scales make a norm miss `rtol`.

        A residual of round-off says nothing if the matrix is nearly singular, as one with an island
        of enormous conductivity is. So the method that has just run estimates the error itself.
        """
        least, most = (self._sizes / self._whole).aminmax(dim=1)
        doubted = tried & self._exact & (self._sizes > self._goal).any(1)
        doubted &= (least <= self._rtol) & (most > _ALIKE * least)
        if not doubted.any():
            return

        def respond(system: System, f: Tensor) -> accuracy.Response:
            wanted = (accuracy.RTOL * system.matrix.sizes(f)).where(doubted[:, None], math.inf)
            goal = Goal(wanted, torch.full_like(self.steps, steps), patience)
            own = system.with_unknowns(f)
            u = own.centred(run(Task(own, None, goal)).u)
            left, before = self._sizes_of(own.residual(u)), self._sizes_of(f)
            return accuracy.Response(u, left[:, 1] <= _FEW_DIGITS * before[:, 1])

        system, u = self._system, self._iterates()
        lacking = accuracy.correction(system, u, respond)
        error = accuracy.relative_error(system, system.on_grid(u), lacking, respond)
        self._accurate = self._accurate | (doubted & (error <= self._rtol))
        self._open = self._open & ~self._accurate

    def _measure(self, u: Tensor) -> Tensor:
        """Return the plain and scaled norms of the residuals of `u`, as (samples, 2)."""
        if self._system.matrix.balance is None:
            return self._system.matrix.measure(self._system.f, u)
        return self._sizes_of(self._system.residual(u))

    def _sizes_of(self, residual: Tensor) -> Tensor:
        matrix = self._system.matrix
        if matrix.balance is None:
            return matrix.sizes(residual)
        return torch.stack([norm(residual), norm(matrix.balance.rows * residual)], 1)

    def _goal_for_methods(self) -> Tensor:
        """Return the goal in the norms of `Matrix.sizes`, which know nothing of the columns.

        Each is asked to fall by the factor that is still needed.
        """
        system = self._system
        if system.matrix.balance is None:
            return self._goal
        return system.matrix.measure(system.f, self._iterates()) * ratio(self._goal, self._sizes)

    def _iterates(self) -> Tensor:
        return torch.zeros_like(self._system.f) if self._u is None else self._u

    def _close(self, samples: Tensor, reason: str) -> None:
        self._failure[as_numpy(samples)] = reason
        self._open = self._open & ~samples

    def _record(self, error: Tensor, choice: Tensor) -> None:
        assert self._trace is not None
        self._trace.append((error, torch.where(choice < 0, choice, choice + self._correctors)))


def usual_sizes(system: System) -> np.ndarray | None:
    """Return the two norms of `f`, (samples, 2), if every sample is usual, and otherwise None.

    A usual sample has no null space, no balance, no datum and no need of rescaling. For it, the
    test of `Attempts` comes down to `residual_sizes` being at most `rtol` times these.
    """
    matrix = system.matrix
    if matrix.nullspace is not None or matrix.balance is not None:
        return None
    if (found := matrix.residual_sums(system.f, None)) is None:
        return None
    sums = abs(as_numpy(found))
    for plain, scaled, overlap, length in sums.tolist():
        is_safe = _SAFE[0] < math.sqrt(plain) < _SAFE[1] and 0 < scaled < math.inf
        if not (is_safe and overlap <= math.sqrt(_DATUM_SHARE * length * scaled)):
            return None
    return np.sqrt(sums[:, :2])


def residual_sizes(system: System, u: Tensor) -> np.ndarray | None:
    """Return `Matrix.measure` on the host, if one kernel gives it."""
    sums = system.matrix.residual_sums(system.f, u)
    return None if sums is None else np.sqrt(as_numpy(sums)[:, :2].real)


def _rescaling(f: Tensor, size: Tensor) -> Tensor | None:
    """Return a power of two for each sample that keeps the squares of `f` in range.

    It is one for a sample that risks neither overflow nor underflow, and None if none does.
    """
    safe = (size > _SAFE[0]) & (size < _SAFE[1])
    if safe.all():
        return None
    exponent = torch.frexp(f.abs().flatten(1).amax(1)).exponent.clamp(-1000, 1000)
    return per_sample(2.0 ** -exponent.where(~safe, 0).double(), f)

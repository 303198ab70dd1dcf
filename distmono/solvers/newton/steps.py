"""The steps of one system: with a frozen Jacobian while that pays, and otherwise with its own."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from distmono.solvers.newton.equations import Fault, SampleEquation
from distmono.solvers.newton.linearisation import Linearisation, norm
from distmono.solvers.newton.router import NewtonRouter
from distmono.solvers.newton.tolerance import Iterate, Tolerance
from distmono.solvers.solution import CONVERGED
from distmono.work import stopping

FROZEN, OWN = 0, 1
"""A step's corrector: factors that were at hand, or the Jacobian at the step's own start."""

SOLVED = CONVERGED, "round-off"
"""The statuses of a sample whose `u` is a solution, as nearly as the arithmetic allows."""

_MIXED = 8  # earlier steps in Anderson's mixing
_RATED = 3  # steps over which the rate of convergence is taken
_WILD = 10  # Frozen steps that grow by this factor are abandoned at once.
_SHORTEST = 1e-6  # share of a Newton step
_IDLE_JACOBIANS = 5  # Newton's method has failed if so many in a row bring no progress.
_NEGLIGIBLE = 1e-6  # If it fails with a relative step below this, round-off is the cause.
_PROBE = 1e-3  # the share of a Newton step over which a smooth residual is nearly linear


@dataclass
class Ledger:
    """What one sample has spent, over all its attempts, and the last fault that it met."""

    max_steps: int
    jacobians: int = 0
    choices: list[int] = field(default_factory=list)
    history: list[float] = field(default_factory=list)
    fault: str = ""

    @property
    def is_spent(self) -> bool:
        return len(self.choices) >= self.max_steps


class Ending(NamedTuple):
    """How an iteration ended: "converged", "round-off", "stalled" or "max-steps".

    Attributes:
        own: The last Jacobian of the system itself, if it took any, and `own_at` where it did.
    """

    status: str
    last: Iterate
    own: Linearisation | None
    own_at: np.ndarray | None

    @property
    def is_solved(self) -> bool:
        return self.status in SOLVED


class _Move(NamedTuple):
    """An iterate, with the step that a linearisation proposes there. It is zero on convergence."""

    at: Iterate
    excess: float
    step: np.ndarray
    size: float

    @property
    def is_final(self) -> bool:
        return self.excess <= 1


@dataclass(frozen=True, eq=False)
class Iteration:
    """Newton's method for one `equation`, in which the `router` decides when to take a Jacobian.

    Progress is measured by the size of the next step, as in Deuflhard's natural monotonicity test.
    Unlike the residual's norm, that does not depend on the scales of the equations.
    """

    equation: SampleEquation
    tolerance: Tolerance
    router: NewtonRouter
    ledger: Ledger

    def run(
        self, now: Iterate, frozen: Linearisation | None, jacobians: float = math.inf
    ) -> Ending:
        """Iterate from `now`, first with any `frozen` Jacobian, and then with its own ones.

        Raises a `Fault` if the user's Jacobian does.
        """
        if not now.r.any():
            return Ending(CONVERGED, now, None, None)
        if frozen is not None:
            frozen = self.tolerance.evened(now, frozen)
            move = self._frozen_steps([self._move(now, frozen)], frozen, self.router.trial_steps)
            now = move.at
            if move.is_final:
                return Ending(CONVERGED, now, None, None)
        return self._newton_steps(now, jacobians)

    def _newton_steps(self, now: Iterate, jacobians: float) -> Ending:
        own, own_at, taken, idle = None, None, 0, 0
        least, error, move = np.full(3, np.inf), math.inf, None
        while not self.ledger.is_spent and taken < jacobians and idle < _IDLE_JACOBIANS:
            self.ledger.jacobians += 1
            balanced, own_at = Linearisation.of(self.equation.jacobian(now.u)), now.u
            own = self.tolerance.evened(now, balanced)
            move = self._move(now, own)
            if move.is_final:
                return Ending(CONVERGED, move.at, own, own_at)
            scale = own.size(now.u)
            error = move.size / scale if scale and own.factors is not None else math.inf
            sizes = np.array([norm(now.r), move.size, balanced.size(move.step)])
            idle = 0 if (sizes < least / 2).any() else idle + 1
            least, taken = np.where(sizes < least / 2, sizes, least), taken + 1

            shortest = 0.5 if error < _NEGLIGIBLE else _SHORTEST
            after, length = self._line_search(move, own, balanced, shortest)
            if after is None:
                break
            if length == 1:
                after = self._frozen_steps([move, after], own, 0)
            now = after.at
            if after.is_final:
                return Ending(CONVERGED, now, own, own_at)
        if self.ledger.is_spent:
            return Ending("max-steps", now, own, own_at)
        if self.tolerance.is_accurate(now, error):
            return Ending(CONVERGED, now, own, own_at)
        is_round_off = error < _NEGLIGIBLE or (move is not None and self._is_noise(move, balanced))
        return Ending("round-off" if is_round_off else "stalled", now, own, own_at)

    def _is_noise(self, move: _Move, own: Linearisation) -> bool:
        """Whether a Newton step is made of the residual's round-off, though it is as large as `u`.

        That happens where the solution, or a block of it, is zero. The step must be negligible
        beside the start or the other blocks, and the residual must not follow it smoothly.
        """
        scale = max(own.size(move.at.u), own.size(self.tolerance.start.u))
        if own.factors is None or not own.size(move.step) < _NEGLIGIBLE * scale:
            return False
        try:
            change = self.equation.residual(move.at.u + _PROBE * move.step) - move.at.r
        except Fault:
            return False
        rows, expected = self.tolerance.evened(move.at, own).rows, -_PROBE * move.at.r
        return norm(rows * (change - expected)) > norm(rows * expected) / 2

    def _line_search(
        self, move: _Move, own: Linearisation, balanced: Linearisation, shortest: float
    ) -> tuple[_Move | None, float]:
        """Shorten a Newton step until the next is smaller; return its end and its share.

        It may be smaller in the evened units of `own` or in those of `balanced`, so that a tiny
        block that is only round-off does not hold up the others.
        """
        length, before = 1.0, np.array([move.size, balanced.size(move.step)])
        while length >= shortest and move.size < math.inf:
            after = self._tried(move.at.u + length * move.step, own)
            if after is not None and after.size < math.inf:
                sizes = np.array([after.size, balanced.size(after.step)])
                if (sizes <= (1 - length / 4) * before).any():
                    self._record(OWN, after)
                    return after, length
            # The next step's departure from a linear model grows as the square of the length.
            bend = math.inf if after is None else own.size(after.step - (1 - length) * move.step)
            best = length**2 * move.size / (2 * bend)
            length = min(max(best, length / 4), length / 2)
        return None, 0.0

    def _frozen_steps(self, first: list[_Move], linear: Linearisation, on_trial: int) -> _Move:
        """Step with `linear` until convergence or until a Jacobian pays, and return the best move.

        The router is not asked during the first `on_trial` steps.
        """
        moves, best = deque(first, maxlen=_MIXED), first[-1]
        least = [move.size for move in first]
        while not (best.is_final or self.ledger.is_spent) and best.size < math.inf:
            if len(least) > on_trial:
                rated = least[-1 - _RATED :]
                digits_a_step = math.log10(rated[0] / rated[-1]) / (len(rated) - 1)
                if self.router.prefers_jacobian(max(1, math.log10(best.excess)), digits_a_step):
                    break
            move = self._tried(_mixed(moves, linear.columns), linear)
            if move is None or not move.size < _WILD * best.size:
                break
            self._record(FROZEN, move)
            moves.append(move)
            best = move if move.size < best.size else best
            least.append(best.size)
        return best

    def _tried(self, u: np.ndarray, linear: Linearisation) -> _Move | None:
        """The move at `u`, or None if the residual cannot be evaluated there."""
        stopping.check()
        if not np.isfinite(u).all():
            return None
        try:
            return self._move(Iterate(u, self.equation.residual(u)), linear)
        except Fault as fault:
            self.ledger.fault = str(fault)
            return None

    def _move(self, now: Iterate, linear: Linearisation) -> _Move:
        excess = self.tolerance.excess(now, linear)
        if excess > 1 and (exact := self._with_exact_zeros(now, linear)) is not None:
            now, excess = exact, self.tolerance.excess(exact, linear)
        if excess <= 1:
            return _Move(now, excess, np.zeros_like(now.u), 0.0)
        step = -linear.solve(now.r, min(0.1, 0.2 / excess))
        size = linear.size(step)
        # A step of zero that leaves a residual comes from a singular matrix.
        return _Move(now, excess, step, size if size > 0 else math.inf)

    def _with_exact_zeros(self, now: Iterate, linear: Linearisation) -> Iterate | None:
        """Set the unknowns that have vanished to zero, if that solves their equations exactly.

        No relative test passes on the way to a solution of zero.
        """
        if self.tolerance.relative(now.r) > self.tolerance.rtol:
            return None
        vanished = self.tolerance.vanished(now, linear)
        if not now.u[vanished].any():
            return None
        u = np.where(vanished, 0, now.u)
        try:
            r = self.equation.residual(u)
        except Fault:
            return None
        return None if r[vanished].any() else Iterate(u, r)

    def _record(self, choice: int, move: _Move) -> None:
        self.ledger.choices.append(choice)
        self.ledger.history.append(self.tolerance.relative(move.at.r))


def _mixed(moves: deque[_Move], columns: np.ndarray) -> np.ndarray:
    """Anderson's next iterate: the combination of the moves' ends whose step is least."""
    ends = np.array([move.at.u + move.step for move in moves])
    if len(moves) == 1:
        return ends[0]
    steps = np.array([move.step for move in moves]) / columns
    changes = np.diff(steps, axis=0)
    sizes = np.array([norm(change) or 1 for change in changes])
    shares = np.linalg.lstsq(changes.T / sizes, steps[-1], rcond=1e-10)[0] / sizes
    return ends[-1] - shares @ np.diff(ends, axis=0)

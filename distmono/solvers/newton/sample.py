"""One sample of a batch: its attempts from several starts, and the reason if all of them fail."""

import math
from typing import NamedTuple

import numpy as np

from distmono.solvers.newton.continuation import Waypoint, continued
from distmono.solvers.newton.differences import mismatch
from distmono.solvers.newton.equations import Fault, SampleEquation
from distmono.solvers.newton.linearisation import Linearisation, norm
from distmono.solvers.newton.router import NewtonRouter
from distmono.solvers.newton.steps import FROZEN, Ending, Iteration, Ledger
from distmono.solvers.newton.tolerance import Iterate, Tolerance
from distmono.solvers.solution import CONVERGED

_SUSPECT, _USELESS = 1e-3, 0.5  # relative errors of a Jacobian
_REASONS = {
    CONVERGED: "",
    "max-steps": "the steps ran out; allow more",
    "round-off": "the residual's own round-off is above rtol times its norm at start; ask for less",
    "stalled": "Newton's method found no solution",
}


class SampleRecord(NamedTuple):
    """A sample's entries in a `Solution`."""

    status: str
    reason: str
    residual: float
    method: str
    history: list[float]
    choices: list[int]


class SampleSolve:
    """The attempts on one sample. Creating it raises a `Fault` if the residual fails at the start.

    If `start` is itself a solution, as an unbuckled state is, its residual gives no scale. A
    `guess` then asks for another solution, and residuals are relative to the one there.

    Attributes:
        ending: That of the attempt that solved it, or else of the one with the least residual.
        origin: The problem's own `start`, from which a `Waypoint`'s change is measured.
    """

    def __init__(
        self,
        equation: SampleEquation,
        rtol: float,
        router: NewtonRouter,
        max_steps: int,
        guess: np.ndarray | None = None,
    ) -> None:
        u = equation.start()
        self.equation, self.start = equation, Iterate(u, equation.residual(u))
        self.origin = u
        if guess is not None and not self.start.r.any():
            self.start = Iterate(guess, equation.residual(guess))
        self.ledger = Ledger(max_steps)
        self._iteration = Iteration(equation, Tolerance(rtol, self.start), router, self.ledger)
        self.ending = Ending("stalled", self.start, None, None)
        self._methods: list[str] = []
        self._mismatch, self._ever_ended, self._path = 0.0, False, ""
        if not self.start.r.any():
            self.ending = self.ending._replace(status=CONVERGED)

    @property
    def is_solved(self) -> bool:
        return self.ending.is_solved and not self._is_misled

    @property
    def is_open(self) -> bool:
        """Whether another attempt might solve it."""
        return not (self.is_solved or self.ledger.is_spent or self._mismatch > _USELESS)

    @property
    def _is_misled(self) -> bool:
        return self.ending.status != CONVERGED and self._mismatch > _SUSPECT

    @property
    def solved(self) -> Waypoint:
        return Waypoint(self.equation.values, self.ending.last.u - self.origin)

    def attempt(self, name: str, u: np.ndarray, frozen: Linearisation | None = None) -> None:
        """Iterate from `u`, which `name` describes, unless the sample is finished."""
        if not self.is_open:
            return
        ledger = self.ledger
        steps, jacobians = len(ledger.choices), ledger.jacobians
        try:
            now = self.start if u is self.start.u else Iterate(u, self.equation.residual(u))
            if not ledger.history:
                ledger.history.append(self._iteration.tolerance.relative(now.r))
            ending = self._iteration.run(now, frozen)
        except Fault as fault:
            ledger.fault = str(fault)
            return
        self._methods.append(name)
        if frozen is not None and ledger.choices[steps:][:1] == [FROZEN]:
            self._methods.append("leaf")
        if ledger.jacobians > jacobians:
            self._methods.append("newton")
        if ending.status != CONVERGED:
            self._check_jacobian(ending)
        is_best = not self._ever_ended or norm(ending.last.r) < norm(self.ending.last.r)
        if ending.is_solved or is_best:
            self.ending, self._ever_ended = ending, True

    def continue_from(self, origin: Waypoint) -> None:
        """Follow the solution from that of another system, unless the sample is finished."""
        if not self.is_open:
            return
        reached, last = continued(self._iteration, origin)
        if reached == 1:
            self.attempt("continuation", self.origin + last.change)
            return
        self._methods.append("continuation")
        names = self.equation.equations.names
        place = ", ".join(f"{k} = {x:.6g}" for k, x in zip(names, last.values, strict=True))
        self._path = f", and continuation ended at {place}, where the solution may fold or end"

    def _check_jacobian(self, ending: Ending) -> None:
        """Compare the last Jacobian with differences of the residual, along its own step."""
        own, u = ending.own, ending.own_at
        if own is None or u is None:
            return
        try:
            now = Iterate(u, self.equation.residual(u))
        except Fault:
            return
        along = own.solve(now.r) if own.matrix.count_nonzero() else now.r
        self._mismatch = max(self._mismatch, mismatch(self.equation, now, own, along))

    def record(self) -> SampleRecord:
        status, reason = self._outcome()
        residual = self._iteration.tolerance.relative(self.ending.last.r)
        method = "+".join(dict.fromkeys(self._methods)) or "none"
        history = self.ledger.history or [residual]
        return SampleRecord(status, reason, residual, method, history, self.ledger.choices)

    def _outcome(self) -> tuple[str, str]:
        if self._is_misled:
            return "wrong-jacobian", (
                f"the jacobian is not the residual's derivative: it misses a difference quotient "
                f"by {self._mismatch:.1%}"
            )
        if self.is_solved:
            return self.ending.status, _REASONS[self.ending.status]
        fault = self.ledger.fault
        if self.ledger.is_spent:
            return "max-steps", _REASONS["max-steps"]
        if not self._ever_ended:
            return "fault", fault
        on_the_way = f"; on the way, {fault}" if fault else ""
        return "stalled", _REASONS["stalled"] + self._path + on_the_way


def faulted(fault: Fault) -> SampleRecord:
    """The record of a sample whose start, or residual at the start, is unusable."""
    return SampleRecord("fault", str(fault), math.inf, "none", [math.nan], [])

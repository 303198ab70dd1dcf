"""A batch solved from coarse to fine, so that each system is helped by those before it."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distmono.core import memory
from distmono.solvers.newton import ordering
from distmono.solvers.newton.continuation import Waypoint
from distmono.solvers.newton.equations import Equations, Fault
from distmono.solvers.newton.kernel import MaternKernel
from distmono.solvers.newton.kriging import Kriging
from distmono.solvers.newton.leaves import LeafJacobians
from distmono.solvers.newton.linearisation import norm
from distmono.solvers.newton.router import NewtonRouter
from distmono.solvers.newton.sample import SampleRecord, SampleSolve, faulted
from distmono.solvers.newton.steps import FROZEN
from distmono.solvers.newton.system import Primer

MOST_KEPT = 768  # solutions of the batch; more would cost more to combine than they save
_ROOM = 2**30  # bytes each, for the kept solutions, the leaves' Jacobians and their factors
_RECENT = 8  # systems whose costs tell the router what a leaf would save
_CLOSE = 1e-4  # A Jacobian from this near to a solution serves as the one at it.
_MOST_DEFERRED = 16  # samples that wait for a first solution to continue from
_ANCHOR_RTOL = 1e-6
_ANCHOR_STEPS = 200


@dataclass(frozen=True)
class SweepOptions:
    """How to solve a batch. If `alone`, no sample is helped by another."""

    rtol: float
    max_steps: int
    alone: bool = False


class SolvedSample(NamedTuple):
    """A sample's row in the batch, its unknowns and its record."""

    row: int
    u: np.ndarray
    record: SampleRecord


class Sweep:
    """Solves the `equations` at the rows of `table`. Iterating gives each sample as it ends.

    A sample's guess interpolates the solutions so far, those of the `primer` included, unless the
    caller has `guesses`, (samples, unknowns). Its frozen Jacobian comes from the leaves, whose
    centres are the first samples solved. If that fails, it starts again from the nearest solution,
    then from its own start, and last by continuation.
    """

    def __init__(
        self,
        equations: Equations,
        table: np.ndarray,
        options: SweepOptions,
        primer: Primer | None = None,
        guesses: np.ndarray | None = None,
    ) -> None:
        self._equations, self._table, self._options = equations, table, options
        self._guesses = guesses
        self._router = NewtonRouter() if primer is None else primer.router
        ranges = equations.ranges if primer is None else primer.ranges
        self._points = ordering.coordinates(table, ranges)
        self._costs = deque[float](maxlen=_RECENT)

        size, dtype = equations.size, equations.dtype
        kept = max(1, min(len(table), MOST_KEPT, room() // (size * dtype.itemsize)))
        kernel = MaternKernel.spanning(self._points) if primer is None else primer.kernel
        self._values = [] if primer is None else list(primer.table)
        self._changes = Kriging(kernel, len(self._values) + kept, size, dtype)
        if primer is not None:
            self._changes.extend(ordering.coordinates(primer.table, ranges), primer.changes)
        self._guesser = "neighbours" if primer is None else "model"
        self._leaves = LeafJacobians(kernel, self._router.leaves, room())

    def __iter__(self) -> Iterator[SolvedSample]:
        options, deferred = self._options, dict[int, SampleSolve]()
        for done, row in enumerate(ordering.coarse_to_fine(self._points).tolist(), 1):
            equation = self._equations.at(self._table[row])
            guess = None if self._guesses is None else self._guesses[row]
            try:
                sample = SampleSolve(equation, options.rtol, self._router, options.max_steps, guess)
            except Fault as fault:
                yield SolvedSample(row, np.full(self._equations.size, np.nan), faulted(fault))
                continue
            self._attempt(row, sample)
            waiting = len(self._table) - done
            lacks_origin = sample.is_open and not (self._values or options.alone)
            if lacks_origin and len(deferred) < _MOST_DEFERRED:
                deferred[row] = sample
            else:
                yield self._finished(row, sample, waiting + len(deferred))
        while deferred:
            yield self._finished(*deferred.popitem(), len(deferred))

    def _attempt(self, row: int, sample: SampleSolve) -> None:
        """Run Newton's method from each start in turn, until the sample is solved."""
        point, start = self._points[row], sample.origin
        frozen = self._leaves.at(point)
        if self._guesses is not None:
            sample.attempt("guess", self._guesses[row], frozen)
        elif self._values:
            sample.attempt(self._guesser, start + self._changes(point), frozen)
        if sample.is_open and len(self._values) > 1:
            sample.attempt("nearest", start + self._nearest(point).change)
        sample.attempt("start", start)

    def _finished(self, row: int, sample: SampleSolve, waiting: int) -> SolvedSample:
        """Try continuation if it is needed, and keep what will help the `waiting` samples."""
        point = self._points[row]
        if sample.is_open:
            origin = self._nearest(point) if self._values else self._anchor
            if origin is not None:
                sample.continue_from(origin)
        if sample.is_solved and waiting and not self._options.alone:
            if not self._changes.is_full:
                self._changes.add(point, sample.solved.change)
                self._values.append(self._table[row])
            self._consider_leaf(point, sample, waiting)
        return SolvedSample(row, sample.ending.last.u, sample.record())

    def _nearest(self, point: np.ndarray) -> Waypoint:
        nearest = int(self._changes.distances(point).argmin())
        return Waypoint(self._values[nearest], self._changes.vectors[nearest])

    def _consider_leaf(self, point: np.ndarray, sample: SampleSolve, waiting: int) -> None:
        """Make a solved sample the centre of a leaf, if that is free or the router wants one."""
        ledger = sample.ledger
        _, last, own, own_at = sample.ending
        self._costs.append(len(ledger.choices) + ledger.jacobians * self._router.jacobian)
        if ledger.choices[:2] == [FROZEN, FROZEN]:  # A last step is no better than it must be.
            self._leaves.observe(ledger.history[1] / ledger.history[0])
        if self._leaves.is_full:
            return
        if own is not None and own.size(own_at - last.u) <= _CLOSE * own.size(sample.solved.change):
            self._leaves.add(point, own)
        elif self._router.wants_leaf(len(self._leaves), waiting, self._costs):
            with suppress(Fault):  # The sample is solved all the same.
                self._leaves.add(point, sample.equation.jacobian(last.u))

    @cached_property
    def _anchor(self) -> Waypoint | None:
        """A system to continue from when none of the batch is solved, or None.

        It is the first that Newton's method solves of those at the ranges' ends nearest to zero,
        at their middles, and at their far ends.
        """
        ranges = self._equations.ranges
        near, far = np.take_along_axis(ranges, abs(ranges).argsort(1), 1).T
        near = np.where(np.sign(ranges).prod(1) < 0, 0, near)
        for values in (near, ranges.mean(1), far):
            with suppress(Fault):
                equation = self._equations.at(values)
                sample = SampleSolve(equation, _ANCHOR_RTOL, self._router, _ANCHOR_STEPS)
                sample.attempt("start", sample.start.u)
                if sample.is_solved:
                    return sample.solved
        return None


def room() -> int:
    """The bytes for each of a sweep's stores, which are fixed unless memory is short."""
    return min(_ROOM, memory.available() // 8)


def is_current(primer: Primer, equations: Equations) -> bool:
    """Whether a primer's first solution still solves the user's equations, which may have changed.

    The solutions of other equations would spoil every interpolation that they entered.
    """
    equation = equations.at(primer.table[0])
    try:
        start = equation.start()
        left, whole = (norm(equation.residual(u)) for u in (start + primer.changes[0], start))
    except Fault:
        return False
    return left <= max(10 * primer.residuals[0], _ANCHOR_RTOL * whole)

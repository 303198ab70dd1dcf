"""Continuation in the parameters, from a solved system to one that Newton's method cannot reach."""

from typing import NamedTuple

import numpy as np

from distmono.solvers.newton.equations import Fault
from distmono.solvers.newton.linearisation import Linearisation
from distmono.solvers.newton.steps import Iteration
from distmono.solvers.newton.tolerance import Iterate, Tolerance

_RTOL = 1e-4  # of a system on the way, relative to the residual of its prediction
_JACOBIANS = 4  # for a system on the way; a shorter stride is cheaper than more
_SHORTEST = 2.0**-12


class Waypoint(NamedTuple):
    """A solved system: its parameters, and its solution less its start."""

    values: np.ndarray
    change: np.ndarray


def continued(iteration: Iteration, origin: Waypoint) -> tuple[float, Waypoint]:
    """Follow the solution from `origin` towards the parameters of `iteration`, by secant steps.

    Returns the share of the way that was covered, and the last system that was solved, roughly.
    """
    target, here, reached, stride = iteration.equation.values, origin, 0.0, 0.5
    tangent, linear = np.zeros_like(origin.change), None
    while reached < 1 and stride >= _SHORTEST and not iteration.ledger.is_spent:
        stride = min(stride, 1 - reached)
        values = _between(origin.values, target, reached + stride)
        found = _corrected(iteration, Waypoint(values, here.change + stride * tangent), linear)
        if found is None:
            stride /= 4
            continue
        there, linear = found
        tangent = (there.change - here.change) / stride
        here, reached, stride = there, reached + stride, 2 * stride
    return reached, here


def _between(first: np.ndarray, last: np.ndarray, share: float) -> np.ndarray:
    """Parameters on the way. One that keeps its sign moves evenly in its logarithm."""
    if share == 1:
        return last
    one_signed = np.sign(first) * np.sign(last) > 0
    growth = np.divide(last, first, out=np.ones_like(first), where=one_signed)
    return np.where(one_signed, first * growth**share, first + share * (last - first))


def _corrected(
    iteration: Iteration, predicted: Waypoint, linear: Linearisation | None
) -> tuple[Waypoint, Linearisation | None] | None:
    """Solve a system on the way, and return it with the last Jacobian; None if that fails."""
    equation, ledger = iteration.equation.equations.at(predicted.values), iteration.ledger
    try:
        start = equation.start()
        u = start + predicted.change
        now = Iterate(u, equation.residual(u))
        own = Iteration(equation, Tolerance(_RTOL, now), iteration.router, ledger)
        ending = own.run(now, linear, _JACOBIANS)
    except Fault as fault:
        ledger.fault = str(fault)
        return None
    if not ending.is_solved:
        return None
    return Waypoint(predicted.values, ending.last.u - start), ending.own or linear

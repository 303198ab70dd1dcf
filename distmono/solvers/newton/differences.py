"""Differences of the user's residual: to check its Jacobian, and along its parameters."""

import numpy as np

from distmono.solvers.newton.equations import Fault, SampleEquation
from distmono.solvers.newton.linearisation import Linearisation, norm
from distmono.solvers.newton.tolerance import Iterate
from distmono.solvers.rounding import EPSILON

_STEP = EPSILON ** (1 / 3)  # relative; it balances a central difference's two errors
_FACTORS = 1, 1e3, 1e-3, 1e6, 1e-6, 1e9  # on that step, tried until the differences agree
_AGREEMENT = 0.01
_UNEVEN = 0.73  # Steps of one length could be rounded alike, which would hide the round-off.


def mismatch(
    equation: SampleEquation, now: Iterate, linear: Linearisation, along: np.ndarray
) -> float:
    """The relative error of a Jacobian at `now` in the direction `along`, as far as it is certain.

    The forward and the backward difference disagree by their curvature, round-off and any kink, so
    only an error well beyond their disagreement counts.
    """
    length = linear.size(along)
    if not 0 < length < np.inf:
        return 0.0
    # On top of a large datum, a step in proportion to `u` would leave the linear range.
    variation, size = linear.size(now.u - now.u.mean()), linear.size(now.u)
    usual = along * ((max(_STEP * variation, _STEP**2 * size) or _STEP * length) / length)
    for factor in _FACTORS:
        move = factor * usual
        try:
            forward = linear.rows * (equation.residual(now.u + move) - now.r)
            backward = linear.rows * (now.r - equation.residual(now.u - _UNEVEN * move)) / _UNEVEN
        except Fault:
            continue
        true, claimed = (forward + backward) / 2, linear.rows * (linear.matrix @ move)
        doubt = norm(forward - backward) + EPSILON * norm(linear.rows * now.r)
        if doubt < _AGREEMENT * norm(true):
            gap = norm(true - claimed)
            return gap / max(norm(true), norm(claimed)) if gap > 10 * doubt else 0.0
    return 0.0


def slope(equation: SampleEquation, now: Iterate, parameter: int) -> np.ndarray:
    """The derivative of the residual with respect to one parameter, to second order.

    It is one-sided where the residual is undefined on the other side.
    """
    value, (low, high) = equation.values[parameter], equation.equations.ranges[parameter]
    scale = high - low or abs(value) or 1.0
    if value * low > 0 and value * high > 0:  # Such a range may span many decades.
        scale = min(scale, abs(value))
    step = (value + max(_STEP * scale, _STEP**2 * abs(value))) - value

    def change(steps: int) -> np.ndarray:
        values = equation.values.copy()
        values[parameter] += steps * step
        return equation.equations.at(values).residual(now.u) - now.r

    try:
        forward = change(1)
    except Fault:
        return (change(-2) - 4 * change(-1)) / (2 * step)
    try:
        return (forward - change(-1)) / (2 * step)
    except Fault:
        return (4 * forward - change(2)) / (2 * step)

"""The maximum principle inside the kernel for time steps. `stepping.extremes` is the reference.

Every array is real, and (unknowns, samples).
"""

import numpy as np

from distmono.backends.numba.compiler import kernel
from distmono.backends.steps import PrincipleRows, Rule


@kernel
def find_breaks(
    breaks: np.ndarray,
    bounds: np.ndarray,
    u: np.ndarray,
    new: np.ndarray,
    f1: np.ndarray,
    f2: np.ndarray,
    limits: PrincipleRows,
    time: float,
    rule: Rule,
) -> None:
    """Mark the samples whose step from `u` to `new` leaves its `bounds`, (samples, 2).

    A bound is found only as tightly as is needed to clear `new`, unless the sample breaks.
    """
    for k in range(len(breaks)):
        breaks[k], bounds[k, 0], bounds[k, 1] = False, -np.inf, np.inf
        if not limits.applies[k]:
            continue
        low = new_low = np.inf
        high = new_high = -np.inf
        change = 0.0
        for i in range(len(u)):
            if limits.slowness[i, k] > 0:
                low, high = min(low, u[i, k]), max(high, u[i, k])
            if limits.present[i, k]:
                new_low, new_high = min(new_low, new[i, k]), max(new_high, new[i, k])
                change = max(change, abs(new[i, k] - u[i, k]))
        noise = rule.of_change * change + rule.of_value * max(-low, high)
        if new_low < low:
            bounds[k, 0] = -_ceiling(-1.0, -low, k, f1, f2, limits, time)
        if new_high > high:
            bounds[k, 1] = _ceiling(1.0, high, k, f1, f2, limits, time)
        breaks[k] = max(bounds[k, 0] - new_low, new_high - bounds[k, 1]) > noise
        if breaks[k]:
            bounds[k, 0] = -_ceiling(-1.0, -low, k, f1, f2, limits, time)
            bounds[k, 1] = _ceiling(1.0, high, k, f1, f2, limits, time)
        elif bounds[k, 0] <= new_low and new_high <= bounds[k, 1]:
            bounds[k, 0], bounds[k, 1] = -np.inf, np.inf


@kernel
def clamp(u: np.ndarray, bounds: np.ndarray, limits: PrincipleRows) -> None:
    for k in range(len(bounds)):
        if np.isfinite(bounds[k, 0]) or np.isfinite(bounds[k, 1]):
            for i in range(len(u)):
                if limits.present[i, k]:
                    u[i, k] = min(max(u[i, k], bounds[k, 0]), bounds[k, 1])


@kernel
def _ceiling(
    sign: float,
    highest: float,
    k: int,
    f1: np.ndarray,
    f2: np.ndarray,
    limits: PrincipleRows,
    time: float,
) -> float:
    """An upper bound on `sign * u` after `time`, given its `highest` value at a row with mass."""
    top, growth = highest, 0.0
    for i in range(len(f1)):
        f, total = max(sign * f1[i, k], sign * f2[i, k]), limits.sums[i, k]
        has_mass = limits.slowness[i, k] > 0
        if total > 0:
            top = max(top, f / total)
            highest = highest if has_mass else max(highest, f / total)
        elif f > 0 and not has_mass:
            return np.inf
        growth = max(growth, -total * limits.slowness[i, k])
    rate = rate_at_top = 0.0
    for i in range(len(f1)):
        f, total = max(sign * f1[i, k], sign * f2[i, k]), limits.sums[i, k]
        rate = max(rate, (f - total * highest) * limits.slowness[i, k])
        rate_at_top = max(rate_at_top, (f - total * top) * limits.slowness[i, k])
    span = time / max(1 - growth * time, 0.0)
    from_highest = highest + (rate * span if rate > 0 else 0.0)
    return min(from_highest, top + (rate_at_top * span if rate_at_top > 0 else 0.0))

"""The fluxes out of a domain through each of its sides."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from distmono.core.arrays import ratio
from distmono.linalg.stencil import weighted
from distmono.problems.assembly import Equation
from distmono.problems.fields import OPEN, SIDES, Side, on_side, sides_of

_GIVEN = 1e20  # A given value is tied more strongly than by any conductance.


def fluxes(
    equation: Equation,
    f: Tensor,
    data: Mapping[Side, Tensor],
    held: Tensor | None,
    u: Tensor,
    steady: Tensor | None,
) -> dict[str, Tensor]:
    """Return the total outflow, (samples,), through each side and through the "fixed" cells.

    `u` covers the whole grid: it is (samples, *grid.shape).

    Where `u` is given, the outflow is whatever its cell does not pass on to its neighbours. In a
    steady solution that also holds on Robin sides, where `q u - g` could lose every digit.

    Args:
        steady: Marks the samples that have converged; None if `u` changes with time. What their
            residuals leave over, which is next to nothing, is shared among the outlets in
            proportion to their round-off, so that fluxes and sources balance.
    """
    grid, sealed = equation.grid, equation.stencil(sealed=True)
    whole, volume = sealed.grid, math.prod(grid.spacing)
    flows = [sealed.flows(u, axis) for axis in range(grid.ndim)]
    arriving = [-flow.diff(dim=dim) for dim, flow in enumerate(flows, 1)]
    left = sum(arriving, weighted(whole, equation.inside(f)))
    left = left if sealed.shift is None else left - sealed.shift * u
    held = torch.zeros_like(left, dtype=torch.bool) if held is None else held.expand_as(left)

    sides = sides_of(grid, *OPEN)
    given = sides_of(grid, "dirichlet") if grid.placement == "ends" else {}
    outlets = sides_of(grid, "dirichlet", "robin", "absorbing")
    parts, ties = {}, {}
    for name, side in sides.items():
        if name in given:  # At a corner, each side takes what arrives along its own axis.
            parts[name] = on_side(arriving[side[0]], side) * ~on_side(held, side)
            ties[name] = _GIVEN * on_side(sealed.magnitudes, side)
        else:
            rate, supply = equation.outflow(side, data.get(side, 0.0))
            parts[name] = weighted(whole, rate * on_side(u, side) - supply, skip=side[0])
            if steady is not None and name in outlets:
                ties[name] = rate.detach().abs()
        on_side(left, side).sub_(parts[name])
    parts["fixed"], left = left * held, left * ~held
    # A cell's imbalance goes to its sides, as far as they tie it more than its neighbours do.
    strength = sealed.magnitudes.expand(left.shape).clone()
    for name, tie in ties.items():
        on_side(strength, sides[name]).add_(tie)
    each, left = left / strength.where(strength > 0, 1), left.detach().clone()
    for name, tie in ties.items():
        share = tie * on_side(each, sides[name])
        parts[name] = parts[name] + share
        on_side(left, sides[name]).sub_(share.detach())

    totals = {name: _total(part) for name, part in parts.items()}
    if steady is not None:
        size, doubts = u.detach().abs(), {}
        for name, tie in ties.items():
            weakest = tie.minimum(on_side(sealed.magnitudes, sides[name]))
            doubts[name] = _total(weakest * on_side(size, sides[name]))
        doubts["fixed"] = _total(held * sealed.magnitudes * size)
        for name in doubts:
            doubts[name] = doubts[name] + _total(parts[name].detach().abs())
        surplus, overall = steady * _total(left), torch.stack(list(doubts.values())).sum(0)
        for name, doubt in doubts.items():
            totals[name] = totals[name] + surplus * ratio(doubt, overall)
    for name, (axis, end) in sides_of(grid, "periodic").items():
        totals[name] = (1 if end else -1) * _total(on_side(flows[axis], (axis, end)))
    return {name: volume * totals[name] for name in [*SIDES, "fixed"] if name in totals}


def _total(values: Tensor) -> Tensor:
    return values.flatten(1).sum(1)

"""The estimate of a solution's error, which is infinite wherever it cannot be trusted."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from distmono.core.arrays import norm, per_sample
from distmono.solvers import rounding
from distmono.solvers.system import System

RTOL = 1e-5
"""The solves' tolerance. It must reach the smoothest modes, which show least in a residual."""

_SINGULAR = 1e-3  # A matrix that makes more of round-off than this may be singular.


class Response(NamedTuple):
    """A few digits of the solutions `u` for new right-hand sides, and which were `solved`."""

    u: Tensor
    solved: Tensor


Respond = Callable[[System, Tensor], Response]
"""`respond(system, f)` solves with the system's matrices for `f`, (samples, *matrix.shape)."""


@torch.no_grad()
def correction(system: System, u: Tensor, respond: Respond) -> Response:
    """Return what the unknowns `u` lack, by solving `A e = f - A u`."""
    return respond(system, system.matrix.project(system.residual(u)))


@torch.no_grad()
def relative_error(system: System, whole: Tensor, lacking: Response, respond: Respond) -> Tensor:
    """Estimate the relative error of the solutions `whole` from their `correction`, (samples,).

    The correction misses whatever round-off hides in the residual, so a second solve measures how
    far that moves `u`. If it leaves hardly a digit, the matrix is singular to working precision and
    the error is infinite. Unknowns of very different units are also compared without them, and the
    larger error counts.
    """
    matrix = system.matrix
    drift = respond(system, rounding.probe(matrix, system.f))
    regular = drift.solved & (norm(rounding.unitless(matrix, drift.u)) < _SINGULAR)

    largest = per_sample(whole.abs().flatten(1).amax(1), whole)
    unit = largest.where(largest > 0, 1)  # It keeps the squares in range.
    u, e = whole / unit, system.on_grid(lacking.u) / unit
    if matrix.grid is None:
        hidden = drift.u * per_sample(norm(rounding.unitless(matrix, u)), u)
    else:  # A stencil's residual is made of differences, which hide next to nothing.
        hidden = torch.zeros_like(u)
    error = _relative(u, e, hidden)
    if matrix.balance is not None:
        error = error.maximum(_relative(*(rounding.unitless(matrix, x) for x in (u, e, hidden))))
    return error.where(regular & lacking.solved & ~error.isnan(), math.inf)


def _relative(u: Tensor, e: Tensor, hidden: Tensor) -> Tensor:
    """Return the error's norm over that of `u` or of the corrected `u`, whichever is less."""
    size = norm(e) + norm(hidden)
    return torch.where(size == 0, 0, size / norm(u).minimum(norm(u + e)))

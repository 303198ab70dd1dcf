"""When a nonlinear system has converged."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distmono.solvers.newton.linearisation import Linearisation, norm
from distmono.solvers.rounding import EPSILON

_NOISE = 4 * EPSILON  # of an evaluated residual, relative to the size of its terms


class Iterate(NamedTuple):
    """Unknowns, and the user's residual there."""

    u: np.ndarray
    r: np.ndarray


@dataclass(frozen=True, eq=False)
class Tolerance:
    """Two tests of a residual, which must both pass.

    Its plain norm must be within `rtol` of that at `start`. A few large rows, a large datum or a
    very poor start would let a wrong `u` pass that alone. So it must also pass a linear solve's
    test for the system `J u = f` that holds at `u`: with the rows equilibrated, and relative to
    what the best constant leaves of `f`.
    """

    rtol: float
    start: Iterate

    def relative(self, r: np.ndarray) -> float:
        return norm(r) / norm(self.start.r) if r.any() else 0.0

    def excess(self, now: Iterate, linear: Linearisation) -> float:
        """The factor by which the residual has yet to fall. Convergence is at one or less."""
        plain, size = self.relative(now.r) / self.rtol, linear.size(now.u)
        if size <= EPSILON * linear.size(self.start.u):  # Zero has no scale but the start's.
            return plain
        f, constant = linear.rows * (linear.matrix @ now.u), linear.image_of_a_constant
        f -= np.vdot(constant, f) * constant
        return max(plain, norm(linear.rows * now.r) / max(self.rtol * norm(f), _NOISE * size))

    def is_accurate(self, now: Iterate, error: float) -> bool:
        """Whether to accept an iterate that no step improves, given its relative `error`."""
        return self.relative(now.r) <= self.rtol and error <= self.rtol

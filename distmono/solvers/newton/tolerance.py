"""When a nonlinear system has converged."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distmono.linalg.balance import UNEVEN
from distmono.solvers.newton.coupling import CoupledBlocks
from distmono.solvers.newton.linearisation import Linearisation, norm
from distmono.solvers.rounding import EPSILON

_NOISE = 4 * EPSILON  # of an evaluated residual, relative to the size of its terms
_TINY = np.finfo(float).tiny
_UNLOADED = 1e-12  # A block whose load is this small beside its residual has a solution of zero.
_SMALLEST_UNIT = 1e-100  # A block that is smaller still, beside the largest, counts as zero.


class Iterate(NamedTuple):
    """Unknowns, and the user's residual there."""

    u: np.ndarray
    r: np.ndarray


@dataclass(frozen=True, eq=False)
class Tolerance:
    """Three tests of a residual, which must all pass.

    Its plain norm must be within `rtol` of that at `start`. A few large rows, a large datum or a
    very poor start would let a wrong `u` pass that alone. So it must also pass a linear solve's
    test for the system `J u = f` that holds at `u`: with the rows equilibrated, and relative to
    what the best constant leaves of `f`. Last, each of the `CoupledBlocks` must meet
    `rtol` relative to its own load, since its unknowns may be in far smaller units than the rest.
    """

    rtol: float
    start: Iterate

    def relative(self, r: np.ndarray) -> float:
        return norm(r) / norm(self.start.r) if r.any() else 0.0

    def excess(self, now: Iterate, linear: Linearisation) -> float:
        """The factor by which the residual has yet to fall. Convergence is at one or less."""
        excess = self._excess_of_the_whole(now, linear)
        if excess > 1:
            return excess
        blocks, rows = _blocks(now, linear), linear.rows
        if len(blocks) == 1:
            return excess
        loads = self._loads(now, linear, blocks)
        noise = _NOISE * blocks.norms(rows * (linear.magnitudes @ abs(now.u)))
        allowed, loaded = np.maximum(self.rtol * loads, noise).clip(min=_TINY), loads > 0
        return np.max(blocks.norms(rows * now.r)[loaded] / allowed[loaded], initial=excess)

    def evened(self, now: Iterate, linear: Linearisation) -> Linearisation:
        """Return `linear` in units in which no block is tiny, so that a step's size sees each."""
        blocks = _blocks(now, linear)
        if len(blocks) == 1:
            return linear
        loads = self._loads(now, linear, blocks)
        sizes = np.maximum(blocks.norms(now.u / linear.columns), loads) / np.sqrt(blocks.sizes)
        is_tiny = (loads > 0) & (UNEVEN * sizes < sizes.max())
        if not is_tiny.any():
            return linear
        units = np.where(is_tiny, sizes / sizes.max(), 1)
        return linear.in_units(linear.columns * units[blocks.labels], blocks)

    def vanished(self, now: Iterate, linear: Linearisation) -> np.ndarray:
        """Mark the unknowns of the blocks that have shrunk to the round-off of their start."""
        u, start, blocks = now.u / linear.columns, self.start.u / linear.columns, linear.blocks
        has_vanished = norm(u) < EPSILON * norm(start)
        if len(blocks) == 1 or has_vanished:
            return np.full(len(u), has_vanished)
        is_small = blocks.norms(u) < EPSILON * blocks.norms(start)
        return (is_small & (self._loads(now, linear, blocks) > 0))[blocks.labels]

    def _loads(self, now: Iterate, linear: Linearisation, blocks: CoupledBlocks) -> np.ndarray:
        """The norm of each block's own right-hand side at `now`, with the rows equilibrated.

        It is zero for a block whose solution is zero, which has no scale of its own.
        """
        loads = blocks.norms(linear.rows * (blocks.diagonal_part(linear.matrix) @ now.u - now.r))
        is_unloaded = loads <= _UNLOADED * blocks.norms(linear.rows * now.r)
        return np.where(is_unloaded | (loads <= _SMALLEST_UNIT * loads.max()), 0, loads)

    def _excess_of_the_whole(self, now: Iterate, linear: Linearisation) -> float:
        plain, size = self.relative(now.r) / self.rtol, linear.size(now.u)
        if size == 0:  # Zero has no scale, so it passes only if it is exact.
            return max(plain, 1 / self.rtol) if now.r.any() else 0.0
        f, constant = linear.rows * (linear.matrix @ now.u), linear.image_of_a_constant
        f -= np.vdot(constant, f) * constant
        return max(plain, norm(linear.rows * now.r) / max(self.rtol * norm(f), _NOISE * size))

    def is_accurate(self, now: Iterate, error: float) -> bool:
        """Whether to accept an iterate that no step improves, given its relative `error`."""
        return self.relative(now.r) <= self.rtol and error <= self.rtol


def _blocks(now: Iterate, linear: Linearisation) -> CoupledBlocks:
    """The Jacobian's blocks, split further by the sizes of the terms at `now`."""
    terms = linear.rows * (linear.magnitudes @ abs(now.u) + abs(now.r))
    return linear.blocks.split_at_gaps(terms)

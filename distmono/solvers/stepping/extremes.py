"""The maximum principle of `mass du/dt + A u = f`: the range that `u` cannot leave in a step."""

import math

import torch
from torch import Tensor

from distmono.core.arrays import per_sample, ratio
from distmono.linalg.matrix import ROUND_OFF
from distmono.solvers.stepping.runs import Runs


class Extremes:
    """Bounds on `u` after a step, for the samples that have a maximum principle.

    Those are the real ones whose capacity is diagonal, and whose matrices have no positive entry
    off the diagonal. A spatially constant U with `mass dU/dt + (A 1) U >= f` in every row then
    stays above `u` if it starts so. The same holds for backward Euler steps of any length.

    Attributes:
        applies: Marks those samples.
        sums: The sums of the matrix's rows, `A 1`.
        slowness: The reciprocal of each row's mass, or zero if it has none.
        present: Marks the rows that are not empty, as those of held cells are.
    """

    @torch.no_grad()
    def __init__(self, runs: Runs) -> None:
        matrix, mass = runs.system.matrix, runs.capacity.diagonal
        self.applies = torch.zeros(len(runs), dtype=torch.bool, device=mass.device)
        if runs.capacity.matrix is None:
            self.applies |= matrix.is_z_matrix
        if runs.dtype.is_complex and self.applies.any():
            loads, stages, _ = runs.forcing
            is_real = (loads.imag == 0).all(0) & (runs.start.imag == 0) & (stages.imag == 0).all()
            self.applies &= is_real.flatten(1).all(1)
        if not self.applies.any():
            return
        sums = matrix.apply(mass.new_ones(matrix.samples, *matrix.shape)).real
        self.sums = sums.where(sums.abs() > ROUND_OFF * matrix.magnitudes, 0)
        self.slowness = ratio(torch.ones_like(mass), mass)
        self.present = (mass > 0) | (matrix.magnitudes > 0)
        self.applies &= ((mass > 0) | (self.sums >= 0)).flatten(1).all(1)

    @torch.no_grad()
    def bounds(self, u: Tensor, f1: Tensor, f2: Tensor, time: float) -> tuple[Tensor, Tensor]:
        """The least and the greatest value, each (samples,), that `u` can reach within `time`.

        The right-hand side lies between `f1` and `f2` meanwhile.
        """
        u, f1, f2 = u.real, f1.real, f2.real
        return -self._ceiling(-u, -f1.minimum(f2), time), self._ceiling(u, f1.maximum(f2), time)

    @torch.no_grad()
    def excess(self, u: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """By how much each value lies above `high` (positive) or below `low` (negative)."""
        values = u.real
        excess = values - values.clamp(per_sample(low, values), per_sample(high, values))
        return excess.where(self.present & per_sample(self.applies, excess), 0)

    def _ceiling(self, u: Tensor, f: Tensor, time: float) -> Tensor:
        """The lower of two bounds: one starts at the highest value, and one above every level too.

        A row with a positive sum draws `u` towards a level, such as the value on a boundary. A row
        without mass takes it there at once.
        """
        has_mass = self.slowness > 0
        unbounded = torch.where(~has_mass & (f > 0), math.inf, -math.inf)
        levels = torch.where(self.sums > 0, f / self.sums, unbounded)
        highest = _largest(torch.where(has_mass, u, levels))
        growth = _largest(-self.sums * self.slowness).clamp(min=0)
        bounds = []
        for start in (highest, highest.maximum(_largest(levels))):
            rate = _largest((f - self.sums * per_sample(start, u)) * self.slowness)
            rise = rate * time / (1 - growth * time).clamp(min=0)
            bounds.append(start + rise.where(rate > 0, 0))
        return torch.fmin(*bounds)


def _largest(values: Tensor) -> Tensor:
    return values.flatten(1).amax(1)

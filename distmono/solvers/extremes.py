"""The maximum principle of `mass du/dt + A u = f`: the range that `u` cannot leave in a step."""

import math

import torch
from torch import Tensor

from distmono.core.arrays import per_sample
from distmono.solvers.system import System


class Extremes:
    """Bounds on `u` after a step, for the samples that have a maximum principle.

    Those are the real ones whose matrices have no positive entry off the diagonal. A spatially
    constant U with `mass dU/dt + (A 1) U >= f` in every row then stays above `u` if it starts so.
    The same holds for backward Euler steps of any length.
    """

    @torch.no_grad()
    def __init__(self, system: System, mass: Tensor, u: Tensor) -> None:
        matrix, f = system.matrix, system.f
        self._applies = matrix.is_z_matrix.expand(len(f))
        if f.is_complex():
            self._applies = self._applies & ((f.imag == 0) & (u.imag == 0)).flatten(1).all(1)
        self.apply_to_any = bool(self._applies.any())
        if not self.apply_to_any:
            return
        self._free = mass > 0  # Held cells and those outside the domain have no mass.
        slowness = torch.where(self._free, 1 / mass, 0)
        sums = matrix.apply(mass.new_ones(matrix.samples, *matrix.shape)).real
        self._source, self._decay = f.real * slowness, sums * slowness
        self._growth = _largest(-self._decay).clamp(min=0)
        # A row with a positive sum draws u towards a level, such as the value on a boundary.
        drawn, levels = self._decay > 0, self._source / self._decay
        self._levels = {sign: _largest((sign * levels).where(drawn, -math.inf)) for sign in (1, -1)}

    @torch.no_grad()
    def excess(self, old: Tensor, new: Tensor, time: float) -> Tensor:
        """Return by how much each value of `new` lies beyond what `old` can reach within `time`.

        It is positive above the upper bound, negative below the lower one, and otherwise zero.
        """
        values = new.real
        low, high = -self._ceiling(-1, old.real, time), self._ceiling(1, old.real, time)
        excess = values - values.clamp(per_sample(low, values), per_sample(high, values))
        return excess.where(self._free & per_sample(self._applies, excess), 0)

    def _ceiling(self, sign: int, u: Tensor, time: float) -> Tensor:
        """Return an upper bound on `sign * u` after `time`, (samples,).

        It is the lower of two: one starts at the highest value, and one above every level too.
        """
        highest = _largest((sign * u).where(self._free, -math.inf))
        bounds = []
        for start in (highest, highest.maximum(self._levels[sign])):
            rate = _largest(sign * self._source - self._decay * per_sample(start, u))
            rise = rate * time / (1 - self._growth * time).clamp(min=0)
            bounds.append(start + rise.where(rate > 0, 0))
        return torch.fmin(*bounds)


def _largest(values: Tensor) -> Tensor:
    return values.flatten(1).amax(1)

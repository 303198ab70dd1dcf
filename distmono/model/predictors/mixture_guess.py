"""A mixture's prediction as the first guess of a solve."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from distmono.mixture import MoNO
from distmono.solvers import System
from distmono.solvers.accelerator import Accelerator
from distmono.solvers.updates import Guarded


@dataclass(frozen=True, eq=False)
class MixtureGuess(Accelerator):
    """The accelerator that turns a mixture's prediction into the initial guess of a solve.

    It is not stored: a model makes one if it has a mixture and a problem on a grid.
    """

    mono: MoNO
    problem: Any

    name = "mixture"
    guesses = True

    def suits(self, system: System) -> bool:
        """Whether `system` is the model's problem on the same domain, with scalar fields.

        Unlike other accelerators, a neural operator suits any grid of its domain.
        """
        own, grid = self.problem.grid, system.grid
        if grid is None or system.problem.name != self.problem.name:
            return False
        spaces = self.mono.source.space, self.mono.target.space
        scalar = all(space.channels == 1 and space.grid.ndim == grid.ndim for space in spaces)
        parts = *self.mono.source.parts, self.mono.target
        scalar &= all(part.plain is None for part in parts)
        return scalar and (own.boundary, own.extent) == (grid.boundary, grid.extent)

    def guess(self, system: System) -> Tensor | None:
        grid, x = system.problem.grid, system.fields.get(self.problem.pair[0])
        if x is None or x.is_complex():
            return None
        # The training data's points may have been placed otherwise than a solver's.
        source, target = self.mono.source.parts[0].grid, self.mono.target.grid
        y = self.mono.answer(grid.resample(x.detach(), source), judged=False).y
        y = target.resample(y.reshape(-1, *target.shape).double(), grid)
        start = system.unknowns_of(y.nan_to_num(0, 0, 0), "the guess").to(system.f)
        # A line search scales the guess to this `f`, and to nothing if it is no use.
        return Guarded(system.matrix).step(system.f, start.expand_as(system.f))[0]

"""The router's fit: what the user's functions cost, and how much more leaves help."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import torch

from distmono import files
from distmono.solvers.newton import ordering
from distmono.solvers.newton.equations import Equations, Fault
from distmono.solvers.newton.kriging import Kriging
from distmono.solvers.newton.leaves import LeafJacobians
from distmono.solvers.newton.linearisation import Linearisation
from distmono.solvers.newton.router import NewtonRouter
from distmono.solvers.newton.sweep import room
from distmono.solvers.newton.system import Primer
from distmono.work.runner import StagedFit
from distmono.work.timing import Stopwatch

_FEW, _MANY = 4, 24  # leaves, at which a frozen step is tried
_TRIED = 8  # systems
_GAINS = 0.02, 1.0
_DIGITS = 0.1, 12.0  # the least and the most that a step is taken to gain


@dataclass(frozen=True)
class RouterFit:
    """Times and tries frozen steps on the `primer`'s last systems, with leaves at its first."""

    file: str
    equations: Equations
    primer: Primer

    def staged(self) -> StagedFit:
        return StagedFit(self.file, self._run)

    def outcome(self) -> tuple[NewtonRouter, dict[str, float]]:
        """The router, and the seconds of each part of a step."""
        found = files.read_json(self.file)
        seconds, router = found["seconds"], NewtonRouter()
        if seconds:
            dear, cheap = (
                seconds["jacobian"] + seconds["factors"],
                seconds["residual"] + seconds["solve"],
            )
            router = replace(router, jacobian=dear / cheap, gain=found["gain"])
        return router, seconds

    def _run(self, device: torch.device) -> None:
        watches = defaultdict[str, Stopwatch](Stopwatch)
        try:
            gain = self._gain(watches)
        except Fault:  # The solves got by without this call, and the default router will do.
            files.write_json(self.file, {"seconds": {}})
            return
        seconds = {name: statistics.median(watch.laps) for name, watch in watches.items()}
        files.write_json(self.file, {"gain": gain, "seconds": seconds})

    def _gain(self, watches: defaultdict[str, Stopwatch]) -> float:
        """The slope of the logarithm of a step's digits against that of the number of leaves."""
        primer = self.primer
        points, known = (
            ordering.coordinates(primer.table, primer.ranges),
            len(primer.table) - _TRIED,
        )
        guess = Kriging(primer.kernel, known, self.equations.size, self.equations.dtype)
        guess.extend(points[:known], primer.changes[:known])
        many = min(_MANY, known)
        leaves, digits = LeafJacobians(primer.kernel, many, room()), []
        for count, row in enumerate(range(many), 1):
            equation = self.equations.at(primer.table[row])
            u = equation.start() + primer.changes[row]
            with watches["jacobian"]:
                matrix = equation.jacobian(u)
            with watches["factors"]:
                own = Linearisation.of(matrix)
            if not leaves.is_full:
                leaves.add(points[row], own)
            if count in (_FEW, many):
                tried = range(known, len(points))
                each = [self._digits(row, points[row], guess, leaves, watches) for row in tried]
                digits.append(statistics.median(each))
        return float(np.clip(math.log(digits[1] / digits[0]) / math.log(many / _FEW), *_GAINS))

    def _digits(
        self,
        row: int,
        point: np.ndarray,
        guess: Kriging,
        leaves: LeafJacobians,
        watches: defaultdict[str, Stopwatch],
    ) -> float:
        """The digits that one frozen step gains on the guess for a solved system."""
        equation, change = self.equations.at(self.primer.table[row]), guess(point)
        u, frozen = equation.start() + change, leaves.at(point)
        if frozen is None:
            raise Fault("no Jacobian could be factorised")
        with watches["residual"]:
            r = equation.residual(u)
        with watches["solve"]:
            step = -frozen.solve(r)
        error = change - self.primer.changes[row]
        before, after = frozen.size(error), frozen.size(error + step)
        return float(
            np.clip(math.log10(before / after) if before and after else math.inf, *_DIGITS)
        )

"""Whether a growing basis will repay its solves, judged by how fast its residuals fall."""

import math
from typing import NamedTuple

import numpy as np

from distmono.linalg import Affine
from distmono.solvers.correctors.shared_factors import LANES
from distmono.solvers.costs import COSTS
from distmono.solvers.projection import costs
from distmono.solvers.projection.residuals import largest_rank

FEWEST_SYSTEMS = 128
"""Fewer systems than this would not repay finding out whether a basis serves them."""

_COPIES = 3  # of the vectors: they are kept in two norms, and copied as they grow
_SNAPSHOT = 1.5  # what a vector may cost, in solves on the mesh, with its probes and its projection
_SLOWING = 1.3  # Residuals fall ever more slowly, so the vectors still needed are this many more.
_WORTH_IT = 0.7  # The basis must promise to leave less than this share of the classical cost.
_DEAREST_ANSWER = 0.35  # as a share of a solve on the mesh
_TRIAL = 3  # marks before the first judgement
_TRIAL_SHARE = 0.02  # of a large batch, which is worth risking on a slow start
_REMEMBERED = 16  # systems, over which the share that is served is averaged
_ENOUGH = 0.3  # A basis that serves this share is worth trying, whatever its progress.
_LATELY = 3  # marks over which the rate is taken


class _Mark(NamedTuple):
    """The typical number of correct digits in a residual, after so many vectors were added."""

    vectors: int
    digits: float


class Outlook:
    """The progress of a basis for the family of the matrix `typical`, within `most_bytes`.

    Attributes:
        most: The largest rank that the basis may reach.
    """

    def __init__(self, typical: Affine, loads: int, most_bytes: int) -> None:
        self._typical, self._marks = typical, list[_Mark]()
        self._vectors, self._seen = 0, list[float]()
        fitting = most_bytes // (_COPIES * typical.size * typical.dtype.itemsize)
        self.most = min(typical.size + LANES, fitting, largest_rank(len(typical.terms), loads))
        self._served = 0.0

    def count(self, served: int, tried: int) -> None:
        """Take in how many of some new systems the basis has served as it was."""
        kept = (1 - 1 / _REMEMBERED) ** tried
        self._served = kept * self._served + (1 - kept) * served / tried

    def note(self, residuals: np.ndarray, vectors: int) -> None:
        """Take in a probe's relative residuals, after which so many `vectors` were added."""
        self._seen += residuals.tolist()
        self._vectors += vectors
        if self._vectors >= LANES * (len(self._marks) + 1):
            typical = float(np.clip(np.median(self._seen), 1e-300, 1e300))
            self._marks.append(_Mark(self._vectors - vectors, -math.log10(typical)))
            self._seen = []

    def has_room(self, rank: int, classical: float, together: int) -> bool:
        """Whether a basis of this rank may grow, if it answers so many samples `together`."""
        affordable = self._answer(rank + LANES, together) < _DEAREST_ANSWER * classical
        return rank + LANES <= self.most and affordable

    def pays(self, rtol: float, classical: float, systems: int, together: int) -> bool:
        """Whether so many `systems` would cost clearly less with the basis, grown as they need."""
        if not self._vectors:
            return systems >= FEWEST_SYSTEMS and self.has_room(0, classical, together)
        if self._served > _ENOUGH or len(self._marks) < _TRIAL:
            return True
        is_early = self._vectors < _TRIAL_SHARE * systems
        if is_early and self.has_room(self._vectors, classical, together):
            return True
        first, last = self._marks[max(0, len(self._marks) - 1 - _LATELY)], self._marks[-1]
        lacking, gained = -math.log10(rtol) - last.digits, last.digits - first.digits
        if lacking <= 0:
            return True
        if gained <= 0:
            return False
        rank = last.vectors + math.ceil(
            _SLOWING * lacking * (last.vectors - first.vectors) / gained
        )
        if not self.has_room(min(rank, self._typical.size - 1), classical, together):
            return False
        learning = _SNAPSHOT * classical * max(0, rank - self._vectors)
        return learning + systems * self._answer(rank, together) < _WORTH_IT * systems * classical

    def _answer(self, rank: int, together: int) -> float:
        """The cost of an answer. A call of few systems goes straight to the kernel."""
        cost = costs.projection(self._typical, len(self._typical.terms), rank, together)
        return cost - COSTS.basis_call / together if together <= LANES else cost

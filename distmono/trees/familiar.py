"""Out-of-distribution detection: whether an input is like those that its leaf was fitted to.

A probe, shared by all leaves, reduces an input to its leading POD coordinates and the size of
what they miss. Each leaf keeps an envelope round its own inputs' readings. The coordinates
catch a wrong amplitude or shape, and the remainder catches roughness.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from distmono.core.devices import resident
from distmono.networks import Space
from distmono.networks.bases import pod

_RANK = 16
_QUANTILE = 0.99
_MARGIN = 1.1
# Inputs are scaled to unit spread, so this much is round-off.
_NEGLIGIBLE = 1e-4
_SLIGHT_DETAIL = 1e-2  # Resampling may always lose this much of an input.


def usual_limit(sizes: Tensor, margin: float) -> Tensor:
    """The 99th percentile of `sizes`, times `margin`."""
    return margin * sizes.quantile(_QUANTILE)


def _farthest(centre: Tensor, radii: Tensor) -> float:
    """A close upper bound on the distance from the origin of an ellipsoid within the unit box.

    Every Lagrange multiplier above the largest squared radius gives such a bound.
    """
    multipliers = radii.max() ** 2 + torch.logspace(-6, 1, 64)
    terms = centre**2 / (multipliers[:, None] - radii**2)
    return float((multipliers * (1 + terms.sum(1))).min().sqrt())


@dataclass(frozen=True, eq=False)
class Probe:
    """A POD basis of the inputs, on which they are projected to test whether they are familiar.

    `mean` is the mean input and `root` the square roots of the quadrature weights, both (size,).
    `basis`, (rank, size), has orthonormal rows, and applies to `(x - mean) * root`.
    """

    mean: Tensor
    root: Tensor
    basis: Tensor

    @classmethod
    def of(cls, space: Space, sample: Tensor) -> "Probe":
        mean, root = sample.flatten(1).mean(0), space.weights().sqrt()
        # Few samples would lie in the span of their own modes, and new ones would not.
        rank = max(1, min(_RANK, len(sample) // 16, space.size // 2))
        return cls(mean, root.float(), (pod(space, rank, sample.flatten(1) - mean) * root).float())

    def read(self, x: Tensor) -> Tensor:
        """The readings, (samples, rank + 1): POD coordinates, then the projection error's norm."""
        mean, root, basis = (
            resident(part, x.device) for part in (self.mean, self.root, self.basis)
        )
        centred = (x.detach().flatten(1) - mean) * root
        along = centred @ basis.T
        remainder = centred.addmm(along, basis, alpha=-1).norm(dim=1, keepdim=True)
        return torch.cat([along, remainder], dim=1)


@dataclass(frozen=True, eq=False)
class Envelopes:
    """The region of `Probe` readings that each leaf counts as familiar.

    `rows` is (leaves, 2 * rank + 1): the centre and the radii of an ellipsoid of POD coordinates,
    and the largest usual norm of the remainder.
    """

    rows: Tensor

    @staticmethod
    def around(readings: Tensor) -> Tensor:
        """One leaf's row, enclosing nearly all of `readings`. Fewer readings widen its margin."""
        along, remainder = readings[:, :-1], readings[:, -1]
        centre, spread = along.mean(0), along.std(0, correction=0).clamp_min(_NEGLIGIBLE)
        distance = ((along - centre) / spread).norm(dim=1)
        margin = _MARGIN + 10 / len(readings)
        reach, most = usual_limit(distance, margin), usual_limit(remainder, margin)
        return torch.cat([centre, spread * reach.clamp_min(1), most.clamp_min(_NEGLIGIBLE)[None]])

    @staticmethod
    def joined(row: Tensor, other: Tensor) -> Tensor:
        """The row that encloses two others. Its ellipsoid is shaped like the box round theirs."""
        rows = torch.stack([row, other])
        centres, radii = rows[:, :-1].chunk(2, dim=1)
        low, high = (centres - radii).amin(0), (centres + radii).amax(0)
        middle, halves = (low + high) / 2, (high - low) / 2
        growth = max(map(_farthest, (centres - middle) / halves, radii / halves))
        return torch.cat([middle, growth * halves, rows[:, -1:].amax(0)])

    def draw(self, leaf: int, count: int, generator: torch.Generator) -> Tensor:
        """Normal POD coordinates, (count, rank), about as spread as those of a leaf's inputs."""
        centre, radii = self.rows[leaf, :-1].chunk(2)
        # The radii are standard deviations times the margin and a high quantile of the distance.
        reach = _MARGIN * (len(centre) ** 0.5 + 2.5)
        return centre + radii / reach * torch.randn(count, len(centre), generator=generator)

    @classmethod
    def unbounded(cls, probe: Probe, most: Tensor) -> "Envelopes":
        """One envelope that limits only the remainder."""
        zeros = torch.zeros(len(probe.basis), dtype=most.dtype)
        return cls(torch.cat([zeros, zeros + torch.inf, most[None]])[None])

    def reach(self, readings: Tensor, leaf: Tensor) -> Tensor:
        """The sizes of the coordinates and the remainder relative to the envelope, (samples, 2).

        A value of 1 lies on the envelope of the sample's `leaf`.
        """
        rank = (self.rows.shape[1] - 1) // 2
        own = resident(self.rows, leaf.device).index_select(0, leaf)
        along = ((readings[:, :rank] - own[:, :rank]) / own[:, rank:-1]).norm(dim=1)
        return torch.stack([along, readings[:, -1] / own[:, -1].clamp_min(1e-30)], dim=1)

    @staticmethod
    def beyond(reach: Tensor) -> Tensor:
        # Written so that a reading that overflowed counts as outside.
        return ~((reach[:, 0] <= 1) & (reach[:, 1] <= 1))

    def too_fine(self, lost: Tensor, leaf: Tensor) -> Tensor:
        """Whether the detail that resampling `lost` exceeds the usual remainder of each `leaf`."""
        usual = resident(self.rows, leaf.device)[:, -1].index_select(0, leaf)
        return ~(lost <= usual.clamp_min(_SLIGHT_DETAIL))

    def outside(self, readings: Tensor, leaf: Tensor) -> Tensor:
        return self.beyond(self.reach(readings, leaf))

"""The coordinates in which a tree clusters a family, chosen so that solutions vary evenly."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from distmono.networks import Entries, Space

_MARGIN = 0.05  # of a coordinate's range in training; a weight further out is unfamiliar


@dataclass(frozen=True, eq=False)
class Chart:
    """Maps a family's weights, (samples, terms), to the points that the tree clusters.

    Each weight gives two parts, its real and its imaginary one.

    Attributes:
        signs: (2 terms,): the sign of a part whose logarithm is taken, and 0 for any other.
        low: The least value of each part in training, after any logarithm. `high` is the greatest.
        metric: (2 terms, 2 terms). Distances between points are about the relative changes of the
            solution, leaving out a mere change of its scale, which needs no other basis.
    """

    signs: Tensor
    low: Tensor
    high: Tensor
    metric: Tensor

    @classmethod
    def plain(cls, terms: int) -> "Chart":
        """The identity chart."""
        zeros = torch.zeros(2 * terms, dtype=torch.float64)
        return cls(zeros, zeros, zeros, torch.eye(2 * terms, dtype=torch.float64))

    @classmethod
    def fit(cls, weights: Tensor, pilots: Tensor, overlaps: Tensor) -> "Chart":
        """Fit a chart to the training `weights`, from the solutions' sensitivities at `pilots`.

        `weights` is (samples, terms) and `pilots` is (pilots, terms). `overlaps` is
        (pilots, terms, terms): the Gram matrix of each solution's derivatives by the weights.
        """
        parts, at = _parts(weights), _parts(pilots)
        turns = torch.tensor([1, 1j], dtype=torch.complex128)
        gram = torch.kron(
            overlaps.to(turns.dtype).contiguous(), torch.outer(turns.conj(), turns)[None]
        ).real
        slopes = gram.diagonal(dim1=1, dim2=2).clamp_min(1e-300).log() / 2
        # A modulus acts through its ratio to the others, and a squared frequency by its difference.
        evener = (slopes + at.abs().log()).std(0) < slopes.std(0)
        signs = parts[0].sign() * (evener & (parts * parts[0].sign() > 0).all(0))
        stretch = at.where(signs != 0, 1) * (parts.amax(0) > parts.amin(0))
        gram = (gram * stretch[:, :, None] * stretch[:, None, :]).nan_to_num(0, 0, 0)
        # No pilot at a resonance may outvote all the others.
        sizes = gram.diagonal(dim1=1, dim2=2)
        chart = replace(cls.plain(weights.shape[1]), signs=signs)
        values = chart._values(weights)
        spread = values.std(0).nan_to_num(0)
        effect = (sizes * spread**2).sum(1).clamp_min(1e-300)
        mean = (gram * torch.outer(spread, spread) / effect[:, None, None]).mean(0)
        strengths, directions = torch.linalg.eigh(mean)
        metric = directions * strengths.clamp_min(0).sqrt() / spread.where(spread > 0, 1)[:, None]
        return replace(chart, low=values.amin(0), high=values.amax(0), metric=metric)

    @property
    def space(self) -> Space:
        return Space(Entries((len(self.signs),)))

    @property
    def middle(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def familiar_range(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest value of each part that is not `outside`."""
        margin = _MARGIN * (self.high - self.low) + 1e-9 * self.high.abs()
        return self.low - margin, self.high + margin

    def points(self, weights: Tensor) -> Tensor:
        """The tree's inputs, (samples, 1, 2 terms)."""
        values = self._values(weights) - self.middle
        # Part by part, since a product of matrices would round a sample by its place in the batch.
        points = torch.zeros_like(values)
        for part in self.metric.any(1).nonzero()[:, 0].tolist():
            points.addcmul_(values[:, part, None], self.metric[part])
        return points[:, None].float()

    def outside(self, weights: Tensor) -> Tensor:
        """Marks the samples with some weight beyond its range in training."""
        values, (least, greatest) = self._values(weights), self.familiar_range
        return ((values < least) | (values > greatest)).any(1)

    def _values(self, weights: Tensor) -> Tensor:
        parts = _parts(weights)
        return (parts * self.signs).clamp_min(1e-300).log().where(self.signs != 0, parts)

    def tensors(self) -> dict[str, Tensor]:
        return {f"chart.{field.name}": getattr(self, field.name) for field in fields(self)}

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor]) -> "Chart":
        return cls(*(tensors[f"chart.{field.name}"] for field in fields(cls)))


def _parts(weights: Tensor) -> Tensor:
    numbers = weights.detach().to("cpu", torch.complex128).resolve_conj()
    return torch.view_as_real(numbers).flatten(1)

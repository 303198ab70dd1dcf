"""Relative L2 errors of a function and of its gradient."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from distmono.core.devices import resident
from distmono.networks.space import Space


def label_sizes(sizes: Tensor) -> Tensor:
    """The denominators of relative errors, (samples,), from the labels' norms `sizes`.

    A vanishing label would outweigh the rest, so its norm is replaced by the mean.
    """
    usual = sizes.mean()
    return sizes.where(sizes > 1e-6 * usual, usual.where(usual > 0, 1))


def relative_errors(predicted: Tensor, y: Tensor, root: Tensor) -> Tensor:
    """Each sample's relative error, in the norm whose weights have the square roots `root`."""
    sizes = label_sizes((y * root).flatten(1).norm(dim=1))
    return ((predicted - y) * root).flatten(1).norm(dim=1) / sizes


@dataclass(frozen=True, eq=False)
class RelativeLoss:
    """The relative L2 error where `mask` is true, plus `slopes` times that of the gradient.

    A label whose gradient is under a hundredth of its size per cell is taken to have that much.
    """

    space: Space
    mask: Tensor | None = None
    slopes: float = 0.0

    @cached_property
    def root(self) -> Tensor:
        """The square roots of the quadrature weights, of shape (channels, *grid)."""
        root = self.space.weights().sqrt().view(self.space.shape)
        return (root if self.mask is None else root * self.mask).float()

    def images(self, fields: Tensor) -> Iterator[Tensor]:
        """Yield a linear image of `fields`, (samples, entries), for each term of the loss.

        A row's Euclidean norm is that term's norm: L2, and with `slopes` the H1 seminorm times the
        smallest spacing.
        """
        root = resident(self.root, fields.device).to(fields)
        yield (fields * root).flatten(1)
        if self.slopes:
            spacing, parts = self.space.grid.spacing, []
            for axis, step in enumerate(spacing, -len(spacing)):
                cells = root.shape[axis] - 1
                both = root.narrow(axis, 0, cells).minimum(root.narrow(axis, 1, cells))
                parts.append((fields.diff(dim=axis) * (both * (min(spacing) / step))).flatten(1))
            yield torch.cat(parts, dim=1)

    def factors(self, y: Tensor) -> list[Tensor]:
        """For each term of the loss, the multiplier of each absolute error, (samples,)."""
        values, *slopes = (image.norm(dim=1) for image in self.images(y))
        values = label_sizes(values)
        return [1 / values, *(self.slopes / size.maximum(values / 100) for size in slopes)]

    def __call__(self, network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        terms = zip(self.images(network(x) - y), self.factors(y), strict=True)
        return torch.stack([image.norm(dim=1) * factor for image, factor in terms]).sum(0)


def emphasised(losses: Tensor, emphasis: float) -> Tensor:
    """The mean along the last axis, with each loss weighted by its own power `emphasis`."""
    if not emphasis:
        return losses.mean(-1)
    weights = emphases(losses, emphasis)
    return (losses * weights).sum(-1) / weights.sum(-1)


def emphases(losses: Tensor, emphasis: float) -> Tensor:
    return (losses.detach() + 1e-12) ** emphasis

"""The discrete function spaces of a network's inputs and outputs."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from distmono.core.grid import Grid


@dataclass(frozen=True)
class Space:
    """Functions with `channels` components on `grid`."""

    grid: Grid
    channels: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.channels, *self.grid.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def weights(self) -> Tensor:
        """The quadrature weight of each entry of a flattened function, on a domain of volume 1."""
        weights = self.grid.weights().flatten()
        return (weights / weights.sum()).repeat(self.channels)

    def features(self) -> Tensor:
        """Each point's position as a network sees it, of shape (points, features).

        A periodic axis is wrapped round a circle, so that functions of it are periodic too.
        """
        unit = self.grid.coordinates().flatten(0, -2) / torch.tensor(self.grid.extent)
        columns = []
        for along, periodic in zip(unit.T, self.grid.periodic, strict=True):
            angle = 2 * math.pi * along
            columns += [angle.cos(), angle.sin()] if periodic else [2 * along - 1]
        return torch.stack(columns, dim=1).float()

    def describe(self) -> dict[str, Any]:
        return {"grid": asdict(self.grid), "channels": self.channels}

    @classmethod
    def restore(cls, description: dict[str, Any]) -> "Space":
        return cls(Grid(**description["grid"]), int(description["channels"]))

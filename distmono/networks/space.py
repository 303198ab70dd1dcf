"""Discrete function spaces: points with their quadrature weights, and a number of channels."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from distmono.core.grid import Grid


class Points(Protocol):
    """Where a function has its values. A `Grid` is one kind, and `Entries` another."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def weights(self) -> Tensor:
        """The quadrature weights, as float64 of that shape. Only their ratios matter."""


@dataclass(frozen=True)
class Entries:
    """Points of equal weight and no known position, such as parameters or a matrix's unknowns."""

    shape: tuple[int, ...]

    def weights(self) -> Tensor:
        return torch.ones(self.shape, dtype=torch.float64)


@dataclass(frozen=True)
class Space:
    """Functions with `channels` components at `points`, with the L2 norm of their quadrature.

    Trees, POD bases and dense networks need no more than that. Whatever convolves, differentiates
    or interpolates asks for `grid`.
    """

    points: Points
    channels: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.channels, *self.points.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def weights(self) -> Tensor:
        """The quadrature weight of each entry of a flattened function, on a domain of volume 1."""
        weights = self.points.weights().flatten()
        return (weights / weights.sum()).repeat(self.channels)

    @cached_property
    def grid(self) -> Grid:
        """The points as a grid. Those that lie on none are laid out, in their order, as cells."""
        if isinstance(self.points, Grid):
            return self.points
        return Grid(self.points.shape, placement="centres")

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
        """The space as JSON, from which `restore` rebuilds it."""
        if isinstance(self.points, Entries):
            return {"entries": list(self.points.shape), "channels": self.channels}
        if isinstance(self.points, Grid):
            return {"grid": asdict(self.points), "channels": self.channels}
        raise TypeError(f"points of the type {type(self.points).__name__} cannot be stored")

    @classmethod
    def restore(cls, description: Mapping[str, Any]) -> "Space":
        channels = int(description["channels"])
        if "entries" in description:
            return cls(Entries(tuple(map(int, description["entries"]))), channels)
        return cls(Grid(**description["grid"]), channels)

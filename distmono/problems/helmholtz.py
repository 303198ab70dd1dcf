"""The indefinite Helmholtz equation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core.errors import InputError
from distmono.problems.elliptic import Elliptic
from distmono.problems.grid_system import GridSystem
from distmono.problems.random_fields import gaussian_field

_SOURCE, _SOURCE_WIDTH = (0.3, 0.4, 0.55), 0.05  # off every axis of symmetry


@dataclass(frozen=True)
class Helmholtz(Elliptic):
    """`-Laplace(u) - k^2 u = f`, real or complex. An absorbing side has `du/dn - i k u = g`.

    A random `k` is `wavenumber * (1 + variation * g)`, with `g` a smooth field of unit variance,
    and `f` is always the same small source. Given a number of `parameters`, `g` is a combination
    of that many fixed fields, with uniform weights.
    """

    wavenumber: float = 25.0
    variation: float = 0.2
    parameters: int | None = None

    name = "helmholtz"
    suits_gpus = False
    fields = ("k", "f")
    pair = ("k", "u")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.parameters is not None and self.parameters < 1:
            raise InputError(f"parameters must be 1 or more, not {self.parameters}")

    def system(
        self, k: Any, f: Any, *, boundary: Any = None, robin: Any = None, fixed: Any = None
    ) -> GridSystem:
        return self._assemble({"k": k}, f=f, boundary=boundary, robin=robin, fixed=fixed)

    def draw(self, count: int, seed: int) -> dict[str, Tensor]:
        grid, rng = self.grid, np.random.default_rng(seed)
        if self.parameters is None:
            g = _unit(gaussian_field(grid, count, rng))
        else:
            shapes = _unit(gaussian_field(grid, self.parameters, np.random.default_rng(0), decay=2))
            weights = rng.uniform(-1, 1, (count, self.parameters)) * (3 / self.parameters) ** 0.5
            g = torch.tensordot(torch.from_numpy(weights), shapes, 1)
        offsets = grid.coordinates() / torch.tensor(grid.extent) - torch.tensor(
            _SOURCE[: grid.ndim]
        )
        f = (-offsets.square().sum(-1) / (2 * _SOURCE_WIDTH**2)).exp()
        return {"k": self.wavenumber * (1 + self.variation * g), "f": f.expand_as(g)}

    def _reaction(self, fields: Mapping[str, Tensor]) -> Tensor:
        return -fields["k"].square()

    def _absorption(self, fields: Mapping[str, Tensor]) -> Tensor:
        return -1j * fields["k"]


def _unit(fields: Tensor) -> Tensor:
    return fields / fields.std(tuple(range(1, fields.ndim)), keepdim=True)

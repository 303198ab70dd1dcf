"""Poisson's equation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from distmono.problems.elliptic import Elliptic
from distmono.problems.grid_system import GridSystem
from distmono.problems.random_fields import forcing


@dataclass(frozen=True)
class Poisson(Elliptic):
    """`-Laplace(u) = f`."""

    name = "poisson"
    fields = ("f",)
    pair = ("f", "u")

    def system(
        self, f: Any, *, boundary: Any = None, robin: Any = None, fixed: Any = None
    ) -> GridSystem:
        return self._assemble({}, f=f, boundary=boundary, robin=robin, fixed=fixed)

    def draw(self, count: int, seed: int) -> dict[str, Tensor]:
        return {"f": forcing(self.grid, count, np.random.default_rng(seed))}

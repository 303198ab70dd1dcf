"""The screened Poisson equation, which the router paper's tables call Helmholtz."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from distmono.problems.elliptic import Elliptic
from distmono.problems.grid_system import GridSystem
from distmono.problems.random_fields import forcing, gaussian_field


@dataclass(frozen=True)
class ScreenedPoisson(Elliptic):
    """`-Laplace(u) + c u = f` with `c >= 0`. A random `c` is `exp` of a Gaussian field."""

    name = "screened-poisson"
    fields = ("c", "f")
    pair = ("f", "u")

    def system(
        self, c: Any, f: Any, *, boundary: Any = None, robin: Any = None, fixed: Any = None
    ) -> GridSystem:
        return self._assemble({"c": c}, f=f, boundary=boundary, robin=robin, fixed=fixed)

    def draw(self, count: int, seed: int) -> dict[str, Tensor]:
        rng = np.random.default_rng(seed)
        c = gaussian_field(self.grid, count, rng).exp()
        return {"c": c, "f": forcing(self.grid, count, rng)}

"""The screened Poisson equation, which the router paper's tables call Helmholtz."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from distmono.problems.elliptic import Elliptic, require_sign
from distmono.problems.random_fields import forcing, gaussian_field
from distmono.solvers import GridSystem


@dataclass(frozen=True)
class ScreenedPoisson(Elliptic):
    """`-Laplace(u) + c u = f` with `c >= 0`. A random `c` is `exp` of a Gaussian field."""

    name = "screened-poisson"
    fields = ("c", "f")
    pair = ("f", "u")

    def system(self, c: Any, f: Any, *, boundary: Any = None, robin: Any = None) -> GridSystem:
        return self._assemble({"c": c}, f, boundary, robin)

    def draw(self, count: int, seed: int) -> dict[str, Tensor]:
        rng = np.random.default_rng(seed)
        c = gaussian_field(self.grid, count, rng).exp()
        return {"c": c, "f": forcing(self.grid, count, rng)}

    def _coefficients(self, fields: Mapping[str, Tensor]) -> tuple[None, Tensor]:
        require_sign(fields["c"], "c", allow_zero=True, remedy="; for negative c use helmholtz")
        return None, fields["c"]

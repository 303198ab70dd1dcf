"""The indefinite Helmholtz equation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from distmono.problems.elliptic import Elliptic
from distmono.problems.random_fields import forcing, gaussian_field
from distmono.solvers import GridSystem


@dataclass(frozen=True)
class Helmholtz(Elliptic):
    """`-Laplace(u) - k^2 u = f`, real or complex. An absorbing side has `du/dn - i k u = g`.

    A random `k` is `wavenumber * (1 + variation * g)`, with `g` a smooth field of unit variance.
    """

    wavenumber: float = 25.0
    variation: float = 0.2

    name = "helmholtz"
    fields = ("k", "f")
    pair = ("k", "u")

    def system(self, k: Any, f: Any, *, boundary: Any = None, robin: Any = None) -> GridSystem:
        return self._assemble({"k": k}, f, boundary, robin)

    def draw(self, count: int, seed: int) -> dict[str, Tensor]:
        rng = np.random.default_rng(seed)
        g = gaussian_field(self.grid, count, rng)
        g /= g.std(tuple(range(1, g.ndim)), keepdim=True)
        return {
            "k": self.wavenumber * (1 + self.variation * g),
            "f": forcing(self.grid, count, rng),
        }

    def _coefficients(self, fields: Mapping[str, Tensor]) -> tuple[None, Tensor]:
        return None, -fields["k"].square()

    def _absorption(self, fields: Mapping[str, Tensor]) -> Tensor:
        return -1j * fields["k"]

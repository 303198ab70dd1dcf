"""Advection, diffusion and reaction."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core.errors import InputError
from distmono.problems.elliptic import Elliptic
from distmono.problems.fields import by_axis
from distmono.problems.grid_system import GridSystem
from distmono.problems.random_fields import forcing, gaussian_field


@dataclass(frozen=True)
class Transport(Elliptic):
    """`-div(a grad u) + div(v u) + c u = f`, with `a` as in `Darcy` and `c >= 0`.

    `v` maps "x", "y" and "z" to the velocity along them; one that is left out is zero. A Neumann
    or Robin side sets what diffuses through it, and the velocity carries `u` across it besides.

    Args:
        peclet: The Peclet number of random samples, whose `a` is `exp` of a smooth field divided
            by it. Their velocity is 1 along the first axis, `c` is 1, and `f` is random.
    """

    peclet: float = 20.0

    name = "transport"
    suits_gpus = False
    fields = ("a", "v", "c", "f")
    pair = ("a", "u")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.peclet > 0:
            raise InputError(f"peclet must be positive, not {self.peclet}")

    def system(
        self,
        a: Any,
        v: Any,
        c: Any = 0.0,
        f: Any = 0.0,
        *,
        boundary: Any = None,
        robin: Any = None,
        fixed: Any = None,
    ) -> GridSystem:
        """Return the systems. If `v` is one field, it is the velocity along the first axis."""
        velocity = by_axis("v", v if isinstance(v, Mapping) else {"x": v}, self.grid, default=0.0)
        diffusivity = by_axis("a", a, self.grid)
        system = self._assemble(
            {**diffusivity, **velocity, "c": c},
            True,
            f=f,
            boundary=boundary,
            robin=robin,
            fixed=fixed,
        )
        largest = [system.fields[name].flatten(1).amax(1) for name in diffusivity]
        diffuses = reduce(torch.maximum, largest) > 0
        if not diffuses.all():
            raise InputError(
                f"a is zero everywhere in sample {int((~diffuses).nonzero()[0])}, which leaves no "
                "domain; for pure advection make it tiny"
            )
        return system

    def draw(self, count: int, seed: int) -> dict[str, Tensor]:
        rng = np.random.default_rng(seed)
        smooth = gaussian_field(self.grid, count, rng)
        a = (
            smooth / smooth.flatten(1).std(1).view(-1, *[1] * self.grid.ndim) / 2
        ).exp() / self.peclet
        return {
            "a": a,
            "v": torch.ones_like(a),
            "c": torch.ones_like(a),
            "f": forcing(self.grid, count, rng),
        }

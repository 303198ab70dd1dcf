"""Darcy flow."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import Array
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.problems.elliptic import Elliptic
from distmono.problems.fields import by_axis, sides_of
from distmono.problems.grid_system import GridSystem
from distmono.problems.homogenisation import homogenise
from distmono.problems.masks import unmasked
from distmono.problems.random_fields import correlated_field, forcing, gaussian_field
from distmono.solvers import Solution


@dataclass(frozen=True)
class Darcy(Elliptic):
    """`-div(a grad u) = f`, where `a` is a field or a mapping from "x", "y" and "z" to fields.

    A point where `a` is zero lies outside the domain: nothing flows through it, and `u` is zero.

    Args:
        values: The coefficient where a mask is false and where it is true. With them, a sample
            of `a` that holds only 0 and 1, or only 0 and 255 or 65535, is such a mask; a number
            never is. A random `a` takes them (3 and 12 by default) where a Gaussian field is
            negative and positive, with `f = 1`, or a random `f` if no side lets fluid out.
        mean: How a face's coefficient follows from its two points: "arithmetic" or "harmonic".
        zones: If given, a random `a` has this many fixed regions instead, in each of which it is
            log-uniform between the two values.
        correlation_length: If given, a random `a` is log-normal instead: `log a` has mean zero and
            the covariance `log_std^2 exp(-distance / correlation_length)`. It may differ by axis.
    """

    values: tuple[float, float] | None = None
    mean: str = "arithmetic"
    zones: int | None = None
    correlation_length: float | tuple[float, ...] | None = None
    log_std: float = 1.0

    name = "darcy"
    fields = ("a", "f")
    pair = ("a", "u")
    symmetries = ("mirror", "swap")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mean not in ("arithmetic", "harmonic"):
            raise InputError(f'mean is "arithmetic" or "harmonic", not {self.mean!r}')
        if self.zones is not None and self.zones < 1:
            raise InputError(f"zones must be 1 or more, not {self.zones}")
        if self.values is not None:
            if np.shape(self.values) != (2,) or not all(0 <= v < math.inf for v in self.values):
                raise InputError(f"values must be two positive numbers, or zero, not {self.values}")
            object.__setattr__(self, "values", tuple(map(float, self.values)))
            if self.zones and not all(self.values):
                raise InputError("zones are log-uniform between the values, so neither can be zero")
        if self.correlation_length is not None:
            lengths = np.array(self.correlation_length, float)
            if lengths.shape not in ((), (self.grid.ndim,)) or not (lengths > 0).all():
                raise InputError(
                    "correlation_length must be a positive number, or one for each axis"
                )
            if self.values or self.zones:
                raise InputError("a log-normal medium has no values or zones")
        if not 0 <= self.log_std < math.inf:
            raise InputError(f"log_std must be zero or positive, not {self.log_std}")

    def system(
        self, a: Any, f: Any, *, boundary: Any = None, robin: Any = None, fixed: Any = None
    ) -> GridSystem:
        fields = {
            name: unmasked(field, name, self.grid.shape, self.values)
            for name, field in by_axis("a", a, self.grid).items()
        }
        return self._assemble(
            fields, self.mean == "harmonic", f=f, boundary=boundary, robin=robin, fixed=fixed
        )

    def effective(self, a: Any, *, rtol: float = 1e-8) -> Array:
        """Return the homogenised tensor, (samples, axes, axes), of the medium with unit cell `a`.

        The grid is periodic or has its points at cell centres. A lone `a` has no axis of samples.
        """
        return self._homogenised(a, rtol).u

    def _homogenised(self, a: Any, rtol: float) -> Solution:
        grid = self.grid
        if not (all(grid.periodic) or grid.placement == "centres"):
            raise InputError(
                'the effective tensor needs a periodic grid, or the placement "centres"'
            )
        return homogenise(
            replace(self, grid=Grid(grid.shape, "periodic", grid.extent)).system(a, 0.0), rtol
        )

    def draw(self, count: int, seed: int) -> dict[str, Tensor]:
        rng = np.random.default_rng(seed)
        low, high = values = torch.tensor(self.values or (3, 12), dtype=torch.float64)
        if self.correlation_length is not None:
            a = (
                self.log_std * correlated_field(self.grid, count, rng, self.correlation_length)
            ).exp()
        elif self.zones is None:
            a = values[(gaussian_field(self.grid, count, rng) > 0).long()]
        else:
            zone = gaussian_field(self.grid, self.zones, np.random.default_rng(0)).argmax(0)
            shares = torch.from_numpy(rng.random((count, self.zones)))
            a = (low * (high / low) ** shares)[:, zone]
        drained = sides_of(self.grid, "dirichlet", "robin")
        return {"a": a, "f": torch.ones_like(a) if drained else forcing(self.grid, count, rng)}

"""Darcy flow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy, as_tensor
from distmono.core.errors import InputError
from distmono.problems.assembly import sides_of
from distmono.problems.elliptic import Elliptic, require_sign
from distmono.problems.random_fields import forcing, gaussian_field
from distmono.solvers import GridSystem


@dataclass(frozen=True)
class Darcy(Elliptic):
    """`-div(a grad u) = f` with `a > 0`.

    Args:
        values: The coefficient where a mask is false and where it is true. With them, an `a` of
            only zeros and ones is such a mask. A random `a` takes them (3 and 12 by default)
            where a Gaussian field is negative and positive, with `f = 1`, or a random `f` if no
            side lets fluid out.
        mean: How a face's coefficient follows from its two points: "arithmetic" or "harmonic".
        zones: With this, a random `a` has that many fixed regions instead, in each of which it is
            log-uniform between the two values.
    """

    values: tuple[float, float] | None = None
    mean: str = "arithmetic"
    zones: int | None = None

    name = "darcy"
    fields = ("a", "f")
    pair = ("a", "u")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mean not in ("arithmetic", "harmonic"):
            raise InputError(f'mean is "arithmetic" or "harmonic", not {self.mean!r}')
        if self.zones is not None and self.zones < 1:
            raise InputError(f"zones must be 1 or more, not {self.zones}")
        if self.values is not None:
            if np.shape(self.values) != (2,) or not all(0 < v < math.inf for v in self.values):
                raise InputError(f"values must be two positive numbers, not {self.values}")
            object.__setattr__(self, "values", tuple(map(float, self.values)))

    def system(self, a: Any, f: Any, *, boundary: Any = None, robin: Any = None) -> GridSystem:
        return self._assemble({"a": self._unmasked(a)}, f, boundary, robin, self.mean == "harmonic")

    def draw(self, count: int, seed: int) -> dict[str, Tensor]:
        rng = np.random.default_rng(seed)
        low, high = values = torch.tensor(self.values or (3, 12), dtype=torch.float64)
        if self.zones is None:
            a = values[(gaussian_field(self.grid, count, rng) > 0).long()]
        else:
            zone = gaussian_field(self.grid, self.zones, np.random.default_rng(0)).argmax(0)
            a = (low * (high / low) ** torch.from_numpy(rng.random((count, self.zones))))[:, zone]
        drained = sides_of(self.grid, "dirichlet", "robin")
        return {"a": a, "f": torch.ones_like(a) if drained else forcing(self.grid, count, rng)}

    def _coefficients(self, fields: Mapping[str, Tensor]) -> tuple[Tensor, None]:
        require_sign(fields["a"], "a", allow_zero=False)
        return fields["a"], None

    def _unmasked(self, a: Any) -> Any:
        """Give a mask its two values. Zeros and ones make a mask too, as files often store one."""
        dtype = getattr(a, "dtype", None)
        if self.values is None and dtype not in (torch.bool, np.dtype(bool)):
            return a
        mask = as_tensor(a, "a")
        if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
            return a
        if self.values is None:
            raise InputError(
                "a is a mask, so give the coefficient's two values: "
                "Darcy(grid, values=(where false, where true)), or --values FALSE TRUE"
            )
        filled = torch.tensor(self.values, dtype=torch.float64, device=mask.device)[mask.long()]
        return filled if isinstance(a, Tensor) else as_numpy(filled)

"""The base class of the problems of the form `-div(a grad u) + div(v u) + c u = f`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor

from distmono.core import memory
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.problems.assembly import Equation
from distmono.problems.fields import (
    AXES,
    as_field,
    named_sides,
    on_side,
    require_sign,
    side_data,
    sides_of,
    tensors_among,
)
from distmono.problems.grid_system import GridSystem
from distmono.solvers import solve
from distmono.solvers.system import sample_count

_LABEL_RTOL = 1e-8


@dataclass(frozen=True)
class Elliptic(ABC):
    """A linear equation on a grid.

    Every problem's `system` takes its fields, each a number, one field of the grid's shape or a
    batch of them, and these:

    boundary: `u` on Dirichlet sides, and `g` of `a du/dn + q u = g` on the others, with `n`
        pointing outwards. Zero by default.
    robin: `q` on Robin sides. It and `boundary` are each a field whose values on the sides are
        used, or a mapping from sides ("x0", "x1", "y0", ...) to values there.
    fixed: A field of values at which `u` is held, with NaN wherever it is free.
    """

    grid: Grid

    name: ClassVar[str]
    fields: ClassVar[tuple[str, ...]]
    pair: ClassVar[tuple[str, str]]
    default_boundary: ClassVar[str] = "dirichlet"
    suits_gpus: ClassVar[bool] = True  # False if its solves usually factorise, on the host

    def __post_init__(self) -> None:
        if not isinstance(self.grid, Grid):
            raise InputError(f"{self.name} needs a Grid, such as Grid((65, 65)), not {self.grid!r}")
        if min(self.grid.shape) < 3 or self.grid.placement == "near-end":
            raise InputError(f'{self.name} needs 3 or more points an axis, at "ends" or "centres"')
        if self.grid.placement == "centres" and sides_of(self.grid, "robin", "absorbing"):
            raise InputError('robin and absorbing sides need points on them: placement "ends"')

    @abstractmethod
    def system(self, *args: Any, **fields: Any) -> GridSystem:
        """The batch of systems for these fields."""

    @abstractmethod
    def draw(self, count: int, seed: int) -> dict[str, Tensor]:
        """Draw random fields for `system`, each (count, *grid.shape)."""

    def sample(self, count: int, seed: int) -> dict[str, Tensor]:
        """Draw random fields and add their solutions `u`, whose residuals have been checked."""
        memory.require(32 * count * math.prod(self.grid.shape), f"drawing {count:,} samples")
        fields = self.draw(count, seed)
        solution = solve(self.system(**fields), rtol=_LABEL_RTOL)
        if not solution.converged.all():
            raise InputError(f"{self.name} on this grid gives no trustworthy labels: {solution}")
        return {**fields, "u": torch.as_tensor(solution.u)}

    def _reaction(self, fields: Mapping[str, Tensor]) -> Tensor | None:
        """Return the reaction coefficient `c`, or None if it is zero."""
        if "c" in fields:
            require_sign(fields["c"], "c", remedy="; for negative c use helmholtz")
        return fields.get("c")

    def _absorption(self, fields: Mapping[str, Tensor]) -> Tensor:
        """Return the Robin coefficient `q` of an absorbing side, from the fields on that side."""
        raise InputError(f"absorbing boundaries are for helmholtz, not for {self.name}")

    def _assemble(
        self, coefficients: Mapping[str, Any], harmonic: bool = False, **data: Any
    ) -> GridSystem:
        """Check the fields and build the batch of systems.

        `coefficients` holds the operator's fields by flat name, such as `a`, or `a_x` and so on for
        each axis. `data` holds the other arguments of `system`.
        """
        grid, given = self.grid, {**coefficients, **data}
        device = next(
            (t.device for t in tensors_among(*given.values()) if not t.is_cpu), torch.device("cpu")
        )
        fields = {
            name: as_field(value, name, grid.shape, device) for name, value in coefficients.items()
        }
        q = side_data(data.get("robin"), "robin", grid, ("robin",), device)
        for name, side in sides_of(grid, "robin").items():
            if side not in q:
                raise InputError(f"robin on {name} is missing; give robin=q for a du/dn + q u = g")
            require_sign(q[side], f"robin on {name}")
        samples, points = sample_count(fields | named_sides("robin", q)), math.prod(grid.shape)
        if device.type == "cpu":  # The faces, f and u of every sample, and the work on one.
            need = 8 * points * (samples * (grid.ndim + 2) + 6)
            memory.require(need, f"a batch of {samples:,} on a grid of {points:,} points")
        for side in sides_of(grid, "absorbing").values():
            q[side] = self._absorption(
                {name: on_side(field, side) for name, field in fields.items()}
            )

        axes, unit = AXES[: grid.ndim], as_field(1.0, "a", grid.shape, device)
        a = tuple(fields.get(f"a_{axis}", fields.get("a", unit)) for axis in axes)
        v = tuple(fields[f"v_{axis}"] for axis in axes if f"v_{axis}" in fields)
        if any(one.is_complex() for one in v):
            raise InputError("v must be real")
        conductors = {name: field for name, field in fields.items() if name[0] == "a"}
        holes = sum(require_sign(field, name) for name, field in conductors.items())
        active = (
            reduce(torch.logical_or, [field > 0 for field in conductors.values()])
            if holes
            else None
        )
        equation = Equation(grid, a, self._reaction(fields), v, q, harmonic, active)
        return GridSystem(self, equation, fields, given)

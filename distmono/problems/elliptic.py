"""What the problems of the form `-div(a grad u) + c u = f` share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.problems import assembly
from distmono.solvers import GridSystem, solve
from distmono.solvers.system import as_field, has_samples, sample_count

_LABEL_RTOL = 1e-8


@dataclass(frozen=True)
class Elliptic(ABC):
    """A linear equation on a grid.

    Every problem's `system` takes its fields, each a number, one field of the grid's shape or a
    batch of them, and these two:

    boundary: `u` on Dirichlet sides, and `g` of `a du/dn + q u = g` on the others, with `n`
        pointing outwards. Zero by default.
    robin: `q` on Robin sides.

    Each of the two is a field whose values on the sides are used, or a mapping from sides ("x0",
    "x1", "y0", ...) to values there.
    """

    grid: Grid

    name: ClassVar[str]
    fields: ClassVar[tuple[str, ...]]
    pair: ClassVar[tuple[str, str]]
    default_boundary: ClassVar[str] = "dirichlet"

    def __post_init__(self) -> None:
        if not isinstance(self.grid, Grid):
            raise InputError(f"{self.name} needs a Grid, such as Grid((65, 65)), not {self.grid!r}")
        if min(self.grid.shape) < 3 or self.grid.placement == "near-end":
            raise InputError(f'{self.name} needs 3 or more points an axis, at "ends" or "centres"')
        if self.grid.placement == "centres" and assembly.sides_of(self.grid, "robin", "absorbing"):
            raise InputError('robin and absorbing sides need points on them: placement "ends"')

    @abstractmethod
    def system(self, *args: Any, **fields: Any) -> GridSystem:
        """The batch of systems for these fields."""

    @abstractmethod
    def draw(self, count: int, seed: int) -> dict[str, Tensor]:
        """Random fields for `system`."""

    def sample(self, count: int, seed: int) -> dict[str, Tensor]:
        """Random fields with their solutions `u`, each of which has had its residual checked."""
        fields = self.draw(count, seed)
        solution = solve(self.system(**fields), rtol=_LABEL_RTOL)
        if not solution.converged.all():
            raise InputError(f"{self.name} on this grid gives no trustworthy labels: {solution}")
        return {**fields, "u": torch.as_tensor(solution.u)}

    def _coefficients(self, fields: Mapping[str, Tensor]) -> tuple[Tensor | None, Tensor | None]:
        """Check the problem's fields and give `a` and `c`, with None for one and for zero."""
        return None, None

    def _absorption(self, fields: Mapping[str, Tensor]) -> Tensor:
        """`q` on absorbing sides."""
        raise InputError(f"absorbing boundaries are for helmholtz, not for {self.name}")

    def _assemble(
        self, given: Mapping[str, Any], f: Any, boundary: Any, robin: Any, harmonic: bool = False
    ) -> GridSystem:
        grid = self.grid
        tensors = _tensors_among(*given.values(), f, boundary, robin)
        device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
        fields = {name: as_field(value, name, grid.shape, device) for name, value in given.items()}
        robin_sides = assembly.sides_of(grid, "robin")
        open_sides = assembly.sides_of(grid, "dirichlet", "neumann", "robin", "absorbing")
        q, q_batched = assembly.side_data(robin, "robin", grid, robin_sides, device)
        g, g_batched = assembly.side_data(boundary, "boundary", grid, open_sides, device)
        named = {f"robin on {name}": q.get(side) for name, side in robin_sides.items()}
        for name, values in named.items():
            if values is None:
                raise InputError(f"{name} is missing; give robin=q for a du/dn + q u = g")
            require_sign(values, name, allow_zero=True)
        named |= {f"boundary on {name}": g.get(side) for name, side in open_sides.items()}
        sample_count(fields | {name: data for name, data in named.items() if data is not None})
        for side in assembly.sides_of(grid, "absorbing").values():
            q[side] = assembly.on_side(self._absorption(fields), side)

        a, c = self._coefficients(fields)
        a = as_field(1.0, "a", grid.shape, device) if a is None else a
        matrix = assembly.stencil(grid, a, c, q, harmonic)
        load, frame = assembly.boundary_terms(grid, matrix, g)
        batched = q_batched or g_batched or any(has_samples(v, grid.shape) for v in given.values())
        return GridSystem(self, matrix, fields, f, load, frame, bool(tensors), not batched)


def require_sign(field: Tensor, name: str, allow_zero: bool, remedy: str = "") -> None:
    """Refuse a field that is complex, negative anywhere or, unless that is allowed, zero."""
    if field.is_complex():
        raise InputError(f"{name} must be real")
    lowest = field.detach().amin()
    if lowest < 0 or (lowest == 0 and not allow_zero):
        sample, *point = (field == lowest).nonzero()[0].tolist()
        raise InputError(
            f"{name} must be {'zero or ' * allow_zero}positive, but is {lowest:g} "
            f"in sample {sample} at {tuple(point)}{remedy}"
        )


def _tensors_among(*values: Any) -> list[Tensor]:
    nested = (value.values() if isinstance(value, Mapping) else [value] for value in values)
    return [value for group in nested for value in group if isinstance(value, Tensor)]

"""The systems of an equation on a grid."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from distmono import backends
from distmono.core import devices, memory
from distmono.core.arrays import Array
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.core.memory import empty
from distmono.linalg import Rows, Stencil, take
from distmono.linalg.stencil import weighted
from distmono.problems.assembly import Equation
from distmono.problems.fields import (
    OPEN,
    Fixed,
    Side,
    as_field,
    has_samples,
    named_sides,
    on_side,
    read_fixed,
    side_data,
    sides_of,
    tensors_among,
)
from distmono.problems.fluxes import fluxes
from distmono.solvers.system import System, sample_count

_ASSEMBLED = ("matrix", "f", "_unheld", "_load")

_LARGEST_UPSTREAM_PECLET = 25  # exp(25) times round-off is about 1e-5


class GridSystem(System):
    """The batch of linear systems of a problem on its grid, as `Problem.system` returns it.

    Points outside the domain, and those whose value is fixed, stay among the unknowns with empty
    rows and columns. If there is a GPU, systems from NumPy fields are assembled lazily, so that the
    GPU may do the assembly.

    Args:
        fields: The coefficients, by name, of which `equation` is made.
        given: Every argument of `system` as the caller gave it.
    """

    matrix: Stencil
    grid: Grid
    _load: Tensor | None

    def __init__(
        self,
        problem: Any,
        equation: Equation,
        fields: Mapping[str, Tensor],
        given: Mapping[str, Any],
    ) -> None:
        self.problem, self.grid, self.fields = problem, equation.grid, fields
        self._equation, self._device = equation, equation.a[0].device
        self.backend = backends.for_device(self._device)
        self._sides: dict[Side, Tensor] = {}
        self._fixed: Fixed | None = None
        self._forms: dict[str, tuple[bool, bool]] = {}
        self._read(given)
        if self._tensors or not devices.has_gpus():
            self._assemble()

    def __getattr__(self, name: str) -> Any:
        if name not in _ASSEMBLED or self._is_assembled:
            raise AttributeError(f"a GridSystem has no attribute {name!r}")
        # A copy is assembled, so that no other thread sees a system that is half built.
        with torch.inference_mode(False):
            ready = copy.copy(self)
            ready._assemble()
        vars(self).update(vars(ready))
        return vars(self)[name]

    def __len__(self) -> int:
        return len(self.f) if self._is_assembled else self._count

    @property
    def _is_assembled(self) -> bool:
        return "f" in vars(self)

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def unknowns(self) -> int:
        return math.prod(kept.stop - kept.start for kept in self.grid.unknowns)

    @property
    def _value_bytes(self) -> int:
        given = (*self.fields.values(), *self._equation.q.values(), *self.known_values)
        return max(values.element_size() for values in given)

    @property
    def needs_gradient(self) -> bool:
        return self._is_assembled and super().needs_gradient

    @property
    def is_worth_a_gpu(self) -> bool:
        return self.problem.suits_gpus and super().is_worth_a_gpu

    def _assemble(self) -> None:
        # The matrix before any cell is held also gives what the held values add to `f`.
        self.matrix = self._unheld = self._equation.stencil()
        if self._fixed is not None:
            self.matrix = self.matrix.without(self._fixed.held[:, *self.grid.unknowns])
        self._set_load()
        self._set_f()

    def _move(self, device: torch.device) -> None:
        move = partial(devices.moved, device=device)
        given = self.fields, self._equation, self._sides, self._fixed, self._numbers
        self.fields, self._equation, self._sides, self._fixed, self._numbers = _mapped(move, given)
        self._device = device
        if not self._is_assembled:
            return self._assemble()
        same, self._load = self._unheld is self.matrix, _mapped(move, self._load)
        self.matrix, self.f = self.matrix.to(device, self.backend), devices.moved(self.f, device)
        self._unheld = self.matrix if same else self._unheld.to(device, self.backend)

    @cached_property
    def is_uniform(self) -> bool:  # type: ignore[override]
        if self.matrix.holes or self.matrix.drift or not self._equation.is_isotropic:
            return False
        fields = [field for name, field in self.fields.items() if name != "f"]
        return all(_is_constant_in_space(field) for field in fields)

    @cached_property
    def has_varying_anisotropy(self) -> bool:  # type: ignore[override]
        if self._equation.is_isotropic:
            return False
        first, *others = (
            a[0].detach().flatten()[:: 1 + a[0].numel() // 4001] for a in self._equation.a
        )
        ratios = [(other / first).log10()[first > 0].nan_to_num(neginf=-99) for other in others]
        return any(((ratio - ratio.median()).abs() > 2).double().mean() > 0.01 for ratio in ratios)

    @property
    def known_values(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        return (*self._sides.values(), *(self._fixed or ()))

    def select(self, rows: Rows) -> Self:
        part, some = copy.copy(self), partial(take, rows=rows)
        part._numbers = self.numbers[rows]
        part._count = len(part._numbers)
        given = self.fields, self._equation, self._sides, self._fixed
        part.fields, part._equation, part._sides, part._fixed = _mapped(some, given)
        if part._is_assembled:
            part.matrix, part.f = self.matrix.select(rows), self.f[rows]
            part._load = _mapped(some, self._load)
            part._unheld = part.matrix if self._fixed is None else self._unheld.select(rows)
        return part

    def with_data(self, f: Array | None, boundary: Any = None, fixed: Array | None = None) -> Self:
        given = {"f": f, "boundary": boundary, "fixed": fixed}
        new = {name: value for name, value in given.items() if value is not None}
        if not new:
            return self
        other = self.with_unknowns(self.f)
        other._numbers = None
        other._read(new)
        if other._fixed is not self._fixed and not _hold_alike(self._fixed, other._fixed):
            raise InputError("fixed must hold the same cells as before; others need a new system")
        if set(new) != {"f"}:
            other._set_load()
        other._set_f()
        return other

    def unknowns_of(self, u: Array, name: str) -> Tensor:
        return self.unknowns_in(as_field(u, name, self.grid.shape, self._device))

    def unknowns_in(self, whole: Tensor) -> Tensor:
        return self._at_free_points(whole[:, *self.grid.unknowns])

    def weighted(self, density: Any, name: str) -> Tensor:
        return weighted(self.grid, self.unknowns_of(density, name))

    def on_grid(self, u: Tensor) -> Tensor:
        """Extend unknowns to (samples, *grid.shape), with zeros on the Dirichlet sides."""
        if u.shape[1:] == self.grid.shape:
            return u
        whole = u.new_zeros(len(u), *self.grid.shape)
        whole[:, *self.grid.unknowns] = u
        return whole

    def centred(self, u: Tensor) -> Tensor:
        nullspace = self.matrix.nullspace
        if nullspace is None:
            return u
        return nullspace.project(u, self.grid.weights()[self.grid.unknowns])

    def blank(self) -> tuple[Tensor, Tensor]:
        whole = empty((len(self), *self.grid.shape), self.f)
        known = [
            (axis, end)
            for axis, kept in enumerate(self.grid.unknowns)
            for end, lacks in [(0, kept.start > 0), (-1, kept.stop < self.grid.shape[axis])]
            if lacks
        ]
        for side in known:
            on_side(whole, side).zero_()
        for side, values in self._sides.items():
            if side in known:
                on_side(whole, side).copy_(self._equation.inside(values, side))
        return whole, whole[:, *self.grid.unknowns]

    def completed(self, whole: Tensor) -> Tensor:
        if self._fixed is None:
            return whole
        return torch.where(self._fixed.held, self._fixed.values.to(whole.dtype), whole)

    def check_steady(self) -> None:
        if self.matrix.drift and self.matrix.traps:
            raise InputError(
                "nothing can leave a piece of the domain in which v gathers u, so its steady state "
                "is not unique; give c > 0, a fixed value or v = 0 there, or use evolve"
            )
        if self.matrix.drift and (peclet := self._peclet_to_the_data()) > _LARGEST_UPSTREAM_PECLET:
            raise InputError(
                f"u is given only downstream, at a Peclet number of {peclet:.3g}, so round-off "
                "would decide it upstream; give u on the side where v flows in, or use evolve"
            )

    @torch.no_grad()
    def _peclet_to_the_data(self) -> float:
        """Return the batch's largest Peclet number towards the sides on which `u` is given.

        A sample counts only if nothing but Dirichlet or Robin sides, each opposite a Neumann side,
        fixes the constant in `u`. Their data then reaches the far side only by diffusing against
        the flow, damped by `exp(-Peclet)`. The result is zero if no sample counts, and may be zero
        if none exceeds `_LARGEST_UPSTREAM_PECLET`.
        """
        grid, equation = self.grid, self._equation
        sides = sides_of(grid, "dirichlet", "robin").values()
        if not sides or any(grid.boundary[axis][~end] != "neumann" for axis, end in sides):
            return 0.0
        peclet = self.f.real.new_full((self.matrix.samples,), torch.inf)
        for axis, end in sides:
            a, outward = equation.a[axis], (1 if end else -1) * equation.v[axis]
            lines = torch.where(a > 0, outward / a, 0).sum(axis + 1, keepdim=True).flatten(1)
            # A line that lies wholly outside the domain carries nothing.
            conducts = (a > 0).any(axis + 1, keepdim=True).flatten(1)
            peclet = peclet.minimum(lines.where(conducts, torch.inf).amin(1) * grid.spacing[axis])
        if not (peclet > _LARGEST_UPSTREAM_PECLET).any():
            return 0.0
        # A reaction, a held cell or a velocity that diverges would set the level too.
        sums = self.matrix.apply(peclet.new_ones(len(peclet), *self.matrix.shape)).abs()
        for side in sides:
            on_side(sums, side).zero_()
        level = (sums <= 1e-10 * self.matrix.magnitudes).flatten(1).all(1)
        return float(peclet.where(level, 0).max())

    def fluxes(self, whole: Tensor, steady: Tensor | None) -> dict[str, Tensor]:
        held = self._fixed.held if self._fixed else None
        return fluxes(self._equation, self.fields["f"], self._sides, held, whole, steady)

    def present(self, whole: Tensor) -> Array:
        return self.like_input(whole[0] if self._single else whole)

    def _read(self, given: Mapping[str, Any]) -> None:
        """Store the given `f`, `boundary` and `fixed`, and note in which form to return `u`."""
        grid, device, inside = self.grid, self._device, self._equation.inside
        if "f" in given:
            self.fields = {**self.fields, "f": as_field(given["f"], "f", grid.shape, device)}
        if "boundary" in given:
            self._sides = side_data(given["boundary"], "boundary", grid, OPEN, device)
        if given.get("fixed") is not None:
            self._fixed = Fixed(*map(inside, read_fixed(given["fixed"], grid, device)))
        sides = named_sides("boundary", self._sides) | named_sides("robin", self._equation.q)
        fixed = {} if self._fixed is None else {"fixed": self._fixed.held}
        self._count = sample_count({**self.fields, **sides, **fixed})
        if device.type == "cpu":  # A batch of values on one side is far smaller than its loads.
            size = 2 * self._count * self.unknowns * self._value_bytes
            memory.require(size, f"the right-hand sides of {self._count:,} systems")
        self._forms = self._forms | {
            name: (bool(tensors_among(value)), has_samples(value, grid.shape))
            for name, value in given.items()
        }
        self._tensors = any(tensor for tensor, _ in self._forms.values())
        self._single = not any(batched for _, batched in self._forms.values())

    def _set_load(self) -> None:
        """Compute what the boundary data and the fixed values add to the right-hand sides."""
        data, self._load = dict(self._sides), None
        if self._fixed is not None:
            held, values = self._fixed
            if self.grid.placement == "ends":  # A held point on a side overrides the side's value.
                for side in sides_of(self.grid, "dirichlet").values():
                    given = data.get(side, 0)
                    data[side] = torch.where(on_side(held, side), on_side(values, side), given)
            values = values[:, *self.grid.unknowns]
            count = max(len(values), self._unheld.samples)
            self._load = -self._unheld.apply(values.expand(count, *values.shape[1:]))
        if data:
            load = self._equation.load(self._unheld, data)
            self._load = load if self._load is None else self._load + load

    def _set_f(self) -> None:
        f = weighted(self.grid, self.fields["f"][:, *self.grid.unknowns])
        self.f = self._for_every_matrix(
            self._at_free_points(f if self._load is None else f + self._load)
        )

    def _at_free_points(self, unknowns: Tensor) -> Tensor:
        if self._equation.active is not None:
            unknowns = unknowns * self._equation.active[:, *self.grid.unknowns]
        if self._fixed is not None:
            unknowns = unknowns * ~self._fixed.held[:, *self.grid.unknowns]
        return unknowns


def _is_constant_in_space(field: Tensor) -> bool:
    values = field.flatten(1)
    # A hundred points of the first sample usually settle it, and save a pass over the batch.
    few = values[:1, :: 1 + values.shape[1] // 101]
    return bool((few == few[:, :1]).all()) and bool((values == values[:, :1]).all())


def _hold_alike(old: Fixed | None, new: Fixed | None) -> bool:
    if old is None or new is None or len({len(old.held), len(new.held)} - {1}) > 1:
        return False
    return bool((old.held == new.held).all())


def _mapped(function: Callable[[Tensor], Tensor], nested: Any) -> Any:
    """Apply `function` to every tensor in nested tuples and mappings, only once to a shared one."""
    done: dict[int, Tensor] = {}

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in done:
                done[id(value)] = function(value)
            return done[id(value)]
        if isinstance(value, Mapping):
            return {key: visit(one) for key, one in value.items()}
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(visit, value))
        return value

    return visit(nested)

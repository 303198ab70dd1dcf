"""Users' coefficients and boundary data, read as fields: (samples or 1, *grid.shape)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import as_double
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.core.memory import copied

Side = tuple[int, int]
"""A side of the domain, as (axis, end), where end is 0 for the near side and -1 for the far one."""

AXES = "xyz"
SIDES = {f"{AXES[axis]}{-end}": (axis, end) for axis in range(3) for end in (0, -1)}
OPEN = ("dirichlet", "neumann", "robin", "absorbing")


class Fixed(NamedTuple):
    """Prescribed values of `u`: the mask `held`, and the `values`, which are zero outside it."""

    held: Tensor
    values: Tensor


def sides_of(grid: Grid, *kinds: str) -> dict[str, Side]:
    """Return the sides whose boundary condition is one of `kinds`, by name, such as "x0"."""
    return {
        name: (axis, end)
        for name, (axis, end) in SIDES.items()
        if axis < grid.ndim and grid.boundary[axis][end] in kinds
    }


def on_side(field: Tensor, side: Side) -> Tensor:
    """Return a view of a batch's outermost layer on `side`, keeping that axis with length 1."""
    return field.narrow(side[0] + 1, side[1], 1)


def as_field(value: Any, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Copy a number, one field of `shape`, or a batch of either to (samples or 1, *shape)."""
    field = as_double(value, name).to(device)
    if field.ndim == 0 or field.shape == shape:
        return copied(field).expand(1, *shape)
    if field.shape[1:] in (shape, (1,) * len(shape)):
        return copied(field).expand(len(field), *shape)
    sizes = "".join(f", {n}" for n in shape)
    raise InputError(
        f"{name} has shape {tuple(field.shape)}, but must be a number, {shape} or (samples{sizes})"
    )


def has_samples(value: Any, shape: tuple[int, ...]) -> bool:
    """Whether a field, or a mapping from sides to values there, comes with an axis of samples."""
    if isinstance(value, Mapping):
        return any(np.ndim(one) >= len(shape) for one in value.values())
    return np.ndim(value) > len(shape)


def tensors_among(*values: Any) -> list[Tensor]:
    nested = (value.values() if isinstance(value, Mapping) else [value] for value in values)
    return [value for group in nested for value in group if isinstance(value, Tensor)]


def by_axis(name: str, given: Any, grid: Grid, default: float | None = None) -> dict[str, Any]:
    """Name the components of a coefficient that is one field or a mapping from axes to fields.

    The result is `{"a": field}` for the first, and `{"a_x": ..., "a_y": ...}` for the second.
    """
    if not isinstance(given, Mapping):
        return {name: given}
    axes = tuple(AXES[: grid.ndim])
    if not set(given) <= set(axes) or (default is None and len(given) < len(axes)):
        raise InputError(
            f"{name} names {', '.join(map(str, given))}, but the axes are {', '.join(axes)}"
        )
    return {f"{name}_{axis}": given.get(axis, default) for axis in axes}


def side_data(
    given: Any, name: str, grid: Grid, kinds: tuple[str, ...], device: torch.device
) -> dict[Side, Tensor]:
    """Return boundary data for the sides of the given `kinds`, each shaped as by `on_side`.

    `given` maps names of sides to values there, or is a field whose values on the sides are used.
    """
    sides = sides_of(grid, *kinds)
    if given is None:
        return {}
    if not sides:
        raise InputError(f"{name} is given, but the grid has no side that takes it")
    if not isinstance(given, Mapping):
        field = as_field(given, name, grid.shape, device)
        return {side: on_side(field, side) for side in sides.values()}
    data = {}
    for key, value in given.items():
        if key not in sides:
            raise InputError(f"{name} names the side {key!r}, but is for {', '.join(sides)}")
        axis = sides[key][0]
        shape = grid.shape[:axis] + grid.shape[axis + 1 :]
        data[sides[key]] = as_field(value, f"{name}[{key!r}]", shape, device).unsqueeze(axis + 1)
    return data


def named_sides(name: str, data: Mapping[Side, Tensor]) -> dict[str, Tensor]:
    return {f"{name} on {key}": data[side] for key, side in SIDES.items() if side in data}


def read_fixed(given: Any, grid: Grid, device: torch.device) -> Fixed:
    """Convert a field of prescribed values, NaN or masked wherever `u` is free, to a `Fixed`."""
    values: Any
    if isinstance(given, Tensor):
        held, values = ~given.isnan(), given.masked_fill(given.isnan(), 0)
    else:
        given = np.ma.asarray(given)
        if given.dtype.kind not in "iufc":
            raise InputError("fixed must hold the values of u, and NaN where u is free")
        free = np.isnan(given.data) | np.ma.getmaskarray(given)
        held, values = torch.as_tensor(~free), np.where(free, 0, given.data)
    values = as_field(values, "fixed", grid.shape, device)
    return Fixed(held.to(device).expand_as(values), values)


def require_sign(field: Tensor, name: str, remedy: str = "") -> bool:
    """Refuse a field that is complex or anywhere negative, and say whether it has a zero."""
    if field.is_complex():
        raise InputError(f"{name} must be real")
    if (lowest := field.detach().amin()) < 0:
        sample, *point = (field == lowest).nonzero()[0].tolist()
        raise InputError(
            f"{name} must be zero or positive, but is {lowest:g} "
            f"in sample {sample} at {tuple(point)}{remedy}"
        )
    return bool(lowest == 0)

"""Second-order differences for `-div(a grad u) + c u = f`, with any boundary on any side.

Everything here is torch, so gradients reach the coefficients and the boundary data.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from distmono import backends
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.core.memory import empty
from distmono.linalg import Stencil
from distmono.linalg.stencil import weighted
from distmono.solvers.system import as_field, has_samples

Side = tuple[int, int]
"""An axis, and 0 for its near end or -1 for its far one."""

SIDES = {f"{'xyz'[axis]}{-end}": (axis, end) for axis in range(3) for end in (0, -1)}


def sides_of(grid: Grid, *kinds: str) -> dict[str, Side]:
    """The sides of these kinds, by name."""
    return {
        name: (axis, end)
        for name, (axis, end) in SIDES.items()
        if axis < grid.ndim and grid.boundary[axis][end] in kinds
    }


def on_side(field: Tensor, side: Side) -> Tensor:
    """A view of the layer of a batch that lies on a side, keeping that axis."""
    return field.narrow(side[0] + 1, side[1], 1)


def side_data(
    given: Any, name: str, grid: Grid, sides: Mapping[str, Side], device: torch.device
) -> tuple[dict[Side, Tensor], bool]:
    """Read values for some sides, and say whether they came with an axis of samples.

    `given` maps names of sides to values there, or is a field whose values on the sides are used.
    """
    if given is None:
        return {}, False
    if not sides:
        raise InputError(f"{name} is given, but the grid has no side that takes it")
    if not isinstance(given, Mapping):
        field = as_field(given, name, grid.shape, device)
        return {side: on_side(field, side) for side in sides.values()}, has_samples(
            given, grid.shape
        )
    data, batched = {}, False
    for key, value in given.items():
        if key not in sides:
            raise InputError(f"{name} names the side {key!r}, but is for {', '.join(sides)}")
        axis = sides[key][0]
        shape = grid.shape[:axis] + grid.shape[axis + 1 :]
        data[sides[key]] = as_field(value, f"{name}[{key!r}]", shape, device).unsqueeze(axis + 1)
        batched |= has_samples(value, shape)
    return data, batched


def stencil(
    grid: Grid, a: Tensor, c: Tensor | None, robin: Mapping[Side, Tensor], harmonic: bool
) -> Stencil:
    """The matrix. `robin` holds q of `a du/dn + q u = g` for the sides that have one."""
    faces = []
    for axis, h in enumerate(grid.spacing):
        dim, lines = axis + 1, _across(grid, a, axis)
        if grid.periodic[axis]:
            lines = torch.cat([lines.narrow(dim, -1, 1), lines, lines.narrow(dim, 0, 1)], dim)
        count = lines.shape[dim] - 1
        before, after = lines.narrow(dim, 0, count), lines.narrow(dim, 1, count)
        if harmonic:
            pieces = [2 / h**2 / (1 / before + 1 / after)]
        else:
            room = None if a.requires_grad else empty(before.shape, a)
            pieces = [torch.add(before, after, out=room).mul_(0.5 / h**2)]
        for end in (0, -1):
            kind, edge = grid.boundary[axis][end], on_side(lines, (axis, end))
            if kind == "periodic" or (kind == "dirichlet" and grid.placement == "ends"):
                continue
            if kind == "dirichlet":
                outer = 2 * edge / h**2  # The side lies half a cell away.
            else:
                outer = 0 * edge if kind == "neumann" else _across(grid, robin[axis, end], axis) / h
            pieces.insert(len(pieces) if end else 0, outer)
        if len(pieces) > 1:
            samples = max(map(len, pieces))
            pieces = [torch.cat([piece.expand(samples, *piece.shape[1:]) for piece in pieces], dim)]
        faces.append(weighted(grid, pieces[0], skip=axis).contiguous())
    shift = None if c is None else weighted(grid, c[:, *grid.unknowns].clone()).contiguous()
    return Stencil(tuple(faces), shift, grid, backends.for_device(a.device))


def boundary_terms(
    grid: Grid, matrix: Stencil, data: Mapping[Side, Tensor]
) -> tuple[Tensor | None, Tensor | None]:
    """What boundary data adds to the right-hand sides, and the Dirichlet values on the grid."""
    if not data:
        return None, None
    samples = max(matrix.samples, *map(len, data.values()))
    complex_ = matrix.dtype.is_complex or any(values.is_complex() for values in data.values())
    dtype = torch.complex128 if complex_ else torch.float64
    load = torch.zeros(samples, *matrix.shape, dtype=dtype, device=matrix.device)
    frame = load.new_zeros(samples, *grid.shape)
    for (axis, end), values in data.items():
        inner = _across(grid, values, axis)
        if grid.boundary[axis][end] == "dirichlet":
            if grid.placement == "ends":
                on_side(frame, (axis, end)).copy_(values)
            term = on_side(matrix.faces[axis], (axis, end)) * inner
        else:
            term = weighted(grid, inner, skip=axis) / grid.spacing[axis]
        on_side(load, (axis, end)).add_(term)
    return load, frame


def _across(grid: Grid, field: Tensor, axis: int) -> Tensor:
    """Keep the unknowns of every axis but one, which stays whole."""
    index = [slice(None) if other == axis else kept for other, kept in enumerate(grid.unknowns)]
    return field[:, *index]

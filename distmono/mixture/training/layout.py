"""What kind of array each input and output is, and on what grid, since most files do not say."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from distmono import files
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.files.coordinates import coordinate_spacing
from distmono.files.excerpts import MOST_CHANNELS
from distmono.mixture import Encoding, geometry
from distmono.mixture.domain import COORDINATES
from distmono.mixture.encoding import vector_space
from distmono.mixture.training.pairs import Pairs
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.units import differs_in_scale
from distmono.networks import Entries, Space

_FEWEST_POINTS, _SHORT = 8, 32
_GLIMPSE_VALUES = 1 << 20


def provisional(
    pairs: Pairs,
    key: str,
    side: str,
    settings: MixtureSettings,
    grid: Grid | None,
    assumed: list[str],
) -> Encoding:
    """An encoding that can arrange the array `key`, before its grid and its units are known.

    `side` is "x" or "y". Given the `grid` of that side, an array that is not on it is plain.
    """
    dimensions = grid.ndim if grid else getattr(settings, f"{side}_dimensions")
    mask, shape = getattr(settings, f"{side}_mask"), list(pairs.arrays.shapes[key])
    first = pairs.arrays.read(key, slice(max(8, _GLIMPSE_VALUES // math.prod(shape[1:]))))
    complex_ = first.dtype.kind == "c"
    real_parts = 2 if complex_ else 1
    glimpse = _glimpse(first)
    plain = key in settings.parameters or len(shape) == 1
    if grid and not plain:
        plain = grid.shape not in (tuple(shape[-grid.ndim :]), tuple(shape[1 : 1 + grid.ndim]))
    if not plain and len(shape) == 2:
        reason = _why_no_field(pairs, side, settings, dimensions, glimpse)
        if reason:
            plain = True
            assumed.append(f"{key} is taken as {shape[1]} parameters, with no grid: {reason}.")
    if plain:
        _refuse_a_stride(pairs, key)
        space = vector_space(math.prod(shape[1:]), real_parts)
        return _in_own_units(key, space, None, None, tuple(shape[1:]), complex_)
    mixed_axes = [
        axis
        for axis in (1, -1)
        if len(shape) > 2 and shape[axis] <= _SHORT and differs_in_scale(glimpse, axis)
    ]
    axis = geometry.channel_axis(key, shape, dimensions, mixed_axes, grid.shape if grid else None)
    channels = 1 if axis is None else shape.pop(axis)
    if dimensions is None and channels > 1:
        assumed.append(f"{key} has {channels} channels, on axis {axis}.")
    space = Space(Entries(tuple(shape[1:])), channels * real_parts)
    return _in_own_units(key, space, axis, pairs.mask(mask, space.grid.shape), None, complex_)


def _why_no_field(
    pairs: Pairs, side: str, settings: MixtureSettings, dimensions: int | None, rows: Tensor
) -> str | None:
    """The reason to take `rows`, (samples, entries), for plain vectors, or None for fields."""
    length, too_short = rows.shape[1], "it is too short for a field"
    if length == 1:
        return too_short
    if dimensions is not None:
        beside_fields = dimensions > 1 and side == "x" and len(pairs.x) > 1
        return f"fields have {dimensions} axes" if beside_fields else None
    if length <= _SHORT and differs_in_scale(rows, 1):
        return "its entries differ greatly in scale"
    if length <= MOST_CHANNELS:
        return too_short
    has_points = pairs.arrays.shapes.get("x-coordinate") == (length,)
    if has_points or getattr(settings, f"{side}_mask"):
        return None
    if length < _FEWEST_POINTS:
        return too_short
    # Noise is a field too, if the output or a setting shows that it has a grid.
    shared = length > _SHORT and length in pairs.arrays.shapes[pairs.y][1:]
    on_a_grid = shared or (len(pairs.x) == 1 and (settings.periodic or settings.symmetries))
    if side == "x" and not on_a_grid and geometry.neighbours_are_unrelated(rows):
        return "neighbouring entries are unrelated"
    return None


def _glimpse(first: np.ndarray) -> Tensor:
    """Some samples as finite real numbers. Faults are left for the pass that checks them all."""
    if first.dtype.kind not in "biufc":
        return torch.zeros(first.shape)
    values = np.ma.filled(abs(first) if first.dtype.kind == "c" else first, 0)
    return torch.from_numpy(values.astype(np.float64)).nan_to_num(0, 0, 0)


def _in_own_units(
    key: str,
    space: Space,
    axis: int | None,
    mask: Tensor | None,
    plain: tuple[int, ...] | None,
    complex_: bool,
) -> Encoding:
    ones = torch.ones(space.channels, *[1] * len(space.points.shape), dtype=torch.float64)
    return Encoding(key, space, axis, ones, torch.zeros_like(ones), mask, plain, complex_)


def _refuse_a_stride(pairs: Pairs, key: str) -> None:
    if isinstance(pairs.data, files.Excerpt) and pairs.data.stride > 1:
        with files.open_arrays(replace(pairs.data, stride=1)) as whole:
            if whole.shapes[key] != pairs.arrays.shapes[key]:
                raise InputError(f"{key} has no grid, so --stride would drop some of its entries")


def infer_grids(
    pairs: Pairs, settings: MixtureSettings, named: Sequence[tuple[str, Tensor]], assumed: list[str]
) -> list[Grid]:
    """Infer the grid of each of the `named` batches of fields, in which any inputs come first.

    Axes count from the last, since the fields are taken to share their trailing axes.
    """
    every = [fields for _, fields in named]
    x, shared = every[0], min(fields.ndim for fields in every) - 2

    def is_periodic(axis: int) -> bool:
        if settings.periodic is not None:
            return settings.periodic and axis >= -shared
        with_axis = (fields for fields in every if fields.ndim - 2 >= -axis)
        return all(geometry.looks_periodic(fields, axis) for fields in with_axis)

    most_axes = max(fields.ndim for fields in every) - 2
    periodic = {axis: is_periodic(axis) for axis in range(-most_axes, 0)}
    if settings.periodic is None and any(periodic.values()):
        which = ", ".join(str(axis) for axis, wraps in periodic.items() if wraps)
        assumed.append(f"Periodic along axis {which}: the data joins up smoothly there.")

    spacings, placement, reason = {}, None, ""
    for axis, key in zip(range(2 - x.ndim, 0), COORDINATES, strict=False):
        if pairs.arrays.shapes.get(key) == (x.shape[axis],):
            spacings[axis], placement = coordinate_spacing(key, pairs.arrays.read(key))
            reason = "the file's coordinates say so"
    bounded = [axis for axis in range(-shared, 0) if not periodic[axis]]
    for key, fields in reversed(named):
        if not placement:
            placement = geometry.vanishing_placement(fields, bounded)
            reason = f"{key} dies away just where that puts the boundary"
    if not placement:
        placement, reason = "ends", "nothing in the data says otherwise"
    if bounded and not settings.placement:
        assumed.append(geometry.placement_note(placement, reason))
    placement = settings.placement or placement

    def length(axis: int) -> float:
        if axis not in spacings:
            return 1.0
        has_both_ends = placement == "ends" and not periodic[axis]
        cells = x.shape[axis] - 1 if has_both_ends else x.shape[axis]
        return float(f"{spacings[axis] * cells:.6g}")

    def grid(fields: Tensor) -> Grid:
        axes = range(2 - fields.ndim, 0)
        extent = [length(axis) for axis in axes]
        boundary = ["periodic" if periodic[axis] else "dirichlet" for axis in axes]
        return Grid(fields.shape[2:], boundary, extent, placement)

    return [grid(fields) for fields in every]

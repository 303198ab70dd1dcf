"""The grid that a file's fields lie on, from its dimensions, coordinates or voxel size."""

from dataclasses import replace
from typing import Any

import numpy as np

from distmono import files
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.files.coordinates import check_stride, coordinate_spacing
from distmono.files.formats import SPACE, Axis
from distmono.files.orientation import Orientation


class StoredGrid:
    """What a file says about the grid of its array `key`, which has `shape` points as it is read.

    `key` is None if no array fills the grid. The attributes are upright: in the order x, y, z.

    Attributes:
        shape: The number of points that are read along each axis.
        roles: The file's own letter for each axis, or "" where it has none.
        orientation: The way from the file's axes to these.
    """

    def __init__(self, source: files.Excerpt, key: str | None, shape: tuple[int, ...]) -> None:
        self._stride = source.stride
        with files.open_arrays(replace(source, stride=1)) as whole:
            points, axes = shape, (Axis(),) * len(shape)
            if key is not None:
                points = without_channel(whole.shapes[key])[-len(shape) :]
                axes = axes_of(whole, key, len(shape))
            lines = _coordinates(whole)
        roles = _roles_in_space(key, axes)
        descending = [bool(line[-1] < line[0]) for line in lines.values()]
        self._unfit = [len(line) for line in lines.values()] != list(points) and bool(lines)
        if self._unfit and any(descending):
            raise InputError(
                f"{', '.join(lines)} do not fit the grid {points}, and some descend; "
                "give each axis its coordinates, or delete them all"
            )
        if self._unfit or not lines:
            descending = [False] * len(shape)
        self.orientation = Orientation.of(roles, descending)
        ordered = self.orientation.ordered
        self.shape, self.roles = ordered(shape), ordered(roles)
        self._points, self._axes = ordered(points), ordered(axes)
        self._lines = {} if self._unfit or not lines else dict(ordered(list(lines.items())))

    def placement(self, given: str | None) -> str:
        """Return the `given` placement, or else that of the coordinates, or else "ends"."""
        seen = [coordinate_spacing(key, line)[1] for key, line in self._lines.items()]
        return given or next(filter(None, seen), "ends")

    def grid(self, boundary: Any, extent: Any, placement: str) -> Grid:
        """Return the grid to solve on. If `extent` is None, it is the file's."""
        unit = Grid(self._points, boundary, 1.0, placement)
        check_stride(self._stride, unit)
        if extent is None:
            extent = self._extent(cells=[round(1 / h) for h in unit.spacing])
        if placement != "near-end":
            return Grid(self.shape, boundary, extent, placement)
        if self._stride > 1 and any(self.orientation.descending):
            raise InputError(
                "--stride would drop the near boundary of an axis that descends; leave it out"
            )
        points = [n if wraps else n + 1 for n, wraps in zip(self.shape, unit.periodic, strict=True)]
        return Grid(points, boundary, extent)

    def _extent(self, cells: list[int]) -> float | list[float]:
        if self._unfit:
            raise InputError(f"its coordinates do not fit the grid {self._points}; give --extent")
        units = sorted({axis.unit for axis in self._axes if axis.unit})
        if len(units) > 1:
            raise InputError(f"its coordinates are in {' and '.join(units)}; give --extent")
        spacings = [coordinate_spacing(key, line)[0] for key, line in self._lines.items()]
        spacings = spacings or [axis.spacing for axis in self._axes if axis.spacing]
        if not spacings:
            return 1.0
        if len(spacings) < len(cells):
            raise InputError(
                "it does not give its voxels' size along every axis in one unit; give --extent"
            )
        return [float(f"{h * n:.6g}") for h, n in zip(spacings, cells, strict=True)]


def without_channel(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop the axes of length one after that of the samples."""
    return (*shape[:1], *(n for n in shape[1:] if n != 1))


def axes_of(data: files.Arrays, key: str, count: int) -> tuple[Axis, ...]:
    """Return the last `count` axes of an array that have more than one point."""
    axes = [axis for axis, n in zip(data.axes(key), data.shapes[key], strict=True) if n != 1]
    return tuple(axes[max(0, len(axes) - count) :])


def _coordinates(data: files.Arrays) -> dict[str, np.ndarray]:
    """Read the file's coordinates in its own order, without those of an axis of one point."""
    keys = [f"{letter}-coordinate" for letter in SPACE]
    lines = {key: data.read(key).ravel() for key in keys if key in data.shapes}
    return {key: line for key, line in lines.items() if len(line) > 1}


def _roles_in_space(key: str | None, axes: tuple[Axis, ...]) -> list[str]:
    """Return the letter of each axis, or "". Refuse axes that cannot be those of a grid."""
    roles = [axis.role for axis in axes]
    if "time" in roles:
        raise InputError(f"{key} has an axis of time; pick one time with --time")
    if "channels" in roles:
        raise InputError(f"{key} has several channels; save the one to solve for by itself")
    for letter in SPACE:
        if roles.count(letter) > 1:
            raise InputError(f"two axes of {key} are marked as {letter}; rename one of them")
    return roles

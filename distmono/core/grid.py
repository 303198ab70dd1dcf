"""Rectangular grids: points, spacing, quadrature and resampling."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from distmono.core import limits, memory
from distmono.core.arrays import as_numpy, as_tensor
from distmono.core.errors import InputError

Values = TypeVar("Values", Tensor, np.ndarray)

BOUNDARIES = ("dirichlet", "neumann", "robin", "absorbing", "periodic")
PLACEMENTS = ("ends", "near-end", "centres")


@dataclass(frozen=True, init=False)
class Grid:
    """Evenly spaced points in an interval, a rectangle or a box.

    Args:
        shape: The number of points along each of one to three axes.
        boundary: One kind for every side, or an entry for each axis that is a kind or a
            (near, far) pair. Kinds are dirichlet, neumann, robin, absorbing and periodic.
        extent: The length of every axis, or of each.
        placement: Where data's points lie on axes that are not periodic. "ends" includes both
            boundaries, "near-end" lacks the far one and "centres" lies at cell centres.
            Equations are discretised on "ends" or "centres".
    """

    shape: tuple[int, ...]
    boundary: tuple[tuple[str, str], ...]
    extent: tuple[float, ...]
    placement: str

    def __init__(
        self,
        shape: int | Sequence[int],
        boundary: str | Sequence[str | Sequence[str]] = "dirichlet",
        extent: float | Sequence[float] = 1.0,
        placement: str = "ends",
    ) -> None:
        shape = _checked_shape(shape)
        if placement not in PLACEMENTS:
            raise InputError(f"unknown placement {placement!r}; use {', '.join(PLACEMENTS)}")
        sides = tuple(_checked_sides(entry) for entry in _each_axis(boundary, shape, "boundary"))
        lengths = tuple(float(length) for length in _each_axis(extent, shape, "extent"))
        if not all(0 < length < math.inf for length in lengths):
            raise InputError(f"extent must be positive and finite, not {extent}")
        vars(self).update(shape=shape, boundary=sides, extent=lengths, placement=placement)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def periodic(self) -> tuple[bool, ...]:
        return tuple(near == "periodic" for near, _ in self.boundary)

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(
            length / (n - 1 if self._has_both_ends(axis) else n)
            for axis, (n, length) in enumerate(zip(self.shape, self.extent, strict=True))
        )

    @property
    def unknowns(self) -> tuple[slice, ...]:
        """The slices, one per axis, that select the unknowns: the points off Dirichlet sides."""
        known = "dirichlet" if self.placement == "ends" else None
        return tuple(
            slice(1 if near == known else 0, n - 1 if far == known else n)
            for n, (near, far) in zip(self.shape, self.boundary, strict=True)
        )

    def with_shape(self, shape: Sequence[int]) -> "Grid":
        """The same domain with other numbers of points."""
        return Grid(shape, self.boundary, self.extent, self.placement)

    def points(self, axis: int) -> Tensor:
        """The coordinates along one axis."""
        offset = 0.5 if self.placement == "centres" else 0.0
        return (torch.arange(self.shape[axis], dtype=torch.float64) + offset) * self.spacing[axis]

    def coordinates(self) -> Tensor:
        """Every point's coordinates, of shape (*shape, ndim)."""
        axes = [self.points(axis) for axis in range(self.ndim)]
        return torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1)

    def axis_weights(self, axis: int) -> Tensor:
        """Quadrature weights along one axis: the trapezoid rule where both ends are points."""
        weights = torch.full((self.shape[axis],), self.spacing[axis], dtype=torch.float64)
        if self._has_both_ends(axis):
            weights[[0, -1]] /= 2
        return weights

    def weights(self) -> Tensor:
        """The quadrature weights, of the grid's shape. They sum to the domain's volume."""
        axes = [self.axis_weights(axis) for axis in range(self.ndim)]
        return reduce(lambda product, weights: product[..., None] * weights, axes)

    def norm(self, fields: Values) -> Values:
        """The L2 norm of each sample of `fields`, which is (samples, ..., *shape)."""
        if not isinstance(fields, Tensor):
            return as_numpy(self.norm(self._checked(fields, self.ndim + 1)))
        squares = fields.abs().square()
        return (squares * self.weights().to(squares)).flatten(1).sum(1).sqrt()

    def resample(self, fields: Values, target: "Grid") -> Values:
        """Interpolate `fields`, whose last axes lie on this grid, to another grid of the domain.

        Periodic axes are interpolated trigonometrically and the others by cubic splines.
        """
        if target.ndim != self.ndim:
            raise InputError(f"cannot resample from {self.ndim} axes to {target.ndim}")
        if not isinstance(fields, Tensor):
            return np.array(as_numpy(self.resample(self._checked(fields, self.ndim), target)))
        if not (fields.is_floating_point() or fields.is_complex()):
            fields = fields.double()
        for axis in range(self.ndim):
            here, there = self.points(axis), target.points(axis)
            if not torch.equal(here, there):
                matrix = self._interpolation(axis, there).to(fields)
                last = fields.movedim(axis - self.ndim, -1)
                fields = (last @ matrix.T).movedim(-1, axis - self.ndim)
        return fields

    def _checked(self, fields: Any, fewest_axes: int) -> Tensor:
        tensor = as_tensor(fields, "fields")
        if tensor.ndim < fewest_axes or tensor.shape[-self.ndim :] != self.shape:
            samples = "an axis of samples and " if fewest_axes > self.ndim else ""
            raise InputError(
                f"fields has shape {tuple(tensor.shape)}, but needs {samples}last axes {self.shape}"
            )
        return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()

    def _interpolation(self, axis: int, there: Tensor) -> Tensor:
        here = self.points(axis)
        n = len(here)
        memory.require(48 * n * max(n, len(there)), f"resampling {n:,} points to {len(there):,}")
        if self.periodic[axis]:
            # Only modes that both grids resolve are kept, so none is aliased.
            kept = min(n, len(there))
            modes = torch.arange(kept // 2 + 1, dtype=torch.float64)
            counts = torch.where((modes == 0) | (2 * modes == n), 1.0, 2.0).double() / n
            waves = 2j * math.pi / self.extent[axis] * modes
            return ((there[:, None] * waves).exp() * counts @ (-waves[:, None] * here).exp()).real
        from scipy.interpolate import make_interp_spline

        spline = make_interp_spline(here.numpy(), np.eye(n), k=min(3, n - 1))
        return torch.from_numpy(spline(there.numpy()))

    def _has_both_ends(self, axis: int) -> bool:
        return self.placement == "ends" and not self.periodic[axis]


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(n) for n in (shape if np.ndim(shape) else [shape]))
    except TypeError as error:
        raise InputError(f"a grid's shape must be whole numbers, not {shape!r}") from error
    if not 1 <= len(sizes) <= 3 or min(sizes) < 2:
        raise InputError(f"a grid has 1 to 3 axes of at least 2 points each, not shape {sizes}")
    limits.GRID_POINTS.check(math.prod(sizes), f"a grid of {' x '.join(map(str, sizes))}")
    return sizes


def _each_axis(value: Any, shape: tuple[int, ...], name: str) -> list[Any]:
    if np.isscalar(value):
        return [value] * len(shape)
    if len(value) != len(shape):
        raise InputError(f"{name} has {len(value)} entries for a grid of {len(shape)} axes")
    return list(value)


def _checked_sides(entry: str | Sequence[str]) -> tuple[str, str]:
    sides = (entry, entry) if isinstance(entry, str) else tuple(entry)
    if len(sides) != 2 or not all(side in BOUNDARIES for side in sides):
        raise InputError(
            f"unknown boundary {entry!r}; give one of {', '.join(BOUNDARIES)}, "
            "or a (near, far) pair of them for an axis"
        )
    if sides.count("periodic") == 1:
        raise InputError(f"an axis is periodic on both sides or on neither, not {sides}")
    return sides[0], sides[1]

"""Conversion between a caller's array and the standardised functions of trees and experts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distmono.core.arrays import as_tensor
from distmono.core.devices import resident
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.mixture.regridding import averaged, filled_outside, mask_on
from distmono.networks import Entries, Space

_MOST_LEVEL = 1e3  # times the variation, beyond which single precision would lose digits of it
_SINGLE_RANGE = (1e-30, 1e30)
MOST_PARAMETERS = 64
"""A longer plain vector is taken to hold one quantity at the nodes of a mesh."""


def vector_space(size: int, channels: int = 1) -> Space:
    """The space of a vector with no grid.

    A scalar is repeated to make two entries, since an expert may ask for `Space.grid`, and a grid
    has at least two points.
    """
    return Space(Entries((max(2, size),)), channels)


@dataclass(frozen=True, eq=False)
class Encoding:
    """Converts the array named `key` between the caller's layout and the mixture's inside form.

    In the inside form a batch is float32, (samples, channels, *grid), on the training grid, less
    `offset` and divided by `scale`. Those are float64, with a value for each channel or each entry.
    The caller's channels are on `channel_axis` (1, -1 or none). An arranged batch lies between the
    two: real, (samples, channels, *points), but on the caller's grid and in the caller's units.
    Where `mask` is false the function is extended by zero, as in the mixture paper's Proposition 2.

    Attributes:
        plain: For an array with no grid, the shape of a sample, which is () for a scalar.
        complex: Whether the first half of the channels are real parts, and the rest imaginary.
        averages: Whether a finer grid is averaged to the training grid, or only sampled.
        closing: For a grid whose far boundary the caller does not store, how the inside form
            fills it: "replicate" copies the last points, and "circular" the near boundary.
        knees: For parameters of which some span decades, a number k for each, or 0 for the others.
            Before its offset is taken, such a parameter p becomes sign(p) log(1 + |p| / k), which
            is its logarithm far above k and, unlike that, exists for every p.
    """

    key: str
    space: Space
    channel_axis: int | None
    scale: Tensor
    offset: Tensor
    mask: Tensor | None = None
    plain: tuple[int, ...] | None = None
    complex: bool = False
    averages: bool = True
    closing: str | None = None
    knees: Tensor | None = None

    @cached_property
    def grid(self) -> Grid:
        """The training grid as the caller has it."""
        return _with_far_ends(self.space.grid, False) if self.closing else self.space.grid

    def closed(self, closing: str) -> "Encoding":
        """A copy whose inside grid has the far boundary, so that a mirror maps it onto itself."""
        space = Space(_with_far_ends(self.grid, True), self.space.channels)
        return replace(self, space=space, closing=closing)

    @property
    def channels(self) -> int:
        """How many channels the caller sees."""
        return self.space.channels // 2 if self.complex else self.space.channels

    @cached_property
    def is_parameters(self) -> bool:
        """Whether the array is a short plain vector, each of whose entries is its own quantity."""
        return self.plain is not None and math.prod(self.plain) <= MOST_PARAMETERS

    def is_coarser(self, points: Sequence[int]) -> bool:
        """Whether a grid of shape `points` has fewer along some axis than the training grid."""
        return any(n < own for n, own in zip(points, self.grid.shape, strict=True))

    @cached_property
    def double(self) -> bool:
        """Whether single precision would lose the variation, or could not hold the values."""
        low, high = _SINGLE_RANGE
        fits = (self.offset.abs() <= _MOST_LEVEL * self.scale) & (low < self.scale)
        if self.knees is not None:
            fits &= (self.knees == 0) | ((low < self.knees) & (self.knees < math.sqrt(high)))
        return not bool((fits & (self.scale < high)).all())

    def shape(self, points: Sequence[int] | None = None) -> list[int]:
        """The shape of one of the caller's samples."""
        if self.plain is not None:
            return list(self.plain)
        points = points or self.grid.shape
        if self.channel_axis is None:
            return list(points)
        return [self.channels, *points] if self.channel_axis == 1 else [*points, self.channels]

    def points_of(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        """The grid shape of a batch of this `shape`, or None if it does not fit the encoding.

        A single channel needs no axis.
        """
        sizes = list(shape[1:])
        if self.plain is not None:
            same = [n for n in sizes if n != 1] == [n for n in self.plain if n != 1]
            return self.space.points.shape if same and len(shape) > 0 else None
        if len(sizes) == self.space.grid.ndim + 1:
            last = sizes[-1] == 1 if self.channels == 1 else self.channel_axis == -1
            channels = sizes.pop(-1 if last else 0)
            fits = channels == self.channels
        else:
            fits = self.channels == 1 and len(sizes) == self.space.grid.ndim
        return tuple(sizes) if fits and min(sizes) > 1 else None

    def arrange(self, values: Any) -> Tensor:
        """Check a batch on any grid, put its channels on axis 1, and zero it outside the mask."""
        if self.mask is None:
            return self.channels_first(as_tensor(values, self.key))
        # Outside the domain, files often hold NaN.
        if isinstance(values, Tensor):
            missing = ~values.isfinite()
            values = values.where(~missing, 0)
        else:
            values = np.ma.filled(values, 0)
            inexact = values.dtype.kind in "fc"
            bad = ~np.isfinite(values) if inexact else np.zeros(values.shape, bool)
            missing = torch.from_numpy(bad)
            if bad.any():
                values = np.where(bad, 0, values)
        fields = self.channels_first(as_tensor(values, self.key))
        inside = resident(mask_on(self.mask, self.space.grid, fields.shape[2:]), fields.device)
        if (self.channels_first(missing) & inside).any():
            raise InputError(f"{self.key} holds NaN or infinity inside its mask")
        return fields * inside

    def channels_first(self, tensor: Tensor) -> Tensor:
        """A batch as real (samples, channels, *points), in its own units."""
        if tensor.is_complex() and not self.complex:
            raise InputError(f"{self.key} is complex, but the model was fitted to real values")
        if (points := self.points_of(tensor.shape)) is None:
            wanted = ", ".join(map(str, ["samples", *self.shape()]))
            other = ", or the same on another grid" if self.plain is None else ""
            raise InputError(
                f"{self.key} has shape {tuple(tensor.shape)}, but the model takes ({wanted}){other}"
            )
        if self.plain is not None:
            fields = tensor.reshape(-1, 1, math.prod(self.plain)).expand(-1, -1, *points)
        elif self.channels == 1:
            fields = tensor.reshape(-1, 1, *points)
        else:
            fields = tensor.movedim((self.channel_axis or 1) % tensor.ndim, 1)
        if not self.complex:
            return fields
        if fields.is_complex():
            return torch.cat([fields.real, fields.imag], dim=1)
        return torch.cat([fields, torch.zeros_like(fields)], dim=1)

    def standardise(self, arranged: Tensor) -> Tensor:
        """Subtract the offset from an arranged batch and divide by the scale, giving float32."""
        double = self.double or arranged.dtype == torch.float64
        exact = self.compressed(arranged.double() if double else arranged.float())
        if self._has_offset:
            exact = exact - resident(self.offset, exact.device).to(exact)
        return (exact / resident(self.scale, exact.device).to(exact)).float()

    def compressed(self, arranged: Tensor) -> Tensor:
        """An arranged batch with the logarithms of the parameters that have `knees`."""
        if self.knees is None:
            return arranged
        knees = resident(self.knees, arranged.device).to(arranged)
        logarithms = (1 + arranged.abs() / knees.where(knees > 0, 1)).log()
        return torch.where(knees > 0, arranged.sign() * logarithms, arranged)

    def _expanded(self, values: Tensor) -> Tensor:
        """The inverse of `compressed`."""
        if self.knees is None:
            return values
        knees = resident(self.knees, values.device).to(values)
        return torch.where(knees > 0, values.sign() * knees * values.abs().expm1(), values)

    def encode(self, arranged: Tensor) -> Tensor:
        """Take an arranged batch to the inside form."""
        fields = self.standardise(arranged)
        # The sum is the quick test, but a whole batch may overflow it though no sample does.
        if not math.isfinite(fields.detach().sum()) and not fields.isfinite().all():
            usual = float((self.scale + self.offset.abs()).max())
            raise InputError(f"{self.key} is far too large: usual values are near {usual:.3g}")
        if self.plain is not None:
            return fields
        here = self._grid_of(fields.shape[2:])
        return self.close(self._moved(fields, here, self.grid, self.averages))

    def lost(self, arranged: Tensor, encoded: Tensor) -> Tensor:
        """The root mean square of the detail, (samples,), that `encode` took from each sample.

        It is infinite on a coarser grid, which gives no sign of the detail that it lacks.
        """
        points = arranged.shape[2:]
        if self.is_coarser(points):
            return encoded.new_full((len(encoded),), torch.inf)
        kept = encoded[:, :, *map(slice, self.grid.shape)]
        back = self._moved(kept, self.grid, self._grid_of(points), averages=False)
        difference = self._masked(self.standardise(arranged), points) - back
        return difference.flatten(2).square().mean(2).sum(1).sqrt()

    def close(self, fields: Tensor) -> Tensor:
        """Pad a batch on the caller's training grid with the far boundary, if `closing` is set."""
        if not self.closing:
            return fields
        widths = []  # before and after each axis, from the last
        for wraps in reversed(self.grid.periodic):
            widths += [0, 0] if wraps else [0, 1]
        return pad(fields, widths, self.closing)

    def physical(self, fields: Tensor, points: Sequence[int]) -> Tensor:
        """Take a batch in the inside form to an arranged one, on a grid of shape `points`."""
        if self.plain is None:
            here, there = self.space.grid, self._grid_of(points)
            if self.closing and there is self.grid:
                here, fields = there, fields[:, :, *map(slice, points)]
            fields = self._moved(fields, here, there, averages=False)
        fields = fields.double() if self.double else fields
        fields = fields * resident(self.scale, fields.device).to(fields)
        if self._has_offset:
            fields = self._masked(fields + resident(self.offset, fields.device).to(fields), points)
        return self._expanded(fields)

    def in_proportion(self, fields: Tensor) -> Tensor:
        """Flatten a batch in the inside form to float64 (samples, values), weighted by quadrature.

        The rows' Euclidean norms are of order one, and proportional to the L2 norms of the caller's
        functions.
        """
        parts = self.offset, self.scale, self._root
        offset, scale, root = (resident(part, fields.device) for part in parts)
        return ((fields.double() + offset / scale) * root).flatten(1)

    def size(self, fields: Tensor) -> Tensor:
        """The norms, (samples,), of the rows that `in_proportion` gives."""
        return self.in_proportion(fields).norm(dim=1)

    def amplitudes(self, fields: Tensor) -> Tensor:
        """Each channel's root mean square over `scale`, (samples, channels), offset included."""
        if self._has_offset:
            offset, scale = (resident(part, fields.device) for part in (self.offset, self.scale))
            fields = fields + (offset / scale).float()
        return fields.flatten(2).norm(dim=2) / math.sqrt(math.prod(self.space.points.shape))

    def interpolation_error(self, fields: Tensor) -> Tensor:
        """An estimate of the relative error, (samples,), of a batch between the grid's points.

        It is the error of linear interpolation, an eighth of the second differences. That is also
        the order of the error of a second-order scheme on this grid.
        """
        errors = torch.zeros_like(fields)
        for axis, n in enumerate(self.space.grid.shape, 2):
            if n > 2:
                errors.narrow(axis, 1, n - 2).add_(fields.diff(2, dim=axis).abs() / 8)
        root = resident(self._root, fields.device)
        return ((errors * root).flatten(1).norm(dim=1) / self.size(fields)).float()

    @cached_property
    def _root(self) -> Tensor:
        root = self.space.weights().sqrt().view(self.space.shape)
        root = root * (self.scale / (self.scale + self.offset.abs()).max())
        return root if self.mask is None else root * self.mask

    def callers(self, arranged: Tensor) -> Tensor:
        """Convert (samples, channels, *points) to the caller's layout of axes."""
        if self.plain is not None:
            return arranged[..., : math.prod(self.plain)].reshape(-1, *self.plain)
        if self.channel_axis is None:
            return arranged[:, 0]
        return arranged.movedim(1, self.channel_axis % arranged.ndim)

    def decode(self, fields: Tensor, points: Sequence[int]) -> Tensor:
        """Take a batch in the inside form to the caller's, on a grid of shape `points`."""
        arranged = self.physical(fields, points)
        return self.callers(torch.complex(*arranged.chunk(2, dim=1)) if self.complex else arranged)

    @cached_property
    def _has_offset(self) -> bool:
        return bool(self.offset.any())

    def _grid_of(self, points: Sequence[int]) -> Grid:
        return self.grid if tuple(points) == self.grid.shape else self.grid.with_shape(points)

    def _moved(self, fields: Tensor, here: Grid, there: Grid, averages: bool) -> Tensor:
        if here is not there:
            if self.mask is not None:
                fields = filled_outside(fields, mask_on(self.mask, self.grid, here.shape))
            fields = averaged(fields, here, there) if averages else here.resample(fields, there)
        return self._masked(fields, there.shape)

    def _masked(self, fields: Tensor, points: Sequence[int]) -> Tensor:
        if self.mask is None:
            return fields
        return fields * resident(mask_on(self.mask, self.space.grid, points), fields.device)

    def describe(self) -> dict[str, Any]:
        """Everything but the mask, as JSON."""
        names = ("key", "channel_axis", "plain", "complex", "averages", "closing")
        units: dict[str, Any] = {
            name: getattr(self, name).flatten().tolist() for name in ("scale", "offset")
        }
        units["knees"] = None if self.knees is None else self.knees.flatten().tolist()
        space = Space(self.grid, self.space.channels) if self.closing else self.space
        return {name: getattr(self, name) for name in names} | units | space.describe()

    @classmethod
    def restore(cls, record: Mapping[str, Any], mask: Tensor | None) -> "Encoding":
        space, axis, plain = Space.restore(record), record["channel_axis"], record["plain"]
        if axis not in (None, 1, -1) or len(record["scale"]) not in (space.channels, space.size):
            raise ValueError("its channels are inconsistent")
        closing = record["closing"]
        if closing not in (None, "replicate", "circular"):
            raise ValueError(f"its far boundary is filled in an unknown way, {closing!r}")

        def units(name: str) -> Tensor:
            """A value for each channel, or for each entry of a plain vector."""
            values = torch.tensor(record[name], dtype=torch.float64)
            return values.view(space.channels, -1, *[1] * len(space.points.shape[1:]))

        restored = cls(
            key=str(record["key"]),
            space=space,
            channel_axis=axis,
            scale=units("scale"),
            offset=units("offset"),
            mask=mask,
            plain=None if plain is None else tuple(map(int, plain)),
            complex=bool(record["complex"]),
            averages=bool(record["averages"]),
            knees=None if record["knees"] is None else units("knees"),
        )
        return restored.closed(closing) if closing else restored


def _with_far_ends(grid: Grid, stored: bool) -> Grid:
    """The grid with the far boundary of each bounded axis added if `stored`, and else removed."""
    change = 1 if stored else -1
    shape = [n if wraps else n + change for n, wraps in zip(grid.shape, grid.periodic, strict=True)]
    return Grid(shape, grid.boundary, grid.extent, "ends" if stored else "near-end")

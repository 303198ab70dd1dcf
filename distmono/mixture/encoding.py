"""Between a caller's arrays and the functions that trees and experts work on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import as_tensor
from distmono.core.errors import InputError
from distmono.networks import Space


@dataclass(frozen=True, eq=False)
class Encoding:
    """How one side of the data, named `key`, is held.

    Inside the mixture a batch is float32, (samples, channels, *grid), on the training grid, with
    each channel divided by its `scale`. Outside, channels are on `channel_axis` (1, -1 or none).
    Where `mask` is false the function is extended by zero, as in the paper's Proposition 2.
    """

    key: str
    space: Space
    channel_axis: int | None
    scale: tuple[float, ...]
    mask: Tensor | None = None

    def shape(self, points: Sequence[int] | None = None) -> list[int]:
        """The shape of one of the caller's samples."""
        points, channels = points or self.space.grid.shape, self.space.channels
        return {None: [*points], 1: [channels, *points], -1: [*points, channels]}[self.channel_axis]

    def points_of(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        """The grid of a batch of this shape, or None. A lone channel needs no axis."""
        sizes, channels = list(shape[1:]), self.space.channels
        if len(sizes) == self.space.grid.ndim + 1:
            last = sizes[-1] == 1 if channels == 1 else self.channel_axis == -1
            fits = sizes.pop(-1 if last else 0) == channels
        else:
            fits = channels == 1 and len(sizes) == self.space.grid.ndim
        return tuple(sizes) if fits and min(sizes) > 1 else None

    def arrange(self, values: Any) -> Tensor:
        """Check a batch on any grid, put its channels on axis 1, and zero it outside the mask."""
        if self.mask is None:
            return self._channels_first(as_tensor(values, self.key))
        # Outside the domain, files often hold NaN.
        if isinstance(values, Tensor):
            missing, values = ~values.isfinite(), values.nan_to_num(0, 0, 0)
        else:
            values = np.ma.filled(values, 0)
            bad = ~np.isfinite(values) if values.dtype.kind == "f" else np.zeros(values.shape, bool)
            missing, values = (
                torch.from_numpy(bad),
                np.where(bad, 0, values) if bad.any() else values,
            )
        fields = self._channels_first(as_tensor(values, self.key))
        inside = self._mask_on(fields.shape[2:]).to(fields.device)
        if (self._channels_first(missing) & inside).any():
            raise InputError(f"{self.key} holds NaN or infinity inside its mask")
        return fields * inside

    def encode(self, arranged: Tensor) -> Tensor:
        """Take an arranged batch to the inside form."""
        exact = arranged if arranged.dtype == torch.float64 else arranged.float()
        fields = (exact / self._scale(exact)).float()
        if not math.isfinite(fields.detach().sum()):
            raise InputError(f"{self.key} is far too large: usual values are near {self.scale}")
        return self._moved(fields, fields.shape[2:], self.space.grid.shape)

    def decode(self, fields: Tensor, points: Sequence[int]) -> Tensor:
        """Take a batch in the inside form to the caller's, on a grid of shape `points`."""
        fields = self._moved(fields * self._scale(fields), self.space.grid.shape, points)
        return fields[:, 0] if self.channel_axis is None else fields.movedim(1, self.channel_axis)

    def _channels_first(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            raise InputError(f"{self.key} is complex; give its two parts as two real channels")
        if (points := self.points_of(tensor.shape)) is None:
            wanted = ", ".join(map(str, ["samples", *self.shape()]))
            raise InputError(
                f"{self.key} has shape {tuple(tensor.shape)}, but the model takes ({wanted}), "
                "or the same on another grid"
            )
        if self.space.channels == 1:
            return tensor.reshape(len(tensor), 1, *points)
        return tensor.movedim(self.channel_axis or 1, 1)

    def _scale(self, like: Tensor) -> Tensor | float:
        if len(self.scale) == 1:
            return self.scale[0]
        return like.new_tensor(self.scale).view(-1, *[1] * self.space.grid.ndim)

    def _moved(self, fields: Tensor, here: Sequence[int], there: Sequence[int]) -> Tensor:
        if tuple(here) != tuple(there):
            if self.mask is not None:
                from scipy.ndimage import distance_transform_edt

                # The jump to zero would ring, so outside points take their nearest inside value.
                outside = ~self._mask_on(here).numpy()
                nearest = distance_transform_edt(outside, None, False, return_indices=True)
                fields = fields[(..., *torch.from_numpy(nearest).long())]
            grid = self.space.grid
            fields = grid.with_shape(here).resample(fields, grid.with_shape(there))
        return fields if self.mask is None else fields * self._mask_on(there).to(fields.device)

    def _mask_on(self, points: Sequence[int]) -> Tensor:
        """The mask on another grid, true only where the training points all round are inside."""
        assert self.mask is not None
        mask, grid = self.mask, self.space.grid
        for axis in range(grid.ndim):
            cells = (grid.with_shape(points).points(axis) - grid.points(axis)[0]) / grid.spacing[
                axis
            ]
            below, above = (
                mask.index_select(axis, side.long().clamp(0, grid.shape[axis] - 1))
                for side in ((cells + 1e-9).floor(), (cells - 1e-9).ceil())
            )
            mask = below & above
        return mask

    def describe(self) -> dict[str, Any]:
        """Everything but the mask, as JSON."""
        own = {"key": self.key, "channel_axis": self.channel_axis, "scale": self.scale}
        return own | self.space.describe()

    @classmethod
    def restore(cls, description: Mapping[str, Any], mask: Tensor | None) -> "Encoding":
        space, scale = Space.restore(dict(description)), tuple(map(float, description["scale"]))
        if description["channel_axis"] not in (None, 1, -1) or len(scale) != space.channels:
            raise ValueError("its channels are inconsistent")
        return cls(str(description["key"]), space, description["channel_axis"], scale, mask)

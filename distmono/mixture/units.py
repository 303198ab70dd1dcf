"""Offsets and scales, in double precision, that make the data's units irrelevant."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from distmono.mixture.encoding import Encoding
from distmono.mixture.inputs import MOST_PARAMETERS

_ROUND_OFF = 1e-14
_LARGE_LEVEL = 16
_OUTPUT_LEVEL = 4
_JUMP = 30


def standardised(encoding: Encoding, sample: Tensor, is_output: bool) -> Encoding:
    """A copy of `encoding` with the offset and scale of `sample`, an arranged float64 batch.

    Fields are scaled by channel, and their mean is removed only where it dwarfs their variation.
    Plain vectors are scaled by entry, except a long output, which is one quantity on a mesh.
    Outputs keep a mean of a few standard deviations, so that the relative error of a typical one is
    well defined.
    """
    plain = encoding.plain
    by_entry = plain is not None and (not is_output or math.prod(plain) <= MOST_PARAMETERS)
    inside = sample.flatten(2)[
        ..., slice(None) if encoding.mask is None else encoding.mask.flatten()
    ]

    def size(values: Tensor) -> Tensor:
        peak = values.abs().amax((0, 2) if not by_entry else 0, keepdim=True).clamp_min(1e-300)
        sizes = (peak * (values / peak).square().mean(axes, keepdim=True).sqrt())[0]
        # Real and imaginary parts are one quantity.
        return torch.hypot(*sizes.chunk(2)).repeat(2, 1) if encoding.complex else sizes

    axes = (0,) if by_entry else (0, 2)
    level, whole = inside.mean(axes), size(inside)
    level = level.view(whole.shape)
    spread, varying = size(inside - level), size(inside - inside.mean(0))
    shifted = (spread > _ROUND_OFF * whole) & (by_entry | (level.abs() > _LARGE_LEVEL * spread))
    offset = (level - is_output * _OUTPUT_LEVEL * spread).where(shifted, 0)
    left = size(inside - offset)
    scale = left if is_output else varying.where(varying > 1e-6 * left, left)
    shape = (len(scale), -1, *[1] * (sample.ndim - 3))
    return replace(encoding, scale=scale.where(scale > 0, 1).view(shape), offset=offset.view(shape))


def differs_in_scale(sample: Tensor, axis: int) -> bool:
    """Whether the size or the spread of a batch jumps along `axis`, as no resolved field's does."""
    slices = sample.movedim(axis, 0).flatten(1)
    varying = (sample - sample.mean(0)).movedim(axis, 0).flatten(1)
    for sizes in (slices.abs().mean(1), varying.abs().mean(1)):
        if len(sizes) > 4:  # A field may well vanish at its ends.
            sizes = torch.cat([sizes[:2].max()[None], sizes[1:-1], sizes[-2:].max()[None]])
        logs = sizes[sizes > _ROUND_OFF**2 * sizes.max()].log()
        if len(logs) > 1 and logs.diff().abs().max() > math.log(_JUMP):
            return True
    return False

"""Offsets and scales, in double precision, that make the data's units irrelevant."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from distmono.mixture.encoding import Encoding

_ROUND_OFF = 1e-14
_LARGE_LEVEL = 16
_OUTPUT_LEVEL = 4
_JUMP = 30
_FEWEST_FOR_TAILS = 8
_TAIL = 1e-6, 0.3  # of a field's peak: the noise of single precision, and where a tail begins
_ALIKE = 1.25
_DECADES = 30  # the ratio of a parameter's largest values to its smallest, for a logarithm


def standardised(encoding: Encoding, sample: Tensor, is_output: bool) -> Encoding:
    """A copy of `encoding` with the offset and scale of `sample`, an arranged float64 batch.

    Fields are scaled by channel, and their mean is removed only where it dwarfs their variation.
    Plain vectors are scaled by entry, except a long output, which is one quantity on a mesh.
    Outputs keep a mean of a few standard deviations, so that the relative error of a typical one is
    well defined.
    """
    if encoding.is_parameters and not (is_output or encoding.complex):
        knees = torch.tensor([[_knee(column) for column in sample[:, 0].T]], dtype=torch.float64)
        encoding = replace(encoding, knees=knees if knees.any() else None)
        sample = encoding.compressed(sample)
    by_entry = encoding.is_parameters or (encoding.plain is not None and not is_output)
    axes = (0,) if by_entry else (0, 2)
    inside = sample.flatten(2)
    if encoding.mask is not None:
        inside = inside[..., encoding.mask.flatten()]

    def size(values: Tensor) -> Tensor:
        """The root mean square over `axes`, taken relative to the peak so as not to overflow."""
        peak = values.abs().amax(axes, keepdim=True).clamp_min(1e-300)
        sizes = (peak * (values / peak).square().mean(axes, keepdim=True).sqrt())[0]
        # Real and imaginary parts are one quantity.
        return torch.hypot(*sizes.chunk(2)).repeat(2, 1) if encoding.complex else sizes

    whole = size(inside)
    level = inside.mean(axes).view(whole.shape)
    spread, varying = size(inside - level), size(inside - inside.mean(0))
    shifted = (spread > _ROUND_OFF * whole) & (by_entry | (level.abs() > _LARGE_LEVEL * spread))
    offset = (level - _OUTPUT_LEVEL * spread if is_output else level).where(shifted, 0)
    left = size(inside - offset)
    scale = left if is_output else varying.where(varying > 1e-6 * left, left)
    if encoding.plain is None and sample.ndim > 3:
        scale = _shared(scale, offset)
    shape = (len(scale), -1, *[1] * (sample.ndim - 3))
    return replace(encoding, scale=scale.where(scale > 0, 1).view(shape), offset=offset.view(shape))


def _shared(scale: Tensor, offset: Tensor) -> Tensor:
    """Give one scale to neighbouring channels that have nearly the same, and no offset.

    They may be the components of a vector, which a swap of axes exchanges.
    """
    scale = scale.clone()
    for channel in range(1, len(scale)):
        for other in range(max(0, channel - 2), channel):
            near = (scale[channel] / scale[other]).log().abs() < math.log(_ALIKE)
            if near and not offset[[channel, other]].any():
                scale[channel] = scale[other]
                break
    return scale


def _knee(values: Tensor) -> float:
    """The knee of a parameter whose `values` are spread evenly over decades, and otherwise 0.

    Values that are uniform between 0 and 1 span decades too, but their logarithms are more skewed.
    """
    sizes = values[values != 0].abs()
    if 2 * len(sizes) <= len(values) or values.min() < 0 < values.max():
        return 0.0
    low, high = sizes.quantile(sizes.new_tensor([0.01, 0.99]))
    if high < _DECADES * low or 2 * _skewness(sizes.log()) > _skewness(sizes / high):
        return 0.0
    return float(sizes.min()) / 10


def _skewness(values: Tensor) -> float:
    centred = values - values.mean()
    return abs(float(centred.pow(3).mean() / centred.square().mean() ** 1.5))


def differs_in_scale(sample: Tensor, axis: int) -> bool:
    """Whether the size or the spread of a batch jumps along `axis`, as no resolved field's does."""
    slices = sample.movedim(axis, 0).flatten(1)
    varying = (sample - sample.mean(0)).movedim(axis, 0).flatten(1)
    for sizes in (slices.abs().mean(1), varying.abs().mean(1)):
        if len(sizes) > 4:  # A field may well vanish at its ends.
            sizes = torch.cat([sizes[:2].max()[None], sizes[1:-1], sizes[-2:].max()[None]])
        if len(sizes) >= _FEWEST_FOR_TAILS:
            sizes = sizes[_tail(sizes) : len(sizes) - _tail(sizes.flip(0))]
        logs = sizes[sizes > _ROUND_OFF**2 * sizes.max()].log()
        if len(logs) > 1 and logs.diff().abs().max() > math.log(_JUMP):
            return True
    return False


def _tail(sizes: Tensor) -> int:
    """How many entries come before the last of a faint tail that rises steadily from the start.

    A bump or a front dies away faster than any exponential, so its tail has ratios of any size.
    """
    noise, faint = (share * sizes.max() for share in _TAIL)
    levels = sizes.clamp_min(noise)
    in_tail = (levels == levels.cummax(0).values) & (levels < faint)
    return max(int(in_tail.cumprod(0).sum()) - 1, 0)

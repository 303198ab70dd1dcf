"""Where a periodic function peaks, which can align it whatever Fourier modes it lacks."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from distmono.backends.torch.mixture import first_largest, multiply_modes

_TIE = 3e-6  # of a function's largest value; a smaller difference may be round-off
_LEAST_HEIGHT = 0.1  # Inputs are scaled to unit spread.
_LEAST_CURVATURE = 0.05  # of that of a cosine of the peak's height


def peak_angles(x: Tensor, axes: Sequence[int], odd: Collection[int]) -> Tensor:
    """The position of each sample's highest point, as angles along periodic `axes`.

    `x` is (samples, channels, *grid), `axes` count from the last, and the result is
    (samples, axes). The channels are mixed and smoothed first. Along the axes in `odd`, whose
    mirror changes the function's sign, the smoothing takes the function's slope, which keeps its
    sign. So the peak moves with the function under every shift, mirror and swap.
    """
    # Irrational weights, so that no likely relation between the channels cancels them.
    weights = torch.arange(2, 2 + int(x.shape[1]), device=x.device).float().rsqrt()
    mixed = (x * weights.view(-1, *[1] * (x.ndim - 2))).sum(1)
    tie = _TIE * mixed.detach().abs().flatten(1).amax(1, keepdim=True)
    smooth = mixed - mixed.mean([mixed.ndim + axis for axis in axes], keepdim=True)
    for axis in axes:
        smooth = _smoothed(smooth, smooth.ndim + axis, axis in odd)

    values = smooth.flatten(1)
    place = first_largest(values.detach(), tie)[:, None]
    height, angles = values.gather(1, place), []
    for axis in axes:
        n, stride = int(x.shape[axis]), math.prod(map(int, x.shape[x.ndim + axis + 1 :]))
        cell, step = place // stride % n, 2 * math.pi / n
        before, after = (
            values.gather(1, place + ((cell + move) % n - cell) * stride) for move in (n - 1, 1)
        )
        # The vertex of a parabola. On a ridge it would move far for the least change of `x`, so
        # it is drawn back to the point as the curvature vanishes.
        curvature = 2 * height - before - after
        least = _LEAST_CURVATURE * step**2 * height.clamp_min(_LEAST_HEIGHT)
        between = (after - before) * curvature / (2 * torch.maximum(curvature, least).square())
        angles.append((cell + between.clamp(-1, 1)) * step)
    return torch.cat(angles, dim=1)


def _smoothed(fields: Tensor, axis: int, odd: bool) -> Tensor:
    """Multiply Fourier mode k along `axis` by 1 / (1 + k), and by i too if `odd`."""
    n = int(fields.shape[axis])
    modes = torch.arange(n // 2 + 1, device=fields.device)
    gains, zeros = 1 / (1 + modes), torch.zeros(n // 2 + 1, device=fields.device)
    if odd:  # The mean and an even grid's highest mode have no slope.
        return multiply_modes(fields, zeros, gains.where(2 * modes % n != 0, zeros), axis)
    return multiply_modes(fields, gains, zeros, axis)

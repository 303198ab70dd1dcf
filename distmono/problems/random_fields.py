"""Gaussian random fields, (samples, *grid.shape), from which problems draw their inputs."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core.grid import Grid


def gaussian_field(
    grid: Grid, count: int, rng: np.random.Generator, decay: float = 1.0, shift: float = 9.0
) -> Tensor:
    """Draw white noise and multiply its orthonormal DFT by `(4 pi^2 |k|^2 + shift)^-decay`.

    The mean is removed. The defaults give the router paper's field, and less `decay` a rougher
    one. Along an axis that is not periodic it is the first half of a field twice as long, so
    that opposite sides are unrelated.
    """
    shape = tuple(n if wraps else 2 * n for n, wraps in zip(grid.shape, grid.periodic, strict=True))
    axes = [np.fft.fftfreq(m, 1 / n) for m, n in zip(shape, grid.shape, strict=True)]
    axes[-1] = axes[-1][: shape[-1] // 2 + 1]
    squares = sum(k**2 for k in np.meshgrid(*axes, indexing="ij", sparse=True))
    gain = torch.from_numpy((4 * math.pi**2 * squares + shift) ** -decay)
    fields = _filtered_noise(grid, count, rng, shape, gain)
    for field in fields:
        field -= field.mean()
    return fields


def forcing(grid: Grid, count: int, rng: np.random.Generator) -> Tensor:
    """A random right-hand side with zero integral, which a singular problem needs."""
    fields, weights = gaussian_field(grid, count, rng), grid.weights()
    axes = tuple(range(1, fields.ndim))
    return fields - (fields * weights).sum(axes, keepdim=True) / weights.sum()


def correlated_field(grid: Grid, count: int, rng: np.random.Generator, length: Any) -> Tensor:
    """Fields of unit variance and covariance `exp(-distance / length)`, by circulant embedding.

    Axes that are not periodic are padded until the embedding's negative eigenvalues, which are
    dropped, hold under a thousandth of the variance, or the padded grid is too large to grow.
    """
    steps = np.array(grid.spacing) / np.asarray(length)
    shape, growth = np.array(grid.shape), np.where(grid.periodic, 1, 2)
    while True:
        shape = shape * growth
        lags = [np.fft.fftfreq(m, 1 / m) * step for m, step in zip(shape, steps, strict=True)]
        squares = sum(lag**2 for lag in np.meshgrid(*lags, indexing="ij", sparse=True))
        spectrum = torch.fft.fftn(torch.from_numpy(np.exp(-np.sqrt(squares)))).real
        if -spectrum.clamp(max=0).mean() < 1e-3 or not 1 < growth.prod() < 2**24 / shape.prod():
            break
    gain = (spectrum.clamp(min=0) / spectrum.clamp(min=0).mean()).sqrt()[..., : shape[-1] // 2 + 1]
    return _filtered_noise(grid, count, rng, tuple(shape.tolist()), gain)


def _filtered_noise(
    grid: Grid, count: int, rng: np.random.Generator, shape: tuple[int, ...], gain: Tensor
) -> Tensor:
    fields = torch.empty(count, *grid.shape, dtype=torch.float64)
    for field in fields:
        noise = torch.from_numpy(rng.standard_normal(shape))
        field.copy_(torch.fft.irfftn(torch.fft.rfftn(noise) * gain, shape)[*map(slice, grid.shape)])
    return fields

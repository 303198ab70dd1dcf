"""The Laplacian's eigenfunctions on a grid, in which networks and features see a residual."""

import math
from functools import reduce

import torch
from torch import Tensor, nn

from distmono.core.grid import Grid


class Waves(nn.Module):
    """The products of each axis's sines and cosines that have fewer than `modes` periods on it.

    Attributes:
        wavenumbers: Each wave's periods along each axis, (waves, axes).
        eigenvalues: Of the continuous Laplacian, on the domain scaled to a longest side of 1.
    """

    wavenumbers: Tensor
    eigenvalues: Tensor

    def __init__(self, grid: Grid, modes: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        axes = [_axis(grid, axis, modes) for axis in range(grid.ndim)]
        self.counts = [len(periods) for periods, _ in axes]
        for axis, (_, matrix) in enumerate(axes):
            self.register_buffer(f"axis{axis}", matrix.to(dtype), persistent=False)
        periods = torch.cartesian_prod(*(periods for periods, _ in axes)).reshape(-1, grid.ndim)
        stretch = max(grid.extent) / torch.tensor(grid.extent)
        eigenvalues = (2 * math.pi * periods * stretch).square().sum(1)
        self.register_buffer("wavenumbers", periods, persistent=False)
        self.register_buffer("eigenvalues", eigenvalues.to(dtype), persistent=False)

    def analyse(self, fields: Tensor) -> Tensor:
        """(batch, channels, *grid.shape) to (batch, channels, waves)."""
        return reduce(_transform, [matrix.T for matrix in self._matrices()], fields).flatten(2)

    def synthesise(self, amplitudes: Tensor) -> Tensor:
        return reduce(_transform, self._matrices(), amplitudes.unflatten(2, self.counts))

    def _matrices(self) -> list[Tensor]:
        return [getattr(self, f"axis{axis}") for axis in range(len(self.counts))]


def _transform(fields: Tensor, matrix: Tensor) -> Tensor:
    # This moves the axis to the end, so after the last one they are in order again.
    return fields.movedim(2, -1) @ matrix


def _axis(grid: Grid, axis: int, modes: int) -> tuple[Tensor, Tensor]:
    """The periods of an axis's waves, and their values at its points."""
    unknowns = grid.unknowns[axis]
    index = torch.arange(min(2 * modes - 1, unknowns.stop - unknowns.start), dtype=torch.float64)
    near, far = (side == "dirichlet" for side in grid.boundary[axis])
    if grid.periodic[axis]:
        periods = (index + 1) // 2
        sine = (index % 2 == 0) & (index > 0)
    else:
        periods = index / 2 + (near + far) / 4
        sine = torch.full_like(index, near, dtype=torch.bool)
    angle = 2 * math.pi / grid.extent[axis] * periods[:, None] * grid.points(axis)
    waves = torch.where(sine[:, None], angle.sin(), angle.cos())
    shares = grid.axis_weights(axis) / grid.spacing[axis]
    return periods, waves / (waves.square() @ shares).sqrt()[:, None]

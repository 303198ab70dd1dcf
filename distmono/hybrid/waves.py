"""The Laplacian's eigenfunctions on a grid: the basis in which residuals are expanded."""

import math

import torch
from torch import Tensor, nn

from distmono.core.arrays import along_axes
from distmono.core.grid import Grid
from distmono.linalg.eigenbases import waves


class Waves(nn.Module):
    """A tensor-product basis of sines and cosines with under `modes` periods along each axis.

    Attributes:
        wavenumbers: Each wave's periods along each axis, (waves, axes).
        eigenvalues: The continuous Laplacian's eigenvalues, (waves,), on the domain scaled to a
            longest side of 1.
    """

    wavenumbers: Tensor
    eigenvalues: Tensor

    def __init__(self, grid: Grid, modes: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        axes = [waves(grid, axis, 2 * modes - 1) for axis in range(grid.ndim)]
        self.counts = [len(periods) for periods, _ in axes]
        for axis, (_, matrix) in enumerate(axes):
            self.register_buffer(f"axis{axis}", matrix.to(dtype), persistent=False)
        periods = torch.cartesian_prod(*(periods for periods, _ in axes)).reshape(-1, grid.ndim)
        stretch = max(grid.extent) / torch.tensor(grid.extent)
        eigenvalues = (2 * math.pi * periods * stretch).square().sum(1)
        self.register_buffer("wavenumbers", periods, persistent=False)
        self.register_buffer("eigenvalues", eigenvalues.to(dtype), persistent=False)

    def analyse(self, fields: Tensor) -> Tensor:
        """The amplitudes, (batch, channels, waves), of fields, (batch, channels, *grid.shape)."""
        return along_axes(self._matrices(), fields).flatten(2)

    def synthesise(self, amplitudes: Tensor) -> Tensor:
        return along_axes([m.T for m in self._matrices()], amplitudes.unflatten(2, self.counts))

    def _matrices(self) -> list[Tensor]:
        return [getattr(self, f"axis{axis}") for axis in range(len(self.counts))]

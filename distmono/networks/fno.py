"""The Fourier neural operator."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad

from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.networks.mlp import mlp
from distmono.networks.padding import paddings
from distmono.networks.space import Space

_PADDING = 1.25


class FNO(nn.Module):
    """An FNO: `depth` residual layers of `width` channels, each a spectral and local convolution.

    The spectral one keeps wavenumbers below `modes` on each axis. The local one spans `kernel`
    points: 1 is the textbook FNO, and 3 also sees the interfaces that low modes blur.
    Leading axes that only the output has, such as time, are predicted as channels.
    """

    positions: Tensor

    def __init__(
        self,
        source: Space,
        target: Space,
        modes: int = 4,
        width: int = 24,
        depth: int = 4,
        kernel: int = 3,
    ) -> None:
        super().__init__()
        grid, extra = source.grid, target.grid.ndim - source.grid.ndim
        if extra < 0:
            raise InputError("an FNO's output needs all the axes of its input; use another expert")
        if kernel % 2 == 0:
            raise InputError(f"an FNO's kernel must be odd, not {kernel}")
        self.grid, self.target = grid, target
        self.output_grid = grid.with_shape(target.grid.shape[extra:])
        self.register_buffer("positions", source.features().view(*grid.shape, -1), persistent=False)
        self.lift = nn.Linear(source.channels + self.positions.shape[-1], width)
        self.spectral = nn.ModuleList(_Spectral(grid, modes, width) for _ in range(depth))
        self.local = nn.ModuleList(_Local(grid, kernel, width) for _ in range(depth))
        self.project = mlp(width, target.size // math.prod(self.output_grid.shape), 2 * width, 1)

    def forward(self, x: Tensor) -> Tensor:
        # Channels come last inside, which makes every step a plain matrix product.
        positions = self.positions.expand(x.shape[0], *self.positions.shape)
        hidden = self.lift(torch.cat([x.movedim(1, x.ndim - 1), positions], dim=-1))
        for spectral, local in zip(self.spectral, self.local, strict=True):
            hidden = hidden + gelu(spectral(hidden) + local(hidden))
        y = self.project(hidden).movedim(x.ndim - 1, 1)
        if self.output_grid != self.grid:
            y = self.grid.resample(y, self.output_grid)
        return y.reshape(-1, *self.target.shape)


class _Spectral(nn.Module):
    """A spectral convolution, which mixes the channels of each Fourier mode.

    So few modes are kept that a truncated transform, as one small real matrix an axis, beats
    the FFT. An axis that is not periodic gets a longer period, which pads it with zeros for free.
    """

    def __init__(self, grid: Grid, modes: int, width: int) -> None:
        super().__init__()
        self.shape, self.counts = grid.shape, [min(modes, (n + 1) // 2) for n in grid.shape]
        for axis, count in enumerate(self.counts):
            period = grid.extent[axis] * (1 if grid.periodic[axis] else _PADDING)
            # The input is real, so the first axis needs no negative wavenumbers.
            waves = torch.arange(1 - count if axis else 0, count)[:, None]
            angle = 2 * math.pi / period * waves * grid.points(axis)
            matrix = torch.cat([angle.cos(), -angle.sin()]) / math.sqrt(grid.shape[axis])
            self.register_buffer(f"transform{axis}", matrix.float(), persistent=False)
        kept = self.counts[0] * math.prod(2 * count - 1 for count in self.counts[1:])
        self.weight = nn.Parameter(torch.randn(kept, width, 2 * width) / width)

    def forward(self, hidden: Tensor) -> Tensor:
        batch, width = hidden.shape[0], hidden.shape[-1]
        first, *others = self.buffers()
        # Real and imaginary parts are held apart: (batch, modes so far, points left and channels).
        re, im = (first @ hidden.reshape(batch, self.shape[0], -1)).chunk(2, dim=1)
        for matrix in others:
            a, b = (matrix @ re.unflatten(2, (matrix.shape[1], -1))).chunk(2, dim=2)
            c, d = (matrix @ im.unflatten(2, (matrix.shape[1], -1))).chunk(2, dim=2)
            re, im = (a - d).flatten(1, 2), (b + c).flatten(1, 2)
        mixed = torch.cat([re, im]).transpose(0, 1) @ self.weight
        (a, b), (c, d) = (part.chunk(2, dim=2) for part in mixed.transpose(0, 1).chunk(2))
        re, im = a - d, b + c
        for matrix in reversed(others):
            re, im = (part.unflatten(1, (-1, len(matrix) // 2)) for part in (re, im))
            re, im = (
                (matrix.T @ torch.cat(parts, dim=2)).flatten(2) for parts in ([re, im], [im, -re])
            )
        return (first.T @ torch.cat([re, im], dim=1)).view(batch, *self.shape, width)


class _Local(nn.Module):
    """A convolution that wraps round periodic axes and sees zeros beyond the others."""

    def __init__(self, grid: Grid, kernel: int, width: int) -> None:
        super().__init__()
        self.wrap, zeros = paddings(grid, kernel)
        convolution = getattr(nn, f"Conv{grid.ndim}d")
        self.convolution = convolution(width, width, kernel, padding=zeros)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden.movedim(hidden.ndim - 1, 1)
        if any(self.wrap):
            hidden = pad(hidden, self.wrap, mode="circular")
        return self.convolution(hidden).movedim(1, hidden.ndim - 1)

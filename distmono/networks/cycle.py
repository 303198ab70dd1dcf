"""V-cycles of convolutions: a network with the shape of a multigrid method."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.networks.padding import paddings
from distmono.networks.precision import has_bfloat16
from distmono.networks.space import Space

_COARSEST = 6
_MOST_POINTS = 2048


class CycleNetwork(nn.Module):
    """`cycles` V-cycles of residual blocks, down to about six points an axis, in 1D to 3D.

    The finest level has `width` channels, and coarser ones up to twice as many. On a grid of over
    2,048 points that level is already halved: a strided convolution reads the input, and each of
    its points writes a patch of the output. Few channels at many points would leave a processor
    waiting for memory. Leading axes that only the output has are predicted as channels.
    """

    positions: Tensor

    def __init__(self, source: Space, target: Space, width: int = 32, cycles: int = 2) -> None:
        super().__init__()
        grid, extra = source.grid, target.grid.ndim - source.grid.ndim
        if extra < 0:
            raise InputError("a cycle's output needs all the axes of its input; use another expert")
        self.grid, self.target = grid, target
        self.output_grid = grid.with_shape(target.grid.shape[extra:])
        self.register_buffer(
            "positions", source.features().T.reshape(1, -1, *grid.shape), persistent=False
        )
        self.patch = _strides(grid.shape) if math.prod(grid.shape) > _MOST_POINTS else None
        shapes = [_coarser(grid.shape) if self.patch else grid.shape]
        while max(shapes[-1]) > _COARSEST:
            shapes.append(_coarser(shapes[-1]))
        growth = [1, 1, 1.5, *[2] * len(shapes)]
        widths = [int(width * factor) for factor in growth[: len(shapes)]]
        inputs = source.channels + self.positions.shape[1]
        outputs = target.size // math.prod(self.output_grid.shape) * math.prod(self.patch or ())
        self.lift = _Convolution(grid, inputs, width, 5 if self.patch else 3, self.patch)
        self.cycles = nn.Sequential(*(_Cycle(grid, shapes, widths) for _ in range(cycles)))
        self.project = _Convolution(grid, width, outputs)
        # A random last layer would start the output as a checkerboard, which is slow to unlearn.
        with torch.no_grad():
            for parameter in self.project.parameters():
                parameter.mul_(0.01)

    def forward(self, x: Tensor) -> Tensor:
        last = self.grid.ndim + 1
        hidden = torch.cat([x, self.positions.expand(x.shape[0], *self.positions.shape[1:])], dim=1)
        hidden = hidden.movedim(1, last).contiguous().movedim(last, 1)  # Channels last is faster.
        # Only fitting, which is noisy anyway, uses half precision.
        half = self.training and torch.is_grad_enabled() and has_bfloat16(x.device)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=half):
            hidden = self.cycles(self.lift(hidden))
        y = self.project(hidden.float())
        if self.patch:
            y = _unfolded(y, self.patch, self.grid.shape)
        if self.output_grid != self.grid:
            y = self.grid.resample(y, self.output_grid)
        return y.reshape(-1, *self.target.shape)


class _Cycle(nn.Module):
    """Smooth, correct from the coarser levels, and smooth again."""

    def __init__(
        self, grid: Grid, shapes: Sequence[tuple[int, ...]], widths: Sequence[int]
    ) -> None:
        super().__init__()
        self.shapes = shapes
        steps = list(zip(map(_strides, shapes), pairwise(widths), strict=False))
        self.before = nn.ModuleList(_Block(grid, width) for width in widths)
        self.after = nn.ModuleList(_Block(grid, width) for width in widths[:-1])
        self.down = nn.ModuleList(_Convolution(grid, a, b, 3, by) for by, (a, b) in steps)
        self.up = nn.ModuleList(_Convolution(grid, b, a * math.prod(by), 1) for by, (a, b) in steps)

    def forward(self, hidden: Tensor, level: int = 0) -> Tensor:
        hidden = self.before[level](hidden)
        if level == len(self.down):
            return hidden
        coarse, shape = self.forward(self.down[level](hidden), level + 1), self.shapes[level]
        return self.after[level](hidden + _unfolded(self.up[level](coarse), _strides(shape), shape))


class _Block(nn.Module):
    def __init__(self, grid: Grid, width: int) -> None:
        super().__init__()
        self.first, self.second = (_Convolution(grid, width, width) for _ in range(2))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.second(silu(self.first(hidden)))


class _Convolution(nn.Module):
    """A convolution that wraps round periodic axes and sees zeros beyond the others."""

    def __init__(
        self,
        grid: Grid,
        inputs: int,
        outputs: int,
        kernel: int = 3,
        strides: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.wrap, zeros = paddings(grid, kernel)
        convolution = getattr(nn, f"Conv{grid.ndim}d")
        self.convolution = convolution(inputs, outputs, kernel, strides or 1, zeros)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.convolution(pad(hidden, self.wrap, "circular") if any(self.wrap) else hidden)


def _strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(2 if n > 3 else 1 for n in shape)


def _coarser(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.ceil(n / stride) for n, stride in zip(shape, _strides(shape), strict=True))


def _unfolded(coarse: Tensor, strides: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Pixel-shuffle (batch, patch * channels, *coarser) to (batch, channels, *shape)."""
    axes, points = len(shape), _coarser(shape)
    channels = coarse.shape[1] // math.prod(strides)
    patches = coarse.movedim(1, axes + 1).reshape(-1, *points, *strides, channels)
    order = [axis + offset for axis in range(1, axes + 1) for offset in (0, axes)]
    sizes = [n * stride for n, stride in zip(points, strides, strict=True)]
    fine = patches.permute(0, *order, 2 * axes + 1).reshape(-1, *sizes, channels)
    return fine[:, *map(slice, shape)].movedim(axes + 1, 1)

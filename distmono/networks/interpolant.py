"""Radial basis functions on POD coefficients: the expert for a few hundred samples."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from distmono.networks.bases import pod
from distmono.networks.kernel_search import (
    KERNELS,
    Kernel,
    best_kernel,
    cross_validation_error,
    descended,
    distances,
    overall_moves,
    unwarped,
    warped,
)
from distmono.networks.losses import label_sizes
from distmono.networks.space import Space

_MOST_SEARCHED = 256  # samples, since each kernel that is tried costs their number cubed


class Interpolant(nn.Module):
    """Interpolates the output's leading POD coefficients between up to `centres` samples.

    The coordinates are the input's own entries if it has at most `rank`, and else its leading POD
    coefficients. `adapt` is the whole fit, and there is nothing to optimise. The sums are in double
    precision, since a smooth kernel's weights are large and cancel.
    """

    encoder: Tensor
    low: Tensor
    family: Tensor
    scales: Tensor
    bends: Tensor
    ridge: Tensor
    points: Tensor
    weights: Tensor
    decoder: Tensor
    mean: Tensor

    def __init__(
        self,
        source: Space,
        target: Space,
        rank: int = 32,
        output_rank: int = 128,
        centres: int = 1024,
    ) -> None:
        super().__init__()
        self.source, self.target = source, target
        self.output_rank, self.centres = output_rank, centres
        rank = min(rank, source.size)
        shapes = {
            "encoder": (rank, source.size),
            "low": (rank,),
            "scales": (rank,),
            "bends": (rank,),
            "ridge": (),
            "points": (1, rank),
            "weights": (1, 1),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("family", torch.tensor(0))
        self.register_buffer("decoder", torch.zeros(1, target.size))
        self.register_buffer("mean", torch.zeros(target.size))

    def adapt(self, x: Tensor, y: Tensor) -> None:
        """Choose the coordinates and the kernel by cross-validation, and interpolate the pairs."""
        rows, rank = x.flatten(1), len(self.encoder)
        own_entries = rank == self.source.size
        if own_entries:
            axes = torch.eye(rank, dtype=torch.float64)
        else:
            axes = pod(self.source, rank, rows - rows.mean(0)) * self.source.weights()
        coordinates = _thinned(rows, self.centres).double() @ axes.T
        low, high = coordinates.aminmax(dim=0)
        # An axis that is constant, or repeats the one before as a scalar's does, is left out.
        used = high - low > 1e-6 * (high - low).max()
        used[1:] &= (coordinates.diff(dim=1) != 0).any(0)
        spans = (high - low).where(used, 0)
        shrink = used / spans.where(used, 1)
        self.encoder, self.low = axes * shrink[:, None], low * shrink

        unit, values, sizes = self._reduced(x, y)
        some = _thinned(torch.arange(len(unit)), _MOST_SEARCHED)
        kernel = best_kernel(unit[some], values[some], sizes[some], spans, bend=own_entries)
        if len(unit) > _MOST_SEARCHED:
            error = partial(cross_validation_error, unit=unit, values=values, sizes=sizes)
            kernel = descended(kernel, error, overall_moves, (1,))
        self._interpolate(kernel, unit, values)

    def pass_through(self, x: Tensor, y: Tensor) -> None:
        """Interpolate these pairs in place of the former ones, with the same kernel."""
        kernel = Kernel(int(self.family), self.scales, self.bends, float(self.ridge))
        self._interpolate(kernel, *self._reduced(x, y)[:2])

    def samples(self) -> tuple[Tensor, Tensor]:
        """Pairs that have the coordinates and the coefficients of those that it interpolates."""
        matrix = KERNELS[int(self.family)](distances(self.points, self.points))
        values = matrix @ self.weights + self.ridge * self.weights
        unit = unwarped(self.points / self.scales.where(self.scales > 0, 1), self.bends)
        x = (unit + self.low) @ torch.linalg.pinv(self.encoder).T
        y = torch.addmm(self.mean, values.float(), self.decoder)
        return x.float().view(-1, *self.source.shape), y.view(-1, *self.target.shape)

    def _reduced(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Choose the output's basis; return the pairs' coordinates, coefficients and norms."""
        x, y = _thinned(x, self.centres), _thinned(y, self.centres).flatten(1)
        quadrature, self.mean = self.target.weights(), y.mean(0)
        centred = y.double() - self.mean
        basis = pod(self.target, min(self.output_rank, *y.shape), centred)
        basis = basis[: max(1, int(basis.any(1).sum()))]
        self.decoder = basis.float()
        sizes = label_sizes((y.double().square() @ quadrature).sqrt())
        return self._unit(x), centred @ (basis * quadrature).T, sizes

    def _interpolate(self, kernel: Kernel, unit: Tensor, values: Tensor) -> None:
        ridge = kernel.ridge
        # More samples, or two that nearly coincide, may need a larger ridge than the search found.
        while (solved := kernel.solved(unit, values)) is None:
            ridge *= 10
            kernel = Kernel(kernel.family, kernel.scales, kernel.bends, ridge)
        self.family, self.ridge = torch.tensor(kernel.family), values.new_tensor(ridge)
        self.scales, self.bends = kernel.scales, kernel.bends
        self.points, self.weights = kernel.points(unit), solved[0].contiguous()

    def _unit(self, x: Tensor) -> Tensor:
        return x.flatten(1).double() @ self.encoder.T - self.low

    def make_room(self, tensors: Mapping[str, Tensor]) -> None:
        """Take the numbers of centres and of modes from stored `tensors`, before loading them."""
        centres, modes = tensors["weights"].shape
        self.points = self.points.new_zeros(centres, len(self.encoder))
        self.weights = self.weights.new_zeros(centres, modes)
        self.decoder = self.decoder.new_zeros(modes, self.target.size)

    def forward(self, x: Tensor) -> Tensor:
        points = self.scales * warped(self._unit(x), self.bends)
        coefficients = KERNELS[int(self.family)](distances(points, self.points)) @ self.weights
        y = torch.addmm(self.mean, coefficients.float(), self.decoder)
        return y.view(-1, *self.target.shape)


def _thinned(rows: Tensor, most: int) -> Tensor:
    """At most `most` of the rows, spread evenly over them."""
    if len(rows) <= most:
        return rows
    return rows[torch.arange(most) * len(rows) // most]

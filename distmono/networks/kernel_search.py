"""Radial kernels, and the choice of one by leave-one-out cross-validation."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

KERNELS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda r: (-r).exp(),
    lambda r: (1 + r) * (-r).exp(),
    lambda r: (1 + r + r * r / 3) * (-r).exp(),
    lambda r: (1 + r * r).rsqrt(),
    lambda r: (-r * r).exp(),
)
"""Matérn's kernels of orders 1/2, 3/2 and 5/2, the inverse multiquadric and the Gaussian."""

_LEAST_RIDGE = 1e-14
_MOST_BEND = 9.0
_MOST_OWN_AXES = 12  # With more, one scale for each would fit the cross-validation's own noise.
_LEAST_GAIN = 0.995


def warped(unit: Tensor, bends: Tensor) -> Tensor:
    """Stretch one end of each coordinate of `unit`, (samples, axes), whose data spans 0 to 1.

    A bend b > 0 gives log(1 + t (e^b - 1)) / b, which stretches the low end as a logarithm does. A
    negative one does the same from the high end. The map continues as an odd function of t.
    """
    size = bends.abs().clamp_min(1e-3)
    from_high = (bends < 0).to(unit)
    t = from_high + (1 - 2 * from_high) * unit
    side = 1 - 2 * (t < 0).to(unit)  # Unlike `sign`, this keeps the gradient at zero.
    return side * (1 + side * t * (size.exp() - 1)).log() / size


def unwarped(values: Tensor, bends: Tensor) -> Tensor:
    """The inverse of `warped`."""
    size = bends.abs().clamp_min(1e-3)
    t = values.sign() * (size * values.abs()).expm1() / size.expm1()
    return t.where(bends >= 0, 1 - t)


def distances(points: Tensor, centres: Tensor) -> Tensor:
    """The Euclidean distances, (points, centres), with a finite gradient where one is zero."""
    if torch.jit.is_tracing() or points.requires_grad:
        return ((points[:, None] - centres).square().sum(2) + 1e-30).sqrt()
    # The faster form, by a matrix product, would lose half the digits of a short distance.
    return torch.cdist(points, centres, compute_mode="donot_use_mm_for_euclid_dist")


@dataclass(frozen=True, eq=False)
class Kernel:
    """The kernel `KERNELS[family](|z - z'|)`, where z is `scales * warped(unit, bends)`.

    `ridge` is added to the diagonal of its matrix, so a larger one smooths the data.
    """

    family: int
    scales: Tensor
    bends: Tensor
    ridge: float

    def points(self, unit: Tensor) -> Tensor:
        return self.scales * warped(unit, self.bends)

    def solved(self, unit: Tensor, values: Tensor) -> tuple[Tensor, Tensor] | None:
        """The weights that interpolate `values`, and what is missed at each sample if left out.

        Both have the shape of `values`, (samples, modes), and the second is Rippa's formula. The
        result is None if the matrix is singular in double precision.
        """
        points = self.points(unit)
        matrix = KERNELS[self.family](distances(points, points))
        matrix.diagonal().add_(self.ridge)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            return None
        weights = torch.cholesky_solve(values, factor)
        identity = torch.eye(len(factor), dtype=factor.dtype)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        return weights, weights / inverse.square().sum(0)[:, None]


def cross_validation_error(kernel: Kernel, unit: Tensor, values: Tensor, sizes: Tensor) -> float:
    """The mean over the samples of the leave-one-out error's norm, divided by `sizes`."""
    solved = kernel.solved(unit, values)
    error = math.inf if solved is None else float((solved[1].norm(dim=1) / sizes).mean())
    return error if math.isfinite(error) else math.inf


def best_kernel(unit: Tensor, values: Tensor, sizes: Tensor, spans: Tensor, bend: bool) -> Kernel:
    """Search for the kernel with the least `cross_validation_error`.

    Args:
        unit: The samples' coordinates, (samples, axes), each from 0 to 1.
        values: What is interpolated, (samples, modes).
        spans: The axes' lengths, in proportion to which the search starts their scales.
        bend: Whether axes may be warped.
    """
    error = partial(cross_validation_error, unit=unit, values=values, sizes=sizes)
    straight, shape = torch.zeros_like(spans), spans / spans.norm().clamp_min(1e-300)

    def start(family: int) -> Kernel:
        sizes_and_ridges = [(0.3, 1e-10), (3, 1e-10), (10, 1e-10), (1, 1e-4), (3, 0.1), (1, 100)]
        return min((Kernel(family, s * shape, straight, r) for s, r in sizes_and_ridges), key=error)

    best = min(map(start, range(len(KERNELS))), key=error)
    best = descended(best, error, partial(_moves, bend=bend), (2, 1))
    # A smoother kernel may win once the axes are scaled and warped.
    rivals = (replace(best, family=family) for family in range(len(KERNELS)))
    best = min((descended(rival, error, overall_moves, (1,)) for rival in rivals), key=error)
    return descended(best, error, partial(_moves, bend=bend), (1, 1, 0.4))


_Move = Callable[[Kernel, float], Kernel]


def descended(
    kernel: Kernel,
    error: Callable[[Kernel], float],
    moves: Callable[[Kernel], Iterator[_Move]],
    strides: tuple[float, ...],
) -> Kernel:
    """A compass search: repeat each move, forwards or backwards, while it lowers the error."""
    least = error(kernel)
    for stride in strides:
        for move in moves(kernel):
            for step in (stride, -stride):
                before = kernel
                while (found := error(moved := move(kernel, step))) < _LEAST_GAIN * least:
                    kernel, least = moved, found
                if kernel is not before:
                    break
    return kernel


def overall_moves(_: Kernel) -> Iterator[_Move]:
    """Change the scale of all the axes together, and the ridge."""
    yield lambda kernel, step: replace(kernel, scales=kernel.scales * 2**step)
    yield lambda kernel, step: replace(kernel, ridge=max(kernel.ridge * 30**step, _LEAST_RIDGE))


def _moves(kernel: Kernel, bend: bool) -> Iterator[_Move]:
    axes = kernel.scales.nonzero()[:, 0].tolist()
    if len(axes) <= _MOST_OWN_AXES:
        for axis in axes:
            if bend:
                yield partial(_bent, axis)
            if len(axes) > 1:
                yield partial(_scaled, axis)
    yield from overall_moves(kernel)


def _bent(axis: int, kernel: Kernel, step: float) -> Kernel:
    bends = kernel.bends.clone()
    bends[axis] = (bends[axis] + step).clamp(-_MOST_BEND, _MOST_BEND)
    return replace(kernel, bends=bends)


def _scaled(axis: int, kernel: Kernel, step: float) -> Kernel:
    scales = kernel.scales.clone()
    scales[axis] *= 2**step
    return replace(kernel, scales=scales)

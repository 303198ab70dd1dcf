"""Resampling inputs and masks between the training grid and other grids."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distmono.core.grid import Grid


def averaged(fields: Tensor, here: Grid, there: Grid) -> Tensor:
    """Resample `fields`, (samples, channels, *here.shape), to `there`, averaging where coarser.

    Sampling would alias the detail between the points, such as where an interface lies. Periodic
    axes need no averages, since `Grid.resample` drops the modes that would alias.
    """
    for axis, (fine, coarse) in enumerate(zip(here.shape, there.shape, strict=True)):
        if fine > coarse and not here.periodic[axis]:
            lines = fields.movedim(axis + 2, -1)
            means = lines @ _averaging(here, there, axis).to(fields).T
            # The correction in the matrix may overshoot at a jump, to values that no input has.
            low, high = lines.amin(-1, keepdim=True), lines.amax(-1, keepdim=True)
            fields = means.clamp(low, high).movedim(-1, axis + 2)
            here = here.with_shape(fields.shape[2:])
    return here.resample(fields, there)


def _averaging(here: Grid, there: Grid, axis: int) -> Tensor:
    """The matrix, (coarse, fine), of cell averages along one axis, corrected for their blur.

    The mean is off by multiples of the slope and the curvature, which coarse differences estimate.
    Taking those away makes the result exact for quadratics.
    """
    fine, coarse = here.points(axis), there.points(axis)
    small, large = here.spacing[axis] / 2, there.spacing[axis] / 2
    gaps = fine - coarse[:, None]
    means = ((gaps + small).clamp_max(large) - (gaps - small).clamp_min(-large)).clamp_min(0)
    means /= means.sum(1, keepdim=True)
    count = min(3, len(coarse))
    near = (torch.arange(len(coarse)) - 1).clamp(0, len(coarse) - count)[:, None]
    rows = means[near + torch.arange(count)]
    powers = (gaps / large)[:, None] ** torch.arange(count)[:, None]
    exact = torch.eye(count, 1, dtype=torch.float64).expand(len(coarse), -1, -1)
    return (torch.linalg.solve(powers @ rows.mT, exact) * rows).sum(1)


def filled_outside(fields: Tensor, inside: Tensor) -> Tensor:
    """Give each point outside a mask its nearest inside value, since a jump to zero would ring."""
    from scipy.ndimage import distance_transform_edt

    nearest = distance_transform_edt(~inside.numpy(), return_distances=False, return_indices=True)
    return fields[(..., *torch.from_numpy(nearest).long())]


def mask_on(mask: Tensor, grid: Grid, points: Sequence[int]) -> Tensor:
    """Resample a mask of `grid` to the shape `points`: true where all neighbours are inside."""
    if tuple(points) == grid.shape:
        return mask
    for axis in range(grid.ndim):
        cells = (grid.with_shape(points).points(axis) - grid.points(axis)[0]) / grid.spacing[axis]
        below, above = (
            mask.index_select(axis, side.long().clamp(0, grid.shape[axis] - 1))
            for side in ((cells + 1e-9).floor(), (cells - 1e-9).ceil())
        )
        mask = below & above
    return mask

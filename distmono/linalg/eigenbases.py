"""The eigenvectors of second differences along one axis of a grid."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from distmono.core.grid import Grid
from distmono.linalg.stencil import cell_shares


class Eigenbasis(NamedTuple):
    """The eigendecomposition of the second-difference matrix along one axis.

    Attributes:
        values: The eigenvalues in ascending order, (n,).
        forward: The transform from unknowns to modal amplitudes, (n, n).
        back: The transform from amplitudes to unknowns, (n, n).
    """

    values: Tensor
    forward: Tensor
    back: Tensor


def waves(grid: Grid, axis: int, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` lowest sine or cosine modes that satisfy an axis's boundary conditions.

    Robin sides are treated as Neumann. The results are each mode's number of periods across the
    axis, (modes,), and its values, (modes, points). The modes are orthonormal when each point is
    weighted by its share of a cell.
    """
    unknowns = grid.unknowns[axis]
    index = torch.arange(min(count, unknowns.stop - unknowns.start), dtype=torch.float64)
    near, far = (side == "dirichlet" for side in grid.boundary[axis])
    if grid.periodic[axis]:
        periods, sine = (index + 1) // 2, (index % 2 == 0) & (index > 0)
        if grid.placement == "centres":  # The shortest cosine vanishes at every cell's centre.
            sine |= 2 * periods == grid.shape[axis]
    else:
        periods, sine = index / 2 + (near + far) / 4, torch.full_like(index, near, dtype=torch.bool)
    angle = 2 * math.pi / grid.extent[axis] * periods[:, None] * grid.points(axis)
    values = torch.where(sine[:, None], angle.sin(), angle.cos())
    shares = grid.axis_weights(axis) / grid.spacing[axis]
    return periods, values / (values.square() @ shares).sqrt()[:, None]


@lru_cache(maxsize=16)
def eigenbasis(grid: Grid, axis: int, near: complex, far: complex) -> Eigenbasis:
    """Diagonalise the second-difference matrix along one axis of a grid.

    `near` and `far` are the conductances of the two boundary faces, relative to an inner face. They
    matter only on an axis with a Robin side.
    """
    h = grid.spacing[axis]
    if set(grid.boundary[axis]) <= {"dirichlet", "neumann", "periodic"}:
        periods, values = waves(grid, axis, grid.shape[axis])
        forward = values[:, grid.unknowns[axis]].contiguous()
        eigenvalues = (2 * (math.pi * periods * h / grid.extent[axis]).sin() / h).square()
        return Eigenbasis(eigenvalues, forward, forward.T.contiguous())
    root = cell_shares(grid, axis).rsqrt()
    identity = torch.eye(len(root), dtype=torch.float64)
    slopes = identity.diff(dim=0)
    line = slopes.T @ slopes + torch.diag(near * identity[0] + far * identity[-1])
    line = root[:, None] * line * root / h**2
    if not line.is_complex() or not line.imag.any():
        values, vectors = torch.linalg.eigh(line.real)
        return Eigenbasis(values, vectors.T * root, root[:, None] * vectors)
    values, vectors = torch.linalg.eig(line)
    order = values.real.argsort()
    vectors = vectors[:, order]
    return Eigenbasis(values[order], torch.linalg.inv(vectors) * root, root[:, None] * vectors)

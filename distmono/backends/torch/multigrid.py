"""The multigrid cycle in torch, for any device."""

import torch
from torch import Tensor

from distmono.backends.coarsening import plan
from distmono.backends.outcome import FusedSolve
from distmono.core.arrays import ratio
from distmono.core.grid import Grid
from distmono.linalg.matrix import Product, Rows, take
from distmono.linalg.stencil import Stencil


def multigrid_cycle(matrix: Stencil, visits: int) -> Product:
    """Return a function that applies one multigrid cycle, from zero, for a definite stencil.

    `visits` is 1 for a V-cycle and 2 for a W-cycle.
    """
    return _Hierarchy(matrix, visits).cycle


def multigrid_cg(like: Stencil) -> FusedSolve | None:
    """Return V-cycle-preconditioned CG as one kernel, or None if the backend has no such kernel.

    The reference has none, so its solves go step by step.
    """
    return None


class _Hierarchy:
    def __init__(self, matrix: Stencil, visits: int) -> None:
        self._plan, self._visits = plan(matrix.grid), visits
        self._matrices = [matrix.map(Tensor.detach)]
        self._weights: list[Tensor] = []
        for level in self._plan[:-1]:
            coarse, weights = _halve(self._matrices[-1], level.axis)
            self._matrices.append(coarse)
            self._weights.append(weights)

    def cycle(self, residual: Tensor, rows: Rows) -> Tensor:
        return self._descend(0, residual, rows)

    def _descend(self, depth: int, f: Tensor, rows: Rows) -> Tensor:
        level, matrix = self._plan[depth], self._matrices[depth]
        if level.axis < 0:
            return ratio(f, matrix.diagonal(rows))
        dim, periodic = level.axis + 1, matrix.periodic[level.axis]
        weights = take(self._weights[depth], rows)

        def smooth(u: Tensor) -> Tensor:
            for weight in level.sweeps:
                u = u + weight * ratio(f - matrix.apply(u, rows), matrix.diagonal(rows))
            return u

        u = torch.zeros_like(f)
        for _ in range(self._visits if depth and level.sweeps else 1):
            u = smooth(u)
            residual = f - matrix.apply(u, rows) if level.sweeps else f
            coarse = _restrict(residual.movedim(dim, -1), weights, periodic).movedim(-1, dim)
            coarse = self._descend(depth + 1, coarse, rows).movedim(dim, -1)
            u = smooth(u + _prolong(coarse, weights, periodic, f.shape[dim]).movedim(-1, dim))
        return u


# Below, the halved axis comes last. Its n unknowns leave n // 2, and `weights[..., j]` is the share
# that fine unknown 2 j takes from the coarse one before it; the rest comes from the one after.


def _restrict(fine: Tensor, weights: Tensor, periodic: bool) -> Tensor:
    dropped = torch.nn.functional.pad(fine, (0, 1))[..., ::2]
    back = weights * dropped
    coarse = fine[..., 1::2] + back[..., 1:] + (dropped - back)[..., :-1]
    if periodic:
        coarse[..., -1] += back[..., 0]
    return coarse


def _prolong(coarse: Tensor, weights: Tensor, periodic: bool, n: int) -> Tensor:
    zero = torch.zeros_like(coarse[..., :1])
    before = torch.cat([coarse[..., -1:] if periodic else zero, coarse], -1)
    after = torch.cat([coarse, zero], -1)
    return torch.stack([torch.lerp(after, before, weights), after], -1).flatten(-2)[..., :n]


def _halve(matrix: Stencil, axis: int) -> tuple[Stencil, Tensor]:
    """Coarsen a stencil along one axis. Return the coarse stencil and the interpolation weights."""
    n, periodic = matrix.shape[axis], matrix.periodic[axis]
    parts = [part.expand(matrix.samples, *part.shape[1:]) for part in matrix.parts]
    parts = [part.movedim(axis + 1, -1) for part in parts]
    # An even count ends on a kept unknown, as if one beyond it were tied to the boundary.
    faces = torch.nn.functional.pad(parts[axis], (0, 1 - n % 2), value=torch.inf)
    before, after = faces[..., ::2].clone(), faces[..., 1::2].clone()
    if periodic and n % 2:  # The last unknown has no partner, so it joins its neighbour.
        before[..., 0], after[..., -1] = _series(before[..., 0], before[..., -1]), 0
    weights, along = ratio(before, before + after), _series(before, after)

    for other, wraps in enumerate(matrix.periodic):
        if other != axis:
            dim = other + (other < axis)
            first, last = weights.narrow(dim, 0, 1), weights.narrow(dim, -1, 1)
            low = torch.cat([last if wraps else first, weights], dim)
            high = torch.cat([weights, first if wraps else last], dim)
            dropped = torch.nn.functional.pad(parts[other], (0, 1))[..., ::2]
            along = along + (dropped * (high - low) ** 2).unfold(dim, 2, 1).mean(-1)
            parts[other] = _restrict(parts[other], (low + high) / 2, periodic)
    if periodic:
        along[..., -1] = along[..., 0]
        along *= n // 2 > 1  # One unknown has nothing to wrap round to.
    parts[axis] = along
    if matrix.shift is not None:
        parts[-1] = _restrict(parts[-1], weights, periodic)

    parts = [part.movedim(-1, axis + 1).contiguous() for part in parts]
    shape = [size // 2 if other == axis else size for other, size in enumerate(matrix.shape)]
    shift = None if matrix.shift is None else parts.pop()
    grid = _placeholder(shape, matrix.periodic)
    return Stencil(tuple(parts), shift, grid, matrix.products), weights


def _series(first: Tensor, second: Tensor) -> Tensor:
    return 1 / (1 / first + 1 / second)


def _placeholder(shape: list[int], periodic: tuple[bool, ...]) -> Grid:
    """Return a grid whose unknowns have this `shape`, for a coarse level's stencil.

    The level's true points are unevenly spaced, but nothing reads them.
    """
    wraps = [wrap and n > 1 for n, wrap in zip(shape, periodic, strict=True)]
    points = [n if wrap else n + 2 for n, wrap in zip(shape, wraps, strict=True)]
    return Grid(points, ["periodic" if wrap else "dirichlet" for wrap in wraps])

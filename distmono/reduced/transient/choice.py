"""The choice of the systems on which a basis is tested next: those where it is likely worst."""

import torch
from torch import Tensor

from distmono.core.arrays import norm, ratio
from distmono.linalg import Affine
from distmono.reduced.transient.pencil import Pencil, product
from distmono.solvers.projection.projected import promoted

_FRAMES = 4  # of a run, from which a stage is checked


class Spread:
    """Keeps the distance of each row of `weights` from those that have been taken.

    The distance is by both values and ranks, so it suits even and logarithmic ranges alike.
    """

    def __init__(self, weights: Tensor) -> None:
        parts = torch.view_as_real(weights.to(torch.complex128)).flatten(1)
        ranks = torch.searchsorted(parts.T.sort().values.contiguous(), parts.T.contiguous()).T
        points = torch.cat([parts, ranks], 1)
        self.points = ratio(points - points.mean(0), points.amax(0) - points.amin(0))
        self.distances = torch.full_like(self.points[:, 0], torch.inf)

    def take(self, row: int) -> int:
        self.distances = self.distances.minimum(self._from(row))
        return row

    def farthest(self, count: int) -> list[int]:
        """Take `count` rows, each the farthest from all that were taken before."""
        return [self.take(int(self.distances.argmax())) for _ in range(count)]

    def highest(self, rows: Tensor, scores: Tensor, count: int) -> list[int]:
        """Take `count` of `rows` that have high `scores`, and are not close to each other."""
        chosen, apart = [], torch.ones_like(scores)
        for _ in range(count):
            chosen.append(self.take(int(rows[(scores * apart.square()).argmax()])))
            apart = apart.minimum(self._from(chosen[-1])[rows])
        return chosen

    def _from(self, row: int) -> Tensor:
        return norm(self.points - self.points[row])


def stage_residuals(
    pencil: Pencil, vectors: Tensor, stages: Affine, mixes: Tensor, loads: Tensor, x: Tensor
) -> Tensor:
    """Take a reduced stage from some of the frames `x`, and measure its residual on the mesh.

    Args:
        stages: The stage matrices, whose last term is the capacity.
        mixes: Each sample's weights, (samples, loads), of `loads`, (loads, unknowns).
        x: The frames of the reduced runs, (samples, frames, rank).

    Returns:
        The norms of the residuals with scaled rows, (samples,).
    """
    picks = torch.linspace(0, x.shape[1] - 1, _FRAMES + 1)[1:].long()
    scales, found = stages.select(slice(1)).row_scales.sqrt(), []
    for k, old in enumerate(x[:, picks]):
        stage = stages.select(slice(k, k + 1))
        weights, terms, mass = promoted(stage.weights[0], pencil.terms, pencil.mass)
        inertia = weights[-1] * mass
        matrix = torch.tensordot(weights[:-1], terms, 1) + inertia
        f = product(old, inertia.T) + product(mixes[k], pencil.loads)
        new = torch.linalg.solve_ex(matrix.to(f.dtype), f.T).result.T
        moving = stage.with_parts([torch.nn.functional.pad(weights[None, -1:], (len(terms), 0))])
        before, after = product(torch.stack([old.to(new.dtype), new]), vectors)
        left = product(mixes[k], loads) + moving.apply(before) - stage.apply(after)
        found.append((scales * left).norm())
    return torch.stack(found).nan_to_num(torch.finfo(torch.float32).max)

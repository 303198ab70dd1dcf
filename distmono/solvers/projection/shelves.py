"""The leaves of a tree answered together, in a number of operations that does not grow with them.

Leaves are padded with zeros to one of a few ranks, and those of one rank are stacked on a shelf.
A leaf's samples are cut into tiles, so that one batched product serves tiles of many leaves.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distmono.backends import packed
from distmono.backends.torch.affine import solve_each
from distmono.core.arrays import as_numpy
from distmono.core.devices import moved, resident_array
from distmono.solvers.projection.projected import Projected
from distmono.solvers.projection.reduced_model import ReducedModel

_TILE = 256  # samples
_VALUES = 2**27  # in the arrays that one round of products forms


@dataclass(frozen=True, eq=False)
class Shelf:
    """The stacked parts of some leaves' `ReducedModel`s. The first axis counts the `nodes`.

    Attributes:
        unused: (leaves, rank), which is one at each vector that is only padding.
        first: The first leaf's equations, whose kind all share.
    """

    nodes: np.ndarray
    first: Projected
    matrices: Tensor
    loads: Tensor
    triangles: Tensor
    outputs: Tensor
    coordinates: Tensor
    unused: Tensor

    @classmethod
    def of(cls, models: Mapping[int, ReducedModel]) -> Self:
        rank = max(model.rank for model in models.values())

        def padded(model: ReducedModel) -> tuple[Tensor, ...]:
            equations, more = model.equations, rank - model.rank
            return (
                pad(equations.matrices, (0, more) * 2),
                pad(equations.loads, (0, more)),
                pad(model.triangles, (0, more * model.terms) * 2),
                pad(model.outputs, (0, more)),
                pad(model.coordinates, (0, more)),
                pad(equations.loads.new_zeros(model.rank), (0, more), value=1),
            )

        parts = map(torch.stack, zip(*map(padded, models.values()), strict=True))
        return cls(np.array(list(models)), next(iter(models.values())).equations, *parts)

    def tiles(self, starts: np.ndarray, counts: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield rounds of tiles: each tile's leaf on this shelf, and its rows, (tiles, samples).

        Node n has `counts[n]` rows from `starts[n]` on. A tile that is not full repeats its last.
        """
        starts, counts, device = starts[self.nodes], counts[self.nodes], self.matrices.device
        width = int(min(_TILE, counts.max()))
        if not width:
            return
        tiles = np.ceil(counts / width).astype(np.int64)
        leaf = np.repeat(np.arange(len(counts)), tiles)
        within = np.arange(len(leaf)) - (tiles.cumsum() - tiles)[leaf]
        table = np.stack([leaf, starts[leaf] + width * within, (starts + counts - 1)[leaf]], 1)
        rank, columns = self.unused.shape[1], self.triangles.shape[2]
        for_a_sample = 2 * rank**2 + 4 * columns + self.coordinates.shape[1]
        for_a_leaf = self.triangles[0].numel() + self.matrices[0].numel()
        at_once = max(1, _VALUES // (width * for_a_sample + for_a_leaf))
        offsets = torch.arange(width, device=device)
        for some in moved(torch.from_numpy(table), device).split(at_once):
            yield some[:, 0], (some[:, 1:2] + offsets).minimum(some[:, 2:])

    def answer(
        self, leaf: Tensor, weights: Tensor, shares: Tensor, field: bool
    ) -> tuple[Tensor, Tensor]:
        """The answers and their `residual_norms`. All but `leaf` are (tiles, samples, ...)."""

        def own(part: Tensor) -> Tensor:
            return part.index_select(0, leaf).to(weights.dtype)

        rank = self.unused.shape[1]
        matrices = self.first.tested(weights, weights) @ own(self.matrices).flatten(2)
        matrices = matrices.unflatten(2, (rank, rank))
        matrices.diagonal(dim1=2, dim2=3).add_(own(self.unused)[:, None])
        loads = self.first.tested(weights, shares) @ own(self.loads)
        x = solve_each(matrices.flatten(0, 1), loads.flatten(0, 1)).reshape(loads.shape)
        mixes = torch.cat([shares, -(x[..., None] * weights[..., None, :]).flatten(2)], 2)
        residuals = (mixes @ own(self.triangles).flatten(1, 2).mT).unflatten(2, (2, -1))
        y = x @ own(self.coordinates if field else self.outputs).mT
        return y, torch.linalg.vector_norm(residuals, dim=3)


def shelved(models: Mapping[int, ReducedModel]) -> list[Shelf]:
    """Put leaves on shelves, on each of which the ranks differ by less than a factor of 1.5."""
    groups: dict[int, dict[int, ReducedModel]] = {}
    for node, model in models.items():
        groups.setdefault(math.ceil(math.log(max(4, model.rank), 1.5)), {})[node] = model
    return [Shelf.of(group) for group in groups.values()]


def answers(
    shelves: Sequence[Shelf], nodes: Tensor, weights: Tensor, shares: Tensor, field: bool
) -> tuple[Tensor, Tensor]:
    """Answer each sample at the leaf that `nodes` gives it; return that and its `residual_norms`.

    The host waits once, for the number of samples at each leaf.
    """
    view = shelves[0].coordinates if field else shelves[0].outputs
    y = weights.new_empty(len(weights), view.shape[1])
    norms = y.real.new_empty(len(weights), 2)
    in_order, order = nodes.sort(stable=True)
    every = torch.arange(2 + max(shelf.nodes.max() for shelf in shelves), device=nodes.device)
    starts = as_numpy(torch.searchsorted(in_order, every))
    for shelf in shelves:
        for leaf, places in shelf.tiles(starts, np.diff(starts)):
            rows = order[places]
            y[rows], norms[rows] = shelf.answer(leaf, weights[rows], shares[rows], field)
    return y, norms


def descended(descent: packed.Descent, weights: Tensor, nodes: Tensor) -> Tensor:
    """The leaf below each of `nodes` that its sample's `weights` reach, found on their device."""
    signs, middle, metric, directions, sizes, onward = (
        resident_array(table, weights.device) for table in descent
    )
    parts = torch.view_as_real(weights.to(torch.complex128).resolve_conj()).flatten(1)
    values = (parts * signs).clamp_min(1e-300).log().where(signs != 0, parts)
    points = ((values - middle) @ metric).float().double()  # as the tree saw them in training
    level = np.zeros(1, np.int64)
    while (descent.onward[level, 0] != level).any():  # Some node of this level has children.
        level, rivals = np.unique(descent.onward[level]), onward[nodes]
        scores = (directions[rivals] * points[:, None]).sum(2) + sizes[rivals]
        nodes = rivals.gather(1, scores.argmin(1, keepdim=True))[:, 0]
    return nodes

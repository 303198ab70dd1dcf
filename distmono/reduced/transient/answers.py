"""The tree of reduced models in time, and its answers with their estimated errors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from distmono.core.arrays import norm
from distmono.files import tensors
from distmono.linalg import take
from distmono.reduced.chart import Chart
from distmono.reduced.transient.pencil import Drive, NestedPair, product
from distmono.solvers import blocks
from distmono.solvers.projection.projected import promoted
from distmono.trees import Tree

_WATCHED = 64  # A run's error is watched at least this often, however few times are asked for.
_SMALLEST = 1e-100  # Below this size, the squares in the norm of an error may underflow.


class Offsets(NamedTuple):
    """The start `u0` as the estimates see it, with a row for each sample or one for all.

    Attributes:
        outputs: Its outputs, (samples or 1, outputs).
        field: If the field is wanted: u0 in an orthonormal basis of the root's space, and then the
            norm of what lies outside that, (samples or 1, rank + 1).
    """

    outputs: Tensor
    field: Tensor | None


class Changes(NamedTuple):
    """A batch's changes since the start, and their estimated relative errors, (samples,).

    `y` holds the outputs or, for the field, the coordinates in the root's basis.
    """

    y: Tensor
    error: Tensor
    by_root: Tensor


@dataclass(frozen=True, eq=False)
class PencilTree:
    """A tree whose leaves' models lie inside the root's.

    Attributes:
        triangle: The root's vectors in an orthonormal basis of their span, (rank, rank).
    """

    chart: Chart
    tree: Tree
    pairs: Sequence[NestedPair]
    root: NestedPair
    triangle: Tensor

    def changes(
        self, drive: Drive, start: Offsets, rows: Tensor, rtol: Tensor, margin: float
    ) -> Changes:
        """Answer the samples `rows` at their leaves, and at the root if they miss `rtol` there.

        `rtol` has an entry for every sample of the batch. The others' errors are infinite. Every
        estimate is multiplied by `margin`.
        """
        pencil, count = self.root.pencil, len(drive.weights)
        view = pencil.outputs if start.field is None else pencil.coordinates
        kind = promoted(view[:0], drive.weights[:0], drive.mixes[:0], drive.signal[:0])[0]
        y = kind.new_zeros(count, len(drive.schedule.times), view.shape[1])
        error = torch.full_like(rtol, torch.inf)
        schedule, places = drive.schedule.refined(_WATCHED)
        asked = slice(None) if len(places) == len(schedule.times) else torch.from_numpy(places)
        drive = drive._replace(schedule=schedule)

        def answer(groups: list[tuple[NestedPair, Tensor]]) -> None:
            pieces = [
                (pair, some)
                for pair, own in groups
                if len(own)
                for some in own.split(drive.block_size(pair.pencil.rank))
            ]
            work = partial(self._estimated, drive, start, asked)
            found = blocks.run_all(work, pieces, False) if y.is_cpu else map(work, pieces)
            for (_, some), (own, estimate) in zip(pieces, found, strict=True):
                y[some], error[some] = own, margin * estimate

        leaves = self.tree.assign(self.chart.points(drive.weights[rows]))
        groups = rows[leaves.argsort(stable=True)].split(leaves.bincount().tolist())
        tolerance, wanted = float(rtol.max()) / margin, int(start.field is not None)
        hopeful = zip(self.pairs, groups, strict=False)
        answer([(pair, own) for pair, own in hopeful if pair.floors[wanted] < tolerance])
        missed = rows[~(error <= rtol)[rows]]
        answer([(self.root, missed)])
        by_root = torch.zeros_like(error, dtype=torch.bool).index_fill(0, missed, True)
        return Changes(y, error, by_root)

    def _estimated(
        self, drive: Drive, start: Offsets, asked: slice | Tensor, piece: tuple[NestedPair, Tensor]
    ) -> tuple[Tensor, Tensor]:
        pair, rows = piece
        own = drive.select(rows)
        x = pair.pencil.states(own)
        y = product(x, pair.pencil.outputs)
        with torch.no_grad():
            lesser = pair.lesser_pencil.states(own)
            gap = y - product(lesser, pair.lesser_pencil.outputs)
            error = _relative(y, gap, take(start.outputs, rows), pair.floors[0], asked)
            if start.field is not None:
                view = torch.nn.functional.pad(pair.pencil.coordinates @ self.triangle, (0, 1))
                u = product(x, view)
                gap = u - product(lesser, view[: pair.lesser])
                of_field = _relative(u, gap, take(start.field, rows), pair.floors[1], asked)
                error = error.maximum(of_field)
        if start.field is None:
            return y[:, asked], error
        return product(x[:, asked], pair.pencil.coordinates), error

    def encoded(self) -> bytes:
        parts = self.chart.tensors() | {"triangle": self.triangle}
        groups = {"tree": self.tree.tensors(), "root": self.root.tensors()}
        groups |= {str(leaf): pair.tensors() for leaf, pair in enumerate(self.pairs)}
        for group, own in groups.items():
            parts |= {f"{group}.{name}": part for name, part in own.items()}
        return tensors.encoded({name: part.resolve_conj().clone() for name, part in parts.items()})

    @classmethod
    def decoded(cls, content: bytes, device: torch.device) -> "PencilTree":
        parts = tensors.decoded(content)
        chart = Chart.restore(parts)
        tree = Tree.restore(chart.space, _group(parts, "tree"))
        parts = {name: part.to(device) for name, part in parts.items()}
        root, *pairs = (
            NestedPair.restore(_group(parts, str(name)))
            for name in ("root", *range(len(tree.leaves)))
        )
        return cls(chart, tree, pairs, root, parts["triangle"])


def _group(parts: Mapping[str, Tensor], group: str) -> dict[str, Tensor]:
    prefix = f"{group}."
    return {name.removeprefix(prefix): x for name, x in parts.items() if name.startswith(prefix)}


def _relative(
    change: Tensor, gap: Tensor, start: Tensor, floor: Tensor, asked: slice | Tensor
) -> Tensor:
    """The estimated error of `start + change` at the `asked` times, over its size there.

    The gap may vanish by chance at a few times, and the `floor` was measured against whole runs.
    So the error at those times is taken to be no less than its mean over the run. NaN counts as
    infinite.
    """
    answer, size = start[:, None] + change[:, asked], norm(change)
    error = norm(gap) + floor * size
    if answer.shape[1] < change.shape[1]:
        mean = error * math.sqrt(answer.shape[1] / change.shape[1])
        error = mean.maximum(norm(gap[:, asked]) + floor * norm(change[:, asked]))
    relative = torch.where(error == 0, 0, error / norm(answer))
    if (is_tiny := size < _SMALLEST).any():
        relative = relative.masked_fill(is_tiny & change.flatten(1).any(1), torch.inf)
    return relative.nan_to_num(torch.inf, torch.inf)

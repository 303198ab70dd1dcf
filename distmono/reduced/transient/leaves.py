"""Fit small models inside the root's basis, on a tree over the weights. No mesh is needed."""

import bisect
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from distmono.core.arrays import ratio
from distmono.reduced.chart import Chart
from distmono.reduced.transient.pencil import NestedPair, Pencil, product
from distmono.reduced.transient.probe import StepResponse
from distmono.reduced.transient.root import Root
from distmono.solvers.costs import COSTS
from distmono.trees import Tree, grow
from distmono.trees.pruning import helpful_splits

_PILOTS = 4
_SNAPSHOTS, _JUDGES = 24, 48  # systems of a node, at most; the first judges give the snapshots
_LESSER, _GREATER = 0.5, 0.1  # the errors of the models, over `rtol`
_IMPULSE = 0.3  # the weight of its error: a leaf may leave the roughest signals to the root
_SAFETY = 2  # on the error that a leaf made on its judges
_EXACT = 1e-10  # A root with less error holds the whole response, and needs no check.
_GAIN = 0.85  # A split stays if it leaves less than this share of the modelled cost.


class FittedLeaves(NamedTuple):
    """A tree with a pair of models at each leaf, and the root's pair, in a turned basis.

    The new basis is `turn` times the old one, and has its most useful vectors first.
    """

    chart: Chart
    tree: Tree
    pairs: list[NestedPair]
    root: NestedPair
    turn: Tensor


class LeafFitting:
    """A node's basis is the POD of the root's step responses for the systems that reach it."""

    def __init__(
        self, root: Root, weights: Tensor, probe: StepResponse, rtol: float, seed: int
    ) -> None:
        self.root, self.weights, self.probe, self.rtol, self.seed = root, weights, probe, rtol, seed
        random, pencil = torch.Generator().manual_seed(seed), root.pencil

        def normal(count: int, dtype: torch.dtype = torch.float64) -> Tensor:
            return torch.randn(len(weights), count, dtype=dtype, generator=random)

        self.mixes = root.loads.shares * normal(len(pencil.loads))
        self.adjoint_mixes = normal(pencil.outputs.shape[1], pencil.outputs.dtype)
        self.field = torch.linalg.qr(root.vectors.T, mode="r").R.T
        self.view = pencil.outputs if pencil.outputs.shape[1] else self.field
        self._frames: dict[tuple[int, bool], Tensor] = {}

    def fitted(self, most: int) -> FittedLeaves:
        """Fit up to `most` leaves. A node's children are tried if it gained on its parent."""
        pencil, chart = self.root.pencil, self._chart()
        points = chart.points(self.weights[: 2 * _JUDGES * most])
        tree = grow(chart.space, points, most, 4, None, _JUDGES, self.seed)
        members = tree.members(tree.assign(points))
        rows = [own[:_JUDGES] for own in members]
        turn = self._modes(rows[0])
        turned = pencil.inside(turn)
        pairs, waiting = {0: self._pair(turned, rows[0])}, [0]
        while waiting:
            parent = waiting.pop()
            for node in tree.children[parent]:
                modes = self._modes(rows[node])[: pairs[parent].pencil.rank + 8]
                pairs[node] = self._pair(pencil.inside(modes), rows[node])
                if self._cost(pairs[node]) < self._cost(pairs[parent]):
                    waiting.append(node)
        losses = {node: self._cost(pair) * len(members[node]) for node, pair in pairs.items()}
        splits = helpful_splits(tree, losses, sum, lambda split, own: split < _GAIN * own)
        tree, old = tree.pruned(splits)
        kept = [*(pairs[old[node]] for node in tree.leaves), self._root_pair(turned, pairs[0])]
        *leaves, root = (replace(pair, pencil=pair.pencil.turned(turn)) for pair in kept)
        return FittedLeaves(chart, tree, leaves, root, turn)

    def _chart(self) -> Chart:
        """Fit the chart to the derivatives of a few responses by each weight."""
        pilots, mixes = self.weights[-_PILOTS:], self.mixes[-_PILOTS:]
        nudges = 1e-5 * self.weights.abs().median(0).values

        def responses(weights: Tensor) -> Tensor:
            states = self.root.pencil.states(self.probe.drive(weights, mixes))
            return self.probe.unit_responses(states).flatten(1)

        here = responses(pilots)
        each = [ratio(responses(pilots + nudge) - here, nudge.sum()) for nudge in nudges.diag()]
        slopes = torch.stack(each, 1)
        return Chart.fit(self.weights, pilots, slopes.conj() @ slopes.mT)

    def _root_frames(self, rows: Tensor, adjoint: bool = False) -> Tensor:
        """The root's frames for these systems, (samples, frames, rank). Each is computed once."""
        pencil = self.root.pencil
        if new := [row for row in rows.tolist() if (row, adjoint) not in self._frames]:
            drive = self.probe.drive(self.weights[new], self.mixes[new])
            if adjoint:
                drive = self.probe.drive(self.weights[new].conj(), self.adjoint_mixes[new])
            frames = (pencil.adjoint() if adjoint else pencil).seen(drive, pencil.coordinates)
            frames = frames if pencil.mass.is_complex() else frames.real
            self._frames |= {(row, adjoint): own for row, own in zip(new, frames, strict=True)}
        return torch.stack([self._frames[row, adjoint] for row in rows.tolist()])

    def _modes(self, rows: Tensor) -> Tensor:
        """The POD modes of the responses of the first `rows`, completed to a unitary matrix."""
        kinds = [False, True] if self.root.adjoint else [False]
        frames = torch.cat([self._root_frames(rows[:_SNAPSHOTS], adjoint) for adjoint in kinds])
        snapshots = self.probe.unit_responses(frames).flatten(0, 2)
        return torch.linalg.svd(torch.linalg.qr(snapshots, mode="r").R).Vh

    def _error(self, pencil: Pencil, rows: Tensor, view: Tensor) -> float:
        """The largest error against the root, for these systems, in `view` of the root's basis."""
        drive = self.probe.drive(self.weights[rows], self.mixes[rows])
        found = pencil.seen(drive, product(pencil.coordinates, view))
        wanted = product(self._root_frames(rows), view)
        step, impulse = self.probe.errors(found, wanted).amax(0).tolist()
        return max(step, _IMPULSE * impulse)

    def _least_rank(self, pencil: Pencil, rows: Tensor, goal: float, ranks: range) -> int:
        """The first of `ranks` at which the error is `goal` times `rtol`, or else their stop."""

        def serves(rank: int) -> bool:
            return self._error(pencil.truncated(rank), rows, self.view) <= goal * self.rtol

        return min(ranks.stop, ranks.start + bisect.bisect_left(ranks, True, key=serves))

    def _pair(self, pencil: Pencil, rows: Tensor) -> NestedPair:
        lesser = self._least_rank(pencil, rows, _LESSER, range(1, _below(pencil.rank)))
        least = lesser + max(2, lesser // 8)
        greater = pencil.truncated(
            self._least_rank(pencil, rows, _GREATER, range(least, pencil.rank))
        )
        errors = [self._error(greater, rows, view) for view in (self.view, self.field)]
        return NestedPair(greater, lesser, self.root.floors + _SAFETY * torch.tensor(errors))

    def _root_pair(self, pencil: Pencil, as_a_leaf: NestedPair) -> NestedPair:
        """The whole root, checked by a model that is better than it would need as a leaf."""
        lesser = pencil.rank
        if self.root.floors[0] > _EXACT:
            lesser = min((as_a_leaf.pencil.rank + pencil.rank) // 2, _below(pencil.rank))
        return NestedPair(pencil, lesser, self.root.floors)

    def _cost(self, pair: NestedPair) -> float:
        """The modelled cost of a run: that of forming the step's map, and of applying it."""
        steps = self.probe.duration / self.probe.dt
        operations = sum(3 * r**3 + steps * r**2 for r in (pair.pencil.rank, pair.lesser))
        own = COSTS.answer_sample * steps / 4 + COSTS.answer_operation * operations
        return own if pair.floors[0] < self.rtol else torch.inf


def _below(rank: int) -> int:
    """The largest rank of a model that differs enough from one of `rank` to check it."""
    return max(1, rank - max(2, rank // 8))

"""Fit a tree of small reduced models inside a basis. Only its estimator solves on the mesh."""

import bisect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from distmono import files
from distmono.core.arrays import norm, ratio
from distmono.core.devices import CPU
from distmono.core.errors import ConvergenceWarning
from distmono.reduced.chart import Chart
from distmono.reduced.inner import InnerTree, kept_nodes
from distmono.reduced.samples import Samples
from distmono.solvers.projection import costs
from distmono.solvers.projection.basis import Basis
from distmono.solvers.projection.estimator import fit_estimator
from distmono.solvers.projection.hierarchy import Hierarchy
from distmono.solvers.projection.reduced_model import ReducedModel
from distmono.solvers.projection.reductor import typical_matrix
from distmono.solvers.projection.residuals import residual_norms
from distmono.solvers.solver import inverse
from distmono.trees import Tree, grow
from distmono.trees.pruning import helpful_splits
from distmono.work.runner import StagedFit

_FEWEST = 64  # training samples at a leaf
_VOTERS = 24  # training samples for each leaf that place the centres
_SNAPSHOTS_A_VECTOR = 6  # for the POD of a node, at most
_ENOUGH_TO_HOLD_OUT, _JUDGES = 512, 192  # samples at a node, and those that then choose its rank
_FEWEST_SNAPSHOTS = 2048
_TIME_FOR_SNAPSHOTS = 5e9  # in the unit of `costs`
_MARGIN = 0.5  # A leaf's own snapshots must meet this share of the tolerance, so that others do.
_HELD_OUT_MARGIN = 0.9
_FOR_MISSES = 0.15  # the share of a leaf's cost that its misses may add
_GAIN = 0.93  # A split stays if it leaves less than this share of the modelled cost.
_MOST_BYTES = 96 << 20  # in the leaves' models


class InnerFacts(NamedTuple):
    """The ranks of an inner tree's leaves, and a sample's modelled cost with and without it."""

    ranks: list[int]
    cost: float
    one_leaf: float


@dataclass(frozen=True, eq=False)
class InnerFit:
    """The task of fitting up to `leaves` leaves inside the basis in `basis_file`.

    `stem` is the path of its own files, less their extension.
    """

    stem: str
    basis_file: str
    training: Samples
    chart: Chart
    rtol: float
    leaves: int
    seed: int

    def staged(self) -> StagedFit:
        return StagedFit(f"{self.stem}.json", self.run, len(self.training))

    def outcome(self) -> InnerFacts:
        return InnerFacts(**files.read_json(f"{self.stem}.json"))

    @property
    def tree_file(self) -> str:
        return f"{self.stem}.safetensors"

    def run(self, device: torch.device) -> None:
        basis = Basis.decoded(files.read_bytes(self.basis_file), device)
        training = self.training
        with torch.no_grad(), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            # The leaves' matrices are too small to gain from a GPU.
            typical, outputs = typical_matrix(training.matrices(CPU)), training.family.observer
            alone = Hierarchy.spanning(basis, typical, training.loads, outputs)
            inner, facts = _Splitting(self, alone).best()
            if outputs is not None:
                estimator = fit_estimator(basis, training.system(device), inverse, self.seed)
                inner = replace(inner, estimator=estimator)
        files.write_bytes(self.tree_file, inner.encoded())
        files.write_json(f"{self.stem}.json", facts._asdict())


class _Node(NamedTuple):
    """A node's model, and the modelled cost of a sample there, with that of its misses."""

    model: ReducedModel
    cost: float


class _Splitting:
    """Grows the tree a level at a time. A node's basis is the POD of the root's solutions there."""

    def __init__(self, fit: InnerFit, alone: Hierarchy) -> None:
        self.fit, self.alone, self.root_cost = fit, alone, costs.verified_answer(alone.root)
        count = max(_FEWEST_SNAPSHOTS, int(_TIME_FOR_SNAPSHOTS / self.root_cost))
        samples = fit.training.select(slice(count))
        found = alone.answer(samples.matrix_weights, samples.shares, fit.rtol, field=True)
        served = (found.judged <= _MARGIN * fit.rtol).nonzero()[:, 0]
        self.samples, self.snapshots = samples.select(served), found.y[served]
        shares = self.samples.shares.expand(len(served), -1)
        self.units = alone.yardstick.units(self.samples.matrix_weights, shares)[:, 1:]
        self.shrinking = 1.0  # the last child's rank over its parent's

    def best(self) -> tuple[InnerTree, InnerFacts]:
        fit, root = self.fit, self.alone.root
        unsplit = self._unsplit(), InnerFacts([root.rank], self.root_cost, self.root_cost)
        if fit.leaves == 1 or len(self.samples) < 2 * _FEWEST:
            return unsplit
        points = fit.chart.points(self.samples.matrix_weights)
        voters = points[: _VOTERS * fit.leaves]
        fewest = max(2, _FEWEST * len(voters) // len(points))
        tree = grow(fit.chart.space, voters, fit.leaves, 4, None, fewest, fit.seed, rough=True)
        rows = tree.members(tree.assign(points))
        nodes = self._levels(tree, rows)
        losses = {node: one.cost * len(rows[node]) / len(points) for node, one in nodes.items()}
        splits = helpful_splits(tree, losses, sum, lambda split, own: split < _GAIN * own)
        tree, old = tree.pruned(splits)
        if not tree.height:
            return unsplit
        models = {node: nodes[old[node]].model for node in kept_nodes(tree)} | {0: root}
        ranks = [models[leaf].rank for leaf in tree.leaves]
        cost = sum(losses[old[leaf]] for leaf in tree.leaves)
        inner = InnerTree(fit.chart, tree, models, self.alone.yardstick)
        return inner, InnerFacts(ranks, cost, nodes[0].cost)

    def _unsplit(self) -> InnerTree:
        space = self.fit.chart.space
        tree = Tree(space, [[]], torch.zeros(1, space.size))
        return InnerTree(self.fit.chart, tree, self.alone.models, self.alone.yardstick)

    def _levels(self, tree: Tree, rows: list[Tensor]) -> dict[int, _Node]:
        """Fit the children of each node that gained on its parent, while their models fit."""
        nodes, parents, settled = {0: self._fitted(rows[0], self.alone.root.rank)}, [0], 0
        while parents:
            below = sum(len(tree.children[n]) * nodes[n].model.nbytes for n in parents)
            if settled + below / 2 > _MOST_BYTES:  # A child takes about half its parent's bytes.
                break
            gainers = []
            for parent in parents:
                for child in tree.children[parent]:
                    nodes[child] = self._fitted(rows[child], nodes[parent].model.rank)
                    if tree.children[child] and nodes[child].cost < nodes[parent].cost:
                        gainers.append(child)
                    else:
                        settled += nodes[child].model.nbytes
            parents = gainers
        return nodes

    def _fitted(self, rows: Tensor, most: int) -> _Node:
        """The model of least rank, up to `most`, that leaves few of these samples to the root."""
        fitted, judges, margin = rows, rows, _MARGIN
        if len(rows) >= _ENOUGH_TO_HOLD_OUT:
            judges, margin = rows[-_JUDGES:], _HELD_OUT_MARGIN
            fitted = rows[:-_JUDGES][: _SNAPSHOTS_A_VECTOR * most]
        modes = self._modes(self.samples.select(fitted), self.snapshots[fitted], most)
        largest, samples = self.alone.root.inside(modes), self.samples.select(judges)

        weights, shares = samples.matrix_weights, samples.shares.expand(len(samples), -1)
        units = self.units[judges]

        @cache
        def judged(rank: int) -> Tensor:
            model = largest.truncated(rank)
            x = model.equations.coefficients(weights, shares)
            return (residual_norms(model.triangles, weights, shares, x) / units).amax(1)

        def for_misses(rank: int, rtol: float) -> float:
            return self.root_cost * float((~(judged(rank) <= rtol)).double().mean())

        def serves(rank: int) -> bool:
            own = costs.verified_answer(largest, rank)
            return for_misses(rank, margin * self.fit.rtol) <= _FOR_MISSES * own

        rank = _least(serves, round(self.shrinking * most), largest.rank)
        self.shrinking = rank / most
        cost = costs.verified_answer(largest, rank) + for_misses(rank, self.fit.rtol)
        return _Node(largest.truncated(rank), cost)

    def _modes(self, samples: Samples, snapshots: Tensor, most: int) -> Tensor:
        """The leading POD modes of `snapshots`, in the norm of the scaled residual at their centre.

        They come back orthonormal in the root's coordinates, with the same nested spans.
        """
        images = self.alone.root.images()[1]
        centre = images @ samples.matrix_weights.mean(0).to(images.dtype)
        measured = snapshots @ torch.linalg.qr(centre, mode="r").R.T
        sizes = norm(measured)[:, None]
        mixes = torch.linalg.svd(ratio(measured, sizes), full_matrices=False).U[:, :most]
        return torch.linalg.qr((mixes.mH @ ratio(snapshots, sizes)).T).Q.T


def _least(serves: Callable[[int], bool], guess: int, most: int) -> int:
    """The least rank that `serves`, or else `most`, by steps that double from a `guess`."""
    low = high = min(max(1, guess), most)
    step = 1
    if serves(high):
        while low > 0 and serves(low):
            low, high, step = max(0, low - step), low, 2 * step
    else:
        while high < most and not serves(high):
            low, high, step = high, min(most, high + step), 2 * step
    return bisect.bisect_left(range(high), True, lo=min(low + 1, high), key=serves)

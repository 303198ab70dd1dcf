"""The tree's rival: one leaf, cut from the same basis and run by the same kernel."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from distmono.bench.payoff.case import RTOL, UnavailableError, cpu_time
from distmono.bench.payoff.subject import Subject
from distmono.core.devices import CPU
from distmono.job.verdict import VALIDATION_SEED
from distmono.model.model import Model
from distmono.reduced.inner import InnerTree
from distmono.solvers.projection.reduced_model import ReducedModel
from distmono.trees import Tree
from distmono.trees.cache import LeafCache

_SAMPLES, _SNAPSHOTS = 8192, 2048
_RANKS = 16  # evenly spaced from a quarter of the basis's rank
_SECONDS = 0.03  # for each candidate


def finalists(subject: Subject) -> dict[str, Model]:
    """Return the best models of one leaf, by their descriptions.

    The candidates are the leading vectors of the model's basis, in the order of their growth and
    in that of a POD. Of those that fall back to the whole basis, the fastest on validation samples
    is a finalist. So are the whole basis, and the smallest leaf that misses none of the samples
    and so needs no fallback.
    """
    bases, family = subject.bases, subject.family
    if len(bases.facts) > 1 or not bases.facts[0].inner_ranks:
        raise UnavailableError("the model's leaves do not lie inside one basis")
    inner, drawn = bases.inner.get(0, CPU), subject.weights(_SAMPLES, VALIDATION_SEED)
    weights = torch.from_numpy(drawn[:, : len(family.terms)])
    shares = family.load_weights(torch.from_numpy(drawn)).expand(_SAMPLES, -1)
    root, whole = inner.root, _holding(inner, inner.root)
    orders = {"greedy": root, "POD": _by_pod(whole, weights[:_SNAPSHOTS], shares[:_SNAPSHOTS])}
    ranks = np.unique(np.linspace(root.rank / 4, root.rank, _RANKS).round().clip(1).astype(int))
    leaves = {
        f"{order} rank {rank}": model.truncated(rank)
        for rank in ranks.tolist()
        for order, model in orders.items()
    }

    def seconds(name: str) -> float:
        work = partial(_holding(inner, root, leaves[name]).answer, weights, shares, RTOL, False)
        work()  # packs the models for the kernel
        return cpu_time(work, _SECONDS).seconds

    def misses_none(name: str) -> bool:
        found = _holding(inner, leaves[name]).answer(weights, shares, RTOL, False)
        return bool((found.judged <= RTOL).all())

    fastest = min(leaves, key=seconds)
    trees = {
        f"the whole basis, of rank {root.rank}": whole,
        f"{fastest}, falling back to rank {root.rank}": _holding(inner, root, leaves[fastest]),
    }
    if smallest := next(filter(misses_none, leaves), None):
        trees[f"{smallest} alone"] = _holding(inner, leaves[smallest])
    return {name: _model_with(subject, tree) for name, tree in trees.items()}


def _holding(inner: InnerTree, *models: ReducedModel) -> InnerTree:
    """The tree of a root alone, or of a root and its only leaf."""
    children = [[1], []] if len(models) == 2 else [[]]
    space = inner.chart.space
    tree = Tree(space, children, torch.zeros(len(models), space.size))
    return replace(inner, tree=tree, models=dict(enumerate(models)))


def _by_pod(whole: InnerTree, weights: Tensor, shares: Tensor) -> ReducedModel:
    """Order the basis by a POD of its solutions, in the norm of the residual at their mean."""
    snapshots = whole.answer(weights, shares, math.inf, field=True).y
    images = whole.root.images()[1]
    triangle = torch.linalg.qr(images @ weights.mean(0).to(images.dtype), mode="r").R
    measured = torch.nn.functional.normalize(snapshots @ triangle.T)
    modes = torch.linalg.svd(measured, full_matrices=False).Vh
    vectors = torch.linalg.solve_triangular(triangle, modes.T, upper=True)
    return whole.root.inside(torch.linalg.qr(vectors).Q.T)


def _model_with(subject: Subject, inner: InnerTree) -> Model:
    facts = replace(subject.bases.facts[0], inner_ranks=[inner.models[inner.tree.leaves[0]].rank])
    cache = LeafCache({0: inner.encoded()}.__getitem__, InnerTree.decoded)
    return replace(subject.model, accelerators=[replace(subject.bases, inner=cache, facts=[facts])])

"""Train the coarse spaces: find the family's terms, grow the tree, and fit a basis at each leaf."""

from functools import partial

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt
from torch import Tensor

from distmono.learned import Examples, affine, coarse, sources
from distmono.learned.coarse import Basis, CoarseSpaces
from distmono.learned.cost_router import CostRouter, fit_cost_router
from distmono.mono import grow
from distmono.solvers import System
from distmono.work import Runner

_SEED_STREAM = 7  # apart from those that the hybrid solver draws from


class CoarseSettings(BaseModel):
    """`rank` is the most vectors in a leaf's basis. A leaf needs more `samples` than that."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    leaves: PositiveInt = 16
    rank: PositiveInt = 80
    samples: PositiveInt = 1536
    seed: NonNegativeInt = 0


def train_coarse(source: sources.Source, settings: CoarseSettings, runner: Runner) -> CoarseSpaces:
    """Train for a problem's random systems, or for a user's own batch on a grid."""
    seed = settings.seed, _SEED_STREAM
    own = isinstance(source, System)
    system = source if isinstance(source, System) else sources.draw(source, settings.samples, seed)
    terms, reader = affine.decompose(system)
    weights = reader.read(system)[0]
    points = coarse.points(weights)
    fewest = max(1, settings.rank // 2)
    tree = grow(coarse.space(len(terms)), points, settings.leaves, 4, None, fewest, settings.seed)
    leaves = tree.assign(points)
    members = [(leaves == leaf).nonzero()[:, 0] for leaf in range(len(tree.leaves))]
    shards = [(system.select(rows), weights[rows]) for rows in members]
    bases = list(runner.map("Fitting coarse spaces", partial(_fit, terms, settings.rank), shards))
    kind, classical_only = coarse.kind_of(system), CostRouter((0, 0, 0))
    spaces = CoarseSpaces(kind, reader, tree, bases.__getitem__, classical_only)
    # On a basis's own training systems little is left for a router to do.
    unseen = system.select(slice(8)) if own else sources.draw(source, 8, seed, held_out=True)
    spaces.router = fit_cost_router(
        spaces.correctors(unseen), Examples.of(unseen), spaces.guess(unseen)
    )
    return spaces


@torch.no_grad()
def _fit(terms: System, rank: int, shard: tuple[System, Tensor]) -> Basis:
    system, weights = shard
    return coarse.fit_basis(Examples.of(system), weights, terms, rank)

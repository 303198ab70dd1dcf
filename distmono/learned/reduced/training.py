"""Train the coarse spaces: find the family's terms, grow the tree, and fit a basis at each leaf."""

from dataclasses import replace
from functools import partial

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from distmono.core.cache import LeafCache
from distmono.core.errors import InputError
from distmono.core.runner import Runner
from distmono.core.settings import Strict
from distmono.learned import sources
from distmono.learned.accelerator import Signature
from distmono.learned.examples import Examples
from distmono.learned.reduced import affine, coarse
from distmono.learned.reduced.coarse import Basis, CoarseSpaces
from distmono.learned.reduced.cost_router import CostRouter, fit_cost_router
from distmono.mixture import grow
from distmono.solvers import System

SEED_STREAM = 7  # apart from those that the hybrid solver draws from


class CoarseSettings(Strict):
    """`rank` is the most vectors in a leaf's basis. A leaf needs more `samples` than that."""

    leaves: PositiveInt = 16
    rank: PositiveInt = 80
    samples: PositiveInt = 1536
    seed: NonNegativeInt = 0


def train_coarse(source: sources.Source, settings: CoarseSettings, runner: Runner) -> CoarseSpaces:
    """Train for a problem's random systems, or for a user's own batch on a grid."""
    seed = settings.seed, SEED_STREAM
    own = isinstance(source, System)
    system = source if isinstance(source, System) else sources.draw(source, settings.samples, seed)
    if system.grid is None:
        raise InputError("coarse spaces need systems on a grid")
    terms, reader = affine.decompose(system)
    weights = reader.read(system)[0]
    points = coarse.points(weights)
    fewest = max(1, settings.rank // 2)
    tree = grow(coarse.space(len(terms)), points, settings.leaves, 4, None, fewest, settings.seed)
    leaves = tree.assign(points)
    members = [(leaves == leaf).nonzero()[:, 0] for leaf in range(len(tree.leaves))]
    shards = [(system.select(rows), weights[rows]) for rows in members]
    bases = list(runner.map("Fitting coarse spaces", partial(_fit, terms, settings.rank), shards))
    cache, classical_only = LeafCache(bases.__getitem__, Basis.decoded), CostRouter((0, 0, 0))
    spaces = CoarseSpaces(Signature.of(system), reader, tree, cache, classical_only)
    # On a basis's own training systems little is left for a router to do.
    unseen = system.select(slice(8)) if own else sources.draw(source, 8, seed, held_out=True)
    router = fit_cost_router(spaces.correctors(unseen), Examples.of(unseen), spaces.guess(unseen))
    return replace(spaces, router=router)


@torch.no_grad()
def _fit(terms: System, rank: int, shard: tuple[System, Tensor]) -> bytes:
    system, weights = shard
    return coarse.fit_basis(Examples.of(system), weights, terms, rank).encoded()

"""Train the coarse spaces: find the family's terms, grow the tree, and fit a basis at each leaf."""

from functools import partial
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from distmono.core.errors import InputError
from distmono.core.runner import Runner
from distmono.core.settings import Strict
from distmono.files.local_runner import LocalRunner
from distmono.learned import sources
from distmono.learned.examples import Examples
from distmono.learned.judging import judge
from distmono.learned.reduced import affine, coarse
from distmono.learned.reduced.coarse import Basis, CoarseSpaces
from distmono.learned.reduced.cost_router import CostRouter, fit_cost_router
from distmono.mixture import grow
from distmono.model.model import Model
from distmono.solvers import System

_VALIDATION = 64
_SEED_STREAM = 7  # apart from those that the hybrid solver draws from


class CoarseSettings(Strict):
    """`rank` is the most vectors in a leaf's basis. A leaf needs more `samples` than that."""

    leaves: PositiveInt = 16
    rank: PositiveInt = 80
    samples: PositiveInt = 1536
    seed: NonNegativeInt = 0


def fit_coarse(source: sources.Source, **settings: Any) -> Model:
    """Fit coarse spaces in this process and time them, for `solve(system, model=...)`.

    Args:
        source: A problem, whose random fields give the training systems, or a batch of one's own
            from `problem.system`, of which the last eighth is kept back for the timing.
        settings: `leaves`, `rank`, `samples` and `seed`.
    """
    chosen = CoarseSettings.of(**settings)
    sources.check(source)
    if not isinstance(source, System):
        validation = sources.draw(source, _VALIDATION, (chosen.seed, _SEED_STREAM), held_out=True)
    elif source.grid is None or len(source) < 16:
        raise InputError("coarse spaces need a batch of 16 or more systems on a grid")
    else:
        cut = len(source) - min(_VALIDATION, len(source) // 8)
        source, validation = source.select(slice(cut)), source.select(slice(cut, None))
    spaces = train_coarse(source, chosen, LocalRunner())
    return judge(Model(problem=validation.problem, coarse=spaces), validation)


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

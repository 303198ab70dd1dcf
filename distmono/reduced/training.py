"""Train coarse spaces: grow the tree while that makes solves cheaper, then train the router."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from distmono import files
from distmono.core import devices
from distmono.core.arrays import norm, ratio
from distmono.core.errors import ConvergenceWarning
from distmono.core.settings import Strict
from distmono.linalg import ALL
from distmono.problems import sources
from distmono.problems.family import Family
from distmono.reduced import routing
from distmono.reduced.bases import ReducedBases
from distmono.reduced.chart import Chart
from distmono.reduced.inner import InnerTree
from distmono.reduced.inner_fit import InnerFit
from distmono.reduced.node import BasisFit, Merit
from distmono.reduced.samples import Samples
from distmono.solvers.accelerator import Signature
from distmono.solvers.projection.basis import Basis
from distmono.solvers.solver import Solver
from distmono.trees import Tree, grow
from distmono.trees.cache import LeafCache
from distmono.trees.pruning import helpful_splits
from distmono.work.fingerprints import work_name
from distmono.work.runner import Runner

SEED_STREAM = 7  # apart from those that the hybrid solver draws from

_PILOTS = 24
_FEWEST = 48  # training samples at a leaf
_BASES, _LEAVES = 16, 256  # the most with a basis on the mesh, and in all, unless `leaves` is set
_MOST_SHARED = 4  # times `rank`, for the root's basis if every leaf can lie inside it
_SERVED = 0.5  # the share of its systems that a basis must finish to get leaves inside it
_VOTERS = 4096  # training samples that place the centres
_JUDGES = 96  # validation samples of a node, at most
_GAIN = 0.95  # A split stays if it leaves less than this share of the modelled cost.


class CoarseSettings(Strict):
    """Settings for training coarse spaces.

    `leaves` and `rank` are upper limits. Within them, training chooses what minimises the modelled
    cost of solving validation systems to `rtol`.
    """

    leaves: Annotated[int, Field(ge=1, le=4096)] | None = None
    rank: Annotated[int, Field(ge=1, le=2048)] = 160
    samples: Annotated[PositiveInt, Field(le=2**22)] | None = None
    rtol: Annotated[float, Field(gt=0, lt=1)] = 1e-8
    seed: NonNegativeInt = 0


def train_coarse(
    source: sources.Source, settings: CoarseSettings, runner: Runner, work: str
) -> ReducedBases:
    """Train coarse spaces on a problem's random systems or on a user's own batch.

    The bases see five eighths of the samples. The rest train the router, validate, and calibrate
    the bounds on predictions. Each node's files are kept in the folder `work`.
    """
    count = settings.samples or (65536 if isinstance(source, Family) else 1536)
    samples = Samples.of(source, max(16, count), (settings.seed, SEED_STREAM))
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(settings.seed))
    held = max(2, len(samples) // 8)
    unseen, validation, calibration, training = (
        samples.select(rows) for rows in order.split([held, held, held, len(order) - 3 * held])
    )
    (chart,) = runner.map("Charting the family", _chart, [training])
    points = chart.points(training.matrix_weights[:_VOTERS])
    tree = grow(chart.space, points, settings.leaves or _BASES, 4, None, _FEWEST, settings.seed)
    digest = source.digest if isinstance(source, Family) else None
    identity = samples.terms.digest, samples.weights, samples.loads, digest, settings
    folder = files.join(work, work_name("coarse", *identity))
    fits = _node_fits(folder, tree, chart, training, validation, settings)
    splits, outcomes = _fit_levels(tree, fits, runner)
    tree, nodes = tree.pruned(splits)
    kept = [nodes[leaf] for leaf in tree.leaves]
    inner = _inner_fits([fits[n] for n in kept], [outcomes[n] for n in kept], chart, settings)
    runner.train("Fitting leaves inside the bases", [fit.staged() for fit in inner.values()])
    facts = [outcomes[node].facts for node in kept]
    evidence = {
        "one leaf": {"cost": outcomes[0].least},
        "tree": {"cost": sum(outcomes[node].cost * fits[node].share for node in kept)},
    }
    for number, fit in inner.items():
        outcome = fit.outcome()
        facts[number] = replace(facts[number], inner_ranks=outcome.ranks)
        if len(kept) == 1:
            evidence = {"one leaf": {"cost": outcome.one_leaf}, "tree": {"cost": outcome.cost}}
    basis_files = {number: fits[node].basis_file for number, node in enumerate(kept)}
    inner_files = {number: fit.tree_file for number, fit in inner.items()}
    spaces = ReducedBases(
        signature=Signature.of(validation.select(slice(1)).system(devices.CPU)),
        reader=samples.reader,
        chart=chart,
        tree=tree,
        bases=LeafCache(partial(_read, basis_files), Basis.decoded),
        inner=LeafCache(partial(_read, inner_files), InnerTree.decoded),
        facts=facts,
        family=digest,
        evidence={"rtol": settings.rtol, **evidence},
    )
    sets = routing.Sets(unseen, validation, calibration)
    spaces = routing.finish(spaces, sets, settings.rtol, settings.seed, runner, folder)
    # The work folder may go, so the files are read now.
    bases, trees = ({n: _read(own, n) for n in own} for own in (basis_files, inner_files))
    return replace(
        spaces,
        bases=LeafCache(bases.__getitem__, Basis.decoded),
        inner=LeafCache(trees.__getitem__, InnerTree.decoded),
    )


def _read(names: Mapping[int, str], leaf: int) -> bytes:
    return files.read_bytes(names[leaf])


def _inner_fits(
    fits: Sequence[BasisFit], merits: Sequence[Merit], chart: Chart, settings: CoarseSettings
) -> dict[int, InnerFit]:
    """An `InnerFit` for each basis that finishes most of its systems, by the basis's number."""
    spare, found = max(0, (settings.leaves or _LEAVES) - len(fits)), {}
    for number, (fit, merit) in enumerate(zip(fits, merits, strict=True)):
        if merit.served >= _SERVED and merit.facts.rank <= fit.training.largest_inner_rank:
            plan = fit.rtol, 1 + int(spare * fit.share), fit.seed
            found[number] = InnerFit(
                f"{fit.stem}-inner", fit.basis_file, fit.training, chart, *plan
            )
    return found


@torch.no_grad()
def _chart(training: Samples) -> Chart:
    """Fit the chart from the derivatives of a few solutions by each weight of the matrices."""
    pilots, device = training.select(slice(_PILOTS)), devices.resolve()
    system = pilots.system(device)
    solver, slopes = Solver(system), []
    solver.expected_solves = 1 + len(training.terms)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        u = solver.invert(system.matrix.project(system.f), 1e-4).flatten(1)
        u = ratio(u, norm(u)[:, None])
        for term in training.terms.matrices:
            image = system.backend.sparse_product([term], device)(u, ALL).reshape(system.f.shape)
            slope = solver.invert(system.matrix.project(image), 1e-2).flatten(1)
            slopes.append(slope - u * (u.conj() * slope).sum(1, keepdim=True))
    stack = torch.stack(slopes, 1)
    overlaps = (stack.conj() @ stack.mT).cpu()
    return Chart.fit(training.matrix_weights, pilots.matrix_weights, overlaps)


def _node_fits(
    folder: str,
    tree: Tree,
    chart: Chart,
    training: Samples,
    validation: Samples,
    settings: CoarseSettings,
) -> list[BasisFit]:
    """A `BasisFit` for each node of the tree.

    A node that no validation sample reaches is validated on its training samples.
    """
    reached = (tree.assign(chart.points(part.matrix_weights)) for part in (training, validation))
    fits = []
    for node, (rows, judges) in enumerate(zip(*map(tree.members, reached), strict=True)):
        own = training.select(rows)
        judged = validation.select(judges[:_JUDGES]) if len(judges) else own.select(slice(_JUDGES))
        shared = settings.rank * min(_MOST_SHARED, settings.leaves or _LEAVES) if node == 0 else 0
        fits.append(
            BasisFit(
                stem=files.join(folder, str(node)),
                training=own,
                validation=judged,
                share=len(rows) / len(training),
                rtol=settings.rtol,
                most=settings.rank,
                most_shared=max(settings.rank, min(shared, own.largest_inner_rank)),
                seed=settings.seed + node,
            )
        )
    return fits


def _fit_levels(
    tree: Tree, fits: Sequence[BasisFit], runner: Runner
) -> tuple[set[int], dict[int, Merit]]:
    """Fit bases level by level; return the splits that lower the cost, and each node's `Merit`.

    A node's children are fitted only if they could be cheaper than it.

    A `Family`'s root is fitted alone, since it often serves every system. Any other goes with its
    children, so as not to leave the other workers idle.
    """
    outcomes, depths = dict[int, Merit](), tree.depths()
    level = [0] if fits[0].training.largest_inner_rank else [0, *tree.children[0]]
    while level:
        label = f"Fitting bases to depth {depths[level[-1]]}"
        runner.train(label, [fits[node].staged() for node in level])
        outcomes |= {node: fits[node].outcome() for node in level}
        hopeful = [node for node in level if outcomes[node].floor < _GAIN * outcomes[node].cost]
        level = [
            child for node in hopeful for child in tree.children[node] if child not in outcomes
        ]
    losses = {node: merit.cost * fits[node].share for node, merit in outcomes.items()}
    return helpful_splits(tree, losses, sum, lambda split, own: split < _GAIN * own), outcomes

"""Train coarse spaces: grow the tree while that makes solves cheaper, then train the router."""

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from distmono import files
from distmono.core import devices
from distmono.core.arrays import as_numpy, norm, ratio
from distmono.core.errors import ConvergenceWarning
from distmono.core.settings import Strict
from distmono.linalg import ALL
from distmono.problems import sources
from distmono.problems.family import Family
from distmono.reduced import routing
from distmono.reduced.bases import ReducedBases
from distmono.reduced.basis import Basis
from distmono.reduced.chart import Chart
from distmono.reduced.node import BasisFit, Merit
from distmono.reduced.samples import Samples
from distmono.solvers.accelerator import Signature
from distmono.solvers.solver import Solver
from distmono.trees import Tree, grow
from distmono.trees.cache import LeafCache
from distmono.trees.pruning import helpful_splits
from distmono.work.runner import Runner

SEED_STREAM = 7  # apart from those that the hybrid solver draws from

_PILOTS = 24
_FEWEST = 48  # training samples at a leaf
_JUDGES = 96  # validation samples of a node, at most
_GAIN = 0.95  # A split stays if it leaves less than this share of the modelled cost.


class CoarseSettings(Strict):
    """Settings for training coarse spaces.

    `leaves` and `rank` are upper limits. Within them, training chooses what minimises the modelled
    cost of solving validation systems to `rtol`.
    """

    leaves: Annotated[int, Field(ge=1, le=4096)] = 16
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
    count = settings.samples or (16384 if isinstance(source, Family) else 1536)
    samples = Samples.of(source, max(16, count), (settings.seed, SEED_STREAM))
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(settings.seed))
    held = max(2, len(samples) // 8)
    unseen, validation, calibration, training = (
        samples.select(rows) for rows in order.split([held, held, held, len(order) - 3 * held])
    )
    (chart,) = runner.map("Charting the family", _chart, [training])
    points = chart.points(training.matrix_weights)
    tree = grow(chart.space, points, settings.leaves, 4, None, _FEWEST, settings.seed)
    folder = files.join(work, f"coarse-{_fingerprint(samples, settings)}")
    fits = _node_fits(folder, tree, chart, training, validation, settings)
    splits, outcomes = _fit_levels(tree, fits, runner)
    tree, nodes = tree.pruned(splits)
    kept = [nodes[leaf] for leaf in tree.leaves]
    bases = LeafCache(partial(_read, [fits[node].basis_file for node in kept]), Basis.decoded)
    signature = Signature.of(validation.select(slice(1)).system(devices.CPU))
    facts = [outcomes[node].facts for node in kept]
    evidence = {
        "rtol": settings.rtol,
        "one leaf": {"cost": outcomes[0].least},
        "tree": {"cost": sum(outcomes[node].cost * fits[node].share for node in kept)},
    }
    spaces = ReducedBases(signature, samples.reader, chart, tree, bases, facts, evidence=evidence)
    sets = routing.Sets(unseen, validation, calibration)
    spaces = routing.finish(spaces, sets, settings.rtol, settings.seed, runner, folder)
    contents = [bases.read(leaf) for leaf in range(len(kept))]
    return replace(spaces, bases=LeafCache(contents.__getitem__, Basis.decoded))


def _read(names: Sequence[str], leaf: int) -> bytes:
    return files.read_bytes(names[leaf])


def _fingerprint(samples: Samples, settings: CoarseSettings) -> str:
    """A hash of the systems and settings, so that only an identical run reuses saved files."""
    digest = hashlib.sha256(f"{samples.terms.digest} {settings!r}".encode())
    for part in (samples.weights, samples.loads):
        digest.update(as_numpy(part).tobytes())
    return digest.hexdigest()[:16]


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
    reached = [tree.assign(chart.points(part.matrix_weights)) for part in (training, validation)]
    fits = []
    for node in range(len(tree.children)):
        under = torch.tensor([tree.leaves.index(leaf) for leaf in tree.leaves_under(node)])
        rows, judges = (torch.isin(leaves, under).nonzero()[:, 0] for leaves in reached)
        own = training.select(rows)
        judged = validation.select(judges[:_JUDGES]) if len(judges) else own.select(slice(_JUDGES))
        plan = len(rows) / len(training), settings.rtol, settings.rank, settings.seed + node
        fits.append(BasisFit(files.join(folder, str(node)), own, judged, *plan))
    return fits


def _fit_levels(
    tree: Tree, fits: Sequence[BasisFit], runner: Runner
) -> tuple[set[int], dict[int, Merit]]:
    """Fit bases level by level; return the splits that lower the cost, and each node's `Merit`.

    A node's children are fitted only if they could be cheaper than it.

    The root is fitted with its children, since alone it would leave every other worker idle.
    """
    level, outcomes, depths = [0, *tree.children[0]], dict[int, Merit](), tree.depths()
    while level:
        label = f"Fitting bases to depth {depths[level[-1]]}"
        runner.train(label, [fits[node].staged() for node in level])
        outcomes |= {node: fits[node].outcome() for node in level}
        hopeful = [node for node in level if outcomes[node].floor < _GAIN * outcomes[node].cost]
        level = [child for node in hopeful if node for child in tree.children[node]]
    losses = {node: merit.cost * fits[node].share for node, merit in outcomes.items()}
    return helpful_splits(tree, losses, sum, lambda split, own: split < _GAIN * own), outcomes

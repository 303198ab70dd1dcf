"""Train reduced bases: grow the tree while that makes solves cheaper, then train the router."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from distmono import files
from distmono.core import devices
from distmono.core.arrays import norm, ratio
from distmono.core.errors import ConvergenceWarning, InputError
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
from distmono.solvers.stepping.schedule import MOST_STEPS
from distmono.trees import Tree, grow
from distmono.trees.cache import LeafCache
from distmono.trees.pruning import helpful_splits
from distmono.work.fingerprints import work_name
from distmono.work.runner import Runner, StagedFit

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
    """Settings for training reduced bases.

    `leaves` and `rank` are upper limits. Within them, training chooses what minimises the modelled
    cost of solving validation systems to `rtol`.

    `dt` and `duration` add a model in time, for such steps up to that time. It serves runs that
    start from zero or from a steady state and, with `uniform_start`, from any one value too.
    """

    leaves: Annotated[int, Field(ge=1, le=4096)] | None = None
    rank: Annotated[int, Field(ge=1, le=2048)] = 160
    samples: Annotated[PositiveInt, Field(le=2**22)] | None = None
    rtol: Annotated[float, Field(gt=0, lt=1)] = 1e-8
    seed: NonNegativeInt = 0
    dt: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    duration: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    uniform_start: bool = False

    @model_validator(mode="after")
    def _check_time(self) -> Self:
        if self.dt is None or self.duration is None:
            if self.dt or self.duration or self.uniform_start:
                raise InputError("a model in time needs both dt and duration")
        elif not 1 <= self.duration / self.dt <= MOST_STEPS:
            raise InputError(f"duration must be 1 to {MOST_STEPS:,} times dt")
        return self


def train_coarse(
    source: sources.Source, settings: CoarseSettings, runner: Runner, work: str
) -> ReducedBases:
    """Train reduced bases on a problem's random systems or on a user's own batch.

    The bases see five eighths of the samples. The rest train the router, validate, and calibrate
    the bounds on predictions. Each node's files are kept in the folder `work`.
    """
    runner.expect(settings.leaves or _BASES)
    count = settings.samples or (65536 if isinstance(source, Family) else 1536)
    samples = Samples.of(source, max(16, count), (settings.seed, SEED_STREAM))
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(settings.seed))
    held = max(2, len(samples) // 8)
    unseen, validation, calibration, training = (
        samples.select(rows) for rows in order.split([held, held, held, len(order) - 3 * held])
    )
    digest = source.digest if isinstance(source, Family) else None
    identity = samples.terms.digest, samples.weights, samples.loads, digest, settings
    folder = files.join(work, work_name("coarse", *identity))
    plan = _BasisPlan(folder, training, validation, settings)
    runner.train("Fitting bases", plan.first_fits())
    chart, fits, outcomes = plan.chart, plan.fits, plan.outcomes
    tree, nodes = plan.tree.pruned(plan.helpful_splits())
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
    bases = ReducedBases(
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
    bases = routing.finish(bases, sets, settings.rtol, settings.seed, runner, folder)
    # The work folder may go, so the files are read now.
    basis_bytes = {number: _read(basis_files, number) for number in basis_files}
    inner_bytes = {number: _read(inner_files, number) for number in inner_files}
    return replace(
        bases,
        bases=LeafCache(basis_bytes.__getitem__, Basis.decoded),
        inner=LeafCache(inner_bytes.__getitem__, InnerTree.decoded),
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
            found[number] = InnerFit(
                stem=f"{fit.stem}-inner",
                basis_file=fit.basis_file,
                training=fit.training,
                chart=chart,
                rtol=fit.rtol,
                leaves=1 + int(spare * fit.share),
                seed=fit.seed,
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


def _write_chart(training: Samples, path: str, device: torch.device) -> None:
    with devices.using(device):
        files.write_tensors(path, _chart(training).tensors())


class _BasisPlan:
    """The fits of the chart and of the nodes' bases, each released when what it needs is there.

    The root's basis needs no tree, so the chart is made beside it. A node's children are fitted
    only if they could be cheaper than it. A `Family`'s root often serves every system, but any
    other's children begin with the tree, so as not to leave workers idle.
    """

    chart: Chart
    tree: Tree

    def __init__(
        self, folder: str, training: Samples, validation: Samples, settings: CoarseSettings
    ) -> None:
        self._folder, self._settings = folder, settings
        self._training, self._validation = training, validation
        self._chart_file = files.join(folder, "chart.safetensors")
        self._has_tree = False
        self.fits = [self._fit(0, torch.arange(len(training)), torch.arange(len(validation)))]
        self.outcomes: dict[int, Merit] = {}

    def first_fits(self) -> list[StagedFit]:
        charting = partial(_write_chart, self._training, self._chart_file)
        # Its cost puts it first, so that the driver grows the tree while the root is fitted.
        return [StagedFit(self._chart_file, charting, 2.0, then=self._charted), self._staged(0)]

    def helpful_splits(self) -> set[int]:
        """The splits that lower the modelled cost."""
        losses = {node: merit.cost * self.fits[node].share for node, merit in self.outcomes.items()}
        return helpful_splits(self.tree, losses, sum, lambda split, own: split < _GAIN * own)

    def _charted(self) -> list[StagedFit]:
        chart = self.chart = Chart.restore(files.read_tensors(self._chart_file))
        leaves, seed = self._settings.leaves or _BASES, self._settings.seed
        voters = chart.points(self._training.matrix_weights[:_VOTERS])
        tree = self.tree = grow(chart.space, voters, leaves, 4, None, _FEWEST, seed)
        rows, judges = (
            tree.members(tree.assign(chart.points(part.matrix_weights)))
            for part in (self._training, self._validation)
        )
        self.fits += [self._fit(node, rows[node], judges[node]) for node in range(1, len(rows))]
        self._has_tree = True
        if not self._training.largest_inner_rank:
            return [self._staged(child) for child in tree.children[0]]
        return self._hopeful_children(0)

    def _ended(self, node: int) -> list[StagedFit]:
        self.outcomes[node] = self.fits[node].outcome()
        if node == 0 and not self._training.largest_inner_rank:
            return []
        return self._hopeful_children(node)

    def _hopeful_children(self, node: int) -> list[StagedFit]:
        merit = self.outcomes.get(node)
        if not self._has_tree or merit is None or merit.floor >= _GAIN * merit.cost:
            return []
        after = self._chart_file, self.fits[node].staged().output
        return [replace(self._staged(child), after=after) for child in self.tree.children[node]]

    def _staged(self, node: int) -> StagedFit:
        return replace(self.fits[node].staged(), then=partial(self._ended, node))

    def _fit(self, node: int, rows: torch.Tensor, judges: torch.Tensor) -> BasisFit:
        """A node that no validation sample reaches is validated on its training samples."""
        settings, own = self._settings, self._training.select(rows)
        judged = self._validation.select(judges[:_JUDGES]) if len(judges) else own
        shared = settings.rank * min(_MOST_SHARED, settings.leaves or _LEAVES) if node == 0 else 0
        return BasisFit(
            stem=files.join(self._folder, str(node)),
            training=own,
            validation=judged.select(slice(_JUDGES)),
            share=len(rows) / len(self._training),
            rtol=settings.rtol,
            most=settings.rank,
            most_shared=max(settings.rank, min(shared, own.largest_inner_rank)),
            seed=settings.seed + node,
        )

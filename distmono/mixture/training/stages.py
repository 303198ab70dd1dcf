"""The stages that train a mixture, with a work folder from which a stopped run resumes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from distmono import files
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.core.threads import threads
from distmono.mixture import Experts, MoNO, Symmetries
from distmono.mixture.evidence import beats
from distmono.mixture.training import invariance
from distmono.mixture.training.budget import Budget
from distmono.mixture.training.horizon import as_stepper
from distmono.mixture.training.node import NodeFit
from distmono.mixture.training.pairs import Data, open_pairs, workers_can_read
from distmono.mixture.training.plan import Preparation
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.survey import Survey, survey
from distmono.mixture.training.trials import choose_expert
from distmono.mixture.training.yardsticks import fit_all, fitted_for_pruning
from distmono.networks import Blueprint
from distmono.trees import Envelopes, Probe, Tree, bounds
from distmono.trees.pruning import helpful_splits
from distmono.work.fingerprints import work_name
from distmono.work.local_runner import LocalRunner
from distmono.work.runner import Runner

_FIRST_SHARE = 0.75  # of a budget, if a second fit without guessed symmetries may follow


def train(
    data: Data,
    settings: MixtureSettings,
    runner: Runner,
    work: str,
    grids: tuple[Grid, Grid] | None = None,
    declared: Sequence[str] = (),
) -> MoNO:
    """Train a mixture, whose experts stay under the folder `work` until it is saved.

    Every worker must be able to reach `work`. The same call, repeated after a failure, skips
    what was finished and gives the same mixture. `grids` are the input's and the output's, if
    the caller knows them, and `declared` the problem's symmetries.
    """
    readers = runner if workers_can_read(data) else None
    candidates = prepare(data, settings, work, grids, readers, declared, helpers=lambda: runner)
    return candidates.finished(runner)


@dataclass(frozen=True)
class Candidates:
    """The full tree with a fit for every node, inner ones too, since any may end as a leaf.

    If its symmetries were only guessed, `without_them` prepares the same data with none.
    `completed` adds what a time stepper needs to the pruned mixture.
    """

    folder: str
    survey: Survey
    tree: Tree
    probe: Probe
    fits: Sequence[NodeFit]
    completed: Callable[[MoNO], MoNO]
    without_them: Callable[[], "Candidates"] | None = None

    def finished(self, runner: Runner) -> MoNO:
        """Train the experts and return the pruned mixture.

        If guessed symmetries leave a pattern in the errors, a second mixture is fitted without
        them, and is returned unless the first beats it.
        """
        mono = replace(self, fits=fitted_for_pruning(self.tree, self.fits, runner)).pruned()
        if not (self.without_them and invariance.leaves_a_pattern(self.survey, mono)):
            return self.completed(mono)
        plain = self.without_them().finished(runner)
        ours, theirs = (invariance.validation_errors(self.survey, one) for one in (mono, plain))
        if beats(ours, theirs):
            return self.completed(mono)
        note = "Symmetries were guessed, but a fit with them did no better, so none is used."
        return replace(plain, assumed=[*plain.assumed, note])

    def train(self, runner: Runner) -> None:
        """Fit every node's expert in full, so that the tree can be pruned to any height."""
        fit_all("Fitting experts", self.fits, runner)

    def pruned(self, height: int | None = None) -> MoNO:
        """The mixture of the splits that help, using no node deeper than `height`."""
        depths = enumerate(self.tree.depths())
        allowed = {node for node, depth in depths if height is None or depth < height}
        tree, nodes = self.tree.pruned(allowed)
        evidence = files.each(NodeFit.evidence, [self.fits[node] for node in nodes])
        # A node lists its validation samples leaf by leaf, so its children's join to the same list.
        errors = {node: record.errors for node, record in enumerate(evidence)}
        tree, kept = tree.pruned(helpful_splits(tree, errors, torch.cat, beats))
        return self.mixture(tree, [nodes[kept[leaf]] for leaf in tree.leaves])

    def mixture(self, tree: Tree, nodes: Sequence[int]) -> MoNO:
        """The mixture whose leaves have the experts of these `nodes` of the full tree."""
        fits = [self.fits[node] for node in nodes]
        evidence = files.each(NodeFit.evidence, fits)
        calibrated = bounds.calibrate(
            [e.validation for e in evidence], [e.calibration for e in evidence]
        )
        weights, leaves = None, [record.leaf for record in evidence]
        if calibrated:
            weights, levels = calibrated
            leaves = [replace(leaf, level=at) for leaf, at in zip(leaves, levels, strict=True)]
        assumed = list(self.survey.assumed)
        if len(nodes) == 1 and len(self.fits) > 1:
            assumed.append("The tree keeps one leaf: no split beat one expert on held-out samples.")
        return MoNO(
            source=self.survey.source,
            target=self.survey.target,
            symmetries=fits[0].symmetries,
            tree=tree,
            experts=Experts(fits[0].blueprint, partial(_read, [fit.expert_file for fit in fits])),
            leaves=leaves,
            probe=self.probe,
            envelopes=Envelopes(torch.stack([record.envelope for record in evidence])),
            bound=weights,
            assumed=assumed,
            ranges=self.survey.ranges,
        )


def _read(paths: Sequence[str], leaf: int) -> bytes:
    return files.read_bytes(paths[leaf])


def prepare(
    data: Data,
    settings: MixtureSettings,
    work: str,
    grids: tuple[Grid, Grid] | None = None,
    readers: Runner | None = None,
    declared: Sequence[str] = (),
    budget: Budget | None = None,
    helpers: Callable[[], Runner] = LocalRunner,
) -> Candidates:
    """Survey the data, grow the tree, write the shards and plan every node's fit.

    Bad input is thus refused before any expert is begun. The two passes over the data run in this
    process, or else as tasks of `readers`. `budget` is what is left of the settings' `seconds`.
    `helpers` gives the runner once the data has passed its checks. Its workers then start while
    this process tests symmetries and writes the shards, and they take the longer trials.
    """
    if budget is None and settings.seconds:
        budget = Budget.of(settings.seconds)
    with open_pairs(data, settings.x, settings.y, stepping=settings.stepping) as pairs:
        found, count = survey(pairs, settings, grids, readers), len(pairs)
    first = _first_blueprint(found, settings)
    runner, fewest = helpers(), settings.recipe(first.kind, first.source).min_samples
    leaves = max(1, min(settings.leaves, count // fewest))
    runner.expect(leaves + math.ceil((leaves - 1) / (settings.valency - 1)))
    symmetries, guessed, notes = _chosen_symmetries(found, settings, declared)
    folder = _folder(work, found, settings, first, symmetries)
    with open_pairs(data, pairs.x, pairs.y, stepping=settings.stepping) as pairs:
        plan = Preparation.of(folder, pairs, found, settings, first.kind, symmetries, readers)
    if settings.expert == "auto":
        tree, fits, reasons = _chosen_by_trials(plan, first.kind, budget, runner)
        notes += reasons
    else:
        tree, fits = plan.fits(first.kind, first.options)
    if budget:
        tree, fits = budget.part(_FIRST_SHARE if guessed else 1).spent_on(tree, fits)
    without_them = None
    if guessed:
        none = settings.model_copy(update={"symmetries": []})
        without_them = partial(prepare, data, none, work, grids, readers, (), budget, helpers)
    found = replace(found, assumed=[*found.assumed, *notes])
    completed = partial(as_stepper, data=data, settings=settings, grouping=found.grouping)
    return Candidates(folder, found, tree, plan.probe, fits, completed, without_them)


def _first_blueprint(found: Survey, settings: MixtureSettings) -> Blueprint:
    """The expert for which the tree is grown. Building it once refuses bad options."""
    if settings.expert == "auto" and settings.options:
        raise InputError("options belong to one kind of expert; name it with --expert")
    kind = "coefficient" if settings.expert == "auto" else settings.expert
    blueprint = Blueprint(kind, found.source.space, found.target.space, settings.options)
    blueprint.build()
    return blueprint


@threads(1)  # Threads would wait for each other on the cores where workers are starting.
def _chosen_symmetries(
    found: Survey, settings: MixtureSettings, declared: Sequence[str]
) -> tuple[Symmetries, bool, list[str]]:
    """The symmetries to use, whether they are only a guess, and notes for the user."""
    if settings.symmetries is not None:
        symmetries, notes = invariance.verified(found, settings.symmetries, demanded=True)
        return symmetries, False, notes
    if settings.expert == "auto" and not declared and (guess := invariance.guessed(found)):
        note = f"Held-out samples show symmetries, which are used: {', '.join(guess.names())}."
        return guess, True, [note]
    symmetries, notes = invariance.verified(found, declared, demanded=False)
    return symmetries, False, notes


def _folder(
    work: str, found: Survey, settings: MixtureSettings, first: Blueprint, symmetries: Symmetries
) -> str:
    """The folder of this training, named by a hash of all that its files depend on."""
    name = work_name(
        "mixture",
        settings.model_dump(),
        vars(settings.recipe(first.kind, first.source)),
        first.describe(),
        found.fingerprint,
        symmetries.describe(),
        [part.describe() for part in (*found.source.parts, found.target)],
    )
    return files.join(files.absolute(work), name)


def _chosen_by_trials(
    plan: Preparation, grown_for: str, budget: Budget | None, runner: Runner
) -> tuple[Tree, list[NodeFit], list[str]]:
    """The tree and the fits of the expert that wins the trials, and notes for the user."""
    path, settings = files.join(plan.folder, "choice.json"), plan.settings
    if not files.exists(path):
        tree = plan.fits(grown_for, {})[0]
        winner, reason = choose_expert(
            plan.survey, tree, lambda one: plan.fits(one.kind, one.options)[1], runner, budget
        )
        files.write_json(path, [winner.kind, winner.options, reason])
    kind, options, reason = files.read_json(path)
    notes, fewest = [reason], 1
    if kind != grown_for:  # It may need fuller leaves than the tree has.
        fewest = settings.recipe(kind, plan.survey.source.space).min_samples
    tree, fits = plan.fits(kind, options, fewest)
    if len(fits) == 1 and settings.leaves > 1:
        notes.append("The tree keeps one leaf: there are too few samples for two such experts.")
    return tree, fits, notes

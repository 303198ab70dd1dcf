"""The stages that train a mixture, with a work folder from which a stopped run resumes."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distmono import files
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.mixture import Experts, MoNO
from distmono.mixture.evidence import beats, helpful_splits
from distmono.mixture.training import invariance
from distmono.mixture.training.node import NodeFit, stage_fits
from distmono.mixture.training.pairs import Data, open_pairs, workers_can_read
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.shards import Shard, Sharding
from distmono.mixture.training.survey import Survey, survey
from distmono.mixture.training.trials import ENTRANTS, choose_expert
from distmono.networks import Blueprint, Space
from distmono.trees import Envelopes, Probe, Tree, bounds, grow
from distmono.trees.centres import CentreNetworks
from distmono.work.runner import Runner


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
    return prepare(data, settings, work, grids, readers, declared).finished(runner)


@dataclass(frozen=True)
class Candidates:
    """The full tree with a fit for every node, inner ones too, since any may end as a leaf.

    If its symmetries were only guessed, `without_them` prepares the same data with none.
    """

    folder: str
    survey: Survey
    tree: Tree
    probe: Probe
    fits: Sequence[NodeFit]
    without_them: Callable[[], "Candidates"] | None = None

    def finished(self, runner: Runner) -> MoNO:
        """Train the experts and return the pruned mixture.

        If guessed symmetries leave a pattern in the errors, a second mixture is fitted without
        them, and is returned unless the first beats it.
        """
        self.train(runner)
        mono = self.pruned()
        if not (self.without_them and invariance.leaves_a_pattern(self.survey, mono)):
            return mono
        plain = self.without_them().finished(runner)
        ours, theirs = (invariance.validation_errors(self.survey, one) for one in (mono, plain))
        if beats(ours, theirs):
            return mono
        note = "Symmetries were guessed, but a fit with them did no better, so none is used."
        return replace(plain, assumed=[*plain.assumed, note])

    def train(self, runner: Runner) -> None:
        """Fit every node's expert. No fit needs another's result, so one stage runs them all."""
        runner.train("Fitting experts", stage_fits(self.fits))

    def pruned(self, height: int | None = None) -> MoNO:
        """The mixture of the splits that help, using no node deeper than `height`."""
        depths = enumerate(self.tree.depths())
        tree, nodes = self.tree.pruned(
            {n for n, depth in depths if height is None or depth < height}
        )
        evidence = files.each(NodeFit.evidence, [self.fits[node] for node in nodes])
        tree, kept = tree.pruned(helpful_splits(tree, [record.errors for record in evidence]))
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
        alone = len(nodes) == 1 < len(self.fits)
        note = ["The tree keeps one leaf: no split beat one expert on held-out samples."] * alone
        return MoNO(
            self.survey.source,
            self.survey.target,
            fits[0].symmetries,
            tree,
            Experts(fits[0].blueprint, partial(_read, [fit.expert_file for fit in fits])),
            leaves,
            self.probe,
            Envelopes(torch.stack([record.envelope for record in evidence])),
            weights,
            [*self.survey.assumed, *note],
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
) -> Candidates:
    """Survey the data, grow the tree, write the shards and plan every node's fit.

    Bad input is thus refused before any expert is begun. The two passes over the data run in this
    process, or else as tasks of `readers`.
    """
    with open_pairs(data, settings.x, settings.y) as pairs:
        found = survey(pairs, settings, grids, readers)
    automatic = settings.expert == "auto"
    if automatic and settings.options:
        raise InputError("options belong to one kind of expert; name it with --expert")
    kind, source, target = (
        "coefficient" if automatic else settings.expert,
        found.source,
        found.target,
    )
    blueprint = Blueprint(kind, source.space, target.space, settings.options)
    blueprint.build()
    recipe, demanded = settings.recipe(kind, source.space), settings.symmetries is not None
    names = settings.symmetries or [] if demanded else declared
    (symmetries, notes), without_them = invariance.verified(found, names, demanded), None
    if automatic and not (demanded or declared) and (guess := invariance.guessed(found)):
        symmetries, none = guess, settings.model_copy(update={"symmetries": []})
        without_them = partial(prepare, data, none, work, grids, readers)
        notes.append(
            f"Held-out samples show symmetries, which are used: {', '.join(guess.names())}."
        )

    identity: list[Any] = [
        settings.model_dump(),
        vars(recipe),
        blueprint.describe(),
        found.fingerprint,
    ]
    identity += [symmetries.describe(), [part.describe() for part in (*source.parts, target)]]
    name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
    folder = files.join(files.absolute(work), f"mixture-{name}")
    plan_file, choice_file = (files.join(folder, n) for n in ("plan.safetensors", "choice.json"))
    if not files.exists(plan_file):
        sample = symmetries.align(found.x)[0]
        smallest = -(-recipe.min_samples * len(sample) // len(pairs))
        tree, probe = (
            _grow(source.space, sample, settings, smallest),
            Probe.of(source.space, sample),
        )
        sharding = Sharding(folder, source, target, symmetries, tree, probe, settings)
        with open_pairs(data, pairs.x, pairs.y) as pairs:
            counts = sharding.write(pairs, readers)
        files.write_tensors(plan_file, tree.tensors() | vars(probe) | {"counts": counts})
    plan = files.read_tensors(plan_file)
    full, counts = Tree.restore(source.space, plan), plan["counts"]
    # A leaf is fitted to all its samples, and an inner node to as many as memory then allows.
    most = max(int(counts.sum((1, 2)).max()), int(settings.memory_mb * 2**20 // pairs.sample_bytes))

    def planned(
        kind: str, options: Mapping[str, Any], fewest: int = 1
    ) -> tuple[Tree, list[NodeFit]]:
        tree, leaves = _with_leaves_of(fewest, full, counts[..., 0].sum(1))
        recipe, fits = settings.recipe(kind, source.space), []
        blueprint = Blueprint(kind, source.space, target.space, options)
        own = replace(symmetries, augments=recipe.augment and symmetries.order > 1)
        for node, under in enumerate(leaves):
            shard = Shard.of(folder, counts, under, most)
            schedule = recipe.schedule(min(shard.count, most), settings.seed)
            fits.append(
                NodeFit(folder, node, shard, blueprint, schedule, recipe.slopes, target, own)
            )
        return tree, fits

    tree, fits = planned(kind, settings.options)
    if automatic:
        if not files.exists(choice_file):
            choice = choose_expert(found, tree, lambda one: planned(one.kind, one.options)[1])
            files.write_json(choice_file, list(choice))
        place, reason = files.read_json(choice_file)
        winner, notes = ENTRANTS[place], [*notes, reason]
        # The tree was grown for coefficient networks, and another kind may need fuller leaves.
        fewest = (
            1 if winner.kind == kind else settings.recipe(winner.kind, source.space).min_samples
        )
        tree, fits = planned(winner.kind, winner.options, fewest)
        if len(fits) == 1 < settings.leaves:
            notes.append("The tree keeps one leaf: there are too few samples for two such experts.")
    probe = Probe(plan["mean"], plan["root"], plan["basis"])
    found = replace(found, assumed=[*found.assumed, *notes])
    return Candidates(folder, found, tree, probe, fits, without_them)


def _grow(space: Space, sample: Tensor, settings: MixtureSettings, smallest: int) -> Tree:
    limits = settings.leaves, settings.valency, settings.height
    tree = grow(space, sample, *limits, smallest, settings.seed)
    if settings.centres == "values":
        return tree
    networks = CentreNetworks.imitate(space, tree.tensors()["centres"], settings.seed)
    return Tree(space, tree.children, networks)


def _with_leaves_of(fewest: int, tree: Tree, sizes: Tensor) -> tuple[Tree, list[list[int]]]:
    """Undo each split with a child of under `fewest` samples; list the old leaves under each node.

    k-means leaves no cluster empty, but an MLP only approximates its centre.
    """
    number = {node: leaf for leaf, node in enumerate(tree.leaves)}
    under = [[number[n] for n in tree.leaves_under(node)] for node in range(len(tree.children))]
    filled = [bool(sizes[leaves].sum() >= fewest) for leaves in under]
    splits = {node for node, own in enumerate(tree.children) if all(filled[n] for n in own)}
    tree, nodes = tree.pruned(splits)
    return tree, [under[node] for node in nodes]

"""From data to a mixture, through a work folder that lets a stopped run carry on."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from distmono import files
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.core.runner import Runner, StagedFit
from distmono.mixture import Envelopes, Experts, MoNO, Probe, Tree, grow
from distmono.mixture.centres import CentreNetworks
from distmono.mixture.evidence import helpful_splits
from distmono.mixture.recipes import choose_expert
from distmono.mixture.training.node import NodeFit, chosen_recipe
from distmono.mixture.training.pairs import Data, open_pairs, workers_can_read
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.shards import Shard, Sharding
from distmono.mixture.training.survey import Survey, survey
from distmono.networks import Blueprint


def train(
    data: Data,
    settings: MixtureSettings,
    runner: Runner,
    work: str,
    grids: tuple[Grid, Grid] | None = None,
) -> MoNO:
    """Train a mixture, whose experts stay under the folder `work` until it is saved.

    Every worker must be able to reach `work`. The same call, repeated after a failure, skips
    what was finished and gives the same mixture. `grids` are the input's and the output's, if
    the caller knows them.
    """
    candidates = prepare(data, settings, work, grids, runner if workers_can_read(data) else None)
    candidates.train(runner)
    return candidates.pruned()


@dataclass(frozen=True)
class Candidates:
    """The full tree with a fit for every node, inner ones too, since any may end as a leaf."""

    folder: str
    survey: Survey
    tree: Tree
    probe: Probe
    fits: Sequence[NodeFit]

    def train(self, runner: Runner) -> None:
        """No fit needs another's result, so one stage runs them all."""
        fits = [StagedFit(fit.evidence_file, fit, fit.schedule.steps) for fit in self.fits]
        runner.train("Fitting experts", fits)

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
        return MoNO(
            self.survey.source,
            self.survey.target,
            tree,
            Experts(fits[0].blueprint, partial(_read, [fit.expert_file for fit in fits])),
            [record.leaf for record in evidence],
            self.probe,
            Envelopes(torch.stack([record.envelope for record in evidence])),
            self.survey.assumed,
        )


def _read(paths: Sequence[str], leaf: int) -> bytes:
    return files.read_bytes(paths[leaf])


def prepare(
    data: Data,
    settings: MixtureSettings,
    work: str,
    grids: tuple[Grid, Grid] | None = None,
    readers: Runner | None = None,
) -> Candidates:
    """Everything before fitting, so that bad input is refused before any expert is begun.

    The two passes over the data run in this process, or else as tasks of `readers`.
    """
    with open_pairs(data, settings.x, settings.y) as pairs:
        found = survey(pairs, settings, grids, readers)
    source, target, kind = found.source, found.target, settings.expert
    if kind == "auto":
        if settings.options:
            raise InputError("options belong to one kind of expert; name it with --expert")
        kind, reason = choose_expert(source.space, target.space, found.sample)
        found = replace(found, assumed=[*found.assumed, reason])
    blueprint = Blueprint(kind, source.space, target.space, settings.options)
    blueprint.build()
    recipe = chosen_recipe(kind, settings)

    identity = [settings.model_dump(), vars(recipe), blueprint.describe(), found.fingerprint]
    name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
    folder = files.join(files.absolute(work), f"mixture-{name}")
    plan_file = files.join(folder, "plan.safetensors")
    if not files.exists(plan_file):
        smallest = -(-recipe.min_samples * len(found.sample) // len(pairs))
        tree, probe = _grow(found, settings, smallest), Probe.of(source.space, found.sample)
        with open_pairs(data, pairs.x, pairs.y) as pairs:
            counts = Sharding(folder, source, target, tree, probe, settings).write(pairs, readers)
        files.write_tensors(plan_file, tree.tensors() | vars(probe) | {"counts": counts})

    plan = files.read_tensors(plan_file)
    tree, counts = Tree.restore(source.space, plan), plan["counts"]
    tree, leaves = _without_empty_leaves(tree, counts.sum(1))
    # A leaf is fitted to all its samples, and an inner node to as many as memory then allows.
    most = max(int(counts.sum(1).max()), int(settings.memory_mb * 2**20 // pairs.sample_bytes))
    fits = []
    for node, under in enumerate(leaves):
        shard = Shard.of(folder, counts, under, most)
        schedule = recipe.schedule(min(shard.count, most), settings.seed)
        fits.append(NodeFit(folder, node, shard, blueprint, schedule, target.mask))
    probe = Probe(plan["mean"], plan["root"], plan["basis"])
    return Candidates(folder, found, tree, probe, fits)


def _grow(found: Survey, settings: MixtureSettings, smallest: int) -> Tree:
    space, limits = found.source.space, (settings.leaves, settings.valency, settings.height)
    tree = grow(space, found.sample, *limits, smallest, settings.seed)
    if settings.centres == "values":
        return tree
    networks = CentreNetworks.imitate(space, tree.tensors()["centres"], settings.seed)
    return Tree(space, tree.children, networks)


def _without_empty_leaves(tree: Tree, sizes: Tensor) -> tuple[Tree, list[list[int]]]:
    """Undo each split with a child that no sample reached; list the old leaves under each node.

    k-means leaves no cluster empty, but an MLP only approximates its centre.
    """
    number = {node: leaf for leaf, node in enumerate(tree.leaves)}
    under = [[number[n] for n in tree.leaves_under(node)] for node in range(len(tree.children))]
    filled = [bool(sizes[leaves].any()) for leaves in under]
    splits = {node for node, own in enumerate(tree.children) if all(filled[n] for n in own)}
    tree, nodes = tree.pruned(splits)
    return tree, [under[node] for node in nodes]

"""The full tree and its shards, from which the fits of any kind of expert are planned."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from distmono import files
from distmono.core.threads import threads
from distmono.mixture import Symmetries
from distmono.mixture.training.node import NodeFit
from distmono.mixture.training.pairs import Pairs
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.shards import Shard, Sharding
from distmono.mixture.training.survey import Survey
from distmono.networks import Blueprint, Space
from distmono.trees import Probe, Tree, grow
from distmono.trees.centres import CentreNetworks
from distmono.work.runner import Runner


@dataclass(frozen=True, eq=False)
class Preparation:
    """A tree whose leaves' shards lie in `folder`.

    `counts` is what `Sharding.write` returned, and `most` the most samples that one fit loads.
    """

    folder: str
    survey: Survey
    settings: MixtureSettings
    symmetries: Symmetries
    tree: Tree
    probe: Probe
    counts: Tensor
    most: int

    @classmethod
    def of(
        cls,
        folder: str,
        pairs: Pairs,
        found: Survey,
        settings: MixtureSettings,
        kind: str,
        symmetries: Symmetries,
        readers: Runner | None,
    ) -> "Preparation":
        """Grow a tree for experts of this `kind` and write its shards, unless `folder` has them."""
        space, path = found.source.space, files.join(folder, "plan.safetensors")
        if not files.exists(path):
            sample = symmetries.align(found.x)[0]
            fewest = settings.recipe(kind, space).min_samples
            tree = _grow(space, sample, settings, math.ceil(fewest * len(sample) / len(pairs)))
            probe = Probe.of(space, sample)
            sharding = Sharding(
                folder,
                found.source,
                found.target,
                symmetries,
                tree,
                probe,
                settings,
                found.grouping,
            )
            counts = sharding.write(pairs, readers)
            files.write_tensors(path, tree.tensors() | vars(probe) | {"counts": counts})
        stored = files.read_tensors(path)
        tree, counts = Tree.restore(space, stored), stored["counts"]
        probe = Probe(stored["mean"], stored["root"], stored["basis"])
        # A leaf is fitted to all its samples, and an inner node to as many as memory then allows.
        room = int(settings.memory_mb * 2**20 // pairs.sample_bytes)
        most = max(int(counts.sum((1, 2)).max()), room)
        return cls(folder, found, settings, symmetries, tree, probe, counts, most)

    def fits(
        self, kind: str, options: Mapping[str, Any], fewest: int = 1
    ) -> tuple[Tree, list[NodeFit]]:
        """The tree whose leaves have `fewest` samples or more, and a fit for each of its nodes."""
        space, target = self.survey.source.space, self.survey.target
        tree, leaves = _with_leaves_of(fewest, self.tree, self.counts[..., 0].sum(1))
        recipe, fits = self.settings.recipe(kind, space), []
        blueprint = Blueprint(kind, space, target.space, options)
        own = replace(self.symmetries, augments=recipe.augment and self.symmetries.order > 1)
        for node, under in enumerate(leaves):
            shard = Shard.of(self.folder, self.counts, under, self.most)
            schedule = recipe.schedule(min(shard.count, self.most), self.settings.seed)
            fits.append(
                NodeFit(
                    self.folder,
                    node,
                    shard,
                    blueprint,
                    schedule,
                    recipe.slopes,
                    target,
                    own,
                    rolls_out=self.settings.stepping is not None,
                )
            )
        return tree, fits


@threads(1)  # Threads would wait for each other on the cores where workers are starting.
def _grow(space: Space, sample: Tensor, settings: MixtureSettings, smallest: int) -> Tree:
    tree = grow(
        space, sample, settings.leaves, settings.valency, settings.height, smallest, settings.seed
    )
    if settings.centres == "values":
        return tree
    networks = CentreNetworks.imitate(space, tree.tensors()["centres"], settings.seed)
    return Tree(space, tree.children, networks)


def _with_leaves_of(fewest: int, tree: Tree, sizes: Tensor) -> tuple[Tree, list[list[int]]]:
    """Undo each split with a child of under `fewest` samples; list the old leaves under each node.

    Even one sample is not certain: k-means leaves no cluster empty, but a centre that is stored as
    an MLP is only near its cluster's mean.
    """
    number = {node: leaf for leaf, node in enumerate(tree.leaves)}
    under = [[number[n] for n in tree.leaves_under(node)] for node in range(len(tree.children))]
    filled = [bool(sizes[leaves].sum() >= fewest) for leaves in under]
    splits = {node for node, own in enumerate(tree.children) if all(filled[n] for n in own)}
    tree, nodes = tree.pruned(splits)
    return tree, [under[node] for node in nodes]

"""Bounded work for the nodes high in a large tree, whose experts are mostly only yardsticks.

Such a node has the most samples, and its fit would be the longest of all. So it first gets no more
steps than the nodes lower down. It is fitted in full only if that could make it beat its subtree.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from distmono import files
from distmono.mixture.evidence import beats
from distmono.mixture.training.node import NodeFit, stage_fits
from distmono.trees import Tree
from distmono.trees.pruning import helpful_splits
from distmono.work import progress
from distmono.work.runner import Runner

_MOST_LEAVES = 16  # under a node that is fitted in full from the start


def fitted_for_pruning(tree: Tree, full: Sequence[NodeFit], runner: Runner) -> list[NodeFit]:
    """Fit every node, and return the fits that were run. No short one will end as a leaf.

    No fit needs another's result, so the first stage runs them all.
    """
    low = [node for node in range(len(full)) if len(tree.leaves_under(node)) <= _MOST_LEAVES]
    most = max(full[node].schedule.steps for node in low)
    fits = [_shortened(fit, most) if fit.schedule.steps > most else fit for fit in full]
    fit_all("Fitting experts", fits, runner)
    while doubtful := _doubtful(tree, fits, full):
        for node in doubtful:
            fits[node] = full[node]
        fit_all("Completing inner experts", [full[node] for node in doubtful], runner)
    return fits


def fit_all(label: str, fits: Sequence[NodeFit], runner: Runner) -> None:
    with progress.counting(label, sum(fit.schedule.steps for fit in fits)):
        runner.train(label, stage_fits(fits))


def _shortened(fit: NodeFit, steps: int) -> NodeFit:
    folder = files.join(fit.folder, "yardsticks")
    return replace(fit, folder=folder, schedule=replace(fit.schedule, steps=steps))


def _doubtful(tree: Tree, fits: Sequence[NodeFit], full: Sequence[NodeFit]) -> list[int]:
    """The shortened nodes that might win, if their errors fell as the square root of the steps.

    That is hopeful: on shock tubes and on Burgers' equation they fall as the fourth root or slower.
    """
    shares = [
        fit.schedule.steps / whole.schedule.steps for fit, whole in zip(fits, full, strict=True)
    ]
    if min(shares) == 1:
        return []
    evidence = files.each(NodeFit.evidence, fits)
    hoped = {node: share**0.5 * evidence[node].errors for node, share in enumerate(shares)}
    splits = helpful_splits(tree, hoped, torch.cat, beats)
    return [node for node, share in enumerate(shares) if share < 1 and node not in splits]

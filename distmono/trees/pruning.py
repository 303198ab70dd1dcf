"""Pruning from the bottom up, for any kind of expert and any measure of how well it does."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from distmono.trees.tree import Tree

Loss = TypeVar("Loss")


def helpful_splits(
    tree: Tree,
    losses: Mapping[int, Loss],
    joined: Callable[[list[Loss]], Loss],
    beats: Callable[[Loss, Loss], bool],
) -> set[int]:
    """Return the nodes whose subtrees, themselves pruned, beat the node's own expert.

    Args:
        losses: For each node that was fitted, how its expert does on the samples that reach it.
            A node is split only if it and all its children were fitted.
        joined: Gives the loss of a split from those of its children, from left to right.
        beats: Says whether the loss of a split is enough lower than that of the node itself.
    """
    best, splits = dict(losses), set()
    for node in sorted(losses, reverse=True):  # Children have higher numbers than their parent.
        children = tree.children[node]
        if children and all(child in losses for child in children):
            below = joined([best[child] for child in children])
            if beats(below, losses[node]):
                best[node] = below
                splits.add(node)
    return splits

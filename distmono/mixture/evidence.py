"""Pruning by validation error: a split is kept only if it lowers the error significantly."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from distmono.trees.tree import Tree

FEWEST = 8
_STANDARD_ERRORS = 2.0
_LEAST_GAIN = 0.01


def helpful_splits(tree: Tree, errors: Sequence[Tensor]) -> set[int]:
    """The nodes whose subtrees, themselves pruned, beat the node's own expert.

    `errors[node]` is the error of that node's expert on each held-out sample under it, leaf by
    leaf from left to right. A node and its children thus list the same samples in the same order.
    """
    best, splits = list(errors), set()
    for node, children in reversed(list(enumerate(tree.children))):
        if children:
            below = torch.cat([best[child] for child in children])
            if beats(below, errors[node]):
                best[node] = below
                splits.add(node)
    return splits


def beats(challenger: Tensor, holder: Tensor, least_gain: float = _LEAST_GAIN) -> bool:
    """Whether the errors `challenger` are significantly lower than `holder`, by a paired test.

    Both are (samples,), on the same samples. The mean gain must exceed two standard errors, so that
    luck in a small held-out set does not pass, and also `least_gain` times the holder's mean.
    """
    if len(holder) < FEWEST:
        return False
    gains = holder - challenger
    luck = _STANDARD_ERRORS * gains.std() / math.sqrt(len(gains))
    return bool(gains.mean() > max(luck, least_gain * holder.mean()))

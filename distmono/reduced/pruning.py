"""Choose the splits of a tree that are worth keeping."""

from collections.abc import Mapping, Sequence


def worthy_splits(
    children: Sequence[Sequence[int]], losses: Mapping[int, float], gain: float
) -> set[int]:
    """Return the nodes whose best subtree has less than the share `gain` of their own loss.

    `losses` has an entry for each node that was fitted, summed over the samples that reach it.
    """
    splits, best = set(), dict(losses)
    for node in sorted(losses, reverse=True):  # Children have higher numbers than their parent.
        own = children[node]
        if own and all(child in losses for child in own):
            below = sum(best[child] for child in own)
            if below < gain * best[node]:
                splits.add(node)
                best[node] = below
    return splits

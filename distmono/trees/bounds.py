"""Split conformal bounds on each prediction's relative L2 error.

A regression on the validation samples predicts the logarithm of the error from a few features. The
calibration samples, which chose nothing else, then say how far above that prediction nine errors in
ten stay. The guarantee needs only that new inputs are drawn as those were; the regression makes the
bound tight. Where samples come in groups, only the groups need be drawn alike. Each counts as one
sample if its errors are alike, and as more if they differ, which makes the coverage approximate.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

COVERAGE = 0.9
_TINY = 1e-12
_SHRINKAGE = 2.0  # as many samples, at the overall level, as are added to each leaf's own


class Errors(NamedTuple):
    """The relative errors, (samples,), and features, (samples, k), of one leaf's held-out data.

    `groups`, (samples,), numbers each sample's group across all leaves. None means independence.
    """

    errors: Tensor
    features: Tensor
    groups: Tensor | None = None


def features(reach: Tensor, size: Tensor) -> Tensor:
    """The regression features of the conformal bound, (samples, 4).

    `reach` is `Envelopes.reach`, (samples, 2), and `size` is the norm of each prediction.
    """
    logs = torch.cat([reach + 0.01, size[:, None].float()], dim=1).clamp(_TINY, 1 / _TINY).log()
    return torch.cat([logs, reach[:, :1].clamp_max(4)], dim=1)


def voided(error: Tensor, unfamiliar: Tensor, size: Tensor) -> Tensor:
    """The bounds `error`, made infinite where the input is unfamiliar or the answer not finite.

    `size` is the norm of each answer.
    """
    sound = ~unfamiliar & (size < torch.inf) & (error < torch.inf)
    return error.where(sound, torch.inf)


def calibrate(
    validation: Sequence[Errors], calibration: Sequence[Errors]
) -> tuple[list[float], list[float]] | None:
    """Fit the split conformal bound exp(level + features @ weights).

    Returns `weights` and each leaf's `level`, or None if too few samples were held out. Each
    argument has an entry for each leaf.
    """
    x, y, leaf, _ = _gathered(validation)
    if not len(y):
        return None
    counts = leaf.bincount(minlength=len(validation))
    levels, centred = torch.zeros(len(validation), dtype=x.dtype), x - x.mean(0)
    ridge = centred.T @ centred + 0.5 * torch.eye(x.shape[1])
    for _ in range(10):  # Backfitting: the weights and the leaves' levels, in turn.
        weights = torch.linalg.solve(ridge, centred.T @ (y - levels[leaf]))
        rest = y - x @ weights
        sums = torch.zeros_like(levels).index_add_(0, leaf, rest - rest.mean())
        levels = sums / (counts + _SHRINKAGE)
    x, y, leaf, groups = _gathered(calibration)
    margin = quantile(y - x @ weights - levels[leaf], groups)
    return None if margin is None else (weights.tolist(), (levels + margin).tolist())


def level_alone(weights: Sequence[float], calibration: Errors) -> float | None:
    """The conformal level of one refitted leaf, from its own calibration samples."""
    x, y, _, groups = _gathered([calibration])
    return quantile(y - x @ x.new_tensor(weights), groups)


def excess(
    weights: Sequence[float], levels: Sequence[float | None], calibration: Sequence[Errors]
) -> float | None:
    """How much some leaves' `levels` must all rise to cover new samples; None if those are few."""
    x, y, leaf, groups = _gathered(calibration)
    known = x.new_tensor([torch.inf if level is None else level for level in levels])
    return quantile(y - x @ x.new_tensor(weights) - known[leaf], groups)


def _gathered(leaves: Sequence[Errors]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The features, logarithmic error, leaf and group of every sample whose error is known."""
    errors = torch.cat([one.errors for one in leaves]).double()
    x = torch.cat([one.features for one in leaves]).double()
    leaf = torch.repeat_interleave(torch.tensor([len(one.errors) for one in leaves]))
    labels = [one.groups for one in leaves if one.groups is not None]
    groups = torch.cat(labels) if labels else torch.arange(len(errors))
    known = ~errors.isnan()
    return x[known], errors[known].clamp(_TINY, 1 / _TINY).log(), leaf[known], groups[known]


def quantile(scores: Tensor, groups: Tensor) -> float | None:
    """The order statistic that a new group's score stays under with probability `COVERAGE`.

    Each group has a weight of one, which its samples share. The new one has as much if the scores
    within a group are equal, and less as they are less alike.
    """
    scores, order = scores.sort()
    _, group, sizes = groups[order].unique(return_inverse=True, return_counts=True)
    if len(sizes) < COVERAGE * (len(sizes) + 1) - 1e-9:
        return None
    total = len(sizes) + _share_between_groups(scores, group, sizes)
    return float(scores[(1 / sizes.double())[group].cumsum(0) >= COVERAGE * total - 1e-9][0])


def _share_between_groups(scores: Tensor, group: Tensor, sizes: Tensor) -> float:
    """The share of the variance of being among the highest sorted `scores` that groups explain."""
    if len(sizes) == len(scores):
        return 1.0
    high = (scores >= scores[int(COVERAGE * len(scores))]).double()
    means = torch.zeros(len(sizes), dtype=high.dtype).index_add_(0, group, high) / sizes
    return float((means.var() / high.var()).nan_to_num(1, 1).clamp_max(1))

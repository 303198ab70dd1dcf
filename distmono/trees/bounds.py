"""Split conformal bounds on each prediction's relative L2 error.

A regression on the validation samples predicts the logarithm of the error from a few features. The
calibration samples, which chose nothing else, then say how far above that prediction nine errors in
ten stay. The guarantee needs only that new inputs are drawn as those were; the regression makes the
bound tight.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

COVERAGE = 0.9
_TINY = 1e-12
_SHRINKAGE = 2.0  # as many samples, at the overall level, as are added to each leaf's own


class Errors(NamedTuple):
    """The relative errors, (samples,), and features, (samples, k), of one leaf's held-out data."""

    errors: Tensor
    features: Tensor


def features(reach: Tensor, size: Tensor) -> Tensor:
    """The regression features of the conformal bound, (samples, 4).

    `reach` is `Envelopes.reach`, (samples, 2), and `size` is the norm of each prediction.
    """
    logs = torch.cat([reach + 0.01, size[:, None].float()], dim=1).clamp(_TINY, 1 / _TINY).log()
    return torch.cat([logs, reach[:, :1].clamp_max(4)], dim=1)


def calibrate(
    validation: Sequence[Errors], calibration: Sequence[Errors]
) -> tuple[list[float], list[float]] | None:
    """Fit the split conformal bound exp(level + features @ weights).

    Returns `weights` and each leaf's `level`, or None if too few samples were held out. Each
    argument has an entry for each leaf.
    """
    x, y, leaf = _gathered(validation)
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
    x, y, leaf = _gathered(calibration)
    margin = _quantile(y - x @ weights - levels[leaf])
    return None if margin is None else (weights.tolist(), (levels + margin).tolist())


def level_alone(weights: Sequence[float], calibration: Errors) -> float | None:
    """The conformal level of one refitted leaf, from its own calibration samples."""
    x, y, _ = _gathered([calibration])
    return _quantile(y - x @ x.new_tensor(weights))


def _gathered(leaves: Sequence[Errors]) -> tuple[Tensor, Tensor, Tensor]:
    errors, x = (torch.cat(parts).double() for parts in zip(*leaves, strict=True))
    leaf = torch.repeat_interleave(torch.tensor([len(one.errors) for one in leaves]))
    known = ~errors.isnan()
    return x[known], errors[known].clamp(_TINY, 1 / _TINY).log(), leaf[known]


def _quantile(scores: Tensor) -> float | None:
    """The order statistic that a new score stays under with probability `COVERAGE` or more."""
    rank = math.ceil(COVERAGE * (len(scores) + 1))
    return float(scores.kthvalue(rank).values) if rank <= len(scores) else None

"""The routing loss and its surrogates. The last axis of `scores` and `costs` counts correctors."""

import torch
from torch import Tensor

from distmono.core.arrays import ratio

_TOLERATED_REGRET = 0.05


def routing_loss(scores: Tensor, costs: Tensor) -> Tensor:
    """The routing loss, the router paper's (8): the cost of the corrector of highest score."""
    return costs.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]


def surrogate_loss(scores: Tensor, costs: Tensor) -> Tensor:
    """The surrogate loss, the router paper's (10): a cross-entropy weighted by cost.

    Each corrector's weight is the sum of the costs of all the others.
    """
    weights = costs.sum(-1, keepdim=True) - costs
    return -(weights * scores.log_softmax(-1)).sum(-1)


def normalised(costs: Tensor, before: Tensor) -> Tensor:
    """Rescale each step's costs, keeping their order, so `surrogate_loss` has a gradient at each.

    Raw costs shrink with the error, so late steps get no gradient, and they are nearly equal, so
    the weights are too. Here a corrector's regret is its cost above the best one's, as a share of
    the best one's progress from the squared error `before`, or of its cost if that is less. The
    weights in that loss then sum to one, and fall off exponentially with regret.
    """
    best = costs.amin(-1, keepdim=True)
    unit = torch.minimum((before[..., None] - best).abs(), best) + 1e-12 * before[..., None]
    weights = (-ratio(costs - best, unit) / _TOLERATED_REGRET).softmax(-1)
    return 1 / (costs.shape[-1] - 1) - weights

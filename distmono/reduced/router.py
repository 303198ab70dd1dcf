"""A trained router for the greedy solve, and its fit with the router paper's surrogate loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from distmono.networks.routing_loss import routing_loss, surrogate_loss

_WIDTH, _STEPS, _RATE, _DECAY = 32, 400, 1e-2, 0.3
_SHARPNESS = 4.0  # of the scores in the untrained router's costs
_DEAREST = 3.0  # in the logarithm of a cost over the best; beyond it one offer is like another


class RollOuts(NamedTuple):
    """The router's training data, with a row for each state of a solve.

    `features` is (states, features). `promised` and `met` are (states, offers): each offer's
    modelled cost, and the cost that its roll-out incurred.
    """

    features: Tensor
    promised: Tensor
    met: Tensor


def features(points: Tensor, centres: Tensor, digits: Tensor) -> Tensor:
    """The router's input features, (samples, 2 * coordinates + 2).

    They are a sample's point in the chart, its offset and distance from its leaf's centre, and the
    digits that its solve has still to gain.
    """
    offsets = (points - centres).flatten(1).double()
    distance = offsets.square().sum(1, keepdim=True).sqrt()
    return torch.cat([points.flatten(1).double(), offsets, distance, digits[:, None] / 4], 1)


@dataclass(frozen=True, eq=False)
class CostAwareRouter:
    """Scores each offer by its modelled cost, plus a learned correction for those in `names`.

    The correction is a small network whose output starts at zero, so training starts from the
    untrained router.
    """

    names: Sequence[str]
    layers: Mapping[str, Tensor]

    def scores(self, seen: Tensor, names: Sequence[str], promised: Tensor) -> Tensor:
        """The scores, (samples, offers), of the offers `names`; the highest is best.

        `seen` is (samples, features), and `promised` the modelled costs, (samples, offers).
        """
        w = self.layers
        scores = -_SHARPNESS * (promised / promised.amin(1, keepdim=True)).log()
        known = [(place, self.names.index(n)) for place, n in enumerate(names) if n in self.names]
        given, own = (list(places) for places in zip(*known, strict=True))
        context = seen.new_zeros(len(seen), len(self.names))
        prior = scores[:, given].clamp_min(-_SHARPNESS * _DEAREST)
        context[:, own] = prior / _SHARPNESS
        hidden = (
            torch.cat([(seen - w["mean"]) / w["spread"], context], 1) @ w["inner"] + w["bias"]
        ).tanh()
        trained = prior + (hidden @ w["outer"] + w["offset"])[:, own]
        # Some offers may be new to the router, and keep their untrained scores. So that those stay
        # comparable, the best trained score is moved to the best untrained one of the same offers.
        trained = trained + (scores[:, given].amax(1) - trained.amax(1))[:, None]
        return scores.index_copy(1, torch.tensor(given), trained)

    def mean_cost(self, states: RollOuts) -> float:
        scores = self.scores(states.features, self.names, states.promised)
        return float(routing_loss(scores, states.met).mean())


def untrained_cost(states: RollOuts) -> float:
    """The mean cost incurred by always taking the offer of least modelled cost."""
    return float(routing_loss(-states.promised, states.met).mean())


@torch.enable_grad()
def fit_cost_aware(names: Sequence[str], states: RollOuts, seed: int) -> CostAwareRouter:
    """Fit a router by minimising the router paper's surrogate loss (10).

    Each offer is weighted by what it saves over the runner-up.
    """
    generator, inputs = torch.Generator().manual_seed(seed), states.features.shape[1] + len(names)
    layers = {
        "inner": torch.randn(inputs, _WIDTH, generator=generator) / inputs**0.5,
        "bias": torch.zeros(_WIDTH),
        "outer": torch.zeros(_WIDTH, len(names)),
        "offset": torch.zeros(len(names)),
    }
    fitted = {name: x.double().requires_grad_() for name, x in layers.items()}
    spread, mean = torch.std_mean(states.features, 0, correction=0)
    router = CostAwareRouter(
        names, fitted | {"mean": mean, "spread": spread.where(spread > 1e-6, 1)}
    )
    # Shifting a state's costs keeps its best choice, and makes (10) weigh each offer by its saving
    # over the runner-up, so that the many hopeless offers do not drown the one real choice.
    saving = (states.met.kthvalue(2, 1, keepdim=True).values - states.met).clamp_min(0)
    saving = saving / saving.sum(1).mean().clamp_min(1e-300)
    costs = saving.sum(1, keepdim=True) / (len(names) - 1) - saving
    optimiser = torch.optim.AdamW(fitted.values(), _RATE, weight_decay=_DECAY)
    for _ in range(_STEPS):
        optimiser.zero_grad()
        surrogate_loss(
            router.scores(states.features, names, states.promised), costs
        ).mean().backward()
        optimiser.step()
    return CostAwareRouter(names, {name: x.detach() for name, x in router.layers.items()})

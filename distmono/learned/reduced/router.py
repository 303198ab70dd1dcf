"""A trained router for the greedy solve, and its fit with the router paper's surrogate loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from distmono.learned.neural.loss import routing_loss, surrogate_loss

_WIDTH, _STEPS, _RATE, _DECAY = 32, 400, 1e-2, 0.3
_SHARPNESS = 4.0  # of the scores in the untrained router's costs
_DEAREST = 3.0  # in the logarithm of a cost over the best; beyond it one offer is like another


class RollOuts(NamedTuple):
    """Each state's `features`, and by offer the `promised` cost and the cost that was `met`."""

    features: Tensor
    promised: Tensor
    met: Tensor


def features(points: Tensor, centres: Tensor, digits: Tensor) -> Tensor:
    """What the router sees: where a sample lies, how far from its leaf's centre, and its digits."""
    offsets = (points - centres).flatten(1).double()
    distance = offsets.square().sum(1, keepdim=True).sqrt()
    return torch.cat([points.flatten(1).double(), offsets, distance, digits[:, None] / 4], 1)


@dataclass(frozen=True, eq=False)
class CostAwareRouter:
    """Scores each offer by its modelled cost, plus what a small network adds for those in `names`.

    The network starts at zero, and so as the untrained router.
    """

    names: Sequence[str]
    layers: Mapping[str, Tensor]

    def scores(self, seen: Tensor, names: Sequence[str], promised: Tensor) -> Tensor:
        """(samples, offers), for offers of these `names` and `promised` costs."""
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
        # Against an offer that it has not met, its choice stands as the cheapest known one would.
        trained = trained + (scores[:, given].amax(1) - trained.amax(1))[:, None]
        return scores.index_copy(1, torch.tensor(given), trained)

    def mean_cost(self, states: RollOuts) -> float:
        scores = self.scores(states.features, self.names, states.promised)
        return float(routing_loss(scores, states.met).mean())


def untrained_cost(states: RollOuts) -> float:
    return float(routing_loss(-states.promised, states.met).mean())


@torch.enable_grad()
def fit_cost_aware(names: Sequence[str], states: RollOuts, seed: int) -> CostAwareRouter:
    """Minimise the surrogate loss (10), in which an offer weighs what it saves over the others."""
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

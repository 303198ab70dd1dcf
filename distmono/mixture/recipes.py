"""Which expert suits the data, and how each kind is best fitted."""

import math
from dataclasses import dataclass

from torch import Tensor

from distmono.networks import Schedule, Space
from distmono.networks.bases import pod

_RANK = 32
_MOST_MISSED = 0.1
_MOST_FNO_POINTS = 1 << 14


@dataclass(frozen=True)
class Recipe:
    """`steps` suits 1,000 samples. A leaf with under `min_samples` is not worth fitting."""

    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    min_samples: int

    def schedule(self, samples: int, seed: int) -> Schedule:
        """More samples get more steps, but fewer passes: each pass teaches less that is new."""
        steps = math.ceil(self.steps * math.sqrt(samples / 1000))
        return Schedule(steps, self.batch_size, self.learning_rate, self.weight_decay, seed=seed)


_RECIPES = {
    "coefficient": Recipe(2000, 128, 2e-2, 1e-2, 64),
    "finite-rank": Recipe(2000, 32, 1e-2, 1e-2, 128),
    "deeponet": Recipe(2000, 64, 3e-3, 1e-2, 128),
}
_OTHERS = Recipe(2500, 16, 5e-3, 1e-1, 500)


def recipe(kind: str) -> Recipe:
    return _RECIPES.get(kind, _OTHERS)


def choose_expert(source: Space, target: Space, x: Tensor) -> tuple[str, str]:
    """The kind of expert for inputs like `x`, and the reason.

    The coefficient form is far the fastest, but it is blind to whatever its basis misses.
    """
    centred = (x - x.mean(0)).flatten(1)
    weighted = centred * source.weights().float()
    whole = float((centred * weighted).sum())
    caught = float((weighted @ pod(source, _RANK, centred).float().T).square().sum())
    missed = max(0.0, 1 - caught / whole) if whole else 0.0
    shared = target.grid.shape[-source.grid.ndim :] == source.grid.shape
    affordable = math.prod(source.grid.shape) <= _MOST_FNO_POINTS
    kind = "fno" if missed > _MOST_MISSED and shared and affordable else "coefficient"
    return kind, f"Experts are {kind}: {_RANK} POD modes miss {missed:.0%} of the input's variance."

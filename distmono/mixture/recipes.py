"""The default training hyperparameters for each kind of expert."""

import math
from dataclasses import dataclass

from distmono.networks import Schedule, Space


@dataclass(frozen=True)
class Recipe:
    """The training hyperparameters for one kind of expert.

    `steps` suits 1,000 samples. A leaf with under `min_samples` is not worth fitting.
    """

    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    min_samples: int
    optimiser: str = "muon"
    slopes: float = 0.0
    emphasis: float = 0.0
    augment: bool = False
    effort: float = 1.0

    def schedule(self, samples: int, seed: int) -> Schedule:
        """The training schedule for a node with this many `samples`.

        More samples get more steps, but fewer passes: each pass teaches less that is new.
        """
        growth = (samples / 1000) ** (1 / 2 if samples < 1000 else 1 / 4)
        steps = math.ceil(self.effort * self.steps * growth)
        return Schedule(
            steps=steps,
            batch_size=self.batch_size,
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
            seed=seed,
            muon=self.optimiser == "muon",
            emphasis=self.emphasis,
        )


# The columns are the steps, batch size, learning rate, weight decay and fewest samples.
_RECIPES = {
    "coefficient": Recipe(4000, 128, 2e-2, 1e-2, 64, slopes=0.3, emphasis=0.5),
    "finite-rank": Recipe(2000, 32, 1e-2, 1e-2, 128, "adamw"),
    "deeponet": Recipe(2000, 64, 3e-3, 1e-2, 128, "adamw"),
    "interpolant": Recipe(100, 1, 0, 0, 256),  # It takes no steps, but as long as this many.
}
_OTHERS = Recipe(2500, 16, 5e-3, 1e-1, 500, "adamw")


def recipe(kind: str, source: Space) -> Recipe:
    if kind != "cycle":
        return _RECIPES.get(kind, _OTHERS)
    # A finer grid shows more detail to learn, and each of its samples gives a steadier gradient.
    side = min(math.sqrt(math.prod(source.points.shape)), 85)
    batch_size, learning_rate, weight_decay = (16, 4e-3, 1e-1) if side < 32 else (8, 2e-3, 1e-2)
    steps = round(1500 + 65 * side)
    return Recipe(
        steps, batch_size, learning_rate, weight_decay, min_samples=2000, slopes=0.3, augment=True
    )

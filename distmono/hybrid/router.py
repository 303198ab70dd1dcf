"""The learned router: an LSTM that scores the correctors without running them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from distmono.core.devices import resident
from distmono.core.errors import InputError
from distmono.hybrid.features import Features, feature_count
from distmono.solvers import State, System

Memory: TypeAlias = tuple[Tensor, Tensor] | None


class Scorer(nn.Module):
    """The router paper's `g`: an LSTM of `depth` layers of `width` units, on a step's features."""

    def __init__(self, correctors: int, gridded: bool, width: int, depth: int) -> None:
        super().__init__()
        self.correctors, self.gridded, self.width, self.depth = correctors, gridded, width, depth
        self.encoder = nn.Sequential(
            nn.Linear(feature_count(correctors, gridded), width), nn.GELU()
        )
        self.lstm = nn.LSTM(width, width, depth, batch_first=True)
        # The present reaches the head directly, since most choices need no memory.
        self.head = nn.Sequential(
            nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, correctors)
        )

    @classmethod
    def seeded(cls, seed: int, correctors: int, gridded: bool, width: int, depth: int) -> "Scorer":
        """A new scorer, made without touching the caller's random numbers."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return cls(correctors, gridded, width, depth)

    def forward(self, features: Tensor, memory: Memory = None) -> tuple[Tensor, Memory]:
        """The scores, (samples, steps, correctors), and the LSTM's state after the last step.

        `features` is (samples, steps, features).
        """
        present = self.encoder(features)
        past, memory = self.lstm(present, memory)
        return self.head(torch.cat([present, past], dim=2)), memory

    def describe(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON values."""
        return {name: getattr(self, name) for name in ("correctors", "gridded", "width", "depth")}


@dataclass(frozen=True, eq=False)
class LearnedRouter:
    """Chooses the corrector of highest score. It sees residuals and its own choices, no more."""

    scorer: Scorer

    def start(self, system: System) -> Callable[[State], Tensor]:
        if self.scorer.gridded != (system.grid is not None):
            kind = "with" if self.scorer.gridded else "without"
            raise InputError(f"this router was trained for systems {kind} a grid")
        return Watcher(resident(self.scorer, system.matrix.device), system)


class Watcher:
    """Runs a scorer along one iteration, and keeps the LSTM's memory between the steps.

    Attributes:
        seen: The features on which it made its last choice.
    """

    seen: Tensor

    def __init__(self, scorer: Scorer, system: System) -> None:
        self._scorer, self._features = scorer, Features(system, scorer.correctors)
        self._memory: Memory = None

    @torch.no_grad()
    def __call__(self, state: State) -> Tensor:
        if len(state.ensemble) != self._scorer.correctors:
            raise InputError(
                f"this router chooses among {self._scorer.correctors} correctors, "
                f"not {len(state.ensemble)}"
            )
        self.seen = self._features(state)
        scores, self._memory = self._scorer(self.seen[:, None], self._memory)
        return scores[:, 0].argmax(1)

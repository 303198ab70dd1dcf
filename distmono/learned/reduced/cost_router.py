"""A router that chooses by the error reduction for each second, as measured in training."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import norm
from distmono.core.timing import WALL, Stopwatch
from distmono.learned.examples import ROUND_OFF, Examples
from distmono.solvers import Choice, Corrector, State, System
from distmono.solvers.routers import error

_HORIZON = 12
_EXPLORATION = 0.5


@dataclass(frozen=True)
class CostRouter:
    """Takes the corrector that, after the last one, gained the most digits a second in training.

    A cycle takes microseconds, so a router that reads the residual, as the LSTM does, would cost
    as much as the step that it chooses. This one reads a table.

    Attributes:
        follows: The choice after each corrector and, last, the first choice.
    """

    follows: tuple[int, ...]

    def start(self, system: System) -> Callable[[State], Choice]:
        last = -1

        def choose(state: State) -> int:
            nonlocal last
            last = self.follows[last]
            return last

        return choose


@torch.no_grad()
def fit_cost_router(
    correctors: Sequence[Corrector],
    examples: Examples,
    start: Tensor | None,
    clock: Callable[[], float] = WALL,
) -> CostRouter:
    """Measure each corrector after each other, in roll-outs that follow the table or explore."""
    system, solution = examples.system, examples.solution
    count, rng = len(correctors), np.random.default_rng(0)
    ensemble = [corrector.prepare(system) for corrector in correctors]
    for choice in range(count):
        State(system, ensemble, "auto").step(choice)  # loads kernels, off the clock
    digits, tries = np.zeros((2, count + 1, count))
    watches = [Stopwatch(clock) for _ in ensemble]

    def best() -> np.ndarray:
        costs = [np.median(watch.laps or [1.0]) for watch in watches]
        return (digits / tries.clip(1) / costs).argmax(1)

    # Every pair of correctors opens two roll-outs, so that no entry of the table goes untried.
    for opening in 2 * list(itertools.product(range(count), repeat=2)):
        state, last = State(system, ensemble, "auto", start), -1
        for step in range(_HORIZON):
            before = norm(error(state, solution))
            unfinished = before > ROUND_OFF * norm(solution)
            if not unfinished.any():
                break
            later = rng.integers(count) if rng.random() < _EXPLORATION else best()[last]
            choice = opening[step] if step < len(opening) else int(later)
            with watches[choice]:
                state.step(choice)
            gains = (before / norm(error(state, solution)))[unfinished].log10().clamp(0, 16)
            digits[last, choice] += float(gains.mean())
            tries[last, choice] += 1
            last = choice
    return CostRouter(tuple(best().tolist()))

"""A router that weighs what a corrector achieves against the seconds that it takes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distmono.arrays import norm
from distmono.solvers import Choice, Corrector, State, System

_ROLL_OUTS = 4
_HORIZON = 12
_EXPLORATION = 0.5
_FINISHED = 1e-10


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
    system: System,
    start: Tensor | None,
    clock: Callable[[], float] = time.perf_counter,
) -> CostRouter:
    """Measure each corrector after each other, in roll-outs that follow the table or explore."""
    count, rng = len(correctors), np.random.default_rng(0)
    ensemble = [corrector.prepare(system) for corrector in correctors]
    update = "cg" if system.matrix.definite else "gmres"
    for choice in range(count):
        State(system, ensemble, update).step(choice)  # loads kernels, off the clock
    digits, tries = np.zeros((2, count + 1, count))
    seconds: list[list[float]] = [[] for _ in ensemble]

    def best() -> np.ndarray:
        costs = [np.median(laps) if laps else 1.0 for laps in seconds]
        return (digits / tries.clip(1) / costs).argmax(1)

    for roll_out in range(_ROLL_OUTS * count):
        state, last = State(system, ensemble, update, start), -1
        for step in range(_HORIZON):
            before = norm(state.residual)
            unfinished = before > _FINISHED * norm(system.f)
            if not unfinished.any():
                break
            explored = roll_out % count if step == 0 else rng.integers(count)
            choice = int(explored if step == 0 or rng.random() < _EXPLORATION else best()[last])
            began = clock()
            state.step(choice)
            after = norm(state.residual).cpu()
            seconds[choice].append(clock() - began)
            gains = (before.cpu() / after)[unfinished.cpu()].log10().clamp(-16, 16)
            digits[last, choice] += float(gains.mean())
            tries[last, choice] += 1
            last = choice
    return CostRouter(tuple(best().tolist()))

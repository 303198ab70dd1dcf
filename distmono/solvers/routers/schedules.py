"""Routers that follow a fixed schedule."""

from dataclasses import dataclass

from distmono.core.errors import InputError
from distmono.solvers.state import Choose, State
from distmono.solvers.system import System


@dataclass(frozen=True)
class Constant:
    """A router that always chooses the same corrector."""

    choice: int = 0

    def start(self, system: System) -> Choose:
        return lambda state: _place(self.choice, state)


@dataclass(frozen=True)
class Hints:
    """HINTS: the corrector `network` on every `period`-th step, and `classical` on the others."""

    period: int = 25
    classical: int = 0
    network: int = -1

    def __post_init__(self) -> None:
        if self.period < 1:
            raise InputError(f"HINTS needs a period of 1 or more, not {self.period}")

    def start(self, system: System) -> Choose:
        return lambda state: _place(
            self.classical if (state.steps + 1) % self.period else self.network, state
        )


@dataclass(frozen=True)
class Once:
    """A router that chooses `network` on the first step, and `classical` ever after."""

    classical: int = 0
    network: int = -1

    def start(self, system: System) -> Choose:
        return lambda state: _place(self.classical if state.steps else self.network, state)


def _place(choice: int, state: State) -> int:
    count = len(state.ensemble)
    if not -count <= choice < count:
        raise InputError(f"the router chooses corrector {choice}, but the ensemble has {count}")
    return choice % count

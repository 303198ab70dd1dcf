"""The router of the coarse spaces in model formats 1 and 2."""

from collections.abc import Callable
from dataclasses import dataclass

from distmono.solvers import Choice, State, System


@dataclass(frozen=True)
class TableRouter:
    """Chooses between a classical corrector, as 0, and a leaf's basis, as 1.

    Attributes:
        follows: The choice after corrector 0, the choice after corrector 1, and the first choice.
    """

    follows: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.follows) != 3 or not set(self.follows) <= {0, 1}:
            raise ValueError("its cost-aware router is not one for two correctors")

    def start(self, system: System) -> Callable[[State], Choice]:
        last = -1

        def choose(state: State) -> int:
            nonlocal last
            last = self.follows[last]
            return last

        return choose

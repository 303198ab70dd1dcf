"""The choice between a step with frozen factors and a new Jacobian, and of the number of leaves."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

_STEPS_AFTER_A_JACOBIAN = 2
_MOST_TRIAL_STEPS = 3


@dataclass(frozen=True)
class NewtonRouter:
    """The greedy router of a nonlinear solve. It counts costs in frozen steps, and reads no clock.

    The defaults are typical of finite elements. Training measures the first two.

    Attributes:
        jacobian: The cost of the user's Jacobian with its factorisation.
        gain: The share of a system's cost that is saved when the leaves grow by a factor of e.
        leaves: The most Jacobians that a batch may keep.
    """

    jacobian: float = 8.0
    gain: float = 0.3
    leaves: int = 64

    @property
    def trial_steps(self) -> int:
        """How many steps a leaf's Jacobian gets before it is judged. Mixing needs a few."""
        return max(1, min(_MOST_TRIAL_STEPS, int(self.jacobian / 2)))

    def prefers_jacobian(self, digits_left: float, digits_a_step: float) -> bool:
        """Whether a system's own Jacobian would finish it for less than more frozen steps would."""
        return digits_left > digits_a_step * (self.jacobian + _STEPS_AFTER_A_JACOBIAN)

    def wants_leaf(self, leaves: int, waiting: int, recent_costs: Sequence[float]) -> bool:
        """Whether one more leaf would save the `waiting` systems more than its Jacobian costs.

        No leaf can help a system that takes a single step.
        """
        if not waiting or leaves >= self.leaves:
            return False
        if not leaves:
            return True
        reducible = fmean(cost if cost > 1 else 0 for cost in recent_costs)
        return waiting * reducible * self.gain / leaves > self.jacobian

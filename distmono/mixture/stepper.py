"""What a mixture that steps in time knows beside its experts."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class TimeStepper:
    """Marks a mixture whose output is its first input, the state, one step later.

    Attributes:
        forcing: The other inputs that change from step to step.
        bounds: The conformal bound on a roll-out's relative error after each step. It is as long as
            the training runs, or None if too few were held out.
    """

    forcing: Sequence[str] = ()
    bounds: Sequence[float] | None = None

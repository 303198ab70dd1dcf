"""What an iteration is asked for and what it returns, whether it is one kernel or a loop."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor


class Goal(NamedTuple):
    """When to stop.

    Attributes:
        sizes: (samples, 2): the `Matrix.sizes` of a residual that is small enough. A sample with
            infinity is left alone.
        max_steps: For each sample.
        patience: Another method would finish for the cost of this many steps, so a sample that
            promises to need more is given up.
    """

    sizes: Tensor
    max_steps: Tensor
    patience: float = math.inf


class Iterates(NamedTuple):
    """The iterates, and for each sample its steps and whether it was given up."""

    u: Tensor
    steps: Tensor
    given_up: Tensor


FusedSolve: TypeAlias = Callable[[Any, Tensor, Goal], Iterates]
"""A whole iteration from zero as one kernel. It takes the matrix, right-hand sides and goal."""

"""The stopping rule and the result of an iteration, whether it is one kernel or a loop."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor


class Goal(NamedTuple):
    """The stopping rule of an iteration.

    Attributes:
        sizes: The tolerances for the plain and row-scaled residual norms (`Matrix.sizes`),
            (samples, 2). A sample with infinity is left alone.
        max_steps: The limit on each sample's steps, (samples,).
        patience: The cost of finishing by another method, in steps of this one. A sample that is
            predicted to need more steps is given up.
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
"""A whole iteration from zero as one kernel: `solve(matrix, f, goal)`."""

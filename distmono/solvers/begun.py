"""A solve for whole fields that a basis has begun, and that the router finishes."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from distmono.core.arrays import as_numpy
from distmono.solvers.batch import Assistance
from distmono.solvers.greedy import STRANGER, Leaves
from distmono.solvers.outputs import verified_record
from distmono.solvers.system import System

ONLINE = "online"
"""What `Solution.method` calls the basis that a solve has learned."""


class Begun(NamedTuple):
    """The `record` of a solve, which holds only for the samples that have `converged`.

    Attributes:
        answered: Marks the rows of `u` that hold a learned basis's answer, converged or not. It is
            None after a model's leaves, which make their own guesses for the rest.
    """

    record: dict[str, Any]
    converged: np.ndarray
    answered: np.ndarray | None = None


def at_the_leaves(u: Tensor, assistance: Assistance, rtol: float) -> Begun | None:
    """Write into `u` the fields that a model's leaves verify, or return None if there are none."""
    leaves = assistance.leaves
    if leaves is None or leaves.guess is None or leaves.fields is None:
        return None
    residual = leaves.fields(rtol, u)
    converged = as_numpy(residual) <= rtol
    if not converged.any():
        return None
    return Begun(verified_record(residual, np.full(len(u), assistance.name)), converged)


def from_answers(answered: np.ndarray, u: Tensor) -> Assistance:
    """Offer as guesses those rows of `u` that a learned basis has `answered`."""

    def guess(leaf: int, block: System, rtol: float) -> Tensor:
        return u[block.numbers]

    return Assistance(name=ONLINE, leaves=Leaves(np.where(answered, 0, STRANGER), guess))

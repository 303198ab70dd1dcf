"""What a caller asks of a solve, and the checks of it."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from distmono.core.arrays import Array
from distmono.core.errors import InputError
from distmono.linalg import Rows, take
from distmono.solvers.batch import Assistance
from distmono.solvers.method import Method
from distmono.solvers.newton.system import NonlinearSystem
from distmono.solvers.outputs import Verified
from distmono.solvers.system import System


class Learned(Protocol):
    def assist(self, system: System, rtol: float | None) -> Assistance | None:
        """Return the model's help with a solve, or None if it has none to give.

        The help is limited to what is known to save time at `rtol`. If `rtol` is None, it is
        everything that the model can do.
        """

    def outputs(self, system: System, rtol: float) -> Verified | None:
        """Return the outputs that the model can verify without the mesh, or None if it cannot."""


@dataclass(frozen=True)
class Request:
    """The options of `solve` that say when a sample is finished, and what is recorded."""

    rtol: float
    max_steps: int | None = None
    history: bool = False

    def __post_init__(self) -> None:
        check_options(self.rtol, self.max_steps)

    def can_be_repeated(self, system: System, guess: Array | None, method: str | Method) -> bool:
        """Whether the caller holds nothing by which to change the outcome of a second solve."""
        return guess is None and not isinstance(method, Method) and not system.needs_gradient


def check_options(rtol: float, max_steps: int | None = None) -> None:
    if not (isinstance(rtol, numbers.Real) and 0 < rtol < math.inf):
        raise InputError(f"rtol must be a positive number, not {rtol!r}")
    if max_steps is not None and not (isinstance(max_steps, numbers.Integral) and max_steps > 0):
        raise InputError(f"max_steps must be a positive whole number, not {max_steps!r}")


def check_kinds(system: Any, model: Any) -> None:
    if isinstance(system, NonlinearSystem):
        raise InputError("this needs a linear system; give a nonlinear one to solve")
    if not isinstance(system, System):
        raise InputError("solve takes a System: use System(matrix, f) or problem.system(...)")
    if model is not None and not hasattr(model, "assist"):
        raise InputError("model must be a loaded model: use distmono.load(folder)")


def start_of(system: System, guess: Array | None) -> Tensor | None:
    with torch.no_grad():
        start = None if guess is None else system.unknowns_of(guess, "guess")
    if start is not None and len(start) not in (1, len(system)):
        raise InputError(f"guess must be shaped like u and of its kind, for {system}")
    return start


def assistance_for(
    system: System, start: Tensor | None, rtol: float, model: Learned | None, forced: bool
) -> Assistance:
    """Return a model's help, in which the caller's `start` takes the place of any guess.

    If `forced`, the model must help, and does so even where that is slower.
    """
    found = None if model is None else model.assist(system, None if forced else rtol)
    if forced and found is None:
        raise InputError('the method "learned" needs a model trained for such systems')
    found = found or Assistance()
    if start is None:
        return found
    if start.is_complex() and not system.f.is_complex():
        raise InputError(f"guess must be shaped like u and of its kind, for {system}")
    return found._replace(start=start.to(system.f), name=None)


def rows_of(start: Tensor | None, rows: Rows) -> Tensor | None:
    return None if start is None else take(start, rows)

"""What one more Jacobian tells about a solution: its gradient, and its error."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy
from distmono.core.errors import InputError
from distmono.solvers.newton.differences import mismatch, slope
from distmono.solvers.newton.equations import Equations, Fault, SampleEquation
from distmono.solvers.newton.linearisation import Linearisation, norm
from distmono.solvers.newton.tolerance import Iterate

_EXACT = 1e-4  # A Jacobian that is wrong by more would give a wrong gradient.


def differentiable(equations: Equations, table: Tensor, u: Tensor, solved: np.ndarray) -> Tensor:
    """Give `u`, (samples, unknowns), the gradient by `table` of the implicit function theorem.

    A sample that is not `solved` has no gradient, so it gives NaN if a loss depends on it.
    """
    return _Implicit.apply(table, u, equations, solved)


class _Implicit(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, table: Tensor, u: Tensor, equations: Equations, solved: np.ndarray
    ) -> Tensor:
        context.parts = equations, as_numpy(table), as_numpy(u), solved
        context.device = table.device
        return u.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        equations, table, u, solved = context.parts
        weights, result = as_numpy(gradient), np.zeros(table.shape)
        for row in np.flatnonzero(weights.any(1)):
            if not solved[row]:
                result[row] = np.nan
                continue
            try:
                result[row] = _gradient(equations.at(table[row]), u[row], weights[row])
            except Fault as fault:
                raise InputError(f"sample {row} has no gradient: {fault}") from fault
        return torch.from_numpy(result).to(context.device), None, None, None


def _gradient(equation: SampleEquation, u: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The derivative of `Re <weights, u>` by each parameter, from one adjoint solve."""
    now, jacobian = Iterate(u, equation.residual(u)), equation.jacobian(u)
    adjoint = Linearisation.of(jacobian.conj().T.tocsr())
    multipliers = adjoint.solve(weights)
    # The adjoint's rows are the Jacobian's columns, so their scales are the unknowns' units.
    own = Linearisation(jacobian, None, adjoint.rows, adjoint.blocks)
    for direction in (u, multipliers):
        if (error := mismatch(equation, now, own, direction)) > _EXACT:
            raise Fault(f"the jacobian misses a difference quotient of the residual by {error:.2%}")
    slopes = (slope(equation, now, parameter) for parameter in range(len(equation.values)))
    return np.array([-np.vdot(multipliers, one).real for one in slopes])


def newton_step(equation: SampleEquation, u: np.ndarray) -> np.ndarray | None:
    """What `u` lacks to first order, or None if the user's functions fail there."""
    try:
        r = equation.residual(u)
        return -Linearisation.of(equation.jacobian(u)).solve(r) if r.any() else r
    except Fault:
        return None


def relative_error(value: np.ndarray, lacking: np.ndarray) -> float:
    if not lacking.any():
        return 0.0
    size = min(norm(value), norm(value + lacking))
    return norm(lacking) / size if size > 0 else math.inf

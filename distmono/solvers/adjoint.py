"""Gradients through a solve by the adjoint method, at the price of one more solve."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distmono.solvers.system import System


def differentiable(system: System, u: Tensor, solve_adjoint: Callable[[Tensor], Tensor]) -> Tensor:
    """Give the solution `u` the gradient that the implicit function theorem prescribes.

    A change of the coefficients or of `f` moves `u` by the inverse matrix times the change of
    `f - A u` at fixed `u`. Torch differentiates that residual, so only the inverse is ours.
    """
    return u + system.centred(_Inverse.apply(system.residual(u), solve_adjoint))


class _Inverse(torch.autograd.Function):
    """The inverse matrix in the autograd graph: zero forwards, and an adjoint solve backwards.

    Its input is the residual of a solution, which counts as zero.
    """

    @staticmethod
    def forward(context: Any, residual: Tensor, solve: Callable[[Tensor], Tensor]) -> Tensor:
        context.solve = solve
        return torch.zeros_like(residual)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.solve(gradient), None

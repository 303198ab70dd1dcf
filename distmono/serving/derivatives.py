"""Gradients and Jacobian actions of one sample's answer, by reverse differentiation."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import Fields, as_fields, as_tensor
from distmono.core.errors import ConvergenceWarning, InputError
from distmono.pipelines.question import Question, nested
from distmono.problems import LinearProblem
from distmono.serving.requests import Derivative
from distmono.serving.versions import reading_model
from distmono.solvers import solve


@torch.enable_grad()
def product(
    asked: Derivative, inputs: Mapping[str, Any], function: Callable[[Mapping[str, Any]], Any]
) -> Fields:
    """The gradient under the input's name, or the Jacobian's action under the output's."""
    source = as_tensor(inputs[asked.source], asked.source).clone().requires_grad_()
    output = function({**inputs, asked.source: source}).flatten()
    vector = torch.tensor(asked.vector).flatten()

    def gradient(number: Tensor) -> Tensor:
        return torch.autograd.grad(number, source, retain_graph=True, materialize_grads=True)[0]

    def rate(number: Tensor) -> Tensor:
        return (gradient(number).flatten().conj().cpu() * vector).real.sum()

    if asked.forward:
        rates = [rate(y.real) + 1j * rate(y.imag) if y.is_complex() else rate(y) for y in output]
        return as_fields({asked.output: torch.stack(rates)})
    if output.is_complex() and not vector.is_complex():
        raise InputError(f'{asked.output} is complex; add it to "complex" in config')
    total = (vector.to(output.device).conj() * output).real.sum()
    return as_fields({asked.source: gradient(total)})


def of_a_solve(
    problem: LinearProblem, fields: Mapping[str, Any], question: Question, asked: Derivative
) -> Fields:
    """Solve, and return the `product` from adjoint solves, with a `status` that covers them all."""
    status: list[str] = []

    def output(fields: Mapping[str, Any]) -> Any:
        system = problem.system(**nested(fields))
        system.check_steady()
        with reading_model():
            found = solve(
                system,
                rtol=question.rtol,
                model=question.model,
                max_steps=question.max_steps,
                field=question.field,
            )
        status.extend(found.status)
        if asked.output.startswith("flux_"):
            return found.flux(asked.output.removeprefix("flux_"))
        return getattr(found, asked.output)

    with warnings.catch_warnings(record=True, action="always", category=ConvergenceWarning) as told:
        answer = product(asked, fields, output)
    if set(status) == {"converged"} and any(one.category is ConvergenceWarning for one in told):
        status = ["stalled"]
    return answer | {"status": np.array(status)}

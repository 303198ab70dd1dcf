"""The deployments that compute. Each call names a model version, so no answer mixes two."""

import asyncio
import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from distmono.core.arrays import Fields, as_fields, as_tensor
from distmono.core.errors import ConvergenceWarning, InputError
from distmono.model.model import Model, load
from distmono.pipelines.question import Question, nested
from distmono.problems import LinearProblem
from distmono.runtime import worker
from distmono.runtime.ray_internals import keep_on_loopback
from distmono.serving.replica import TooSlow
from distmono.serving.requests import Gradient, Solve
from distmono.serving.settings import ServiceSettings
from distmono.serving.versions import (
    ModelChanged,
    Reference,
    open_version,
    reading_model,
    warm_up,
)
from distmono.solvers import solve
from distmono.trees import Prediction
from distmono.work import stopping
from distmono.work.runner import Result
from distmono.work.timing import CPU, Stopwatch


class _Backend:
    """The base class of the computing deployments, which keeps two versions of the model.

    They are the newest that was asked for, and the one before it for requests under way.
    """

    def __init__(self, settings: ServiceSettings) -> None:
        keep_on_loopback()
        self._settings, self._device = settings, worker.device()
        self._models: dict[Reference, Model] = {}
        # One call computes at a time, while the event loop stays free for Serve's own probes.
        self._thread = ThreadPoolExecutor(1)

    async def ping(self) -> None:
        pass

    def _model(self, version: Reference) -> Model:
        if version not in self._models:
            with reading_model():
                found, model, _ = open_version(version.folder, self._settings.memory_mb)
            if found != version:
                raise ModelChanged("another version has been published")
            self._models = dict([*self._models.items(), (version, model)][-2:])
        return self._models[version]

    async def _in_turn(self, work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._thread.submit(torch.no_grad()(work)))

    def _on_device(self, array: np.ndarray, name: str) -> torch.Tensor:
        return as_tensor(array, name).to(self._device)


class ExpertPool(_Backend):
    """The deployment that runs the experts of the leaves it is sent, loading each on demand."""

    def __init__(self, settings: ServiceSettings) -> None:
        super().__init__(settings)
        warm_up(load(settings.model), Model.answer)

    async def __call__(
        self, version: Reference, x: Fields, leaf: np.ndarray, gradient: Gradient | None = None
    ) -> Fields:
        """Return `y`, with `error` if the model has bounds; or the `gradient`, if asked for."""

        def work() -> Fields:
            model = self._model(version)
            inputs, leaves = self._inputs(model, x), self._on_device(leaf, "leaf")

            def ask(inputs: Mapping[str, Any]) -> Prediction:
                with reading_model():
                    if mono := model.mono:
                        return mono.answer(inputs, leaves, None, bool(mono.bound))
                    return model.answer(inputs)

            if gradient:
                return _pulled_back(gradient, inputs, lambda inputs: ask(inputs).y)
            return as_fields({k: v for k, v in ask(inputs).arrays().items() if k in ("y", "error")})

        return await self._in_turn(work)

    def _inputs(self, model: Model, x: Fields) -> dict[str, torch.Tensor]:
        if mono := model.mono:
            # The ingress has checked x, so any NaN lies outside the model's mask.
            x = {
                part.key: own if part.mask is None else np.nan_to_num(own, posinf=0, neginf=0)
                for part, own in zip(mono.source.parts, mono.source.named(x), strict=True)
            }
        return {name: self._on_device(values, name) for name, values in x.items()}


class SolverPool(_Backend):
    """Runs a whole solve, with the experts and the learned corrector in this process.

    One that `yields` computes at a low priority, so that it slows nothing else on its machine.
    """

    def __init__(self, settings: ServiceSettings, yields: bool) -> None:
        super().__init__(settings)
        model = load(settings.model)
        problem = model.problem
        if isinstance(problem, LinearProblem):
            # The kernels compile now, and not within the first request's time limit.
            with warnings.catch_warnings(action="ignore"), suppress(InputError):
                solve(problem.system(**problem.draw(1, 0)), max_steps=2)
        if yields and sys.platform == "linux":  # where a priority belongs to one thread
            self._thread.submit(os.nice, 10)

    async def __call__(self, version: Reference, asked: Solve, allowance: float | None) -> Fields:
        """Run a solve, and stop it if the call is cancelled.

        It raises `TooSlow` after `allowance` seconds of CPU time, unless that is None.
        """
        abandoned = threading.Event()

        def work() -> Fields:
            model, watch = self._model(version), Stopwatch(CPU)

            def check() -> None:
                if abandoned.is_set() or (allowance and watch.elapsed > allowance):
                    raise TooSlow

            with stopping.checking(check):
                return self._solve(model, asked)

        try:
            return await self._in_turn(work)
        finally:
            abandoned.set()

    def _solve(self, model: Model, asked: Solve) -> Fields:
        problem = model.problem
        if asked.shape:
            problem = replace(problem, grid=problem.grid.with_shape(asked.shape))
        # Only `fixed` may hold NaN, and it follows the other fields to their device.
        given = {k: v if k == "fixed" else self._on_device(v, k) for k, v in asked.fields.items()}
        question = replace(asked.question, model=model, guard=reading_model)
        if asked.gradient:
            return _solve_and_pull_back(problem, given, question, asked.gradient)
        answer = question.answer(problem, given)
        del answer["method"]
        return answer if asked.shape else answer | {"u": np.moveaxis(answer["u"], 0, -1)}


def _solve_and_pull_back(
    problem: LinearProblem, fields: Mapping[str, Any], question: Question, gradient: Gradient
) -> Fields:
    """Solve, and return the gradient from one adjoint solve, with a `status` that covers both."""
    status: list[str] = []

    def output(fields: Mapping[str, Any]) -> Any:
        system = problem.system(**nested(fields))
        system.check_steady()
        with reading_model():
            found = solve(
                system, rtol=question.rtol, model=question.model, max_steps=question.max_steps
            )
        status.extend(found.status)
        return found.u if gradient.output == "u" else found.flux(gradient.output.partition("_")[2])

    with warnings.catch_warnings(record=True, action="always", category=ConvergenceWarning) as told:
        answer = _pulled_back(gradient, fields, output)
    if set(status) == {"converged"} and any(one.category is ConvergenceWarning for one in told):
        status = ["stalled"]
    return answer | {"status": np.array(status)}


@torch.enable_grad()
def _pulled_back(
    gradient: Gradient, inputs: Mapping[str, Any], function: Callable[[Mapping[str, Any]], Any]
) -> Fields:
    source = torch.as_tensor(inputs[gradient.source]).clone().requires_grad_()
    output = function({**inputs, gradient.source: source})
    weights = torch.tensor(gradient.weights, device=output.device)
    if output.is_complex() and not weights.is_complex():
        raise InputError(f'{gradient.output} is complex; add it to "complex" in config')
    total = (weights.conj().flatten() * output.flatten()).real.sum()
    return as_fields(
        {gradient.source: torch.autograd.grad(total, source, materialize_grads=True)[0]}
    )

"""The deployments that compute. Each call names a model version, so no answer mixes two."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from distmono.core.arrays import Fields, as_fields, as_tensor
from distmono.model.model import Model, load
from distmono.model.predictors.predictor import Wanted
from distmono.pipelines.question import samples_first
from distmono.runtime import worker
from distmono.runtime.ray_internals import keep_on_loopback
from distmono.serving import derivatives
from distmono.serving.replica import TooSlow
from distmono.serving.requests import Derivative, Solve, unknowns_of
from distmono.serving.settings import ServiceSettings
from distmono.serving.solves import SMALL_VALUES
from distmono.serving.versions import ModelChanged, Reference, open_version, reading_model
from distmono.serving.warming import warm_predictions, warm_solves
from distmono.solvers.learning import Knowledge
from distmono.trees import Prediction
from distmono.work import stopping
from distmono.work.runner import Result
from distmono.work.timing import CPU, Stopwatch

_FOR_LEARNING = 0.25  # the share of a solver's memory that a basis of its own may take


class _Backend:
    """The base class of the computing deployments, which keeps two versions of the model.

    They are the newest that was asked for, and the one before it for requests under way.
    """

    def __init__(self, settings: ServiceSettings) -> None:
        keep_on_loopback()
        self._settings, self._device = settings, worker.device()
        self._leaves_mb = settings.memory_mb
        self._models: dict[Reference, Model] = {}
        # One call computes at a time, while the event loop stays free for Serve's own probes.
        self._thread = ThreadPoolExecutor(1)

    async def ping(self) -> None:
        pass

    def _model(self, version: Reference) -> Model:
        if version not in self._models:
            with reading_model():
                found, model, _ = open_version(version.folder, self._leaves_mb)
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
        warm_predictions(load(settings.model, device=self._device), Model.answer)

    async def __call__(
        self,
        version: Reference,
        x: Fields,
        leaf: np.ndarray,
        field: bool = True,
        derivative: Derivative | None = None,
    ) -> Fields:
        """Return the answer, with `error` if the model has bounds; or else the `derivative`."""

        def work() -> Fields:
            predictor, leaves = self._model(version).predicting(), self._on_device(leaf, "leaf")
            wanted = Wanted(predictor.has_bounds, leaves, field=field, device=self._device)

            def ask(inputs: Mapping[str, Any]) -> Prediction:
                with reading_model():
                    return predictor.answer(inputs, wanted)

            if derivative:
                return derivatives.product(derivative, x, lambda inputs: ask(inputs).y)
            answer = ask(x)
            bound = {} if answer.error is None else {"error": answer.error}
            return as_fields({predictor.output(field).name: answer.y} | bound)

        return await self._in_turn(work)

    async def roll_out(self, version: Reference, x: Fields, steps: int) -> Fields:
        """Return a time stepper's roll-out, and stop it if the call is cancelled."""
        abandoned = threading.Event()

        def check() -> None:
            if abandoned.is_set():
                raise TooSlow

        def work() -> Fields:
            predictor = self._model(version).predicting()
            predictor.check_steps(steps, x)
            with reading_model(), stopping.checking(check):
                answer = predictor.answer(x, Wanted(device=self._device, steps=steps))
            return as_fields(answer.arrays())

        try:
            return await self._in_turn(work)
        finally:
            abandoned.set()


class SolverPool(_Backend):
    """Runs a whole solve, with the experts and the learned corrector in this process.

    It keeps what it learns of a family from one request to the next, as a `Solver` does.
    One that `yields` computes at a low priority, so that it slows nothing else on its machine.
    """

    def __init__(self, settings: ServiceSettings, yields: bool) -> None:
        super().__init__(settings)
        self._leaves_mb = (1 - _FOR_LEARNING) * settings.memory_mb
        self._learned = WeakKeyDictionary[Model, Knowledge]()
        warm_solves(load(settings.model), self._device)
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
                if allowance and _needs_a_large_mesh(model, asked):
                    raise TooSlow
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
        if model not in self._learned:
            self._learned[model] = Knowledge(int(_FOR_LEARNING * self._settings.memory_mb * 2**20))
        learned = self._learned[model]
        question = replace(asked.question, model=model, knowledge=learned, guard=reading_model)
        if asked.derivative:
            return derivatives.of_a_solve(problem, given, question, asked.derivative)
        answer = question.answer(problem, given)
        del answer["method"]
        return answer if asked.shape else samples_first(answer)


def _needs_a_large_mesh(model: Model, asked: Solve) -> bool:
    """Whether a solve that keeps few outputs must form many unknowns to find them."""
    unknowns, question = unknowns_of(model.problem), asked.question
    if question.field or asked.samples * unknowns <= SMALL_VALUES:
        return False
    if question.times:
        return True
    system = model.problem.system(**asked.fields)
    with reading_model():
        verified = model.outputs(system, question.rtol)
    unverified = asked.samples if verified is None else int((~verified.converged).sum())
    return unverified * unknowns > SMALL_VALUES

"""The deployments that compute. Each call names a model version, so no answer mixes two."""

import asyncio
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from distmono.core.arrays import Fields, as_fields, as_tensor
from distmono.core.runner import Result
from distmono.model.model import Model, load
from distmono.problems import LinearProblem
from distmono.problems.question import Question
from distmono.runtime import worker
from distmono.runtime.ray_internals import keep_on_loopback
from distmono.runtime.serving.settings import ServiceSettings
from distmono.runtime.serving.versions import ModelChanged, Reference, open_version, reading_model
from distmono.solvers import solve


class _Backend:
    """Holds the newest version that was asked for, and the one before for requests under way."""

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
    """Answers for whichever leaves it is sent, loading each expert when it is first needed."""

    async def __call__(self, version: Reference, x: Fields, leaf: np.ndarray) -> Fields:
        """`y`, and `error` if the model has bounds."""

        def work() -> Fields:
            mono, inputs = self._model(version).mixture(), {}
            for part, values in zip(mono.source.parts, mono.source.named(x), strict=True):
                # The ingress has checked x, so any NaN lies outside the model's mask.
                finite = values if part.mask is None else np.nan_to_num(values, posinf=0, neginf=0)
                inputs[part.key] = self._on_device(finite, part.key)
            with reading_model():
                answer = mono.answer(inputs, self._on_device(leaf, "leaf"), None, bool(mono.bound))
            return as_fields({k: v for k, v in answer.arrays().items() if k in ("y", "error")})

        return await self._in_turn(work)


class SolverPool(_Backend):
    """Runs a whole solve, with the experts and the learned corrector in this process."""

    def __init__(self, settings: ServiceSettings) -> None:
        super().__init__(settings)
        problem = load(settings.model).problem
        if isinstance(problem, LinearProblem):
            # The kernels compile now, and not within the first request's time limit.
            with warnings.catch_warnings(action="ignore"):
                solve(problem.system(**problem.draw(1, 0)), max_steps=2)

    async def __call__(
        self,
        version: Reference,
        shape: tuple[int, ...],
        fields: Mapping[str, np.ndarray],
        question: Question,
    ) -> dict[str, np.ndarray]:
        def work() -> dict[str, np.ndarray]:
            model = self._model(version)
            problem = model.problem
            if shape:
                problem = replace(problem, grid=problem.grid.with_shape(shape))
            # Only `fixed` may hold NaN, and it follows the other fields to their device.
            given = {k: v if k == "fixed" else self._on_device(v, k) for k, v in fields.items()}
            answer = replace(question, model=model, guard=reading_model).answer(problem, given)
            del answer["method"]
            return answer if shape else answer | {"u": np.moveaxis(answer["u"], 0, -1)}

        return await self._in_turn(work)

"""The HTTP ingress deployment. It assigns inputs to leaves and picks the model version."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import numpy as np
from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle

from distmono.core.arrays import Fields
from distmono.core.errors import InputError, StorageBusy
from distmono.model import folder as model_folder
from distmono.model.model import Model
from distmono.problems import LinearProblem
from distmono.runtime.ray_internals import has_replica, keep_on_loopback
from distmono.serving import requests
from distmono.serving.batching import Answer, Batcher, detached, split
from distmono.serving.gate import Gate
from distmono.serving.listener import Endpoint, Listener
from distmono.serving.metrics import Tally
from distmono.serving.replica import Unavailable, call, logger
from distmono.serving.requests import Derivative, Predict
from distmono.serving.routes import routes
from distmono.serving.settings import ServiceSettings
from distmono.serving.solves import Solves
from distmono.serving.versions import ModelChanged, Version, open_version
from distmono.serving.warming import warm_predictions

_POLL_SECONDS = 2
_BATCH_VALUES = 1 << 20


class Ingress:
    _listener: Listener | None = None

    async def __init__(  # type: ignore[misc]
        self,
        settings: ServiceSettings,
        token_digest: bytes | None,
        pools: Sequence[DeploymentHandle],
        solver: DeploymentHandle,
        slow_solver: DeploymentHandle,
        metrics: DeploymentHandle,
        endpoint: Endpoint | None = None,
    ) -> None:
        """Load the model and build the routes.

        The replica listens at `endpoint` if one is given, and otherwise only behind Serve's proxy.
        """
        keep_on_loopback()
        self._settings = settings
        self._pools, self._solvers, self._metrics = pools, [solver, slow_solver], metrics
        for handle in (*pools, solver, slow_solver):
            has_replica(handle)  # The first call only subscribes to the replicas' state.
        self._solves = Solves(settings, solver, slow_solver)
        self._waking: dict[str, asyncio.Task[None]] = {}
        self._open = partial(open_version, settings.model, settings.memory_mb)
        self.version = self._open()
        warm_predictions(self.version.model, Model.assign)
        self._batcher, self._tally = Batcher(self._predict_batch, _BATCH_VALUES), Tally()
        self._reloading = asyncio.Lock()
        self._upkeep = detached(self._poll())
        self._app = routes(self, settings.limits)
        self._app.add_middleware(Gate, settings, token_digest, self._observe)
        self._listener = Listener(self._app, endpoint) if endpoint else None

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def check_health(self) -> None:
        if self._listener:
            self._listener.check()

    async def __del__(self) -> None:
        """Close the listener. Serve awaits this when a replica stops, even if its start failed."""
        if self._listener:
            await self._listener.close()

    def _observe(self, route: str, status: int, seconds: float) -> None:
        self._tally.requests.append((route, status, seconds))

    async def predict(self, fields: Fields, derivative: Derivative | None = None) -> Answer:
        asked = requests.checked_inputs(fields, self.version.model, self._settings.limits)
        if derivative:
            return await self._with_one_version(partial(self._differentiate, asked, derivative))
        if asked.steps:
            return await self._with_one_version(partial(self._roll_out, asked))
        layout = sorted((name, x.shape[1:], x.dtype.str) for name, x in asked.x.items())
        return await self._batcher.submit((asked.field, *layout), asked, asked.values)

    async def solve(self, fields: Fields, derivative: Derivative | None = None) -> Answer:
        async def ask(version: Version) -> Fields:
            solve = requests.checked_solve(fields, version.model, self._settings.limits)
            if derivative:
                solve = solve._replace(derivative=derivative, rows=None)
            return await self._solves.answer(version.reference, solve)

        arrays, version = await self._with_one_version(ask)
        self._tally.statuses.update(arrays["status"].tolist())
        return arrays, version

    async def check_ready(self) -> None:
        needed = [*self._pools] if self.version.model.predictor else []
        if isinstance(self.version.model.problem, LinearProblem):
            needed += self._solvers
        for handle in needed:
            if not has_replica(handle):
                # One that the first version did not need starts only when it is called.
                self._wake(handle)
                raise Unavailable(f"{handle.deployment_name} has no running replica")

    def _wake(self, handle: DeploymentHandle) -> None:
        if (name := handle.deployment_name) not in self._waking or self._waking[name].done():
            self._waking[name] = detached(call(handle.options(method_name="ping")))

    async def metrics(self) -> bytes:
        await self._report()
        return await self._metrics.text.remote()

    async def _predict_batch(self, members: Sequence[Predict]) -> list[Answer]:
        inputs, field = [member.x for member in members], members[0].field
        x = inputs[0]
        if len(inputs) > 1:
            x = {name: np.concatenate([one[name] for one in inputs]) for name in x}
        # A batch belongs to no one request, so it needs a time limit of its own.
        async with asyncio.timeout(self._settings.limits.seconds):
            arrays, version = await self._with_one_version(partial(self._dispatch, x, field))
        self._tally.batches += 1
        self._tally.leaves.update(arrays["leaf"].tolist())
        self._tally.unfamiliar += int(arrays["unfamiliar"].sum())
        return split((arrays, version), [len(next(iter(one.values()))) for one in inputs])

    async def _differentiate(
        self, asked: Predict, derivative: Derivative, version: Version
    ) -> Fields:
        """Compute the derivative for one sample, on the pool that holds its leaf."""
        leaf, _ = await asyncio.to_thread(version.model.assign, asked.x)
        pool = self._pools[leaf[0] % len(self._pools)]
        return await call(pool, version.reference, asked.x, leaf, asked.field, derivative)

    async def _roll_out(self, asked: Predict, version: Version) -> Fields:
        """Roll out on one pool. The leaves change with each step, so any pool will do."""
        pool = random.choice(self._pools).options(method_name="roll_out")
        return await call(pool, version.reference, asked.x, asked.steps)

    async def _dispatch(self, x: Fields, field: bool, version: Version) -> Fields:
        """Make one call to each pool that holds a leaf of the batch."""
        leaf, unfamiliar = await asyncio.to_thread(version.model.assign, x)
        pool = leaf % len(self._pools)
        rows = {number: np.flatnonzero(pool == number) for number in set(pool.tolist())}
        shares = {
            n: ({name: v[own] for name, v in x.items()}, leaf[own]) for n, own in rows.items()
        }
        parts = await asyncio.gather(
            *(call(self._pools[n], version.reference, *share, field) for n, share in shares.items())
        )
        arrays = {k: np.empty((len(leaf), *v.shape[1:]), v.dtype) for k, v in parts[0].items()}
        for own, part in zip(rows.values(), parts, strict=True):
            for name, values in part.items():
                arrays[name][own] = values
        name = version.model.predicting().output(field).name
        return {name: arrays.pop(name), "leaf": leaf, "unfamiliar": unfamiliar} | arrays

    async def _with_one_version(
        self, ask: Callable[[Version], Awaitable[dict[str, np.ndarray]]]
    ) -> Answer:
        """Call `ask` on the current version, and retry on the new one if that is replaced."""
        while True:
            version = self.version
            try:
                return await ask(version), version.name
            except ModelChanged as error:
                if not await self._reload():
                    await asyncio.sleep(0.25)
                elif self.version is version:
                    logger.error("The model cannot be read: %s", error)
                    raise Unavailable("the model's files cannot be read; see the log") from error

    async def _reload(self) -> bool:
        """Load a newly published version, if any. False if the folder holds no valid model."""
        async with self._reloading:
            try:
                published = await asyncio.to_thread(model_folder.digest, self._settings.model)
                if published != self.version.name:
                    self.version = await asyncio.to_thread(self._open)
                    logger.info("Serving version %s.", self.version.name)
            except (InputError, StorageBusy) as error:
                logger.warning("Keeping version %s: %s", self.version.name, error)
                return False
            return True

    async def _report(self) -> None:
        tally, self._tally = self._tally, Tally()
        tally.solve_batches, self._solves.batches = self._solves.batches, 0
        if tally != Tally():
            await self._metrics.add.remote(tally)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self._reload()
                await asyncio.wait_for(self._report(), 10)
            except Exception:
                logger.exception("Upkeep failed, and will be tried again.")

"""Dynamic batching: concurrent requests share one call to each expert pool."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distmono.core.arrays import Fields
from distmono.core.errors import InputError

Answer = tuple[dict[str, np.ndarray], str]
"""Arrays with a row for each sample, and the version of the model that gave them."""

_MOST_VALUES = 1 << 20
_PATIENCE = 0.025


def detached(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task outside the request's context, which Serve cancels if the client hangs up."""
    return asyncio.create_task(work, context=contextvars.Context())


@dataclass
class _Batch:
    members: list[tuple[Fields, asyncio.Future[Answer]]] = field(default_factory=list)
    values: int = 0


class Batcher:
    """Sends a request at once when idle, and otherwise batches until a running batch ends."""

    def __init__(self, run: Callable[[Fields], Awaitable[Answer]]) -> None:
        self._run = run
        self._gathering: dict[tuple[Any, ...], _Batch] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._running: set[asyncio.Task[Any]] = set()

    async def submit(self, x: Fields, values: int) -> Answer:
        """Predict for the inputs `x`. `values` counts the elements of the largest array."""
        kind = tuple((name, x[name].shape[1:], x[name].dtype) for name in sorted(x))
        batch = self._gathering.get(kind)
        if batch is None or batch.values + values > _MOST_VALUES:
            batch = self._gathering[kind] = _Batch()
            task = detached(self._send(kind, batch))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        answer = asyncio.get_running_loop().create_future()
        batch.members.append((x, answer))
        batch.values += values
        return await answer

    async def _send(self, kind: tuple[Any, ...], batch: _Batch) -> None:
        if self._running and batch.values < _MOST_VALUES:
            await asyncio.wait(self._running, timeout=_PATIENCE, return_when="FIRST_COMPLETED")
        if self._gathering.get(kind) is batch:
            del self._gathering[kind]
        task = asyncio.create_task(self._answer(batch.members))
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    async def _answer(self, members: list[tuple[Fields, asyncio.Future[Answer]]]) -> None:
        inputs = [x for x, _ in members]
        try:
            joined = {
                k: np.concatenate([x[k] for x in inputs]) if inputs[1:] else v
                for k, v in inputs[0].items()
            }
            arrays, version = await self._run(joined)
        except Exception as error:
            if isinstance(error, InputError) and len(members) > 1:
                # The fault is one client's, and its message must count that client's samples.
                half = len(members) // 2
                await asyncio.gather(self._answer(members[:half]), self._answer(members[half:]))
            for _, answer in members:
                if not answer.done():
                    answer.set_exception(error)
            return
        start = 0
        for x, answer in members:
            end = start + len(next(iter(x.values())))
            if not answer.done():
                rows = {name: array[start:end] for name, array in arrays.items()}
                answer.set_result((rows, version))
            start = end

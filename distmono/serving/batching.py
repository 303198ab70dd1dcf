"""Dynamic batching: concurrent requests of one kind share a call."""

import asyncio
import contextvars
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

Request = TypeVar("Request")

Answer = tuple[dict[str, np.ndarray], str]
"""Arrays with a row for each sample, and the version of the model that gave them."""

_PATIENCE, _PATIENCE_IN_A_CROWD = 0.025, 0.05
_MEMORY = 1.0  # seconds for which a crowd of clients is expected to stay
# Up to this many bytes, a hand-over to a thread costs more than the work that it moves.
INLINE_BYTES = 1 << 17


def detached(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task outside the request's context, which Serve cancels if the client hangs up."""
    return asyncio.create_task(work, context=contextvars.Context())


@dataclass
class _Batch:
    members: list[tuple[Any, asyncio.Future[Answer]]] = field(default_factory=list)
    values: int = 0
    large_enough: asyncio.Event = field(default_factory=asyncio.Event)


class _Crowd:
    """How many requests of the busiest kind have lately been under way at once."""

    def __init__(self) -> None:
        self._present = Counter[Hashable]()
        self._kind, self._peak, self._seen = None, 0, -math.inf

    def enter(self, kind: Any) -> None:
        self._present[kind] += 1
        now = time.monotonic()
        if self._present[kind] >= self._peak or now - self._seen > _MEMORY:
            self._kind, self._peak, self._seen = kind, self._present[kind], now

    def leave(self, kind: Hashable) -> None:
        self._present[kind] -= 1
        if not self._present[kind]:
            del self._present[kind]

    def half(self, kind: Hashable) -> int:
        """The size of batch to wait for. The other half can arrive while it runs."""
        return math.ceil(self._peak / 2) if kind == self._kind else 1


class Batcher(Generic[Request]):
    """Joins concurrent requests of one kind into batches.

    A request is sent at once if no batch is running. Otherwise requests gather until a running
    batch ends, or for `_PATIENCE` seconds at most. `run` takes a batch's requests and returns an
    answer for each. Requests are joined only up to a total of `most_values` values.

    A call costs several times as much as a small request's share of it. So while many clients are
    active, a batch also waits a little for half of them.
    """

    def __init__(
        self, run: Callable[[Sequence[Request]], Awaitable[Sequence[Answer]]], most_values: int
    ) -> None:
        self._run, self._most_values = run, most_values
        self._crowd = _Crowd()
        self._gathering: dict[Hashable, _Batch] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._running: set[asyncio.Task[Any]] = set()

    async def submit(self, kind: Hashable, request: Request, values: int) -> Answer:
        batch = self._gathering.get(kind)
        if batch is None or batch.values + values > self._most_values:
            if batch is not None:
                batch.large_enough.set()
            batch = self._gathering[kind] = _Batch()
            task = detached(self._send(kind, batch))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        answer = asyncio.get_running_loop().create_future()
        batch.members.append((request, answer))
        batch.values += values
        self._crowd.enter(kind)
        if len(batch.members) >= self._crowd.half(kind) or batch.values >= self._most_values:
            batch.large_enough.set()
        try:
            return await answer
        finally:
            self._crowd.leave(kind)

    async def _send(self, kind: Hashable, batch: _Batch) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_IN_A_CROWD):
                await batch.large_enough.wait()
        if self._running and batch.values < self._most_values:
            await asyncio.wait(self._running, timeout=_PATIENCE, return_when="FIRST_COMPLETED")
        if self._gathering.get(kind) is batch:
            del self._gathering[kind]
        task = asyncio.create_task(self._answer(batch.members))
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    async def _answer(self, members: list[tuple[Request, asyncio.Future[Answer]]]) -> None:
        # A request whose client has gone, or whose time is up, has been cancelled.
        members = [(request, waiting) for request, waiting in members if not waiting.done()]
        if not members:
            return
        try:
            answers = await self._run([request for request, _ in members])
        except Exception as error:
            if len(members) > 1:
                # Any fault may be one client's, and its message must count that client's samples.
                half = len(members) // 2
                await asyncio.gather(self._answer(members[:half]), self._answer(members[half:]))
            for _, waiting in members:
                if not waiting.done():
                    waiting.set_exception(error)
            return
        for (_, waiting), answer in zip(members, answers, strict=True):
            if not waiting.done():
                waiting.set_result(answer)


def split(answer: Answer, counts: Sequence[int]) -> list[Answer]:
    """Split a batch's answer into one for each request, given their numbers of samples."""
    (arrays, version), ends = answer, np.cumsum(counts).tolist()
    return [
        ({name: array[end - count : end] for name, array in arrays.items()}, version)
        for end, count in zip(ends, counts, strict=True)
    ]


def with_finite_bounds(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Replace each infinite `error` by the largest double, for an answer in JSON.

    JSON has no infinity, and its null would pass for zero in a client's comparison.
    """
    if "error" not in arrays:
        return arrays
    return arrays | {"error": np.fmin(arrays["error"], np.finfo(float).max, dtype=float)}


async def by_size(size: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` inline if its data's `size` in bytes is small, and otherwise on a thread."""
    if size <= INLINE_BYTES:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)

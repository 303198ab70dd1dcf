"""Queueing of solves. Small ones are batched for one deployment, and slow ones go to another.

A solve is classed as small by its size, and is run again as slow if it exceeds its time allowance.
"""

import asyncio
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from ray.serve.handle import DeploymentHandle

from distmono.core.arrays import Fields
from distmono.serving.batching import Answer, Batcher, split
from distmono.serving.replica import TooSlow, Unavailable, call
from distmono.serving.requests import Solve
from distmono.serving.settings import ServiceSettings
from distmono.serving.versions import Reference

SMALL_VALUES = 1 << 17
CALLS_A_REPLICA = 2

# A small solve's allowance of CPU time. Multigrid needs about a tenth of it.
_SECONDS, _SECONDS_A_VALUE = 0.1, 1e-6


class _Member(NamedTuple):
    version: Reference
    solve: Solve


class Solves:
    """An ingress replica's queues of solves."""

    def __init__(
        self, settings: ServiceSettings, small: DeploymentHandle, slow: DeploymentHandle
    ) -> None:
        self._small, self._slow, self._limits = small, slow, settings.limits
        self._batcher = Batcher(self._run_batch, 2 * SMALL_VALUES)
        # Calls that no replica has room for wait here, since Serve would poll for each of them.
        self._turns = asyncio.Semaphore(CALLS_A_REPLICA * settings.most_replicas)
        self._slow_requests = self.batches = 0

    async def answer(self, version: Reference, solve: Solve) -> Fields:
        if solve.values <= SMALL_VALUES:
            with suppress(TooSlow):
                member = _Member(version, solve)
                if solve.rows is not None:
                    arrays, _ = await self._batcher.submit(_kind(member), member, solve.values)
                    # The batch's method may not suit this solve, which then runs again alone.
                    if (arrays["status"] == "converged").all():
                        return arrays
                return (await self._run_batch([member]))[0][0]
        return await self._slowly(version, solve)

    async def _slowly(self, version: Reference, solve: Solve) -> Fields:
        if self._slow_requests >= max(1, self._limits.pending_requests // 2):
            raise Unavailable("the service is at its limit of pending slow solves")
        self._slow_requests += 1
        try:
            async with self._turns:
                return await call(self._slow, version, solve._replace(rows=None), None)
        finally:
            self._slow_requests -= 1

    async def _run_batch(self, members: Sequence[_Member]) -> list[Answer]:
        version, solves = members[0].version, [member.solve for member in members]
        allowance = _SECONDS + _SECONDS_A_VALUE * sum(solve.values for solve in solves)
        whole = solves[0] if len(solves) == 1 else solves[0]._replace(fields=_joined(solves))
        # A batch belongs to no one request, so it needs a time limit of its own.
        async with asyncio.timeout(self._limits.seconds):
            arrays = await call(self._small, version, whole._replace(rows=None), allowance)
        self.batches += 1
        if len(solves) == 1:
            return [(arrays, version.name)]
        answers = split((arrays, version.name), [solve.samples for solve in solves])
        for (own, _), solve in zip(answers, solves, strict=True):
            if solve.lone and solve.question.field:
                own["u"] = own["u"][0]
        return answers


def _kind(member: _Member) -> Hashable:
    solve = member.solve
    layout = sorted((name, a.shape[1:], a.dtype.str) for name, a in (solve.rows or {}).items())
    return member.version, solve.shape, solve.question, tuple(layout)


def _joined(solves: Sequence[Solve]) -> Fields:
    """Concatenate the fields of several solves along the axis of samples.

    A field that is the same in all keeps one sample, so that a shared matrix is set up only once.
    """
    rows = [solve.rows or {} for solve in solves]
    shared = {
        name: first
        for name, first in rows[0].items()
        if len(first) == 1 and all(np.array_equal(own[name], first) for own in rows[1:])
    }
    if len(shared) == len(rows[0]):
        shared.popitem()  # Some field has to count the samples.
    return shared | {
        name: np.concatenate(
            [
                np.broadcast_to(own[name], (solve.samples, *own[name].shape[1:]))
                for own, solve in zip(rows, solves, strict=True)
            ]
        )
        for name in rows[0]
        if name not in shared
    }

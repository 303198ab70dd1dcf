"""Stages of training: a Ray Train trainer, whose workers take fits from a shared queue."""

import asyncio
import os
import tempfile
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import ray

from distmono.core.errors import InputError
from distmono.runtime import ray_internals, worker
from distmono.runtime.teams import Place, TeamBroken, join_team

Turn = list[ray.ObjectRef]
"""A list of at most one reference to a fit. The list keeps Ray from fetching it in transit."""

_LINGER = 10
"""The seconds for which workers wait for another stage. Starting new ones takes about as long."""


class Outcome(NamedTuple):
    kind: Literal["finished", "died", "no room"]
    reason: str = ""
    workers: int = 0  # that wait for another stage


class StageActor:
    """An actor that runs the trainer and hands out its fits.

    Each worker starts with one fit and then takes the next that is free. The costliest go first
    (longest-processing-time scheduling), which balances the load even where costs are misjudged.
    With fewer fits than workers, a team of workers shares a fit and exchanges its gradients.
    Nothing goes through `train.report`, a barrier that would make all wait for the slowest worker.
    """

    def __init__(self) -> None:
        self._trainer: asyncio.Task[Outcome] | None = None
        self._starts: list[asyncio.Queue[tuple[Place, Turn] | None]] = []
        self._lingering: asyncio.TimerHandle | None = None
        self._done = 0
        os.environ.update(
            RAY_CHDIR_TO_TRIAL_DIR="0",
            RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.25",
            # A process that warns workers to save before a pre-emption. Fits are saved already.
            RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",
        )

    async def run(
        self, runs: list[ray.ObjectRef], teams: list[int], gpus: float, patience: float
    ) -> Outcome:
        """Run a stage, whose first fits start at once on teams of these sizes.

        It uses the last stage's workers if they are still there, so the caller must `release`
        those that would not suit. New ones are waited for up to `patience` seconds.
        """
        self._rest, self._done, self._total = deque(runs[len(teams) :]), 0, len(runs)
        self._meetings: dict[int, tuple[str, int]] = {}
        self._finished = asyncio.get_running_loop().create_future()
        if self._lingering and self._trainer and not self._trainer.done():
            self._stop_lingering()
        else:
            await self.release()
            self._starts = [asyncio.Queue() for _ in range(sum(teams))]
            work = partial(_work, ray.get_runtime_context().current_actor)
            train = asyncio.to_thread(_train, work, sum(teams), gpus, patience)
            self._trainer = asyncio.create_task(train)
        places = (Place(n, rank, size) for n, size in enumerate(teams) for rank in range(size))
        for start, place in zip(self._starts, places, strict=False):
            start.put_nowait((place, [runs[place.team]]))
        await asyncio.wait([self._finished, self._trainer], return_when=asyncio.FIRST_COMPLETED)
        if not self._finished.done():
            return self._trainer.result()
        self._lingering = asyncio.get_running_loop().call_later(_LINGER, self._dismiss)
        return Outcome("finished", workers=len(self._starts))

    async def release(self) -> None:
        """End the idle workers, and wait until their resources are free."""
        self._dismiss()
        if self._trainer:
            await asyncio.wait([self._trainer])

    def _dismiss(self) -> None:
        self._stop_lingering()
        for start in self._starts:
            start.put_nowait(None)

    def _stop_lingering(self) -> None:
        if self._lingering:
            self._lingering.cancel()
        self._lingering = None

    async def first(self, worker: int) -> tuple[Place, Turn] | None:
        """Wait for a worker's first fit of a stage. None tells it to end."""
        return await self._starts[worker].get()

    def meeting(self, team: int, address: tuple[str, int] | None) -> tuple[str, int] | None:
        """Return a team's rendezvous address, or None until its leader has registered `address`."""
        return self._meetings.setdefault(team, address) if address else self._meetings.get(team)

    def next(self) -> Turn:
        """Count the caller's fit as done, and give it another if there is one."""
        self._done += 1
        if self._done == self._total:
            self._finished.set_result(None)
        return [self._rest.popleft()] if self._rest else []

    def done(self) -> int:
        return self._done


def _train(work: Callable[[], None], workers: int, gpus: float, patience: float) -> Outcome:
    from ray import train

    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = str(patience)
    scaling = train.ScalingConfig(
        num_workers=workers,
        use_gpu=gpus > 0,
        resources_per_worker={"CPU": 1, "GPU": gpus} if gpus else {"CPU": 1},
    )
    # Fits keep their own results, so Ray Train's folder holds nothing worth keeping.
    with tempfile.TemporaryDirectory(prefix="distmono-") as folder:
        try:
            ray_internals.trainer(work, scaling, folder).fit()
        except train.WorkerGroupError as error:
            for failure in error.worker_failures.values():
                # Unlike a worker's death, an error in a fit's own code would only recur.
                if isinstance(failure, InputError):
                    raise failure from None
                lost = isinstance(failure, TeamBroken)
                if not lost and not type(failure).__module__.startswith("ray."):
                    raise RuntimeError(str(error)) from error
            return Outcome("died", str(error))
        except train.TrainingFailedError as error:
            timed_out = ray_internals.is_startup_timeout(error)
            return Outcome("no room" if timed_out else "died", str(error))
    return Outcome("finished")


def _work(stage: Any) -> None:
    from ray import train

    device, rank = worker.device(), train.get_context().get_world_rank()
    while start := ray.get(stage.first.remote(rank)):
        place, turn = start
        while turn:
            with join_team(place, device, partial(_meeting, stage, place.team)):
                worker.call(ray.get(turn[0]), device)
            turn = [] if place.rank else ray.get(stage.next.remote())


def _meeting(stage: Any, team: int, address: tuple[str, int] | None) -> tuple[str, int] | None:
    return ray.get(stage.meeting.remote(team, address))

"""A stage of training: one Ray Train trainer, whose workers take fits from a shared queue."""

import os
import tempfile
import threading
from collections import deque
from functools import partial
from typing import Any, Literal, NamedTuple

import ray

from distmono.core.errors import InputError
from distmono.runtime import ray_internals, worker
from distmono.runtime.teams import Place, TeamBroken, joined


class Outcome(NamedTuple):
    kind: Literal["finished", "died", "no room"]
    reason: str = ""


class StageActor:
    """An actor that runs the trainer and hands out its fits.

    Each worker starts with one fit and then takes the next that is free. The costliest go first
    (longest-processing-time scheduling), which balances the load even where costs are misjudged.
    With fewer fits than workers, a team of workers shares a fit and exchanges its gradients.
    Nothing goes through `train.report`, a barrier that would make all wait for the slowest worker.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        os.environ.update(
            RAY_CHDIR_TO_TRIAL_DIR="0",
            RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.25",
            # A process that warns workers to save before a pre-emption. Fits are saved already.
            RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",
        )

    def load(self, runs: list[ray.ObjectRef], teams: list[int]) -> None:
        """The first fits start at once, on teams of these sizes."""
        self._first = [
            (Place(number, rank, size), [runs[number]])
            for number, size in enumerate(teams)
            for rank in range(size)
        ]
        self._rest, self._done = deque(runs[len(teams) :]), 0
        self._meetings: dict[int, tuple[str, int]] = {}

    def first(self, worker: int) -> tuple[Place, list[ray.ObjectRef]]:
        return self._first[worker]

    def meeting(self, team: int, address: tuple[str, int] | None) -> tuple[str, int] | None:
        """Where a team's leader waits for the others, once it has given that `address`."""
        return self._meetings.setdefault(team, address) if address else self._meetings.get(team)

    def next(self) -> list[ray.ObjectRef]:
        """Count the caller's fit as done, and give it another if there is one."""
        with self._lock:
            self._done += 1
            return [self._rest.popleft()] if self._rest else []

    def done(self) -> int:
        return self._done

    def run(self, gpus: float, patience: float) -> Outcome:
        """Run the loaded fits, waiting up to `patience` seconds for resources."""
        from ray import train

        os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = str(patience)
        work = partial(_work, ray.get_runtime_context().current_actor)
        scaling = train.ScalingConfig(
            num_workers=len(self._first),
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

    device = worker.device()
    place, turn = ray.get(stage.first.remote(train.get_context().get_world_rank()))
    while turn:
        with joined(place, device, lambda at: ray.get(stage.meeting.remote(place.team, at))):
            worker.call(ray.get(turn[0]), device)
        turn = [] if place.rank else ray.get(stage.next.remote())

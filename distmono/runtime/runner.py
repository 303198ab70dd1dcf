"""The `Runner` on Ray: tasks for `map`, and Ray Train for `train`."""

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
import torch
from ray.cloudpickle import CloudPickler
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distmono import files
from distmono.core.errors import InputError
from distmono.files.storage import shown
from distmono.runtime import resources, worker
from distmono.runtime.stage import Outcome, StageActor
from distmono.work.runner import Item, Progress, Result, StagedFit, stacked, team_sizes

_ATTEMPTS = 4
"""How many worker deaths a task or fit may cause before it counts as failed."""

# Without `max_calls=0`, Ray would start a new process for each task that has a GPU.
_task = ray.remote(num_cpus=1, max_retries=_ATTEMPTS - 1, max_calls=0)(worker.call)


class RayRunner:
    def __init__(self, demand: resources.Demand, progress: Progress) -> None:
        self._demand, self._progress = demand, progress
        self._stage: Any = None
        self._kept: resources.Demand | None = None  # the last stage's workers, who may still wait

    def map(
        self,
        label: str,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        *,
        gpu: bool = False,
    ) -> Iterator[Result]:
        self._release()
        demand = self._demand.for_device() if gpu else replace(self._demand, gpus=0)
        # Twice the room keeps every worker's next task queued, and lets an autoscaler see demand.
        limit = demand.workers or 2 * max(1, min(demand.room(resources.possible()), 1000))
        task, shared = _task.options(num_gpus=demand.gpus), ray.put(function)
        unread: deque[ray.ObjectRef] = deque()
        running: list[ray.ObjectRef] = []
        sent = 0
        self._progress(label, 0, len(items))
        try:
            for done in range(1, len(items) + 1):
                while True:
                    # Results wait in memory for slower ones before them, so those are bounded too.
                    while sent < len(items) and len(running) < limit and len(unread) < 4 * limit:
                        running.append(task.remote(shared, _Compact(items[sent])))
                        unread.append(running[-1])
                        sent += 1
                    if unread[0] not in running:
                        break
                    _, running = ray.wait(running, fetch_local=False)
                with worker.plain_input_errors():
                    result = ray.get(unread.popleft())
                self._progress(label, done, len(items))
                yield result
        finally:
            if ray.is_initialized():
                for unfinished in running:
                    ray.cancel(unfinished)

    def train(self, label: str, fits: Sequence[StagedFit]) -> None:
        """Run the fits as one stage. If a worker dies, retry the unfinished ones in another."""
        pending = _unfinished(fits)
        self._progress(label, len(fits) - len(pending), len(fits))
        demand, strikes, may_grow = self._demand.for_device(), 0, True
        while pending:
            useful = sum(fit.most_workers(demand.gpus) for fit in pending)
            wanted = min(useful, demand.workers or useful)
            ceiling = demand.room(resources.possible())
            if not ceiling:
                raise RuntimeError("the cluster has lost every node that could train")
            grows = may_grow and ceiling > demand.room(resources.present())
            workers = min(wanted, ceiling)
            # The last stage's workers stay if at most one of them would be idle.
            if self._kept not in [replace(demand, workers=n) for n in (workers, workers + 1)]:
                self._release()
                if not grows:
                    workers = max(1, min(wanted, demand.free_room(wanted)))
            demand_now = replace(demand, workers=workers)
            outcome = self._attempt(label, pending, len(fits), demand_now, grows)
            left = _unfinished(pending)
            if outcome.kind == "finished" and left:
                raise InputError(
                    f"a worker finished {shown(left[0].output)}, but it cannot be seen from here; "
                    "use a URI such as s3://bucket/run, or a shared disk"
                )
            if len(left) < len(pending):
                strikes = 0
            elif outcome.kind == "died":
                strikes += 1
            if strikes == _ATTEMPTS:
                raise RuntimeError(f"training workers died {strikes} times: {outcome.reason}")
            if outcome.kind == "no room":
                may_grow = False
                self._progress(f"{label} (waiting for busy workers)", 0, len(left))
            pending = left
            if not pending:
                self._progress(label, len(fits), len(fits))

    def _attempt(
        self,
        label: str,
        pending: list[StagedFit],
        total: int,
        demand: resources.Demand,
        grows: bool,
    ) -> Outcome:
        if self._stage is None:
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
            # Every idle worker has a call waiting in it.
            stage = ray.remote(StageActor).options(
                num_cpus=0, max_concurrency=2**16, scheduling_strategy=here
            )
            self._stage = stage.remote()
        workers = demand.workers or 1
        pieces = stacked(pending, workers, demand.gpus > 0)
        # By reference, so that each worker fetches only its own fits and the trainer none.
        runs = [ray.put(piece.run) for piece in pieces]
        teams = team_sizes(pieces[:workers], workers, demand.gpus)
        running = self._stage.run.remote(runs, teams, demand.gpus, 600 if grows else 30)
        self._kept = None
        shown_done = 0
        while not ray.wait([running], timeout=0.25)[0]:
            done = ray.get(self._stage.done.remote()) * len(pending) // len(runs)
            if shown_done < done < len(pending):
                self._progress(label, total - len(pending) + done, total)
                shown_done = done
        with worker.plain_input_errors():
            outcome = ray.get(running)
        if outcome.kind == "finished":
            self._kept = replace(demand, workers=outcome.workers)
        return outcome

    def _release(self) -> None:
        if self._kept:
            self._kept = None
            ray.get(self._stage.release.remote())

    def room(self) -> int:
        """How many tasks with `gpu` can run at once."""
        demand = self._demand.for_device()
        return demand.workers or demand.room(resources.possible())

    def close(self) -> None:
        """Kill the stage actor, and with it the training workers that it owns."""
        if self._stage is not None:
            with suppress(RayError):
                self._release()
            ray.kill(self._stage)


@dataclass(frozen=True)
class _Compact:
    """A wrapper that pickles `item` with only the elements that its tensors view.

    It unpickles as the item itself. Plain pickling would send a whole batch with each slice of it.
    """

    item: Any

    def __reduce__(self) -> tuple[Any, ...]:
        content = io.BytesIO()
        _SlicePickler(content, pickle.HIGHEST_PROTOCOL).dump(self.item)
        return pickle.loads, (content.getvalue(),)


class _SlicePickler(CloudPickler):
    def reducer_override(self, part: Any) -> Any:
        if type(part) is torch.Tensor and part.layout == torch.strided:
            core = part[tuple(slice(1 if step == 0 else None) for step in part.stride())]
            if core.untyped_storage().nbytes() > core.nbytes:
                return _expanded, (core.detach().clone(), part.shape)
        return super().reducer_override(part)


def _expanded(core: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return core.expand(shape)


def _unfinished(fits: Sequence[StagedFit]) -> list[StagedFit]:
    finished = files.each(files.exists, [fit.output for fit in fits])
    return [fit for fit, done in zip(fits, finished, strict=True) if not done]

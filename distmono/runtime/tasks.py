"""The two places where a `map`'s tasks can run: on Ray's own workers, and on the crew."""

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.cloudpickle import CloudPickler

from distmono.runtime import resources, worker
from distmono.runtime.crew import ATTEMPTS, Crew
from distmono.runtime.dispatcher import Lost
from distmono.runtime.worker import Done

_task = ray.remote(num_cpus=1, max_retries=ATTEMPTS - 1)(worker.task)


class PlainTasks:
    """Ray's tasks, which start on any free CPU and are retried one by one.

    They get no GPU. Ray would hand a process another GPU for its next task, and CUDA would go on
    using the first.
    """

    def __init__(self, function: Callable[[Any], Any], demand: resources.Demand) -> None:
        self._function = ray.put(function)
        # Twice the room keeps every worker's next task queued, and lets an autoscaler see demand.
        self.limit = demand.workers or 2 * max(1, min(demand.room(resources.possible()), 1000))

    def send(self, item: Any) -> ray.ObjectRef:
        return _task.remote(self._function, Compact(item))

    def result(self, sent: ray.ObjectRef) -> Done | None:
        with worker.plain_input_errors():
            return ray.get(sent)

    def cancel(self, unfinished: Sequence[ray.ObjectRef]) -> None:
        for sent in unfinished:
            ray.cancel(sent)


class CrewTasks:
    """Tasks on the crew, whose workers have started already and keep their GPUs."""

    def __init__(
        self, function: Callable[[Any], Any], demand: resources.Demand, crew: Crew, count: int
    ) -> None:
        self._function, self._crew = ray.put(function), crew
        self._demand, self._count = demand, count
        self._tickets: dict[ray.ObjectRef, int] = {}
        self._stale: set[ray.ObjectRef] = set()  # sent to workers whose loss is known
        crew.muster(demand, count)
        self.limit = demand.workers or 2 * crew.size

    def send(self, item: Any) -> ray.ObjectRef:
        if not self._crew.size:
            self._crew.muster(self._demand, self._count)
        sent = self._crew.submit([[self._function, ray.put(Compact(item))]])
        self._tickets |= sent
        return next(iter(sent))

    def result(self, sent: ray.ObjectRef) -> Done | None:
        """The task's result, or None if its worker was lost, so that it must be sent again."""
        done = ray.get(sent)
        del self._tickets[sent]
        if isinstance(done, Lost):
            if sent not in self._stale:
                self._stale = set(self._tickets)
                self._crew.note_loss(done)
            return None
        self._crew.note_progress()
        return done._replace(value=worker.opened(done))

    def cancel(self, unfinished: Sequence[ray.ObjectRef]) -> None:
        self._crew.withdraw([self._tickets[sent] for sent in unfinished])


@dataclass(frozen=True)
class Compact:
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

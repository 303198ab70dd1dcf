"""The driver's handle on the workers of Ray Train, which serve one stage after another."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distmono.runtime import resources
from distmono.runtime.dispatcher import Dispatcher, Lost, Piece
from distmono.runtime.resources import Demand

ATTEMPTS = 4
"""How many worker deaths a task or fit may cause before it counts as failed."""

# The seconds for which workers wait for another stage, which is about what new ones take to start,
# and for the first fits if they were started ahead of those.
_LINGER, _LINGER_AHEAD = 10, 120
# The seconds for which new workers are waited for, on nodes that exist and on nodes to come.
_PATIENCE, _PATIENCE_FOR_NODES = 60, 600


class Crew:
    """`size` workers, each with `gpus` of a GPU. The size is zero when there are none."""

    def __init__(self) -> None:
        self.size, self.gpus = 0, 0.0
        self._dispatcher: Any = None
        self._hiring: ray.ObjectRef | None = None
        self._tickets = itertools.count()
        self._stages = self._deaths = 0
        self._may_grow, self._linger = True, _LINGER

    def hire_ahead(self, demand: Demand, wanted: int) -> None:
        """Start workers without waiting for them, unless that would start nodes too."""
        self._linger = _LINGER_AHEAD
        if not (self._stages or self.suffices(demand, wanted) or self._grows(demand)):
            self._hire(demand, _most(demand, wanted), self._linger)

    def suffices(self, demand: Demand, wanted: int) -> bool:
        """Whether there are workers, and no more could be had for `wanted` pieces of work."""
        self._look()
        self._rest()
        return self._suffices(demand, _most(demand, wanted))

    @contextmanager
    def engaged(self, fits: bool) -> Iterator[None]:
        """Keep the workers for a stage of `fits` or of tasks, and let them wait for another."""
        if fits:
            self._linger = _LINGER
        self._stages += 1
        try:
            self._look()
            yield
        finally:
            self._stages -= 1
            self._deaths, self._may_grow = 0, True
            if ray.is_initialized():
                self._rest()

    def could_double(self, demand: Demand, wanted: int) -> bool:
        return self._may_grow and _most(demand, wanted) >= 2 * self.size

    def muster(self, demand: Demand, wanted: int) -> None:
        """Have workers for `wanted` pieces of work. Call it when none of those is under way."""
        size = _most(demand, wanted)
        if not size:
            raise RuntimeError("the cluster has lost every node that could train")
        # Idle workers would keep an autoscaler's nodes running, and those are paid for.
        wasteful = self.size > size + 1 and resources.autoscales()
        if wasteful or not self._suffices(demand, size):
            self._hire(demand, size, None)

    def submit(
        self, works: Sequence[Sequence[ray.ObjectRef]], members: Sequence[int] = ()
    ) -> dict[ray.ObjectRef, int]:
        """Queue pieces of work, the first on teams of so many `members`.

        Returns a reference to each one's `Done` or `Lost`, with its ticket.
        """
        sizes = itertools.chain(members, itertools.repeat(1))
        pieces = [Piece(next(self._tickets), work, next(sizes)) for work in works]
        self._call("add", pieces)
        return {self._dispatcher.result.remote(one.ticket): one.ticket for one in pieces}

    def withdraw(self, tickets: Sequence[int]) -> None:
        if tickets and ray.is_initialized():
            self._call("withdraw", tickets)

    def note_progress(self) -> None:
        self._deaths = 0

    def note_loss(self, lost: Lost) -> None:
        """Note that the trainer has ended, and raise if it keeps dying with nothing done."""
        self._look()
        if lost.kind == "no room":
            self._may_grow = False
        elif lost.kind == "died":
            self._deaths += 1
        if self._deaths == ATTEMPTS:
            raise RuntimeError(f"training workers died {ATTEMPTS} times: {lost.reason}")

    def make_room(self) -> None:
        """Let idle workers go if they hold more than half of the CPUs, which tasks now need."""
        if not self._stages and 2 * self.size > resources.total(resources.present(), "CPU"):
            self.dismiss()

    def dismiss(self) -> None:
        """End the workers, and wait until their resources are free."""
        if self.size:
            self.size = 0
            self._call("dismiss")

    def close(self, ray_stays: bool) -> None:
        """End the workers. Their resources are free only once dismissed, or when the job ends."""
        if self._dispatcher is not None:
            if ray_stays:
                with suppress(RayError):
                    ray.get(self._dispatcher.dismiss.remote(), timeout=_PATIENCE)
            ray.kill(self._dispatcher)
        self._dispatcher, self.size = None, 0

    def _suffices(self, demand: Demand, size: int) -> bool:
        return self.gpus == demand.gpus and self.size >= max(1, size)

    def _grows(self, demand: Demand) -> bool:
        now, later = demand.room(resources.present()), demand.room(resources.possible())
        return self._may_grow and later > now

    def _hire(self, demand: Demand, size: int, linger: float | None) -> None:
        self.dismiss()
        if self._dispatcher is None:
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
            # Every idle worker and every unfinished piece has a call waiting in it.
            options = {"num_cpus": 0, "max_concurrency": 2**20, "scheduling_strategy": here}
            self._dispatcher = ray.remote(Dispatcher).options(**options).remote()
        patience = _PATIENCE_FOR_NODES
        if not self._grows(demand):
            size, patience = max(1, min(size, demand.free_room(size))), _PATIENCE
        self.size, self.gpus = size, demand.gpus
        self._hiring = self._dispatcher.hire.remote(size, demand.gpus, patience, linger)

    def _look(self) -> None:
        """Keep the workers, or learn that they have gone."""
        if self.size and not self._call("keep"):
            self.size = 0

    def _rest(self) -> None:
        if self.size and not self._stages:
            self._call("rest", self._linger)

    def _call(self, method: str, *arguments: Any) -> Any:
        """Call the dispatcher and wait, since an asynchronous actor keeps no order of calls."""
        if self._hiring is not None:
            ray.get(self._hiring)
            self._hiring = None
        return ray.get(getattr(self._dispatcher, method).remote(*arguments))


def _most(demand: Demand, wanted: int) -> int:
    """How many workers `wanted` pieces of work can have, once the cluster is at its largest."""
    return min(wanted, demand.workers or wanted, demand.room(resources.possible()))

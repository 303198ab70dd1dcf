"""The actor that runs a Ray Train trainer, whose workers take pieces of work from its queue."""

import asyncio
import os
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, Literal, NamedTuple

import ray

from distmono.runtime import ray_internals, worker
from distmono.runtime.teams import Place, TeamBroken, join_team
from distmono.runtime.worker import Done


class Piece(NamedTuple):
    """A fit, or a task and its item, for a team of `members`. It travels as references."""

    ticket: int
    references: Sequence[ray.ObjectRef]
    members: int = 1


class Lost(NamedTuple):
    """Why the trainer ended before a piece was done."""

    kind: Literal["dismissed", "died", "no room"]
    reason: str = ""


class Dispatcher:
    """Hands each piece, in the order given, to the first workers that are free.

    A worker holds its GPU for life, and serves stage after stage. Nothing goes through
    `train.report`, a barrier that would make all wait for the slowest worker.
    """

    def __init__(self) -> None:
        self._trainer: asyncio.Task[Lost] | None = None
        self._lingering: asyncio.TimerHandle | None = None
        self._results: dict[int, asyncio.Future[Done | Lost]] = {}
        self._clear(0)
        os.environ.update(
            RAY_CHDIR_TO_TRIAL_DIR="0",
            RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.25",
            # A process that warns workers to save before a pre-emption. Fits are saved already.
            RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",
        )

    def _clear(self, workers: int) -> None:
        self._size, self._dismissed = workers, False
        self._queue = deque[Piece]()
        self._actors: dict[int, Any] = {}
        self._idle: dict[int, asyncio.Future[tuple[Piece, Place] | None]] = {}
        self._meetings: dict[int, tuple[str, int]] = {}

    # The driver's calls

    async def hire(self, workers: int, gpus: float, patience: float, linger: float | None) -> None:
        """Replace the workers by new ones, which are waited for up to `patience` seconds."""
        await self.dismiss()
        self._clear(workers)
        work = partial(_work, ray.get_runtime_context().current_actor)
        self._trainer = asyncio.create_task(
            asyncio.to_thread(_train, work, workers, gpus, patience)
        )
        self._trainer.add_done_callback(self._lose_everything)
        if linger:
            self.rest(linger)

    def keep(self) -> bool:
        """Keep the workers until the next `rest`. Returns whether they are still there."""
        if self._lingering:
            self._lingering.cancel()
        return not (self._dismissed or self._trainer is None or self._trainer.done())

    def rest(self, seconds: float) -> None:
        """Let the workers go, unless they are kept within `seconds`."""
        if self.keep():
            self._lingering = asyncio.get_running_loop().call_later(seconds, self._send_away)

    async def dismiss(self) -> None:
        """End the workers, whatever they are doing, and wait until their resources are free."""
        if self.keep():
            self._send_away()
        if self._trainer:
            await asyncio.wait([self._trainer])

    def add(self, pieces: Sequence[Piece]) -> None:
        assert self._trainer
        for piece in pieces:
            self._results[piece.ticket] = asyncio.get_running_loop().create_future()
        if self._trainer.done():
            self._lose_everything(self._trainer)
        else:
            self._queue += pieces
            self._hand_out()

    def withdraw(self, tickets: Sequence[int]) -> None:
        """Drop these pieces, or their results if they have begun."""
        unwanted = set(tickets)
        self._queue = deque(piece for piece in self._queue if piece.ticket not in unwanted)
        for ticket in tickets:
            self._settle(ticket, Lost("dismissed"))

    async def result(self, ticket: int) -> Done | Lost:
        try:
            return await self._results[ticket]
        finally:
            del self._results[ticket]

    # The workers' calls

    async def arrive(self, rank: int, actor: Any) -> tuple[Piece, Place] | None:
        self._actors[rank] = actor
        return await self.next(rank)

    async def next(
        self, rank: int, ticket: int | None = None, done: Done | None = None
    ) -> tuple[Piece, Place] | None:
        """Take a worker's last result, and wait for its next piece. None tells it to end."""
        if ticket is not None and done is not None:
            self._settle(ticket, done)
        if self._dismissed:
            return None
        turn = self._idle[rank] = asyncio.get_running_loop().create_future()
        self._hand_out()
        return await turn

    def meeting(self, team: int, address: tuple[str, int] | None) -> tuple[str, int] | None:
        """Return a team's rendezvous address, or None until its leader has registered `address`."""
        return self._meetings.setdefault(team, address) if address else self._meetings.get(team)

    def _hand_out(self) -> None:
        if len(self._actors) < self._size:
            return
        while self._queue and self._queue[0].members <= len(self._idle):
            piece = self._queue.popleft()
            for place, rank in enumerate(sorted(self._idle)[: piece.members]):
                self._idle.pop(rank).set_result((piece, Place(piece.ticket, place, piece.members)))

    def _settle(self, ticket: int, result: Done | Lost) -> None:
        if ticket in self._results and not self._results[ticket].done():
            self._results[ticket].set_result(result)

    def _send_away(self) -> None:
        self._dismissed = True
        for rank, actor in self._actors.items():
            if rank not in self._idle:
                ray.kill(actor)
        self._wake_the_idle()

    def _wake_the_idle(self) -> None:
        while self._idle:
            self._idle.popitem()[1].set_result(None)

    def _lose_everything(self, trainer: "asyncio.Task[Lost]") -> None:
        error = trainer.exception()
        lost = Lost("died", repr(error)) if error else trainer.result()
        self._queue.clear()
        self._wake_the_idle()
        for ticket in self._results:
            self._settle(ticket, Lost("dismissed") if self._dismissed else lost)


def _train(work: Callable[[], None], workers: int, gpus: float, patience: float) -> Lost:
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
        except train.TrainingFailedError as error:
            timed_out = ray_internals.is_startup_timeout(error)
            return Lost("no room" if timed_out else "died", str(error))
    return Lost("dismissed")


def _work(dispatcher: Any) -> None:
    from ray import train

    import_module("distmono.model.fitting")  # now, while the driver may still be reading its data
    rank, actor = train.get_context().get_world_rank(), ray.get_runtime_context().current_actor
    turn = ray.get(dispatcher.arrive.remote(rank, actor))
    while turn:
        piece, place = turn
        done = worker.attempted(partial(_run, dispatcher, piece, place), passing=TeamBroken)
        # A team's result is its leader's, unless another member fails.
        told = done if place.rank == 0 or done.failed else None
        turn = ray.get(dispatcher.next.remote(rank, piece.ticket, told))


def _run(dispatcher: Any, piece: Piece, place: Place) -> Any:
    def meeting(address: tuple[str, int] | None) -> tuple[str, int] | None:
        return ray.get(dispatcher.meeting.remote(place.team, address))

    device = worker.device()
    function, *items = ray.get(list(piece.references))
    with join_team(place, device, meeting):
        return worker.call(function, items[0] if items else device)

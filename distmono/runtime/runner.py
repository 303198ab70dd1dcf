"""The `Runner` on Ray: fits on Ray Train's workers, and tasks there or on any free CPU."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import ray

from distmono import files
from distmono.core.errors import InputError
from distmono.files.storage import shown
from distmono.runtime import resources, worker
from distmono.runtime.crew import Crew
from distmono.runtime.dispatcher import Lost
from distmono.runtime.tasks import CrewTasks, PlainTasks
from distmono.runtime.worker import Done
from distmono.work import timeline
from distmono.work.agenda import Agenda
from distmono.work.runner import Item, Progress, Result, StagedFit, team_sizes


class RayRunner:
    def __init__(self, demand: resources.Demand, progress: Progress) -> None:
        self._demand, self._progress, self._crew = demand, progress, Crew()

    def expect(self, fits: int) -> None:
        self._crew.hire_ahead(self._demand.for_device(), fits)

    def map(
        self,
        label: str,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        *,
        gpu: bool = False,
    ) -> Iterator[Result]:
        demand = self._demand.for_device() if gpu else replace(self._demand, gpus=0)
        stage = timeline.begin(label)
        with ExitStack() as stack:
            with stage.waiting():
                tasks = self._place(function, len(items), demand, stack)
            yield from self._in_order(stage, tasks, items)

    def _place(
        self, function: Callable[[Any], Any], count: int, demand: resources.Demand, stack: ExitStack
    ) -> PlainTasks | CrewTasks:
        """Choose the crew if the tasks need GPUs, or if it is there and is large enough."""
        if count and (demand.gpus or self._crew.suffices(demand, count)):
            stack.enter_context(self._crew.engaged(fits=False))
            return CrewTasks(function, demand, self._crew, count)
        if count:
            self._crew.make_room()
        return PlainTasks(function, demand)

    def _in_order(
        self, stage: timeline.StageRecord, tasks: PlainTasks | CrewTasks, items: Sequence[Any]
    ) -> Iterator[Any]:
        label, sent = stage.label, 0
        unread: dict[int, ray.ObjectRef] = {}
        running: list[ray.ObjectRef] = []

        def send(number: int) -> None:
            unread[number] = tasks.send(items[number])
            running.append(unread[number])

        def wait_for(number: int) -> Done:
            nonlocal sent
            while True:
                # Results wait in memory for slower ones before them, so those are bounded too.
                last = min(len(items), number + 4 * tasks.limit)
                while sent < last and len(running) < tasks.limit:
                    send(sent)
                    sent += 1
                if unread[number] in running:
                    running[:] = ray.wait(running, fetch_local=False)[1]
                elif done := tasks.result(unread.pop(number)):
                    return done
                else:
                    send(number)

        began = time.time()
        self._progress(label, 0, len(items))
        try:
            for number in range(len(items)):
                with stage.waiting():
                    done = wait_for(number)
                stage.spans.append(timeline.Span(*_whereabouts(done, began), [str(number)]))
                self._progress(label, number + 1, len(items))
                yield done.value
        finally:
            if ray.is_initialized():
                tasks.cancel(running)

    def train(self, label: str, fits: Sequence[StagedFit]) -> None:
        """Run the fits as one stage. If a worker dies, new workers take the unfinished ones."""
        agenda = Agenda(label, fits, self._progress)
        if agenda.ready:
            with ExitStack() as stack:
                with agenda.stage.waiting():
                    stack.enter_context(self._crew.engaged(fits=True))
                _Shift(agenda, self._crew, self._demand.for_device(), self._say(label)).work()

    def _say(self, label: str) -> Callable[[str, int], None]:
        return lambda remark, left: self._progress(f"{label} ({remark})", 0, left)

    def room(self) -> int:
        """How many tasks with `gpu` can run at once."""
        demand = self._demand.for_device()
        return demand.workers or demand.room(resources.possible())

    def close(self, ray_stays: bool) -> None:
        self._crew.close(ray_stays)


class _Shift:
    """The crew's work on one agenda.

    The costliest fits go first (longest-processing-time scheduling), and each free worker takes
    the next, which balances the load even where costs are misjudged.
    """

    def __init__(
        self, agenda: Agenda, crew: Crew, demand: resources.Demand, say: Callable[[str, int], None]
    ) -> None:
        self._agenda, self._crew, self._demand, self._say = agenda, crew, demand, say
        self._running: dict[ray.ObjectRef, tuple[int, StagedFit]] = {}
        self._began = time.time()

    def work(self) -> None:
        try:
            while self._agenda.ready or self._running:
                with self._agenda.stage.waiting():
                    if self._agenda.ready:
                        self._begin()
                    (ended,), _ = ray.wait(list(self._running))
                result = ray.get(ended)
                if isinstance(result, Lost):
                    self._recover(result)
                else:
                    self._finish(self._running.pop(ended)[1], result)
        except Exception:  # Unlike a worker's death, an error in a fit's own code would recur.
            self._crew.dismiss()
            raise
        finally:
            self._crew.withdraw([ticket for ticket, _ in self._running.values()])

    def _begin(self) -> None:
        """Queue the fits that are ready, unless they had better wait for a larger crew."""
        crew, ready, gpus = self._crew, self._agenda.ready, self._demand.gpus
        # Spare workers form teams, unless other fits are under way or may yet be released.
        teams = not self._running and not any(fit.then for fit in ready)
        if not self._running:
            crew.muster(self._demand, sum(fit.most_workers(gpus) if teams else 1 for fit in ready))
        elif crew.could_double(self._demand, len(ready)):
            return
        pieces = self._agenda.take(crew.size, gpus > 0)
        members = team_sizes(pieces[: crew.size], crew.size, gpus) if teams else []
        # By reference, so that each worker fetches only its own fits and the dispatcher none.
        sent = crew.submit([[ray.put(piece.run)] for piece in pieces], members)
        for (reference, ticket), piece in zip(sent.items(), pieces, strict=True):
            self._running[reference] = ticket, piece

    def _finish(self, piece: StagedFit, done: Done) -> None:
        worker.opened(done)
        if not files.exists(piece.output):
            raise InputError(
                f"a worker finished {shown(piece.output)}, but it cannot be seen from here; "
                "use a URI such as s3://bucket/run, or a shared disk"
            )
        self._crew.note_progress()
        self._agenda.finish(piece, *_whereabouts(done, self._began))

    def _recover(self, lost: Lost) -> None:
        """Take back every piece under way, since one worker's death ends them all."""
        before = self._agenda.done
        self._agenda.give_back([piece for _, piece in self._running.values()])
        self._running.clear()
        if self._agenda.done > before:
            self._crew.note_progress()
        self._crew.note_loss(lost)
        if lost.kind == "no room":
            self._say("waiting for busy workers", len(self._agenda.ready))


def _whereabouts(done: Done, began: float) -> tuple[str, float, float]:
    """The worker, start and end, moved into the stage if that machine's clock is off."""
    start = max(began, min(done.start, time.time() - (done.end - done.start)))
    return done.worker, start, start + done.end - done.start

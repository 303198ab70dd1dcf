"""A record of which worker ran each task and fit and when, and the critical path that follows."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

DRIVER = "driver"


class Span(NamedTuple):
    """A task, a fit or a stack of fits, with its times in seconds since the epoch.

    `makes` names its results. It waited for the driver to begin its stage, and for the results of
    that stage which `after` names.
    """

    worker: str
    start: float
    end: float
    makes: Sequence[str]
    after: Sequence[str] = ()


@dataclass
class StageRecord:
    """One call of a runner: its spans, and the intervals in which the driver waited for them."""

    label: str
    spans: list[Span] = field(default_factory=list)
    waits: list[tuple[float, float]] = field(default_factory=list)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.time()
        try:
            yield
        finally:
            self.waits.append((start, time.time()))

    def waited(self, until: float = float("inf")) -> float:
        return sum(max(0.0, min(end, until) - start) for start, end in self.waits)

    def lead_time(self) -> float:
        """The seconds that the driver waited before any work began, as for workers to start."""
        return self.waited(until=min((span.start for span in self.spans), default=0.0))

    def longest_chain(self) -> float:
        """The seconds that the stage would take with a worker for each span."""
        ready: dict[str, float] = {}
        for span in self.spans:  # They are noted as they end, so after all that they waited for.
            start = max((ready.get(name, 0.0) for name in span.after), default=0.0)
            ready |= dict.fromkeys(span.makes, start + span.end - span.start)
        return max(ready.values(), default=0.0)


class Totals(NamedTuple):
    """The seconds of a timeline.

    Attributes:
        driver: What the driver did itself.
        work: That, and every task and fit.
        starting: The driver's waits for stages to begin.
        critical_path: The driver's own time, those waits, and each stage's longest chain. More
            workers would shorten it only by taking stacks of fits apart.
    """

    elapsed: float
    driver: float
    work: float
    starting: float
    critical_path: float


@dataclass
class Timeline:
    start: float = field(default_factory=time.time)
    stages: list[StageRecord] = field(default_factory=list)

    def totals(self, end: float) -> Totals:
        elapsed = end - self.start
        driver = elapsed - sum(stage.waited() for stage in self.stages)
        spans = [span for stage in self.stages for span in stage.spans]
        starting = sum(stage.lead_time() for stage in self.stages)
        return Totals(
            elapsed=elapsed,
            driver=driver,
            work=driver + sum(span.end - span.start for span in spans),
            starting=starting,
            critical_path=driver + starting + sum(stage.longest_chain() for stage in self.stages),
        )

    def driver_intervals(self, end: float) -> list[tuple[float, float]]:
        """The intervals in which the driver was not waiting."""
        waits = sorted(wait for stage in self.stages for wait in stage.waits)
        edges = [self.start, *(edge for wait in waits for edge in wait), end]
        return list(zip(edges[::2], edges[1::2], strict=True))


_current: ContextVar[Timeline | None] = ContextVar("timeline", default=None)
current = _current.get


@contextmanager
def recording() -> Iterator[Timeline]:
    """Record the block's stages, in the timeline of an enclosing block if there is one."""
    timeline = current() or Timeline()
    token = _current.set(timeline)
    try:
        yield timeline
    finally:
        _current.reset(token)


@contextmanager
def paused() -> Iterator[None]:
    """Record no stage inside the block, which is itself part of a span."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def begin(label: str) -> StageRecord:
    """Return a new stage, which belongs to the timeline if one is being recorded."""
    stage = StageRecord(label)
    if timeline := current():
        timeline.stages.append(stage)
    return stage

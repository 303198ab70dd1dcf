"""Timers for verdicts, jobs and benchmarks."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

WALL, CPU = time.perf_counter, time.process_time


class Stopwatch:
    """A timer that records one lap for each `with` block, in seconds of `WALL` or `CPU` time."""

    def __init__(self, clock: Callable[[], float] = WALL) -> None:
        self._clock, self._start = clock, clock()
        self.laps: list[float] = []

    def __enter__(self) -> Self:
        self._start = self._clock()
        return self

    def __exit__(self, *failure: object) -> None:
        self.laps.append(self.elapsed)

    @property
    def elapsed(self) -> float:
        """The seconds since the latest lap began or, before any lap, since construction."""
        return self._clock() - self._start

    @property
    def seconds(self) -> float:
        return sum(self.laps)


class Timing(NamedTuple):
    """The median time of a piece of work, and what it returned."""

    seconds: float
    result: Any


def take_turns(
    works: Mapping[str, Callable[[], Any]],
    turns: int = 25,
    seconds: float = 1.5,
    hopeless: float = math.inf,
    clock: Callable[[], float] = WALL,
) -> dict[str, Timing]:
    """Time `works` in interleaved rounds, so that a busy moment slows them all alike.

    A warm-up round loads kernels and weights, and is not timed. Up to `turns` timed rounds follow;
    from the third on, they stop once `seconds` have passed. Work that is `hopeless` times slower
    than the first of `works` drops out.
    """
    results = {name: work() for name, work in works.items()}
    watches, running, whole = {name: Stopwatch(clock) for name in works}, list(works), Stopwatch()
    for turn in range(1, turns + 1):
        for name in running:
            with watches[name]:
                results[name] = works[name]()
        slowest = hopeless * max(watches[running[0]].laps)
        running = [name for name in running if min(watches[name].laps) < slowest]
        if turn >= 3 and whole.elapsed > seconds:
            break
    return {name: Timing(statistics.median(watches[name].laps), results[name]) for name in works}


def timed(work: Callable[[], Any], turns: int = 1000, seconds: float = 1.0) -> Timing:
    """Return the median time and the result of one piece of work, measured by `take_turns`."""
    return take_turns({"": work}, turns, seconds)[""]

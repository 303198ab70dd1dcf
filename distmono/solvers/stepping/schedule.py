"""When the steps of a run are taken, and what its signal is at each of their stages."""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import as_double, as_numpy
from distmono.core.errors import InputError

MOST_STEPS = 10_000_000

GAMMA = 1 - 1 / math.sqrt(2)
"""The share of a step after which the first stage of Alexander's SDIRK method stands."""


class Stretch(NamedTuple):
    """Consecutive steps of one length, which share their stage matrix.

    Attributes:
        steps: Which steps of the whole run they are.
        kept: Marks those after which a result is wanted.
    """

    length: float
    steps: slice
    kept: np.ndarray

    @property
    def rate(self) -> float:
        """The weight of the capacity in the stage matrix, `A + rate M`."""
        return 1 / (GAMMA * self.length)


class Timetable(NamedTuple):
    """The `times` of the results, and the length and number of the steps that lead to each."""

    times: np.ndarray
    lengths: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, times: Any, dt: Any) -> "Timetable":
        """Cut the interval before each of `times` into equal steps of at most `dt`."""
        if not (isinstance(dt, numbers.Real) and 0 < float(dt) < math.inf):
            raise InputError(f"dt must be a positive number, not {dt!r}")
        moments = np.atleast_1d(as_numpy(as_double(times, "times"))).copy()
        is_list = moments.ndim == 1 and moments.dtype.kind == "f"
        if not is_list or (np.diff(moments, prepend=0) < 0).any():
            raise InputError("times must be a list of numbers that rise from zero or later")
        spans = np.diff(moments, prepend=0)
        counts = np.ceil(spans / dt * (1 - 1e-9))
        if counts.sum() > MOST_STEPS:
            raise InputError(
                f"that takes {counts.sum():.3g} steps of dt; the limit is {MOST_STEPS:,}"
            )
        return cls(moments, _equalised(spans / counts.clip(1)), counts.astype(int))

    @property
    def steps(self) -> int:
        return int(self.counts.sum())

    def refined(self, parts: int) -> tuple["Timetable", np.ndarray]:
        """The same steps with further times, so that no interval has over `1 / parts` of them.

        Also returns the places of the original times among the new ones.
        """
        most = max(1, math.ceil(self.steps / parts))
        pieces = np.ceil(self.counts / most).astype(int).clip(1)
        places = pieces.cumsum() - 1
        later = most * (places.repeat(pieces) - np.arange(pieces.sum()))  # steps to the next time
        lengths = self.lengths.repeat(pieces)
        counts = np.minimum(most, self.counts.repeat(pieces) - later)
        return Timetable(self.times.repeat(pieces) - later * lengths, lengths, counts), places

    def stretches(self) -> Iterator[Stretch]:
        lengths, counts = self.lengths[self.counts > 0], self.counts[self.counts > 0]
        ends = counts.cumsum()
        kept = np.zeros(self.steps, bool)
        kept[ends - 1] = True
        first = 0
        for last in np.flatnonzero(np.diff(lengths, append=math.inf)):
            steps = slice(first, int(ends[last]))
            yield Stretch(float(lengths[last]), steps, kept[steps])
            first = steps.stop

    def at_times(self, start: Callable[[], Tensor], kept: list[Tensor]) -> Tensor:
        """Arrange results as (samples, times, ...), given those that the stretches have `kept`.

        `start` gives the result at time zero, (samples, ...), if that is among the times.
        """
        taken = self.counts > 0
        if not taken[0]:
            kept, taken[0] = [start()[:, None], *kept], True
        joined = kept[0] if len(kept) == 1 else torch.cat(kept, 1)
        return joined if taken.all() else joined[:, taken.cumsum() - 1]

    def stage_times(self) -> np.ndarray:
        """The times of the two stages of each step, (steps, 2)."""
        # Counting back from each of the times hits it exactly, in case a signal jumps there.
        later = np.repeat(self.counts.cumsum(), self.counts) - 1 - np.arange(self.steps)
        lengths = np.repeat(np.diff(self.times, prepend=0) / self.counts.clip(1), self.counts)
        ends = np.repeat(self.times, self.counts) - later * lengths
        return np.stack([ends - (1 - GAMMA) * lengths, ends], 1)


def _equalised(lengths: np.ndarray) -> np.ndarray:
    """Make neighbours that differ by the round-off of the times equal, to share their set-up."""
    changes = abs(np.diff(lengths, prepend=math.inf)) > 1e-9 * lengths
    firsts = np.flatnonzero(changes)
    sizes = np.diff(firsts, append=len(lengths))
    return np.repeat(np.add.reduceat(lengths, firsts) / sizes, sizes)


class Signal(NamedTuple):
    """The factors on the loads: at the `stages`, (steps, 2, loads), and at the `start`, (loads,).

    One load stands for the whole of `f`.
    """

    stages: Tensor
    start: Tensor

    @classmethod
    def of(
        cls, function: Callable[[float], Any] | None, schedule: Timetable, terms: int
    ) -> "Signal":
        """Evaluate a caller's signal, which gives one number or one for each of `terms`."""
        if function is None:
            ones = torch.ones(1, dtype=torch.float64)
            return cls(ones.expand(schedule.steps, 2, 1), ones)
        if not callable(function):
            raise InputError("signal must be a function of time, such as lambda t: math.sin(t)")
        # The stages do not reach time zero, where a signal such as sin(t) / t may have no value.
        times = schedule.stage_times().ravel().tolist()
        times = times if schedule.counts[0] else [0.0, *times]
        values = signal_at(function, times, terms)
        return cls(values[len(times) % 2 :].unflatten(0, (schedule.steps, 2)), values[0])


def signal_at(function: Callable[[float], Any], times: list[float], terms: int) -> Tensor:
    """Return a signal's values at `times`, as (times, 1) or (times, terms)."""
    values = _stacked([function(time) for time in times])
    if values.ndim > 2 or values[0].numel() not in (1, terms):
        each = f", or one for each of the {terms} terms of f" if terms > 1 else ""
        raise InputError(
            f"the signal gives values of shape {tuple(values.shape[1:])}, but must give one "
            f"number{each}"
        )
    return values.reshape(len(times), -1)


def _stacked(values: list[Any]) -> Tensor:
    """Stack numbers, arrays, tensors or lists of them, keeping any gradients."""
    if not _holds_tensors(values):
        return as_double(values, "the signal")
    if isinstance(values[0], list | tuple):
        rows = [_stacked(list(value)) for value in values]
    else:
        rows = [as_double(value, "the signal") for value in values]
    if len({row.shape for row in rows}) > 1:
        raise InputError("the signal must give as many numbers at every time")
    return torch.stack([row.cpu() for row in rows])


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, value))
    return isinstance(value, Tensor)

"""Trajectories, read as pairs of a state and the next one."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distmono.core.errors import InputError


class Stepping(NamedTuple):
    """Which arrays of a data set belong to its trajectories.

    Attributes:
        key: The states, (runs, times, ...).
        labels: Arrays with an entry for each run, such as its group.
        forcing: The other inputs that have an axis of time. If None, their shapes decide.
    """

    key: str
    labels: Sequence[str] = ()
    forcing: Sequence[str] | None = None

    @property
    def next_key(self) -> str:
        return f"next {self.key}"


class Steps:
    """The `arrays` of some runs, seen as arrays with a sample for each step, run after run.

    Of the other `inputs`, those with an axis of time are `forcing`. The rest are repeated for each
    step of their run, and so are the labels.
    """

    def __init__(self, arrays: Any, stepping: Stepping, inputs: Sequence[str]) -> None:
        self.arrays, self.stepping, key = arrays, stepping, stepping.key
        shape = arrays.shapes[key]
        if len(shape) < 2 or shape[0] < 1 or shape[1] < 2:
            raise InputError(
                f"{key} has shape {shape}, but trajectories are (samples, times, ...), with two "
                "times or more"
            )
        self.runs, self.length = shape[0], shape[1] - 1
        beside = [name for name in (*inputs, *stepping.labels) if name != key]
        for name in beside:
            if arrays.shapes[name][:1] != (self.runs,):
                raise InputError(
                    f"{name} has shape {arrays.shapes[name]}, but needs a first axis that counts "
                    f"the {self.runs} trajectories of {key}"
                )
        self.forcing = [name for name in inputs if name != key and self._is_forcing(name)]
        self._timed = {key, *self.forcing}
        self._held: dict[str, tuple[slice, np.ndarray]] = {}
        self._own = {name: name for name in (key, *beside)} | {stepping.next_key: key}
        self.shapes = ChainMap[str, tuple[int, ...]]({}, arrays.shapes)
        for name, stored in self._own.items():
            sample = arrays.shapes[stored][2 if stored in self._timed else 1 :]
            self.shapes[name] = (self.runs * self.length, *sample)

    def _is_forcing(self, name: str) -> bool:
        shape, key = self.arrays.shapes[name], self.stepping.key
        has_times = len(shape) > 1 and shape[1] in (self.length, self.length + 1)
        if self.stepping.forcing is not None:
            if name in self.stepping.forcing and not has_times:
                raise InputError(
                    f"{name} has shape {shape}, but needs a second axis with an entry for each of "
                    f"the {self.length} steps of {key}"
                )
            return name in self.stepping.forcing
        if has_times and shape[1:] == self.arrays.shapes[key][2 : 1 + len(shape)]:
            raise InputError(
                f"the second axis of {name}, of length {shape[1]}, could be time or space; list "
                "the inputs that change in time in the setting forcing, which may be empty"
            )
        return has_times

    def read(self, key: str, rows: slice = slice(None)) -> np.ndarray:
        if key not in self._own:
            return self.arrays.read(key, rows)
        start, stop, _ = rows.indices(self.runs * self.length)
        runs, times = np.divmod(np.arange(start, stop), self.length)
        stored, span = self._own[key], slice(start // self.length, -(-stop // self.length))
        if stored not in self._held or self._held[stored][0] != span:  # A run may be many blocks.
            self._held[stored] = span, self.arrays.read(stored, span)
        whole = self._held[stored][1]
        if stored not in self._timed:
            return whole[runs - span.start]
        return whole[runs - span.start, times + 1 if key == self.stepping.next_key else times]

    def whole_runs(self, key: str, runs: Sequence[int]) -> np.ndarray:
        """Some runs of the stored array `key`."""
        return np.ma.concatenate([self.arrays.read(key, slice(run, run + 1)) for run in runs])

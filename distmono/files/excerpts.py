"""Selection of part of a file: a range of samples, every n-th point, or one time."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter

import numpy as np

from distmono.core import memory
from distmono.core.errors import InputError
from distmono.files.formats import SPACE, Column, in_memory

MOST_CHANNELS = 4
"""The greatest length of an axis that is taken to hold channels rather than points."""

_SIDE = re.compile(r"(boundary|robin)_[xyz][01]$", re.IGNORECASE)

Columns = dict[str, Column]


@dataclass(frozen=True)
class Excerpt:
    """A path and the part of its file to read. The fields match the commands' options.

    With `pairs`, the `time` of a file of trajectories alone is read as `y`, and their start as `x`.
    A reader that knows which arrays have an axis of time names them: `time` picks one entry of
    those that are `timed`, and drops the earlier entries of the `series`.
    """

    path: str
    samples: tuple[int | None, int | None] | None = None
    stride: int = 1
    time: int | None = None
    shape: tuple[int, ...] | None = None
    pairs: bool = True
    timed: tuple[str, ...] = ()
    series: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.path

    def cut(self, columns: Mapping[str, Column]) -> Columns:
        """Return the file's columns with `shape`, `time`, `samples` and `stride` applied."""
        axes = {k: _line(c) for k, c in columns.items() if is_coordinate(k)}
        rest = {key: column for key, column in columns.items() if key not in axes}
        if self.shape is not None:
            if any(_is_volume_of(c, self.shape) and c.shape[1] > 1 for c in rest.values()):
                axes = _without_first_axis(axes)
            rest = self._unflattened(rest, self.shape)
        largest = max((c.shape for c in rest.values()), key=math.prod, default=())
        if largest[:1] == (1,):  # One field may go with a batch of values on a side.
            sides = [c.shape for k, c in rest.items() if _SIDE.search(k)]
            largest = max((s for s in sides if len(s) == len(largest) - 1), default=largest)
        # Beside the samples there may be numbers, and fields such as a mask that they all share.
        batched = {k for k, c in rest.items() if c.shape and c.shape[:1] == largest[:1]}
        if len(largest) > 2 and self.time is None:  # There may be as many samples as points.
            batched -= {k for k in batched if rest[k].shape == largest[1:]}
        fields = {key: column for key, column in rest.items() if key in batched}
        if self.time is not None and self.timed:
            fields = _from_time(fields, self.time, self.timed, self.series)
        elif self.time is not None:
            fields = _at_time(fields, self.time, self.pairs)
        if self.samples is not None:
            fields = _some_samples(fields, self.among(largest[0] if largest else 0))
        shared = {key: column for key, column in rest.items() if key not in batched} | axes
        if self.stride > 1:
            fields = {
                key: _mapped(column, partial(self._strided, first=2 if key in self.series else 1))
                for key, column in fields.items()
            }
            shared = {k: in_memory(self._strided(_whole(c), 0), c.axes) for k, c in shared.items()}
        return fields | shared

    def among(self, count: int) -> range:
        """Return the samples to read from a file that has `count` of them."""
        if self.samples is None:
            return range(count)
        start, stop = self.samples
        kept = range(count)[start:stop]
        if not kept or (stop or 0) > count:
            raise InputError(f"--samples must lie within the {count} that there are")
        return kept

    def _strided(self, array: np.ndarray, first: int) -> np.ndarray:
        steps = [self.stride if n > MOST_CHANNELS else 1 for n in array.shape[first:]]
        return array[tuple(slice(None, None, step) for step in [1] * first + steps)]

    @staticmethod
    def _unflattened(columns: Columns, shape: tuple[int, ...]) -> Columns:
        flat = {k: c for k, c in columns.items() if c.shape[1:] == (math.prod(shape),)}
        lone = {k: _as_one_sample(c) for k, c in columns.items() if c.shape == shape}
        lone |= {k: c for k, c in columns.items() if c.shape == (1, *shape)}
        lone |= {
            k: in_memory(_whole(c)[0], c.axes)
            for k, c in columns.items()
            if _is_volume_of(c, shape)
        }
        if not flat and not lone and not any(map(_SIDE.search, columns)):
            raise InputError(
                f"--shape needs rows of {math.prod(shape)} values, or a field of that shape, "
                f"not {listed(columns)}"
            )
        rows = {k: _mapped(c, lambda x: x.reshape(len(x), *shape)) for k, c in flat.items()}
        return columns | {k: c._replace(axes=()) for k, c in rows.items()} | lone


def is_coordinate(key: str) -> bool:
    return key.lower().endswith("-coordinate")


def listed(columns: Mapping[str, Column]) -> str:
    return ", ".join(f"{key} {tuple(column.shape)}" for key, column in columns.items())


def _as_one_sample(column: Column) -> Column:
    """Return the array as one field, whose axes are all of space whatever the file calls them."""
    axes = [axis if axis.role in SPACE else axis._replace(role="") for axis in column.axes]
    return in_memory(_whole(column)[None], tuple(axes))


def _is_volume_of(column: Column, shape: tuple[int, ...]) -> bool:
    """Whether the column is one volume, such as a TIFF stack, whose slices have this shape."""
    return column.shape[:1] == (1,) and column.shape[2:] == shape


def _without_first_axis(coordinates: Columns) -> Columns:
    """Return the coordinates of a volume's slices, given those of the volume."""
    moved = {"y-coordinate": "x-coordinate", "z-coordinate": "y-coordinate"}
    return {moved[key.lower()]: c for key, c in coordinates.items() if key.lower() in moved}


def _at_time(fields: Columns, time: int, pairs: bool) -> Columns:
    """Select index `time` of the time axis, which follows the axis of samples.

    Fields have that axis if they have more axes than the others, or else if the file calls it
    time. With `pairs`, one field of trajectories gives their start as `x` and that time as `y`.
    """
    ranks = {k: sum(n > 1 for n in c.shape[1:]) for k, c in fields.items()}
    ranks = {key: rank for key, rank in ranks.items() if rank}
    roles = {key: fields[key].last_axes(len(fields[key].shape))[1].role for key in ranks}
    possible = [key for key, rank in ranks.items() if rank > 1 and roles[key] not in SPACE]
    timed = [key for key in possible if len(ranks) == 1 or ranks[key] > min(ranks.values())]
    timed = timed or [key for key in possible if roles[key] == "time"]
    if not timed:
        raise InputError(
            f"--time finds no axis of time among {listed(fields)}; it must follow that of the "
            "samples, or be a dimension named time"
        )
    for key in timed:
        _index(fields, key, time)
    sliced = {key: _mapped(fields[key], lambda x: x[:, time]) for key in timed}
    if pairs and len(ranks) == 1:
        return {"x": _mapped(fields[timed[0]], lambda x: x[:, 0]), "y": sliced[timed[0]]}
    return fields | sliced


def _from_time(fields: Columns, time: int, timed: Sequence[str], series: Sequence[str]) -> Columns:
    """Select index `time` of the `timed` fields, and the entries of the `series` from there on.

    A negative index counts from the end of the first, since the others may lack its last time.
    """
    chosen = dict(fields)
    for key in (key for key in (*timed, *series) if key in fields):
        time = _index(fields, key, time)
        entries = slice(time, None) if key in series else time
        chosen[key] = _mapped(fields[key], itemgetter((slice(None), entries)))
    return chosen


def _index(fields: Columns, key: str, time: int) -> int:
    """The index `time` counted from the start, if the field `key` has it."""
    count = fields[key].shape[1] if len(fields[key].shape) > 1 else 0
    if not -count <= time < count:
        raise InputError(f"--time {time} is out of range: {key} has {count} times")
    return time % count


def _some_samples(fields: Columns, kept: range) -> Columns:
    def some(column: Column) -> Column:
        return Column(
            (len(kept), *column.shape[1:]),
            lambda start, stop: column.rows(kept.start + start, kept.start + stop),
            axes=column.axes,
        )

    return {key: some(column) for key, column in fields.items()}


def _mapped(column: Column, change: Callable[[np.ndarray], np.ndarray]) -> Column:
    """Return a column that applies `change` to the samples as they are read.

    It reads few at a time, since the originals may be far larger than the results.
    """
    step = max(1, 2**23 // max(1, math.prod(column.shape[1:])))

    def rows(start: int, stop: int) -> np.ndarray:
        memory.require(8 * math.prod(column.shape[1:]), f"one sample of {column.shape}")
        starts = range(start, stop, step) or [start]
        return np.concatenate(
            [change(column.rows(at, min(at + step, stop))).copy() for at in starts]
        )

    sample = change(np.empty((0, *column.shape[1:]))).shape[1:]
    return Column((column.shape[0], *sample), rows, axes=column.axes)


def _whole(column: Column) -> np.ndarray:
    memory.require(8 * math.prod(column.shape), f"an array of shape {column.shape}")
    return np.asarray(column.rows(0, column.shape[0] if column.shape else 1))


def _line(column: Column) -> Column:
    """Flatten a vector of coordinates, which MATLAB stores as a matrix of one row or column."""
    return in_memory(_whole(column).ravel()) if 1 in column.shape else column

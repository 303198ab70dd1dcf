"""Pairs of inputs and outputs, read block by block from a file or from arrays in memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono import files
from distmono.core.arrays import as_fields
from distmono.core.errors import InputError
from distmono.files.datasets import extension
from distmono.mixture import Encoding, Inputs
from distmono.mixture.domain import check_extent
from distmono.mixture.encoding import MOST_PARAMETERS
from distmono.mixture.training.steps import Stepping, Steps
from distmono.work.runner import Result, Runner

Data = str | files.Excerpt | Mapping[str, Any]
"""A file's path, or named arrays."""

Keys = str | Sequence[str]
"""The name of the input, or those of several."""

USUAL_KEYS = (("x", "y"), ("a", "u"), ("coeff", "sol"), ("nu", "tensor"), ("f", "u"))


class _InMemory:
    def __init__(self, arrays: Mapping[str, Any]) -> None:
        try:
            self._arrays = as_fields(arrays)
        except ValueError as error:
            raise InputError("the data must be rectangular arrays of numbers") from error
        self.shapes = {key: array.shape for key, array in self._arrays.items()}

    def read(self, key: str, rows: slice = slice(None)) -> np.ndarray:
        return self._arrays[key][rows]


@dataclass(frozen=True)
class Pairs:
    """An open data set, with the names `x` of its input arrays and `y` of its output array."""

    data: Data
    arrays: files.Arrays | _InMemory | Steps
    x: tuple[str, ...]
    y: str

    def __len__(self) -> int:
        return self.arrays.shapes[self.y][0]

    @property
    def sample_bytes(self) -> int:
        return 4 * sum(math.prod(self.arrays.shapes[key][1:]) for key in (*self.x, self.y))

    def spans(self, size: float, within: range | None = None) -> list[range]:
        """The samples, or those `within` a span, in runs of about `size` bytes."""
        rows, step = within or range(len(self)), max(1, int(size // self.sample_bytes))
        return [rows[start : start + step] for start in range(0, len(rows), step)]

    def read(self, rows: range, source: Inputs, target: Encoding) -> tuple[list[Tensor], Tensor]:
        """Some inputs and their outputs, checked and arranged."""
        if len(self.x) != len(source.parts):
            raise InputError(f"the model's inputs are {', '.join(source.keys)}; name as many")
        arranged = []
        for key, part in zip((*self.x, self.y), (*source.parts, target), strict=True):
            block = self.arrays.read(key, slice(rows.start, rows.stop))
            with files.about("", rows.start):
                # In one precision, so that the type a file stores its numbers in changes nothing.
                arranged.append(replace(part, key=key).arrange(block).double())
        return arranged[:-1], arranged[-1]

    def check_extent(self, source: Inputs) -> None:
        """Refuse the data if its coordinates span another domain than that of `source`."""
        for key, part in zip(self.x, source.parts, strict=False):
            check_extent(part, self.arrays.shapes[key], self.arrays.shapes, self.arrays.read)

    def map(
        self,
        label: str,
        function: Callable[["Pairs", range], Result],
        size: float,
        runner: Runner | None,
    ) -> Iterator[Result]:
        """Yield `function(pairs, span)` for each span, in this process or as a runner's tasks."""
        spans = self.spans(size)
        if runner is None or len(spans) == 1:
            return (function(self, span) for span in spans)
        stepping = self.arrays.stepping if isinstance(self.arrays, Steps) else None
        task = partial(_reopened, self.data, self.x, self.y, stepping, function)
        return runner.map(label, task, spans)

    def picked(self, key: str | None, rows: range) -> Tensor:
        """Flags, (len(rows),), for the samples that the array `key` marks as chosen, not random.

        They are all false if `key` is None.
        """
        if key is None:
            return torch.zeros(len(rows), dtype=torch.bool)
        if (shape := _shape_of(self.arrays, key)) not in ((len(self),), (len(self), 1)):
            raise InputError(
                f"{key} has shape {shape}, not one flag for each of {len(self)} samples"
            )
        flags = self.arrays.read(key, slice(rows.start, rows.stop)).ravel()
        if not np.isin(flags, (0, 1)).all():
            raise InputError(f"{key} must be true or 1 for a picked sample, and else false or 0")
        return torch.from_numpy(flags != 0)

    def groups(self, key: str) -> Tensor:
        """Each sample's group, numbered from 0, by its label in the array `key`.

        A label is a number, a string or a short row of numbers.
        """
        shape = _shape_of(self.arrays, key)
        if shape[:1] != (len(self),) or not 0 < math.prod(shape[1:]) <= MOST_PARAMETERS:
            raise InputError(
                f"{key} has shape {shape}, not one label for each of {len(self)} samples"
            )
        labels = self.arrays.read(key).reshape(len(self), -1)
        has_nan = (labels != labels).any()  # Unlike `isnan`, this takes strings too.
        if np.ma.is_masked(labels) or has_nan:
            raise InputError(f"{key} has missing values; give every sample the label of its group")
        labels = np.asarray(labels, str if labels.dtype == object else None)
        return torch.from_numpy(np.unique(labels, axis=0, return_inverse=True)[1].ravel())

    def mask(self, key: str | None, points: tuple[int, ...]) -> Tensor | None:
        """The data set's one mask `key`, which a file may repeat for each sample."""
        if key is None:
            return None
        shape = _shape_of(self.arrays, key)
        repeated = len(shape) > len(points)
        if shape[len(shape) - len(points) :] != points or math.prod(shape[1 : -len(points)]) != 1:
            raise InputError(f"the mask {key} has shape {shape}, but its grid has shape {points}")
        masks = self.arrays.read(key, slice(256) if repeated else slice(None)).reshape(-1, *points)
        if (masks != masks[0]).any():
            raise InputError(f"the mask {key} differs between samples; make it a channel of x")
        if not masks.any():
            raise InputError(f"the mask {key} is false everywhere; true marks the domain")
        return torch.from_numpy(masks[0] != 0)


def workers_can_read(data: Data) -> bool:
    """Whether any node can read a span of the data, without reading what comes before it."""
    if not isinstance(data, str | files.Excerpt) or files.is_local(str(data)):
        return False
    return extension(str(data)) in (".parquet", ".h5", ".hdf5") or files.is_folder(str(data))


def _reopened(
    data: Data,
    x: Sequence[str],
    y: str,
    stepping: Stepping | None,
    function: Callable[[Pairs, range], Result],
    span: range,
) -> Result:
    with open_pairs(data, x, y, stepping=stepping) as pairs:
        return function(pairs, span)


@contextmanager
def open_pairs(
    data: Data,
    x: Keys | None,
    y: str | None,
    usual: tuple[Keys, str] = ("x", "y"),
    stepping: Stepping | None = None,
) -> Iterator[Pairs]:
    """Open `data`, guessing keys that are not given. Errors in the `with` block name the file.

    With `stepping`, the pairs are the steps of trajectories, and `x` names any other inputs.
    """
    with opened(data) as arrays:
        if stepping is None:
            yield Pairs(data, arrays, *_keys(arrays, x, y, usual))
            return
        if y not in (None, stepping.next_key):
            raise InputError("the output of trajectories is their next state, so leave y out")
        if isinstance(data, files.Excerpt) and (data.time is not None or data.stride > 1):
            raise InputError(
                "--time and --stride would drop times, and so change the step; give the "
                "trajectories whole"
            )
        inputs = tuple(dict.fromkeys([stepping.key, *as_keys(x)]))
        for key in (*inputs, *stepping.labels):
            _shape_of(arrays, key)
        yield Pairs(data, Steps(arrays, stepping, inputs), inputs, stepping.next_key)


@contextmanager
def opened(data: Data) -> Iterator[files.Arrays | _InMemory]:
    """Open a file or named arrays alike. Errors in the `with` block name the file."""
    if isinstance(data, str | files.Excerpt):
        with files.open_arrays(data) as arrays, files.about(str(data)):
            yield arrays
    else:
        yield _InMemory(data)


def as_keys(keys: Keys | None) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else tuple(keys or ())


def _keys(
    arrays: files.Arrays | _InMemory, x: Keys | None, y: str | None, usual: tuple[Keys, str]
) -> tuple[tuple[str, ...], str]:
    for usual_x, usual_y in (usual, *USUAL_KEYS):
        inputs, output = as_keys(x or usual_x), y or usual_y
        present = all(key in arrays.shapes for key in (*inputs, output))
        if (x and y) or (present and output not in inputs):
            break
    else:
        for key in (*as_keys(x), *as_keys(y)):
            _shape_of(arrays, key)
        raise InputError(
            f"cannot tell the input and output among {_listed(arrays)}; name them with --x and "
            "--y, pick the time that ends a trajectory with --time, or name --trajectories"
        )
    if len(set(inputs)) < len(inputs):
        raise InputError(f"an input is named twice among {', '.join(inputs)}")
    for key in inputs:
        own, labels = _shape_of(arrays, key), _shape_of(arrays, output)
        if own[:1] != labels[:1] or not own or 0 in own + labels:
            raise InputError(
                f"{key} has shape {own} and {output} has {labels}; each needs a first axis "
                "that counts the same samples"
            )
    return inputs, output


def _shape_of(arrays: files.Arrays | _InMemory | Steps, key: str) -> tuple[int, ...]:
    if key not in arrays.shapes:
        raise InputError(f"there is no array {key!r}, only {_listed(arrays)}")
    return arrays.shapes[key]


def _listed(arrays: files.Arrays | _InMemory | Steps) -> str:
    return ", ".join(f"{key} {shape}" for key, shape in arrays.shapes.items())

"""Pairs of inputs and outputs, read block by block from a file or from arrays in memory."""

import math
from collections.abc import Callable, Iterator, Mapping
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
from distmono.core.runner import Result, Runner
from distmono.files.datasets import extension
from distmono.mixture import Encoding

Data = str | files.Excerpt | Mapping[str, Any]
"""A file's path, or named arrays."""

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
    """The arrays named `x` and `y`, among the others of the open `data`."""

    data: Data
    arrays: files.Arrays | _InMemory
    x: str
    y: str

    def __len__(self) -> int:
        return self.arrays.shapes[self.x][0]

    @property
    def sample_bytes(self) -> int:
        return 4 * sum(math.prod(self.arrays.shapes[key][1:]) for key in (self.x, self.y))

    def spans(self, size: float, within: range | None = None) -> list[range]:
        """The samples, or those `within` a span, in runs of about `size` bytes."""
        rows, step = within or range(len(self)), max(1, int(size // self.sample_bytes))
        return [rows[start : start + step] for start in range(0, len(rows), step)]

    def read(self, rows: range, source: Encoding, target: Encoding) -> tuple[Tensor, Tensor]:
        """Some pairs, checked and arranged."""
        x, y = (self.arrays.read(key, slice(rows.start, rows.stop)) for key in (self.x, self.y))
        with files.about("", rows.start):
            # In one precision, so that the type a file stores its numbers in changes nothing.
            return (
                replace(source, key=self.x).arrange(x).double(),
                replace(target, key=self.y).arrange(y).double(),
            )

    def map(
        self,
        label: str,
        function: Callable[["Pairs", range], Result],
        size: float,
        runner: Runner | None,
    ) -> Iterator[Result]:
        """Yield `function(pairs, span)` for each span: from here, or from a runner's tasks."""
        spans = self.spans(size)
        if runner is None or len(spans) == 1:
            return (function(self, span) for span in spans)
        return runner.map(label, partial(_reopened, self.data, self.x, self.y, function), spans)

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
    data: Data, x: str, y: str, function: Callable[[Pairs, range], Result], span: range
) -> Result:
    with open_pairs(data, x, y) as pairs:
        return function(pairs, span)


@contextmanager
def open_pairs(
    data: Data, x: str | None, y: str | None, usual: tuple[str, str] = ("x", "y")
) -> Iterator[Pairs]:
    """Open `data`, guessing keys that are not given. Faults in the block name the file."""
    if not isinstance(data, str | files.Excerpt):
        in_memory = _InMemory(data)
        yield Pairs(data, in_memory, *_keys(in_memory, x, y, usual))
        return
    with files.open_arrays(data) as arrays, files.about(str(data)):
        yield Pairs(data, arrays, *_keys(arrays, x, y, usual))


def _keys(
    arrays: files.Arrays | _InMemory, x: str | None, y: str | None, usual: tuple[str, str]
) -> tuple[str, str]:
    for usual_x, usual_y in (usual, *USUAL_KEYS):
        keys = (x or usual_x, y or usual_y)
        if (x and y) or (keys[0] != keys[1] and all(key in arrays.shapes for key in keys)):
            break
    else:
        for key in filter(None, (x, y)):
            _shape_of(arrays, key)
        raise InputError(
            f"cannot tell the input and output among {_listed(arrays)}; name them with --x and "
            "--y, or pick the time that ends a trajectory with --time"
        )
    inputs, outputs = (_shape_of(arrays, key) for key in keys)
    if inputs[:1] != outputs[:1] or min(len(inputs), len(outputs)) < 2 or 0 in inputs + outputs:
        raise InputError(
            f"{keys[0]} has shape {inputs} and {keys[1]} has {outputs}; each needs a first axis "
            "that counts the same samples, and then its grid"
        )
    return keys


def _shape_of(arrays: files.Arrays | _InMemory, key: str) -> tuple[int, ...]:
    if key not in arrays.shapes:
        raise InputError(f"there is no array {key!r}, only {_listed(arrays)}")
    return arrays.shapes[key]


def _listed(arrays: files.Arrays | _InMemory) -> str:
    return ", ".join(f"{key} {shape}" for key, shape in arrays.shapes.items())

"""A model applied to a whole file, a block at a time."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import count, islice
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from distmono import files
from distmono.core.errors import InputError
from distmono.core.runner import Runner
from distmono.mixture import Encoding, Prediction
from distmono.mixture.domain import remarks
from distmono.mixture.training.pairs import USUAL_KEYS, open_pairs
from distmono.model.model import Model, load
from distmono.networks.fitting import relative_errors

_BLOCK_VALUES = 1 << 21
_BLOCKS_AT_ONCE = 32
_REMEDY = "name it with --x, or take the starts of trajectories with --time"

Note = Callable[[str], object]
"""Takes each remark on how a file was read."""


def predict(
    folder: str,
    data: files.Excerpt,
    out: str,
    runner: Runner,
    note: Note,
    key: str | None = None,
    shape: tuple[int, ...] | None = None,
    memory_mb: float | None = None,
) -> tuple[int, int]:
    """Write `y`, `leaf` and `unfamiliar` to `out`; return how many inputs, and unfamiliar ones.

    Only this process touches `data` and `out`. Workers read the model from `folder`.
    """
    files.check_writable_format(out)
    opening = (files.absolute(folder), memory_mb, uuid4().hex)
    mono = _opened(*opening).mixture()
    task, total, unfamiliar = partial(_answer, opening, shape), 0, 0
    with files.open_arrays(data) as arrays, files.array_writer(out) as writer:
        key = key or _input_key(arrays, mono.source.key)
        with files.about(str(data)):
            if key not in arrays.shapes:
                raise InputError(f"there is no array {key!r}, only {arrays.shapes}; {_REMEDY}")
            samples, *points = arrays.shapes[key] or (0,)
            if not samples:
                raise InputError(f"{key} holds no samples")
            for remark in remarks(data, arrays, key, mono.source):
                note(remark)
        largest = max(math.prod(points), math.prod(shape or ()), mono.target.space.size)
        blocks = _blocks(arrays, str(data), key, mono.source, max(1, _BLOCK_VALUES // largest))
        while wave := list(islice(blocks, _BLOCKS_AT_ONCE)):
            for answer in runner.map(f"Predicting from sample {total:,}", task, wave):
                writer.append(answer._asdict())
                total += len(answer.y)
                unfamiliar += int(answer.unfamiliar.sum())
    return total, unfamiliar


def _input_key(arrays: files.Arrays, trained: str) -> str:
    """The name that the model was trained on, or else the only name, or else a usual one."""
    names = list(arrays.shapes)
    if trained in arrays.shapes:
        return trained
    return (
        names[0]
        if len(names) == 1
        else next((x for x, _ in USUAL_KEYS if x in arrays.shapes), trained)
    )


def _blocks(
    arrays: files.Arrays, path: str, key: str, encoding: Encoding, step: int
) -> Iterator[np.ndarray]:
    for start in count(0, step):
        # A lone sample is read whole, so that the error shows its real shape.
        whole = len(arrays.shapes[key]) <= encoding.space.grid.ndim
        block = arrays.read(key, slice(None) if whole else slice(start, start + step))
        with files.about(path, start):
            encoding.encode(encoding.arrange(block))
        yield block
        if start + step >= arrays.shapes[key][0]:
            return


@lru_cache(maxsize=1)
def _opened(folder: str, memory_mb: float | None, run: str) -> Model:
    """One model a process. `run` keeps a long-lived worker from reusing a replaced one."""
    return load(folder, memory_mb=memory_mb)


def _answer(
    opening: tuple[str, float | None, str], shape: tuple[int, ...] | None, x: np.ndarray
) -> Prediction:
    return _opened(*opening).answer(x, shape=shape)


def evaluate(
    model: Model, data: Any, x: str | None = None, y: str | None = None, note: Note | None = None
) -> dict[str, Any]:
    """Relative L2 errors on a file or named arrays, in their own units and on their own grid."""
    mono, errors, leaves, flags = model.mixture(), [], [], []
    with open_pairs(data, x, y, usual=(mono.source.key, mono.target.key)) as pairs:
        if note and isinstance(data, files.Excerpt):
            for remark in remarks(data, pairs.arrays, pairs.x, mono.source):
                note(remark)
        for rows in pairs.spans(4 * _BLOCK_VALUES):
            inputs, labels = pairs.read(rows, mono.source, mono.target)
            points = labels.shape[2:]
            answer = mono.answer(inputs.movedim(1, mono.source.channel_axis or 1), shape=points)
            root = mono.target.space.grid.with_shape(points).weights().sqrt()
            errors.append(relative_errors(mono.target.arrange(answer.y), labels, root))
            leaves.append(answer.leaf)
            flags.append(answer.unfamiliar)
    error, leaf, unfamiliar = torch.cat(errors), torch.cat(leaves), torch.cat(flags)
    by_leaf = [
        {"leaf": number} | _summary(error[leaf == number], unfamiliar[leaf == number])
        for number in leaf.unique().tolist()
    ]
    return _summary(error, unfamiliar) | {"by_leaf": by_leaf}


def _summary(errors: Tensor, unfamiliar: Tensor) -> dict[str, Any]:
    return {
        "samples": len(errors),
        "mean_error": float(errors.mean()),
        "median_error": float(errors.median()),
        "worst_error": float(errors.max()),
        "unfamiliar": int(unfamiliar.sum()),
    }

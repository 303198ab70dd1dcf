"""A model applied to a whole file, a block at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import islice
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from distmono import files
from distmono.core import devices
from distmono.core.arrays import as_double, as_numpy, norm, ratio
from distmono.core.errors import InputError
from distmono.mixture import Encoding, Inputs, MoNO
from distmono.mixture.domain import check_extent, remarks
from distmono.mixture.training.pairs import USUAL_KEYS, Keys, as_keys, open_pairs
from distmono.model.model import Model, load
from distmono.problems import Family
from distmono.trees import Prediction
from distmono.work.runner import Runner

_BLOCK_VALUES = 1 << 21
_BLOCKS_AT_ONCE = 32
_VANISHING = 1e-6
_REMEDY = "name it with --x, or take the starts of trajectories with --time"

Note = Callable[[str], object]
"""A callback that receives each remark on how a file was read."""


def predict(
    folder: str,
    data: files.Excerpt,
    out: str,
    runner: Runner,
    note: Note,
    x: Keys | None = None,
    shape: tuple[int, ...] | None = None,
    memory_mb: float | None = None,
) -> tuple[int, int]:
    """Write predictions for `data` to `out`; return the counts of all and of unfamiliar inputs.

    Only this process touches `data` and `out`. Workers read the model from `folder`.
    """
    files.check_writable_format(out)
    opening = (files.absolute(folder), memory_mb, uuid4().hex)
    model, task, total, unfamiliar = _opened(*opening), partial(_answer, opening, shape), 0, 0
    with ExitStack() as stack:
        writer = stack.enter_context(files.array_writer(out))
        if model.reduced:
            blocks = _weights(model.problem, data, as_keys(x))
        else:
            arrays = stack.enter_context(files.open_arrays(data))
            blocks = _inputs(model.mixture(), data, arrays, note, x, shape)
        while wave := list(islice(blocks, _BLOCKS_AT_ONCE)):
            for answer in runner.map(f"Predicting from sample {total:,}", task, wave, gpu=True):
                writer.append(answer.arrays())
                total += len(answer.y)
                unfamiliar += int(answer.unfamiliar.sum())
    return total, unfamiliar


def _weights(
    family: Family, data: files.Excerpt, keys: Sequence[str] | None
) -> Iterator[dict[str, np.ndarray]]:
    """Checked blocks of a family's weights."""
    given = files.read_array(data, "weights", keys[0] if keys else None)
    with files.about(str(data)):
        weights = as_numpy(family.checked(given))
    step = max(1, _BLOCK_VALUES // family.terms.size)
    return ({"weights": weights[at : at + step]} for at in range(0, len(weights), step))


def _inputs(
    mono: MoNO,
    data: files.Excerpt,
    arrays: files.Arrays,
    note: Note,
    x: Keys | None,
    shape: tuple[int, ...] | None,
) -> Iterator[dict[str, np.ndarray]]:
    """Checked blocks of a mixture's inputs."""
    own, parts = mono.source.keys, mono.source.parts
    keys = as_keys(x)
    if not keys:
        keys = own if len(own) > 1 else (_input_key(arrays, own[0]),)
    with files.about(str(data)):
        if len(keys) != len(own):
            raise InputError(f"the model's inputs are {', '.join(own)}; name as many with --x")
        for key, part in zip(keys, parts, strict=True):
            if key not in arrays.shapes:
                raise InputError(f"there is no array {key!r}, only {arrays.shapes}; {_REMEDY}")
            if len(arrays.shapes[key]) == 0 or arrays.shapes[key][0] == 0:
                raise InputError(f"{key} holds no samples")
            for remark in remarks(data, arrays, key, part):
                note(remark)
            check_extent(part, arrays.shapes[key], arrays.shapes, arrays.read)
    given = sum(math.prod(arrays.shapes[key][1:]) for key in keys)
    largest = max(given, math.prod(shape or ()), mono.target.space.size)
    return _blocks(arrays, str(data), keys, mono.source, max(1, _BLOCK_VALUES // largest))


def _input_key(arrays: files.Arrays, trained: str) -> str:
    """The name that the model was trained on, or else the only name, or else a usual one."""
    names = list(arrays.shapes)
    if trained in names:
        return trained
    if len(names) == 1:
        return names[0]
    return next((x for x, _ in USUAL_KEYS if x in names), trained)


def _blocks(
    arrays: files.Arrays, path: str, keys: Sequence[str], source: Inputs, step: int
) -> Iterator[dict[str, np.ndarray]]:
    """Checked blocks of the arrays `keys`, under the names of the model's inputs."""
    for start in range(0, max(arrays.shapes[key][0] for key in keys), step):
        block = {}
        for key, part in zip(keys, source.parts, strict=True):
            # A lone sample is read whole, so that the error shows its real shape.
            shape = arrays.shapes[key]
            whole = part.points_of(shape) is None and len(shape) <= len(part.shape())
            block[part.key] = arrays.read(key, slice(None) if whole else slice(start, start + step))
        with files.about(path, start):
            source.encode(source.arrange(block))
        yield block


@lru_cache(maxsize=1)
def _opened(folder: str, memory_mb: float | None, run: str) -> Model:
    """Load the model once a process. `run` keeps a long-lived worker from reusing a stale one."""
    return load(folder, memory_mb=memory_mb)


def _answer(
    opening: tuple[str, float | None, str], shape: tuple[int, ...] | None, x: dict[str, np.ndarray]
) -> Prediction:
    return _opened(*opening).answer(x, shape=shape)


def evaluate(
    model: Model, data: Any, x: Keys | None = None, y: str | None = None, note: Note | None = None
) -> dict[str, Any]:
    """Relative L2 errors on a file or named arrays, in their own units and on their own grid.

    For a model with error bounds, `coverage` is the share of the errors that lie within theirs, and
    `bound_ratio` the median of a finite bound over its error, or None if no bound is finite. An
    answer that is not finite has an infinite error.
    """
    judge = _family_errors if model.reduced else _mixture_errors
    errors, answers = judge(model, data, x, y, note)
    error = torch.cat(errors).nan_to_num(math.inf, math.inf)
    leaf, unfamiliar, *bound = map(torch.cat, zip(*answers, strict=True))
    overall = _summary(error, unfamiliar)
    if bound:
        overall["coverage"] = float((error <= bound[0]).float().mean())
        ratios = (bound[0].double() / error.clamp_min(1e-30))[bound[0].isfinite()]
        overall["bound_ratio"] = float(ratios.median()) if len(ratios) else None
    by_leaf = [
        {"leaf": number} | _summary(error[leaf == number], unfamiliar[leaf == number])
        for number in leaf.unique().tolist()
    ]
    return overall | {"by_leaf": by_leaf}


def _mixture_errors(
    model: Model, data: Any, x: Keys | None, y: str | None, note: Note | None
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """A mixture's relative errors, and its leaves, unfamiliar flags and bounds, block by block."""
    mono, errors, answers = model.mixture(), [], []
    source, target, device = mono.source, mono.target, devices.resolve(model.device)
    with open_pairs(data, x, y, usual=(source.keys, target.key)) as pairs:
        if note and isinstance(data, files.Excerpt):
            for key, part in zip(pairs.x, source.parts, strict=False):
                for remark in remarks(data, pairs.arrays, key, part):
                    note(remark)
        pairs.check_extent(source)
        for rows in pairs.spans(4 * _BLOCK_VALUES):
            inputs, labels = pairs.read(rows, source, target)
            points, inputs = labels.shape[2:], [devices.moved(one, device) for one in inputs]
            found, *rest = mono.answer_arranged(inputs, points)
            errors.append(_relative_errors(target, target.physical(found, points).cpu(), labels))
            answers.append([part.cpu() for part in rest if part is not None])
    return errors, answers


def _relative_errors(target: Encoding, found: Tensor, labels: Tensor) -> Tensor:
    """The relative L2 errors of an arranged batch.

    A label that vanishes is replaced, as the denominator, by the size of the training outputs.
    """
    weights = target.grid.with_shape(labels.shape[2:]).weights()
    root = (weights / weights.sum()).sqrt()
    usual, sizes = norm((target.scale * root)[None]), norm(labels * root)
    return norm((found - labels) * root) / sizes.where(sizes > _VANISHING * usual, usual)


def _family_errors(
    model: Model, data: Any, x: Keys | None, y: str | None, note: Note | None
) -> tuple[list[Tensor], list[list[Tensor]]]:
    errors, answers, size = [], [], model.problem.terms.size
    with open_pairs(data, x, y, usual=(("weights",), "u")) as pairs:
        for span in pairs.spans(4 * _BLOCK_VALUES):
            rows = slice(span.start, span.stop)
            weights, u = (as_double(pairs.arrays.read(k, rows), k) for k in (pairs.x[0], pairs.y))
            if u.shape[1:] != (size,):
                raise InputError(f"{pairs.y} must be (samples, {size}), not {tuple(u.shape)}")
            found, *rest = model.answer(weights).arrays().values()
            errors.append(ratio(norm(found - u), norm(u)).where(norm(found).isfinite(), math.inf))
            answers.append(rest)
    return errors, answers


def _summary(errors: Tensor, unfamiliar: Tensor) -> dict[str, Any]:
    return {
        "samples": len(errors),
        "mean_error": float(errors.mean()),
        "median_error": float(errors.median()),
        "worst_error": float(errors.max()),
        "unfamiliar": int(unfamiliar.sum()),
    }

"""A mixture's inputs and pairs, read from a file a block at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from distmono import files
from distmono.core import devices
from distmono.core.arrays import Fields
from distmono.core.devices import Device
from distmono.core.errors import InputError
from distmono.mixture import Inputs, MoNO
from distmono.mixture.accuracy import channel_errors, sample_errors
from distmono.mixture.domain import check_extent, remarks
from distmono.mixture.roll_outs import errors_by_step, inputs_at
from distmono.mixture.training.pairs import USUAL_KEYS, Pairs, open_pairs
from distmono.mixture.training.steps import Stepping, Steps
from distmono.model.predictors.predictor import BLOCK_VALUES, Note, Wanted, summarised
from distmono.trees import Prediction

_REMEDY = "name it with --x, or take the starts of trajectories with --time"


def blocks(
    mono: MoNO, data: files.Excerpt, keys: Sequence[str], wanted: Wanted, note: Note
) -> tuple[int, Iterator[Fields]]:
    """See `Predictor.blocks`. The file stays open until its last block has been read."""
    if mono.stepper:
        data = _along_runs(mono, data, keys, bool(wanted.steps))
    columns = None if wanted.steps else _columns(mono, data, keys or mono.source.keys)
    if columns:
        with files.about(str(data)):
            samples = len(mono.source.arrange(columns)[0])
        step = max(1, BLOCK_VALUES // max(len(columns), mono.target.space.size))
        starts = range(0, samples, step)
        return samples, ({key: x[at : at + step] for key, x in columns.items()} for at in starts)
    forcing = mono.stepper.forcing if mono.stepper and wanted.steps else ()
    with ExitStack() as stack:
        arrays = stack.enter_context(files.open_arrays(data))
        keys = keys or _usual_keys(mono, arrays)
        with files.about(str(data)):
            for key, part in zip(keys, mono.source.parts, strict=True):
                if key not in arrays.shapes:
                    raise InputError(f"there is no array {key!r}, only {arrays.shapes}; {_REMEDY}")
                if len(arrays.shapes[key]) == 0 or arrays.shapes[key][0] == 0:
                    raise InputError(f"{key} holds no samples")
                if part.key in forcing:  # Its axis of time would pass for one of the grid.
                    continue
                for remark in remarks(data, arrays, key, part):
                    note(remark)
                check_extent(part, arrays.shapes[key], arrays.shapes, arrays.read)
        given = sum(math.prod(arrays.shapes[key][1:]) for key in keys)
        largest = max(
            given, math.prod(wanted.shape or ()), (wanted.steps or 1) * mono.target.space.size
        )
        samples = max(arrays.shapes[key][0] for key in keys)
        step, still_open = max(1, BLOCK_VALUES // largest), stack.pop_all()

    def read() -> Iterator[Fields]:
        with still_open:
            for start in range(0, samples, step):
                block = _block(arrays, keys, mono.source, slice(start, start + step))
                with files.about(str(data), start):
                    first = inputs_at(block, forcing, wanted.steps or 1)(0)
                    mono.source.encode(mono.source.arrange(first))
                yield block

    return samples, read()


def _along_runs(
    mono: MoNO, data: files.Excerpt, keys: Sequence[str], rolls_out: bool
) -> files.Excerpt:
    """The excerpt, told which of a time stepper's inputs have an axis of time in a file of runs."""
    assert mono.stepper
    if not keys and data.time is not None:
        with files.open_arrays(replace(data, time=None)) as arrays:
            keys = _usual_keys(mono, arrays)
    names = dict(zip(mono.source.keys, keys or mono.source.keys, strict=True))
    state, forcing = names[mono.source.keys[0]], tuple(names[key] for key in mono.stepper.forcing)
    if rolls_out:
        return replace(data, timed=(state,), series=forcing)
    return replace(data, timed=(state, *forcing))


def _usual_keys(mono: MoNO, arrays: files.Arrays) -> Sequence[str]:
    own = mono.source.keys
    return own if len(own) > 1 else (_input_key(arrays, own[0]),)


def _columns(mono: MoNO, data: files.Excerpt, keys: Sequence[str]) -> Fields | None:
    """A table's columns by name, if each input is one number and the table has them all."""
    if any(part.shape() for part in mono.source.parts):
        return None
    try:
        found = files.read_columns(data, keys)
    except InputError:
        return None  # It is then read as named arrays, which says what it lacks.
    return {own: found[key] for own, key in zip(mono.source.keys, keys, strict=True)}


def _input_key(arrays: files.Arrays, trained: str) -> str:
    """The name that the model was trained on, or else the only name, or else a usual one."""
    names = list(arrays.shapes)
    if trained in names:
        return trained
    if len(names) == 1:
        return names[0]
    return next((x for x, _ in USUAL_KEYS if x in names), trained)


def _block(arrays: files.Arrays, keys: Sequence[str], source: Inputs, rows: slice) -> Fields:
    """Some rows of the arrays `keys`, under the names of the model's inputs."""
    block = {}
    for key, part in zip(keys, source.parts, strict=True):
        # A lone sample is read whole, so that the error shows its real shape.
        shape = arrays.shapes[key]
        whole = part.points_of(shape) is None and len(shape) <= len(part.shape())
        block[part.key] = arrays.read(key, slice(None) if whole else rows)
    return block


def errors(
    mono: MoNO, data: Any, keys: Sequence[str], y: str | None, device: Device, note: Note
) -> Iterator[tuple[Tensor, Prediction]]:
    """See `Predictor.errors`. They are in the pairs' own units, and on their own grid."""
    with _pairs(mono, data, keys, y) as pairs:
        if isinstance(data, files.Excerpt):
            for key, part in zip(pairs.x, mono.source.parts, strict=False):
                for remark in remarks(data, pairs.arrays, key, part):
                    note(remark)
        for answer, labels in _answers(mono, pairs, device):
            yield sample_errors(mono.target, answer.y, labels), answer


def by_channel(
    mono: MoNO, data: Any, keys: Sequence[str], y: str | None, device: Device
) -> list[dict[str, Any]]:
    """A row of errors for each channel of the output, relative to that channel's own size."""
    with _pairs(mono, data, keys, y) as pairs:
        answers = _answers(mono, pairs, device)
        found = torch.cat([channel_errors(mono.target, one.y, labels) for one, labels in answers])
    return [{"channel": number} | summarised(own) for number, own in enumerate(found.T)]


def by_step(mono: MoNO, data: Any, keys: Sequence[str], device: Device) -> list[dict[str, Any]]:
    """A row of errors for each step of the roll-outs from the starts of some trajectories."""
    with _pairs(mono, data, keys, None) as pairs:
        steps, found, within = pairs.arrays, list[Tensor](), list[Tensor]()
        assert isinstance(steps, Steps)
        at_once = max(1, 4 * BLOCK_VALUES // (steps.length * pairs.sample_bytes))
        for start in range(0, steps.runs, at_once):
            names = zip(mono.source.keys, pairs.x, strict=True)
            runs = {
                own: steps.arrays.read(key, slice(start, start + at_once)) for own, key in names
            }
            own_errors, answer = errors_by_step(mono, runs, device)
            found.append(own_errors)
            if answer.error is not None:
                within.append(own_errors <= answer.error.cpu())
    rows = [{"step": step} | summarised(own) for step, own in enumerate(torch.cat(found).T, 1)]
    if not within:
        return rows
    shares = torch.cat(within).float().mean(0).tolist()
    return [row | {"coverage": share} for row, share in zip(rows, shares, strict=True)]


def _pairs(
    mono: MoNO, data: Any, keys: Sequence[str], y: str | None
) -> AbstractContextManager[Pairs]:
    """Open pairs or, for a time stepper whose output is not named, trajectories."""
    own, stepping = mono.source.keys, None
    if mono.stepper and y is None:
        keys = keys or own
        forcing = [
            key for key, name in zip(keys, own, strict=False) if name in mono.stepper.forcing
        ]
        stepping = Stepping(keys[0], forcing=forcing)
    return open_pairs(data, keys, y, (own, mono.target.key), stepping)


def _answers(mono: MoNO, pairs: Pairs, device: Device) -> Iterator[tuple[Prediction, Tensor]]:
    """Yield the answers and the labels, both arranged, a block at a time."""
    pairs.check_extent(mono.source)
    for rows in pairs.spans(4 * BLOCK_VALUES):
        inputs, labels = pairs.read(rows, mono.source, mono.target)
        inputs = [devices.moved(one, devices.resolve(device)) for one in inputs]
        found, *rest = mono.answer_arranged(inputs, labels.shape[2:])
        yield Prediction(mono.target.physical(found, labels.shape[2:]).cpu(), *rest), labels

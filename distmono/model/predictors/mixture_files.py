"""A mixture's inputs and pairs, read from a file a block at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from distmono import files
from distmono.core import devices
from distmono.core.arrays import Fields, norm
from distmono.core.devices import Device
from distmono.core.errors import InputError
from distmono.mixture import Encoding, Inputs, MoNO
from distmono.mixture.domain import check_extent, remarks
from distmono.mixture.training.pairs import USUAL_KEYS, open_pairs
from distmono.model.predictors.predictor import BLOCK_VALUES, Note
from distmono.trees import Prediction

_VANISHING = 1e-6
_REMEDY = "name it with --x, or take the starts of trajectories with --time"


def blocks(
    mono: MoNO, data: files.Excerpt, keys: Sequence[str], shape: Sequence[int] | None, note: Note
) -> tuple[int, Iterator[Fields]]:
    """See `Predictor.blocks`. The file stays open until its last block has been read."""
    with ExitStack() as stack:
        arrays, own = stack.enter_context(files.open_arrays(data)), mono.source.keys
        if not keys:
            keys = own if len(own) > 1 else (_input_key(arrays, own[0]),)
        with files.about(str(data)):
            for key, part in zip(keys, mono.source.parts, strict=True):
                if key not in arrays.shapes:
                    raise InputError(f"there is no array {key!r}, only {arrays.shapes}; {_REMEDY}")
                if len(arrays.shapes[key]) == 0 or arrays.shapes[key][0] == 0:
                    raise InputError(f"{key} holds no samples")
                for remark in remarks(data, arrays, key, part):
                    note(remark)
                check_extent(part, arrays.shapes[key], arrays.shapes, arrays.read)
        given = sum(math.prod(arrays.shapes[key][1:]) for key in keys)
        largest = max(given, math.prod(shape or ()), mono.target.space.size)
        samples = max(arrays.shapes[key][0] for key in keys)
        step, still_open = max(1, BLOCK_VALUES // largest), stack.pop_all()

    def read() -> Iterator[Fields]:
        with still_open:
            for start in range(0, samples, step):
                block = _block(arrays, keys, mono.source, slice(start, start + step))
                with files.about(str(data), start):
                    mono.source.encode(mono.source.arrange(block))
                yield block

    return samples, read()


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
    source, target, place = mono.source, mono.target, devices.resolve(device)
    with open_pairs(data, keys, y, usual=(source.keys, target.key)) as pairs:
        if isinstance(data, files.Excerpt):
            for key, part in zip(pairs.x, source.parts, strict=False):
                for remark in remarks(data, pairs.arrays, key, part):
                    note(remark)
        pairs.check_extent(source)
        for rows in pairs.spans(4 * BLOCK_VALUES):
            inputs, labels = pairs.read(rows, source, target)
            points, inputs = labels.shape[2:], [devices.moved(one, place) for one in inputs]
            found, *rest = mono.answer_arranged(inputs, points)
            found = target.physical(found, points).cpu()
            yield _relative_errors(target, found, labels), Prediction(found, *rest)


def _relative_errors(target: Encoding, found: Tensor, labels: Tensor) -> Tensor:
    """The relative L2 errors of an arranged batch.

    A label that vanishes is replaced, as the denominator, by the size of the training outputs.
    """
    weights = target.grid.with_shape(labels.shape[2:]).weights()
    root = (weights / weights.sum()).sqrt()
    usual, sizes = norm((target.scale * root)[None]), norm(labels * root)
    return norm((found - labels) * root) / sizes.where(sizes > _VANISHING * usual, usual)

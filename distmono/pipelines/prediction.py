"""A model applied to a whole file, a block at a time."""

import math
from functools import lru_cache, partial
from itertools import islice
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor

from distmono import files
from distmono.core.arrays import Fields
from distmono.mixture.training.pairs import Keys, as_keys
from distmono.model.model import Model, load
from distmono.model.predictors.predictor import Note, Wanted, summarised
from distmono.trees import Prediction
from distmono.work.runner import Runner

_BLOCKS_AT_ONCE = 32


def predict(
    folder: str,
    data: files.Excerpt,
    out: str,
    runner: Runner,
    note: Note,
    x: Keys | None = None,
    shape: tuple[int, ...] | None = None,
    memory_mb: float | None = None,
    field: bool = True,
    steps: int | None = None,
) -> tuple[int, int]:
    """Write predictions for `data` to `out`; return the counts of all and of unfamiliar inputs.

    Only this process touches `data` and `out`. Workers read the model from `folder`.
    """
    files.check_writable_format(out)
    opening = (files.absolute(folder), memory_mb, uuid4().hex)
    predictor, wanted = (
        _opened(*opening).predicting(),
        Wanted(shape=shape, field=field, steps=steps),
    )
    if steps is not None:
        predictor.check_steps(steps)
    name, task = predictor.output(field).name, partial(_answer, opening, wanted)
    samples, blocks = predictor.blocks(data, as_keys(x), wanted, note)
    done = unfamiliar = 0
    with files.array_writer(out, samples) as writer:
        while wave := list(islice(blocks, _BLOCKS_AT_ONCE)):
            for answer in runner.map(f"Predicting from sample {done:,}", task, wave, gpu=True):
                arrays = answer.arrays()
                writer.append({name: arrays.pop("y")} | arrays)
                done += len(answer.y)
                unfamiliar += int(answer.unfamiliar.sum())
    return done, unfamiliar


@lru_cache(maxsize=1)
def _opened(folder: str, memory_mb: float | None, run: str) -> Model:
    """Load the model once a process. `run` keeps a long-lived worker from reusing a stale one."""
    return load(folder, memory_mb=memory_mb)


def _answer(opening: tuple[str, float | None, str], wanted: Wanted, x: Fields) -> Prediction:
    return _opened(*opening).answer(x, shape=wanted.shape, field=wanted.field, steps=wanted.steps)


def evaluate(
    model: Model,
    data: Any,
    x: Keys | None = None,
    y: str | None = None,
    note: Note = lambda remark: None,
    field: bool = True,
) -> dict[str, Any]:
    """Relative L2 errors on a file or named arrays, in their own units and on their own grid.

    For a model with error bounds, `coverage` is the share of the errors that lie within theirs, and
    `bound_ratio` the median of a finite bound over its error, or None if no bound is finite. An
    answer that is not finite has an infinite error. An output of several channels adds
    `by_channel`, and trajectories add `by_step`, the errors of roll-outs from their starts.
    """
    wanted, blocks = Wanted(field=field, device=model.device), []
    for errors, answer in model.predicting(field).errors(data, as_keys(x), y, wanted, note):
        blocks.append([errors, *(v.cpu() for k, v in answer.arrays().items() if k != "y")])
    error, leaf, unfamiliar, *bound = map(torch.cat, zip(*blocks, strict=True))
    error = error.nan_to_num(math.inf, math.inf)
    overall = _summary(error, unfamiliar)
    if bound:
        overall["coverage"] = float((error <= bound[0]).float().mean())
        ratios = (bound[0].double() / error.clamp_min(1e-30))[bound[0].isfinite()]
        overall["bound_ratio"] = float(ratios.median()) if len(ratios) else None
    by_leaf = [
        {"leaf": number} | _summary(error[leaf == number], unfamiliar[leaf == number])
        for number in leaf.unique().tolist()
    ]
    tables = model.predicting().breakdown(data, as_keys(x), y, model.device)
    return overall | {"by_leaf": by_leaf} | tables


def _summary(errors: Tensor, unfamiliar: Tensor) -> dict[str, Any]:
    return {"samples": len(errors)} | summarised(errors) | {"unfamiliar": int(unfamiliar.sum())}

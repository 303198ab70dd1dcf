"""A data set with more of the rare inputs on which a mixture does worst.

A first, quick mixture bounds its own error on many cheap inputs, and only those with the widest
bounds are solved.
"""

from typing import Any

import numpy as np

from distmono import files
from distmono.core.arrays import as_fields
from distmono.job.config import DataSection
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import train
from distmono.pipelines import generation
from distmono.problems import grids_of
from distmono.work.runner import Runner

KEY, DRAWN = "picked", "drawn.parquet"
_ONE_IN = 10
_OWN_SEEDS = 1 << 62
_ROWS = 2048


def generate(
    problem: Any, data: DataSection, mixture: MixtureSettings, out: str, work: str, runner: Runner
) -> None:
    """Write `data.samples` random samples to `out`, followed by `data.hard` hard ones.

    The boolean array named `KEY` marks the hard ones.
    """
    drawn = files.join(work, DRAWN)
    if not files.exists(drawn):
        generation.generate(problem, data.samples, data.seed, drawn, runner)
    quick = mixture.model_copy(update={"effort": mixture.effort / 3})
    first = train(drawn, quick, runner, work, grids_of(problem), getattr(problem, "symmetries", ()))
    hardest = []
    for count, seed in generation.seeded_counts(problem, data.hard, _OWN_SEEDS + data.seed):
        inputs = as_fields(problem.propose(_ONE_IN * count, seed))
        rows = first.answer(inputs, device="cpu").error.topk(count).indices.numpy()
        hardest.append({key: values[rows] for key, values in inputs.items()})
    with files.open_arrays(drawn) as arrays, files.array_writer(out) as writer:

        def append(block: dict[str, np.ndarray], picked: bool) -> None:
            writer.append(block | {KEY: np.full(len(next(iter(block.values()))), picked)})

        for start in range(0, data.samples, _ROWS):
            append(
                {key: arrays.read(key, slice(start, start + _ROWS)) for key in arrays.shapes}, False
            )
        for block in runner.map("Solving the hardest", problem.label, hardest):
            append(as_fields(block), True)

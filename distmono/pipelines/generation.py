"""Make a data set from a problem's random inputs."""

import math
from functools import partial

import numpy as np

from distmono import files
from distmono.core import devices, limits, memory
from distmono.core.arrays import Fields, as_fields
from distmono.core.errors import InputError
from distmono.problems import Family, Problem, grid_of
from distmono.work.runner import Runner

_POINTS_IN_A_TASK = 2**19
_QUICK_UNKNOWNS = 2**23  # over all samples of a family
_BYTES_A_POINT = 200  # to draw the fields, assemble and solve


def seeded_counts(problem: Problem, samples: int, seed: int) -> list[tuple[int, int]]:
    """Split a data set into tasks, and return each one's (number of samples, seed).

    The data sets of two different values of `seed` do not overlap.
    """
    limits.SAMPLES.check(samples, "the data set")
    grid = grid_of(problem)
    size = min(2048, max(1, _POINTS_IN_A_TASK // math.prod(grid.shape))) if grid else 64
    starts = range(0, samples, size)
    memory.require(200 * len(starts), f"planning {len(starts):,} tasks")
    seeds = np.random.SeedSequence(seed).generate_state(len(starts), np.uint64) >> np.uint64(1)
    return [(min(size, samples - start), int(s)) for start, s in zip(starts, seeds, strict=True)]


def generate(
    problem: Problem, samples: int, seed: int, out: str, runner: Runner, field: bool = True
) -> None:
    """Write the data set `out`, which is the same on any number of workers.

    If `field` is false, a family's `u` is left out.
    """
    tasks = seeded_counts(problem, samples, seed)
    gpu = getattr(problem, "suits_gpus", False)
    if not field and getattr(problem, "outputs", None) is None:
        raise InputError("--no-field keeps only outputs, so it needs a family that has some")
    work = partial(_sample, problem, gpu, field=field)
    with files.array_writer(out, samples) as writer:
        for block in runner.map("generating data", work, tasks, gpu=gpu):
            writer.append(block)


def is_quick(problem: Problem, samples: int, seed: int) -> bool:
    """Whether this process would make the data set sooner than Ray could start."""
    if isinstance(problem, Family):
        return samples * problem.terms.size <= _QUICK_UNKNOWNS
    return len(seeded_counts(problem, samples, seed)) == 1


def first_block(problem: Problem, samples: int, seed: int) -> Fields:
    """Make the samples with which the data set of `generate` starts."""
    return _sample(problem, False, seeded_counts(problem, samples, seed)[0])


def _sample(problem: Problem, gpu: bool, piece: tuple[int, int], field: bool = True) -> Fields:
    if grid := grid_of(problem):
        points = math.prod(grid.shape)
        memory.require(_BYTES_A_POINT * piece[0] * points, f"a sample of {points:,} points")
    with devices.using(devices.resolve() if gpu else "auto"):
        arrays = as_fields(problem.sample(*piece))
    return {key: array for key, array in arrays.items() if field or key != "u"}

"""The mixture's data in a job: drawn by the problem, read from the user's files, or simulated."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distmono import files
from distmono.core.arrays import Fields
from distmono.core.errors import InputError
from distmono.files.storage import resolved
from distmono.job import hard, simulation
from distmono.job.config import Config, DataSection
from distmono.job.report import Table
from distmono.job.verdict import TEST_SEED
from distmono.mixture.training.pairs import Data, Pairs, open_pairs
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.steps import Steps
from distmono.pipelines import generation
from distmono.work.runner import Runner

PAIRS, FAILURES = "data.parquet", "failures.json"


class Gathered(NamedTuple):
    """Data to train on, the `keys` of its `x` and `y`, and samples that training never sees."""

    name: str
    training: Data
    keys: dict[str, Any]
    unseen: Callable[[], Mapping[str, Any]]
    failures: Table


def check(config: Config, out: str) -> None:
    """Refuse code that cannot be imported, or files that hold no pairs, before any work."""
    if config.problem and config.problem.is_imported:
        config.problem.build()
    if config.data.simulator:
        simulation.check(config.data)
    mixture = config.mixture or MixtureSettings.of()
    if len(config.data.files) > 1 and (mixture.x_mask or mixture.y_mask):
        raise InputError("with a mask, the data must be one file")
    for excerpt in excerpts_of(config.data):
        if resolved(excerpt.path) == resolved(files.join(out, PAIRS)):
            raise InputError(f"the job would replace its own data, {PAIRS}; choose another --out")
        with pairs_in(excerpt, mixture) as pairs:
            pairs.picked(mixture.picked, range(1))
            if mixture.groups:
                pairs.groups(mixture.groups)


def gather(
    config: Config, problem: Any, unseen: Any, out: str, work: str, runner: Runner
) -> Gathered:
    """Return the mixture's data, first generating it in `out` unless an earlier attempt has.

    `unseen` is the problem that draws the test samples. Of a user's own data, the last samples are
    held out instead.
    """
    data, mixture, count = config.data, config.mixture, config.benchmark.systems
    assert mixture
    pairs, failures = files.join(out, PAIRS), files.join(out, FAILURES)
    if not data.is_own:
        keys: dict[str, Any] = {}
        if not mixture.trajectories:
            keys = {"x": mixture.x or problem.pair[0], "y": mixture.y or problem.pair[1]}
        elif data.hard:
            raise InputError("hard samples are chosen among pairs, so leave out trajectories")
        if data.hard and not files.exists(pairs):
            hard.generate(problem, data, mixture.model_copy(update=keys), pairs, work, runner)
        elif not files.exists(pairs):
            generation.generate(problem, data.samples, data.seed, pairs, runner)
        if data.hard:
            keys["picked"] = hard.KEY
        return Gathered(problem.name, pairs, keys, partial(unseen.sample, count, TEST_SEED), [])

    excerpts = excerpts_of(data)
    whole = excerpts[0] if len(excerpts) == 1 else files.Excerpt(pairs)
    if data.simulator and not files.exists(pairs):
        simulation.simulate(data, pairs, failures, work, runner)
    elif len(excerpts) > 1:
        _join(excerpts, mixture, pairs)
    with pairs_in(whole, mixture) as found:
        _, stored, length = _stored(found)
        if (samples := len(found) // length) < 10:
            raise InputError(f"a job needs 10 samples or more, and there are {samples}")
        cut = samples - min(count, samples // 10)
        if mixture.groups:
            groups = found.groups(mixture.groups)[::length].numpy()
            cut = _between_groups(groups, cut, mixture.groups)
    return Gathered(
        data.simulator or ", ".join(files.storage.name_of(path) for path in data.files),
        replace(whole, samples=(0, cut)),
        {"x": list(found.x), "y": found.y},
        partial(_read, replace(whole, samples=(cut, None)), stored),
        files.read_json(failures) if data.simulator else [],
    )


def excerpts_of(data: DataSection) -> list[files.Excerpt]:
    def found(path: str) -> str:
        return path if "://" in path else os.path.join(data.folder, os.path.expanduser(path))

    return [
        files.Excerpt(files.absolute(found(path)), stride=data.stride, time=data.time)
        for path in data.files
    ]


def pairs_in(data: Data, mixture: MixtureSettings) -> AbstractContextManager[Pairs]:
    return open_pairs(data, mixture.x, mixture.y, stepping=mixture.stepping)


def _stored(pairs: Pairs) -> tuple[Any, list[str], int]:
    """The file's own arrays, those of them that hold the pairs, and the pairs in one sample."""
    if isinstance(pairs.arrays, Steps):
        return pairs.arrays.arrays, list(pairs.x), pairs.arrays.length
    return pairs.arrays, [*pairs.x, pairs.y], 1


def blocks(pairs: Pairs, mixture: MixtureSettings) -> Iterator[Fields]:
    """Yield, a few samples at a time, the pairs or runs and the labels that go with each."""
    labels = [key for key in (mixture.groups, mixture.picked) if key]
    arrays, keys, length = _stored(pairs)
    for span in pairs.spans(2**26 / length, range(len(pairs) // length)):
        rows = slice(span.start, span.stop)
        yield {key: arrays.read(key, rows) for key in (*keys, *labels)}


def _between_groups(groups: np.ndarray, cut: int, key: str) -> int:
    """The place nearest to `cut` at which the samples can be divided without dividing a group."""
    numbers = np.arange(len(groups))
    last_of_group = np.zeros(groups.max() + 1, int)
    np.maximum.at(last_of_group, groups, numbers)
    ends_all_groups = np.maximum.accumulate(last_of_group[groups]) == numbers
    places = np.flatnonzero(ends_all_groups[:-1]) + 1
    places = places[places >= len(groups) / 2]
    if not len(places):
        raise InputError(
            f"the last samples test the model, but they share their {key} with earlier ones; "
            "store each group's samples together, and give several groups"
        )
    return int(places[np.abs(places - cut).argmin()])


def _read(excerpt: files.Excerpt, keys: Sequence[str]) -> dict[str, np.ndarray]:
    with files.open_arrays(excerpt) as arrays:
        return {key: arrays.read(key) for key in keys}


def _join(excerpts: Sequence[files.Excerpt], mixture: MixtureSettings, out: str) -> None:
    """Write the pairs of several files as one data set, in double precision."""
    with files.array_writer(out) as writer:
        for excerpt in excerpts:
            with pairs_in(excerpt, mixture) as pairs:
                for block in blocks(pairs, mixture):
                    for key in _stored(pairs)[1]:
                        block[key] = block[key].astype(np.result_type(block[key], float))
                    writer.append(block)

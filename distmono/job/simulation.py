"""A data set from the user's simulator, made in pieces that are kept, so a stopped run resumes."""

import math
import re
import uuid
from collections.abc import Container
from contextlib import closing
from functools import lru_cache, partial
from itertools import islice
from urllib.parse import quote, unquote

import numpy as np

from distmono import files
from distmono.core.errors import InputError
from distmono.job.comparison import differing_array
from distmono.job.config import DataSection
from distmono.work.isolation import Isolated, Sample
from distmono.work.runner import Runner

PIECES = "simulated"

_TRIAL = 32
"""If this many samples fail before any succeeds, the fault is taken to be the simulator's."""


def check(data: DataSection) -> None:
    """Raise `InputError` unless the simulator can be imported here."""
    with closing(Isolated(str(data.simulator), data.folder)) as simulator:
        simulator.start()


def simulate(data: DataSection, out: str, failures: str, work: str, runner: Runner) -> None:
    """Write the samples to the data set `out`, and those that failed to the JSON file `failures`.

    Sample i depends only on `data.seed` and i, so the result is the same on any number of workers.
    An earlier attempt's samples are kept, and those that failed then are tried again.
    """
    pieces, folder = _pieces(data), files.join(work, PIECES)
    kept = files.each(partial(_is_whole, folder), pieces)
    missing = [piece for piece, there in zip(pieces, kept, strict=True) if not there]
    made = runner.map("Simulating", partial(_run_piece, data, folder, uuid.uuid4().hex), missing)

    failed: dict[int, str] = {}
    first: Sample | None = None
    try:
        with files.array_writer(out) as writer:
            for piece, there in zip(pieces, kept, strict=True):
                if not there:
                    next(made)
                good = []
                for number, sample in _read_piece(folder, piece):
                    if isinstance(sample, str):
                        failed[number] = sample
                        continue
                    first = first or sample
                    if _layout(sample) == _layout(first):
                        good.append(sample)
                    else:
                        failed[number] = f"it has {_layout(sample)}, not {_layout(first)}"
                if first is None and piece.stop >= min(_TRIAL, data.samples):
                    raise InputError(
                        f"{data.simulator} failed on each of its first {piece.stop} samples: "
                        f"{failed[0]}"
                    )
                if first and good:
                    writer.append({key: _stacked(good, key, like) for key, like in first.items()})
            files.write_json(failures, [{"sample": n, "reason": r} for n, r in failed.items()])
    finally:
        _simulator.cache_clear()
    files.remove(folder)


def change(data: DataSection, out: str, failures: str, work: str) -> str | None:
    """Simulate a few of an earlier attempt's samples again, and describe the first that differs.

    They are the first and the last good one. If the data set `out` is complete, they also include
    one for each kind of failure, since `simulate` will not try those again.
    """
    if files.exists(out):
        failed = {one["sample"]: one["reason"] for one in files.read_json(failures)}
        stored = _ends_of_data_set(data, out, failed)
    else:
        failed, stored = {}, _ends_of_pieces(data, files.join(work, PIECES))
    one_of_each_kind = {_kind_of_failure(reason): number for number, reason in failed.items()}
    layouts = {_layout(sample) for sample in stored.values()}
    with closing(Isolated(str(data.simulator), data.folder)) as simulator:
        for number, before in stored.items():
            now = simulator.sample((data.seed, number), data.options, data.timeout)
            if isinstance(now, str):
                return f"{data.simulator} fails on sample {number}, which it made before: {now}"
            if key := differing_array(before, now):
                return f"{data.simulator} gives another {key} for sample {number} than it did"
        for number in one_of_each_kind.values():
            now = simulator.sample((data.seed, number), data.options, data.timeout)
            if not isinstance(now, str) and _layout(now) in layouts:
                return f"{data.simulator} makes sample {number}, on which it failed before"
    return None


def _kind_of_failure(reason: str) -> str:
    """The name of the exception, or else the reason without its numbers."""
    return re.sub(r"\d+", "", reason.partition(":")[0])


def _ends_of_data_set(data: DataSection, out: str, failed: Container[int]) -> dict[int, Sample]:
    """The first and the last sample of a finished data set, by their numbers."""
    numbers = [number for number in range(data.samples) if number not in failed]
    with files.open_arrays(out) as arrays:
        return {
            numbers[row]: {key: arrays.read(key, slice(row, row + 1))[0] for key in arrays.shapes}
            for row in (0, len(numbers) - 1)
        }


def _ends_of_pieces(data: DataSection, folder: str) -> dict[int, Sample]:
    """The first and the last good sample of an unfinished data set, by their numbers."""
    names = files.storage.entries(folder)
    pieces = [piece for piece in _pieces(data) if f"{piece.start}.npz" in names]
    ends: dict[int, Sample] = {}
    forwards = (one for piece in pieces for one in _read_piece(folder, piece))
    backwards = (one for piece in reversed(pieces) for one in reversed(_read_piece(folder, piece)))
    for samples in (forwards, backwards):
        good = ((number, sample) for number, sample in samples if not isinstance(sample, str))
        ends.update(islice(good, 1))
    return ends


def _pieces(data: DataSection) -> list[range]:
    # A sample may take a millisecond or an hour, so a piece has few unless there are very many.
    size = min(64, math.ceil(data.samples / 256))
    return [range(data.samples)[start : start + size] for start in range(0, data.samples, size)]


def _is_whole(folder: str, piece: range) -> bool:
    """Whether a piece is on file, with no sample that failed."""
    if not files.exists(_file(folder, piece)):
        return False
    with files.open_arrays(_file(folder, piece)) as arrays:
        return not any(name.endswith(":") for name in arrays.shapes)


def _layout(sample: Sample) -> str:
    return ", ".join(
        f"{'complex ' if np.iscomplexobj(array) else ''}{key} {array.shape}"
        for key, array in sorted(sample.items())
    )


def _stacked(samples: list[Sample], key: str, like: np.ndarray) -> np.ndarray:
    """Stack one array of all `samples`, in the type of `like`, or in float64 if that is integral.

    A value that happens to be an integer in the first sample need not be one in the others.
    """
    kind = like.dtype if like.dtype.kind in "fc" else np.float64
    return np.stack([sample[key] for sample in samples]).astype(kind, copy=False)


def _file(folder: str, piece: range) -> str:
    return files.join(folder, f"{piece.start}.npz")


@lru_cache(maxsize=1)
def _simulator(name: str, folder: str, run: str) -> Isolated:
    """Return this worker's cached simulator process.

    `run` is part of the cache key, so that a long-lived worker does not run code since edited.
    """
    return Isolated(name, folder)


def _run_piece(data: DataSection, folder: str, run: str, piece: range) -> None:
    """Simulate the samples of `piece` that its file lacks, and write them all to that file.

    Sample 7's array `u` is stored as `7:u`, or the reason for its failure as `7:`.
    """
    simulator, arrays = _simulator(str(data.simulator), data.folder, run), Sample()
    earlier = dict(_read_piece(folder, piece)) if files.exists(_file(folder, piece)) else {}
    for number in piece:
        sample = earlier.get(number)
        if not isinstance(sample, dict):
            sample = simulator.sample((data.seed, number), data.options, data.timeout)
        named = {"": np.array(sample)} if isinstance(sample, str) else sample
        arrays |= {f"{number}:{quote(key, safe='')}": array[None] for key, array in named.items()}
    files.write_arrays(_file(folder, piece), arrays)


def _read_piece(folder: str, piece: range) -> list[tuple[int, Sample | str]]:
    samples: dict[int, Sample] = {number: {} for number in piece}
    for name, array in files.read_arrays(_file(folder, piece)).items():
        owner, _, key = name.partition(":")
        samples[int(owner)][unquote(key)] = array[0, ...]
    return [(number, str(own[""]) if "" in own else own) for number, own in samples.items()]

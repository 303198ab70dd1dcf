"""A data set from the user's simulator, made in pieces that are kept, so a stopped run resumes."""

import uuid
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache, partial
from urllib.parse import quote, unquote

import numpy as np

from distmono import files
from distmono.core.errors import InputError
from distmono.job.config import DataSection
from distmono.work.isolation import Isolated, Sample
from distmono.work.runner import Runner

_TRIAL = 32
"""If this many samples fail before any succeeds, the fault is taken to be the simulator's."""


def check(data: DataSection) -> None:
    """Raise `InputError` unless the simulator can be imported here."""
    with closing(Isolated(str(data.simulator), data.folder)) as simulator:
        simulator.start()


def simulate(data: DataSection, out: str, failures: str, work: str, runner: Runner) -> None:
    """Write the samples to the data set `out`, and those that failed to the JSON file `failures`.

    Sample i depends only on `data.seed` and i, so the result is the same on any number of workers.
    """
    # A sample may take a millisecond or an hour, so a piece has few unless there are very many.
    size, folder = min(64, -(-data.samples // 256)), files.join(work, "simulated")
    pieces = [range(data.samples)[start : start + size] for start in range(0, data.samples, size)]
    kept = files.each(files.exists, [_file(folder, piece) for piece in pieces])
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
                    elif _layout(sample) != _layout(first := first or sample):
                        failed[number] = f"it has {_layout(sample)}, not {_layout(first)}"
                    else:
                        good.append(sample)
                if first is None and piece.stop >= min(_TRIAL, data.samples):
                    files.remove(folder)  # So that the mended simulator is asked again.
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


def _layout(sample: Sample) -> str:
    return ", ".join(
        f"{'complex ' * np.iscomplexobj(array)}{key} {array.shape}"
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
    """Simulate the samples of `piece`, and write them to one file.

    Sample 7's array `u` is stored as `7:u`, or the reason for its failure as `7:`.
    """
    simulator, arrays = _simulator(str(data.simulator), data.folder, run), Sample()
    for number in piece:
        sample = simulator.sample((data.seed, number), data.options, data.timeout)
        named = {"": np.array(sample)} if isinstance(sample, str) else sample
        arrays |= {f"{number}:{quote(key, safe='')}": array[None] for key, array in named.items()}
    files.write_arrays(_file(folder, piece), arrays)


def _read_piece(folder: str, piece: range) -> Iterator[tuple[int, Sample | str]]:
    samples: dict[int, Sample] = {number: {} for number in piece}
    for name, array in files.read_arrays(_file(folder, piece)).items():
        owner, _, key = name.partition(":")
        samples[int(owner)][unquote(key)] = array[0, ...]
    for number, sample in samples.items():
        yield number, str(sample[""]) if "" in sample else sample

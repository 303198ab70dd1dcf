"""Training on one worker and on two, and the overheads that limit larger runs."""

import tempfile
import time
from functools import partial

import numpy as np

from distmono import files, runtime
from distmono.bench.report import Report, Row
from distmono.core.grid import Grid
from distmono.core.runner import Progress, StagedFit
from distmono.core.timing import Stopwatch
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import train
from distmono.problems.random_fields import gaussian_field

_SAMPLES, _EMPTY_FITS = 4096, 512


def run(out: str, steps: int, progress: Progress) -> list[Row]:
    """`steps` sets the size of the job: those of an expert with 1,000 samples."""
    x = gaussian_field(Grid((32, 32)), _SAMPLES, np.random.default_rng(0)).float().numpy()
    data = {"x": x, "y": np.tanh(x / x.std())}
    settings = MixtureSettings.of(leaves=16, expert="coefficient", steps=steps)
    seconds, weights = {}, {}
    # Two workers go first, so that whatever a first run loses to cold caches counts against them.
    for workers in (2, 1):
        with tempfile.TemporaryDirectory() as work:
            with (
                Stopwatch() as watch,
                runtime.connect(progress=progress, workers=workers) as runner,
            ):
                mono = train(data, settings, runner, work)
            seconds[workers] = watch.seconds
            weights[workers] = dict(mono.contents())
    rows: list[Row] = [
        {"case": "training, 1 worker", "seconds": seconds[1]},
        {
            "case": "training, 2 workers",
            "seconds": seconds[2],
            "speed-up": seconds[1] / seconds[2],
            "same model": "yes" if weights[1] == weights[2] else "no",
        },
        *_overheads(),
    ]
    report = Report("Scaling")
    report.text(
        f"The job fits a coefficient expert at every node of a tree of 16 leaves, on {_SAMPLES} "
        "samples of 32 x 32. Its time includes starting and stopping Ray, growing the tree and "
        "writing the shards. The overheads are those of two workers with nothing to compute."
    )
    report.table(rows)
    report.write(out, rows)
    return rows


def _overheads() -> list[Row]:
    watch = Stopwatch()
    with tempfile.TemporaryDirectory() as work, runtime.connect(workers=2) as runner:
        connecting = watch.elapsed
        paths = [files.join(work, str(number)) for number in range(_EMPTY_FITS)]
        # A lambda, so that the workers need not import this module.
        fits = [
            StagedFit(p, partial(lambda p, _: files.write_json(p, time.time()), p)) for p in paths
        ]
        with watch:
            runner.train("", fits)
        stamps = [files.read_json(path) for path in paths]
        fitting = max(stamps) - min(stamps)
        list(runner.map("", abs, range(16)))
        with watch:
            list(runner.map("", abs, range(_EMPTY_FITS)))
    stage, tasks = watch.laps
    return [
        {"case": "starting Ray", "seconds": connecting},
        {"case": "starting and ending a first stage", "seconds": stage - fitting},
        {"case": "each fit", "seconds": fitting / _EMPTY_FITS},
        {"case": "each task", "seconds": tasks / _EMPTY_FITS},
    ]

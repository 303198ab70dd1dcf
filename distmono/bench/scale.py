"""Training on one worker and on two, and the overheads that limit larger runs."""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from distmono import files, job, runtime
from distmono.core.grid import Grid
from distmono.job.report import Report, Row
from distmono.mixture import Experts
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import train
from distmono.model.model import Model
from distmono.pipelines.prediction import evaluate
from distmono.problems import Darcy, grids_of
from distmono.problems.random_fields import gaussian_field
from distmono.work.runner import Progress, Runner, StagedFit
from distmono.work.timing import Stopwatch

CASES = ("tree", "expert", "family", "overheads")

_SAMPLES, _EMPTY_FITS = 4096, 512

Work = Callable[[Runner, str], Any]
"""The work to time: a function of a runner and an empty folder."""


def run(out: str, steps: int, progress: Progress, cases: Sequence[str] = CASES) -> list[Row]:
    """Run the scaling benchmarks, write the report to `out`, and return its rows.

    `steps` is the number of training steps of a small expert with 1,000 samples. The large expert
    takes a tenth as many.
    """
    measures: dict[str, Callable[[], list[Row]]] = {
        "tree": partial(_tree, steps, progress),
        "expert": partial(_expert, math.ceil(steps / 10), progress),
        "family": partial(_family, progress),
        "overheads": _overheads,
    }
    rows = [row for case in CASES if case in cases for row in measures[case]()]
    report = Report("Scaling")
    report.text(
        f"The tree has 16 leaves and a coefficient expert at every node, on {_SAMPLES} samples of "
        "32 x 32. The large expert is one cycle network on 1,000 Darcy solutions of 65 x 65, and "
        "its error is the mean on 128 others. The family's job is the example `family`, whole, "
        "with its verdict and report. Each time includes starting and stopping Ray, and what the "
        "driver does alone. The overheads are those of two workers with nothing to compute."
    )
    report.table(rows)
    report.write(out, rows)
    return rows


def _compared(case: str, work: Work, progress: Progress) -> list[tuple[dict[str, Any], Any]]:
    """Time `work`, and return (report row, result) for one worker and then for two."""
    seconds, staged, results = {}, {}, {}
    # Two workers go first, so that whatever a first run loses to cold caches counts against them.
    for workers in (2, 1):
        watch = Stopwatch()
        stamps: list[float] = []

        def noted(*told: Any, watch: Stopwatch = watch, stamps: list[float] = stamps) -> None:
            stamps.append(watch.elapsed)
            progress(*told)

        with (
            tempfile.TemporaryDirectory() as folder,
            watch,
            runtime.connect(progress=noted, workers=workers) as runner,
        ):
            results[workers] = work(runner, folder)
        seconds[workers], staged[workers] = watch.seconds, stamps[-1] - stamps[0]
    rows = [
        {"case": f"{case}, {name}", "seconds": seconds[n], "of which in stages": staged[n]}
        for n, name in ((1, "1 worker"), (2, "2 workers"))
    ]
    rows[1]["speed-up"] = seconds[1] / seconds[2]
    return [(rows[0], results[1]), (rows[1], results[2])]


def _tree(steps: int, progress: Progress) -> list[Row]:
    x = gaussian_field(Grid((32, 32)), _SAMPLES, np.random.default_rng(0)).float().numpy()
    data = {"x": x, "y": np.tanh(x / x.std())}
    settings = MixtureSettings.of(leaves=16, expert="coefficient", steps=steps)

    def work(runner: Runner, folder: str) -> dict[str, bytes]:
        return dict(train(data, settings, runner, folder).contents())

    (one, first), (two, second) = _compared("a tree", work, progress)
    return [one, two | {"same model": "yes" if first == second else "no"}]


def _expert(steps: int, progress: Progress) -> list[Row]:
    problem = Darcy(Grid((65, 65)))
    data, unseen = problem.sample(1000, 0), problem.sample(128, 1)
    settings = MixtureSettings.of(x="a", y="u", leaves=1, expert="cycle", steps=steps)

    def work(runner: Runner, folder: str) -> Model:
        mono = train(data, settings, runner, folder, grids_of(problem))
        content = mono.experts.read(0)
        return Model(replace(mono, experts=Experts(mono.experts.blueprint, lambda _: content)))

    return [
        row | {"error": evaluate(model, unseen)["mean_error"]}
        for row, model in _compared("one large expert", work, progress)
    ]


def _family(progress: Progress) -> list[Row]:
    config = job.read_config("family")
    found = _compared("a family's job", lambda runner, out: job.run(config, out, runner), progress)
    return [row for row, _ in found]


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
        for path in paths[:2]:
            files.remove(path)
        with watch:
            runner.train("", fits[:2])
        list(runner.map("", abs, range(16)))
        with watch:
            list(runner.map("", abs, range(_EMPTY_FITS)))
    stage, following, tasks = watch.laps
    return [
        {"case": "starting Ray", "seconds": connecting},
        {"case": "starting a first stage", "seconds": stage - fitting},
        {"case": "a stage that follows it", "seconds": following},
        {"case": "each fit", "seconds": fitting / _EMPTY_FITS},
        {"case": "each task", "seconds": tasks / _EMPTY_FITS},
    ]

"""Training on one worker and on two, its critical path, and the overheads of larger runs."""

import importlib.util
import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from distmono import files, job, runtime
from distmono.core.devices import CPU
from distmono.core.grid import Grid
from distmono.job.contest import cpu_threads
from distmono.job.report import Report, Row
from distmono.mixture import Experts
from distmono.mixture.training.node import NodeFit, fit_nodes
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import prepare, train
from distmono.model.model import Model
from distmono.pipelines.prediction import evaluate
from distmono.problems import Burgers, Darcy, grids_of
from distmono.problems.random_fields import gaussian_field
from distmono.work import timeline
from distmono.work.runner import Progress, Runner, StagedFit
from distmono.work.timing import Stopwatch

CASES = ("tree", "nonlinear", "family", "expert", "path", "ceiling", "overheads")

_SAMPLES, _EMPTY_FITS = 4096, 512
_MANY_LEAVES, _MANY_SAMPLES = 256, 64_000
_HEAT = "distmono.bench.payoff.nonlinear_problems:heat"

Work = Callable[[Runner, str], Any]
"""The work to time: a function of a runner and an empty folder."""


def run(out: str, steps: int, progress: Progress, cases: Sequence[str] = CASES) -> list[Row]:
    """Run the scaling benchmarks, write the report to `out` after each, and return its rows.

    `steps` is the number of training steps of a small expert with 1,000 samples. The large expert
    takes a tenth as many, and those of the large tree at most their default.
    """
    measures: dict[str, Callable[[], list[Row]]] = {
        "tree": partial(_tree, steps, progress),
        "nonlinear": partial(_nonlinear, progress),
        "family": partial(_family, progress),
        "expert": partial(_expert, math.ceil(steps / 10), progress),
        "path": partial(_path, min(steps, 4000), progress),
        "ceiling": partial(_ceiling, math.ceil(steps / 60)),
        "overheads": _overheads,
    }
    rows: list[Row] = []
    for case in (case for case in CASES if case in cases):
        rows += measures[case]()
        _write(out, rows)
    return rows


def _write(out: str, rows: list[Row]) -> None:
    report = Report("Scaling")
    report.text(
        f"The tree has 16 leaves and a coefficient expert at every node, on {_SAMPLES} samples of "
        "32 x 32. The jobs are whole, with their verdicts and reports: nonlinear heat conduction "
        "in 8,065 unknowns with the default settings, and the example `family`. The large expert "
        "is one cycle network on 1,000 Darcy solutions of 65 x 65, and its error is the mean on "
        "128 others; only GPUs share one fit. Each time includes starting and stopping Ray, and "
        "what the driver does alone. A ratio is the time of one worker over that of two."
    )
    report.text(
        f"The large tree has {_MANY_LEAVES} leaves, for {_MANY_SAMPLES:,} solutions of Burgers' "
        "equation, and its ratio is the total work over the critical path. The ceiling is how much "
        "more two plain processes get done than one, each doing the tree's fits with fewer steps "
        "and with no Ray. The overheads are those of two workers with nothing to compute."
    )
    report.table(rows)
    report.write(out, rows)


def _recorded(work: Work, workers: int, progress: Progress) -> tuple[timeline.Timeline, float, Any]:
    """Do `work` on a Ray of its own, and return its timeline, its end and its result."""
    with (
        tempfile.TemporaryDirectory() as folder,
        timeline.recording() as record,
        runtime.connect(progress=progress, workers=workers) as runner,
    ):
        result = work(runner, folder)
    return record, time.time(), result


def _times(totals: timeline.Totals) -> dict[str, float]:
    return {
        "seconds": totals.elapsed,
        "total work": totals.work,
        "critical path": totals.critical_path,
        "in the driver": totals.driver,
        "starting workers": totals.starting,
    }


def _against(ratio: float, target: float | None) -> dict[str, Any]:
    if target is None:
        return {"ratio": ratio}
    return {"ratio": ratio, "target": target, "met": "yes" if ratio >= target else "no"}


def _compared(
    case: str, work: Work, target: float | None, progress: Progress
) -> list[tuple[dict[str, Any], Any]]:
    """Time `work`, and return (report row, result) for one worker and then for two."""
    found = []
    # Two workers go first, so that whatever a first run loses to cold caches counts against them.
    for workers, name in ((2, "2 workers"), (1, "1 worker")):
        record, end, result = _recorded(work, workers, progress)
        found.append((dict[str, Any](case=f"{case}, {name}") | _times(record.totals(end)), result))
    (two, second), (one, first) = found
    return [(one, first), (two | _against(one["seconds"] / two["seconds"], target), second)]


def _tree_to_train(steps: int) -> tuple[dict[str, np.ndarray], MixtureSettings]:
    x = gaussian_field(Grid((32, 32)), _SAMPLES, np.random.default_rng(0)).float().numpy()
    settings = MixtureSettings.of(leaves=16, expert="coefficient", steps=steps)
    return {"x": x, "y": np.tanh(x / x.std())}, settings


def _tree(steps: int, progress: Progress) -> list[Row]:
    data, settings = _tree_to_train(steps)

    def work(runner: Runner, folder: str) -> dict[str, bytes]:
        return dict(train(data, settings, runner, folder).contents())

    (one, first), (two, second) = _compared("a tree", work, 1.7, progress)
    return [one, two | {"same model": "yes" if first == second else "no"}]


def _ceiling(steps: int) -> list[Row]:
    """Time the same fits in one process alone and in two at once, taking turns."""
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as work,
        ProcessPoolExecutor(1, spawn) as first,
        ProcessPoolExecutor(1, spawn) as second,
    ):

        def slowest(pools: Sequence[ProcessPoolExecutor], steps: int) -> float:
            folders = (files.join(work, str(number)) for number in range(len(pools)))
            runs = [p.submit(_fit_plainly, f, steps) for p, f in zip(pools, folders, strict=True)]
            return max(one.result() for one in runs)

        slowest([first, second], 1)
        rounds = [(slowest([first], steps), slowest([first, second], steps)) for _ in range(2)]
    alone, together = map(statistics.mean, zip(*rounds, strict=True))
    return [
        {"case": "the ceiling, 1 process", "seconds": alone},
        {"case": "the ceiling, 2 processes", "seconds": together, "ratio": 2 * alone / together},
    ]


@cache
def _plain_fits(folder: str) -> Sequence[NodeFit]:
    return prepare(*_tree_to_train(1), folder).fits


def _fit_plainly(folder: str, steps: int) -> float:
    """The seconds for the half of the tree's fits that one of two workers would take."""
    with cpu_threads(1):
        fits = _plain_fits(folder)[::2]
        with Stopwatch() as watch:
            fit_nodes([replace(f, schedule=replace(f.schedule, steps=steps)) for f in fits], CPU)
    return watch.seconds


def _path(steps: int, progress: Progress) -> list[Row]:
    """Train a large tree on two workers, and then time each stage's longest fit by itself."""
    problem = Burgers(Grid(128, "periodic"))
    data = problem.sample(_MANY_SAMPLES, seed=1)
    settings = MixtureSettings.of(leaves=_MANY_LEAVES, expert="coefficient", steps=steps)
    longest: list[StagedFit] = []

    class Noting:
        def __init__(self, runner: Runner) -> None:
            self.expect, self.map, self._train = runner.expect, runner.map, runner.train

        def train(self, label: str, fits: Sequence[StagedFit]) -> None:
            longest.append(max(fits, key=lambda fit: fit.cost))
            self._train(label, fits)

    with tempfile.TemporaryDirectory() as folder:

        def work(runner: Runner, _: str) -> int:
            noting: Any = Noting(runner)
            return len(train(data, settings, noting, folder, declared=problem.symmetries).leaves)

        record, end, kept = _recorded(work, 2, progress)
        with cpu_threads(1), Stopwatch() as alone:
            for fit in longest:
                fit.run(CPU)
    totals = record.totals(end)
    path = totals.driver + totals.starting + alone.seconds
    whole = {"case": f"a large tree that keeps {kept} leaves, stacks whole"} | _times(totals)
    apart = {"case": "the same, with a worker for each fit", "total work": totals.work}
    return [
        whole | _against(totals.work / totals.critical_path, None),
        apart | {"critical path": path} | _against(totals.work / path, 30),
    ]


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
        for row, model in _compared("one large expert", work, 1.5, progress)
    ]


def _nonlinear(progress: Progress) -> list[Row]:
    case = "a nonlinear family's job"
    if importlib.util.find_spec("skfem") is None:
        return [{"case": f"{case}, which needs scikit-fem"}]
    config = job.Config.of(problem={"name": _HEAT}, coarse={})
    return [row for row, _ in _compared(case, partial(_run_job, config), 1.7, progress)]


def _family(progress: Progress) -> list[Row]:
    work = partial(_run_job, job.read_config("family"))
    return [row for row, _ in _compared("a linear family's job", work, None, progress)]


def _run_job(config: job.Config, runner: Runner, out: str) -> None:
    job.run(config, out, runner)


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

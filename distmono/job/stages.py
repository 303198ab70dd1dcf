"""The job's stages. Each leaves its result in the output folder, so a stopped job carries on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distmono import files
from distmono.core.errors import InputError
from distmono.files.storage import shown
from distmono.hybrid.training import train_hybrid
from distmono.job import data, figures, leaves, sections
from distmono.job.config import Config
from distmono.job.report import Report, Table
from distmono.job.verdict import VALIDATION_SEED, show_verdict, time_verdict
from distmono.mixture.training.stages import train
from distmono.model.model import Model
from distmono.model.verdict import batch_size
from distmono.networks.curves import Recording
from distmono.problems import Family, LinearProblem
from distmono.problems.problem import grid_of, grids_of, title
from distmono.reduced.training import train_coarse
from distmono.work.runner import Runner
from distmono.work.timing import Stopwatch

_RECORD, _WORK, _REPORT, _CURVES = "job.json", "work", "report.html", "tensorboard"


def claim(config: Config, out: str, overwrite: bool) -> None:
    """Check that `out` is free or holds this job, unfinished. With `overwrite`, clear it if not."""
    record = files.join(out, _RECORD)
    if files.exists(out) and not files.is_folder(out):
        raise InputError(f"{shown(out)} is a file, but --out takes a folder")
    data.check(config, out)
    if (
        files.exists(record)
        and _is_same(config, record)
        and not files.exists(files.join(out, _REPORT))
    ):
        return
    if files.exists(out) and files.listdir(out) and not overwrite:
        raise InputError(f"{shown(out)} exists; choose another --out, or add --overwrite")
    for name in (_RECORD, _REPORT, "results.csv", data.PAIRS, data.FAILURES, _WORK, _CURVES):
        files.remove(files.join(out, name))  # The old model stays until the new one replaces it.


def _is_same(config: Config, record: str) -> bool:
    """Whether the file `record` holds the same configuration as `config`.

    It compares parsed settings, since a record lacks any keys added after it was written.
    """
    stored = files.read_json(record)
    try:
        old = Config.of(**{key: part for key, part in stored.items() if part is not None})
    except (InputError, AttributeError):
        return False
    return old.model_dump(mode="json") == config.model_dump(mode="json")


def run(config: Config, out: str, runner: Runner) -> list[str]:
    """Run the job in the claimed folder `out`, and return its summary as sentences."""
    out, test = files.absolute(out), config.benchmark
    problem: Any = config.problem and config.problem.build()
    trained = validated = tested = problem
    systems, tolerances = test.systems, {*test.tolerances}
    if isinstance(problem, Family):
        trained, validated, tested = problem.parts()
        systems = systems if "systems" in test.model_fields_set else batch_size(problem)
    if config.coarse and "rtol" in config.coarse.model_fields_set:
        tolerances.add(config.coarse.rtol)
    files.write_json(files.join(out, _RECORD), config.model_dump(mode="json"))
    work = files.join(out, _WORK)
    runner = Recording(runner, files.join(out, _CURVES))
    times = files.join(work, "seconds.json")
    seconds: dict[str, float] = files.read_json(times) if files.exists(times) else {}

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        """Time the block as a stage. One that an earlier attempt finished keeps its first time."""
        with Stopwatch() as watch:
            yield
        seconds.setdefault(name, watch.seconds)
        files.write_json(times, seconds)

    mono = hybrid = coarse = None
    if config.mixture:
        with stage("data"):
            source = data.gather(config, trained, tested, out, work, runner)
        with stage("mixture"):
            known = grids_of(problem), getattr(problem, "symmetries", ())
            mono = train(
                source.training, config.mixture.model_copy(update=source.keys), runner, work, *known
            )
    if config.hybrid:
        with stage("hybrid"):
            hybrid = train_hybrid(trained, config.hybrid, runner, work)
    if config.coarse:
        with stage("coarse"):
            coarse = train_coarse(trained, config.coarse, runner, work)
    model = Model(mono, problem, [one for one in (hybrid, coarse) if one])
    if isinstance(problem, LinearProblem):
        validation = problem.system(**validated.draw(systems, VALIDATION_SEED))
        model = model.judged(validation, sorted(tolerances, reverse=True))
    model.save(files.join(out, "model"), overwrite=True)

    report = Report(title(config.problem.name, grid_of(problem)) if config.problem else source.name)
    summary: list[str] = []
    rows: Table = []
    with stage("benchmark"):
        if mono:
            summary += sections.failures(report, rows, source.failures)
            summary += sections.predictions(report, rows, model, source.unseen())
        if hybrid:
            summary += sections.convergence(report, rows, hybrid, tested, test, runner)
        if coarse and config.coarse:
            summary += leaves.section(
                report, rows, model, coarse, tested, systems, config.coarse.rtol
            )
    report.heading("Wall time of each stage")
    report.table([{"stage": name, "seconds": spent} for name, spent in seconds.items()])
    if isinstance(problem, LinearProblem):
        verdict = time_verdict(model, tested, systems, seconds)
        rows += [{"section": "verdict", **row} for row in verdict]
        summary += show_verdict(report, "Verdict: does learning pay?", verdict)
        if paying := [row for row in verdict if row["breaks even after"] != "never"]:
            report.figure(figures.break_even(paying), "Total time against the number of solves")
    report.write(out, rows)
    files.remove(work)
    return summary

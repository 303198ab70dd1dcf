"""The job's stages. Each leaves its result in the output folder, so a stopped job carries on."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from distmono import files
from distmono.core import devices
from distmono.hybrid.training import train_hybrid
from distmono.job import (
    data,
    figures,
    folder,
    inputs,
    leaves,
    nonlinear,
    response,
    schedule,
    sections,
    sweep,
)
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
from distmono.reduced.transient.training import train_transient
from distmono.work import timeline
from distmono.work.runner import Runner
from distmono.work.timing import Stopwatch

_STAGES = {
    "data": "gathering the data",
    "mixture": "training the mixture",
    "hybrid": "training the neural corrector and its router",
    "coarse": "training the reduced bases",
    "transient": "training the model in time",
    "benchmark": "testing for this report",
}


@timeline.recording()
def run(config: Config, out: str, runner: Runner) -> list[str]:
    """Run the job in the claimed folder `out`, and return its summary as sentences."""
    out, test = files.absolute(out), config.benchmark
    if config.problem and config.problem.is_imported:
        return nonlinear.run(config, out, runner)
    problem: Any = config.problem and config.problem.build()
    trained = validated = tested = problem
    systems, tolerances = test.systems, {*test.tolerances}
    if isinstance(problem, Family):
        trained, validated, tested = problem.parts()
        systems = systems if "systems" in test.model_fields_set else batch_size(problem)
    if config.coarse and "rtol" in config.coarse.model_fields_set:
        tolerances.add(config.coarse.rtol)
    folder.begin(config, out)
    work = files.join(out, folder.WORK)
    inputs.record(config, work)
    runner = Recording(runner, files.join(out, folder.CURVES))
    times = files.join(work, folder.TIMES)
    seconds: dict[str, float] = files.read_json(times) if files.exists(times) else {}

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        """Time the block as a stage. One that an earlier attempt finished keeps its first time."""
        with Stopwatch() as watch:
            yield
        seconds.setdefault(name, watch.seconds)
        files.write_json(times, seconds)

    mono = hybrid = coarse = transient = None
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
    if config.coarse and config.coarse.dt:
        with stage("transient"):
            transient = train_transient(trained, config.coarse, runner, work)
    model = Model(mono, problem, [one for one in (hybrid, coarse, transient) if one])
    if isinstance(problem, LinearProblem):
        runner.expect(1)  # The workers stay, to time the verdict.
        validation = problem.system(**validated.draw(systems, VALIDATION_SEED))
        # The report's verdict is the CPU's. A GPU that was asked for gets one too, if it is here.
        for device in dict.fromkeys(["cpu", devices.wanted()]):
            if device == "cpu" or (device != "auto" and devices.has_gpus()):
                with devices.using(device):
                    model = model.judged(validation, sorted(tolerances, reverse=True), runner)
    saved = files.join(out, folder.MODEL)
    model.save(saved, overwrite=True)

    report = Report(title(config.problem.name, grid_of(problem)) if config.problem else source.name)
    summary: list[str] = []
    rows: Table = []
    parts: list[sections.Section] = []
    if config.sweep and config.coarse:
        rtol, file = config.coarse.rtol, files.join(out, sweep.FILE)
        swept = sweep.run(config.sweep, problem, rtol, saved, file, runner)
        parts.append(
            partial(response.section, model=model, settings=config.sweep, swept=swept, rtol=rtol)
        )
    if mono:
        summary += sections.failures(report, rows, source.failures)
        parts.append(partial(sections.predictions, model=model, draw=source.unseen))
    if coarse and config.coarse:
        is_drawn = config.sweep is not None and config.sweep.points is not None
        described = partial(leaves.section, bases=coarse, problem=tested, count=systems)
        parts.append(partial(described, rtol=config.coarse.rtol, pictures=not is_drawn))
    if model.reduced:
        parts.append(partial(leaves.predictions, model=model, family=tested, count=systems))
    with stage("benchmark"):
        summary += sections.add_all(report, rows, parts, runner)
        if hybrid:
            summary += sections.convergence(report, rows, hybrid, tested, test, runner)
    report.heading("Wall time of each stage")
    report.table([{"stage": _STAGES[name], "seconds": spent} for name, spent in seconds.items()])
    if isinstance(problem, LinearProblem):
        verdict = time_verdict(model, tested, systems, seconds, runner)
        rows += [{"section": "verdict", **row} for row in verdict]
        summary += show_verdict(report, "Verdict: does learning pay?", verdict, systems)
        if paying := [row for row in verdict if row["breaks even after"] != "never"]:
            report.figure(figures.break_even(paying), "Total time against the number of solves")
    schedule.section(report, rows, out)
    report.write(out, rows)
    folder.remove_work(out)
    return summary

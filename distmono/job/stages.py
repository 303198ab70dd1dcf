"""The job's stages. Each leaves its result in the output folder, so a stopped job carries on."""

from collections.abc import Iterator
from contextlib import contextmanager

from distmono import files
from distmono.bench import payoff
from distmono.bench.report import Report, Table
from distmono.core.errors import InputError
from distmono.core.runner import Runner
from distmono.core.timing import Stopwatch
from distmono.files.storage import shown
from distmono.job import sections
from distmono.job.config import Config
from distmono.learned.neural.training import train_hybrid
from distmono.learned.reduced.training import train_coarse
from distmono.mixture.training.stages import train
from distmono.model.model import Model
from distmono.networks.curves import Recording
from distmono.problems import LinearProblem, generation
from distmono.problems.problem import grid_of, grids_of, title

_RECORD, _DATA, _WORK, _REPORT = "job.json", "data.parquet", "work", "report.html"
_CURVES = "tensorboard"


def claim(config: Config, out: str, overwrite: bool) -> None:
    """Check that `out` is free or holds this very job, unfinished; or clear it, if asked to."""
    record = files.join(out, _RECORD)
    if files.exists(out) and not files.is_folder(out):
        raise InputError(f"{shown(out)} is a file, but --out takes a folder")
    same = files.exists(record) and files.read_json(record) == config.model_dump(mode="json")
    if same and not files.exists(files.join(out, _REPORT)):
        return
    if files.exists(out) and files.listdir(out) and not overwrite:
        raise InputError(f"{shown(out)} exists; choose another --out, or add --overwrite")
    for name in (_RECORD, _REPORT, "results.csv", _DATA, _WORK, _CURVES):
        files.remove(files.join(out, name))  # The old model stays until the new one replaces it.


def run(config: Config, out: str, runner: Runner) -> list[str]:
    """Run the job in the claimed folder `out`, and return its summary as sentences."""
    out, problem, test = files.absolute(out), config.problem.build(), config.benchmark
    files.write_json(files.join(out, _RECORD), config.model_dump(mode="json"))
    work, pairs = files.join(out, _WORK), files.join(out, _DATA)
    runner = Recording(runner, files.join(out, _CURVES))
    times = files.join(work, "seconds.json")
    seconds: dict[str, float] = files.read_json(times) if files.exists(times) else {}

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        """A stage that an earlier attempt finished keeps its first time."""
        with Stopwatch() as watch:
            yield
        seconds.setdefault(name, watch.seconds)
        files.write_json(times, seconds)

    mono = hybrid = coarse = None
    if config.mixture:
        with stage("data"):
            if not files.exists(pairs):
                generation.generate(problem, config.data.samples, config.data.seed, pairs, runner)
        with stage("mixture"):
            given = config.mixture
            keys = {"x": given.x or problem.pair[0], "y": given.y or problem.pair[1]}
            known = grids_of(problem), getattr(problem, "symmetries", ())
            mono = train(pairs, given.model_copy(update=keys), runner, work, *known)
    if config.hybrid:
        with stage("hybrid"):
            hybrid = train_hybrid(problem, config.hybrid, runner, work)
    if config.coarse:
        with stage("coarse"):
            coarse = train_coarse(problem, config.coarse, runner)
    model = Model(mono, problem, [one for one in (hybrid, coarse) if one])
    if isinstance(problem, LinearProblem):
        validation = problem.system(**problem.draw(test.systems, payoff.VALIDATION_SEED))
        model = model.judged(validation, test.tolerances)
    model.save(files.join(out, "model"), overwrite=True)

    report = Report(title(problem.name, grid_of(problem)))
    summary: list[str] = []
    rows: Table = []
    with stage("benchmark"):
        if mono:
            summary += sections.predictions(report, rows, model, test.systems)
        if hybrid:
            summary += sections.convergence(report, rows, hybrid, problem, test, runner)
    report.heading("Wall time of each stage")
    report.table([{"stage": name, "seconds": spent} for name, spent in seconds.items()])
    if isinstance(problem, LinearProblem):
        verdict = payoff.verdict(model, test.systems, seconds)
        rows += [{"section": "verdict", **row} for row in verdict]
        summary += payoff.show(report, "Verdict: does learning pay?", verdict)
    report.write(out, rows)
    files.remove(work)
    return summary

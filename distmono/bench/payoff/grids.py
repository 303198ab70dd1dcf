"""The cases on built-in problems: their verdicts, and the router against hindsight."""

from dataclasses import dataclass
from functools import partial

from distmono import files
from distmono.bench import speed
from distmono.bench.payoff import ablations, hindsight
from distmono.bench.payoff.case import RTOL, PayoffCase, Tables, Workbench
from distmono.core.grid import Grid
from distmono.hybrid.settings import HybridSettings
from distmono.hybrid.training import train_hybrid
from distmono.job.report import Table
from distmono.job.verdict import TEST_SEED, VALIDATION_SEED, time_verdict
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import train
from distmono.model.model import Model
from distmono.pipelines import generation
from distmono.problems import Darcy, Elliptic, Helmholtz
from distmono.reduced.bases import ReducedBases
from distmono.reduced.training import CoarseSettings, train_coarse
from distmono.solvers.accelerator import Accelerator
from distmono.work.local_runner import LocalRunner
from distmono.work.runner import Runner
from distmono.work.timing import CPU, WALL, Stopwatch

_SYSTEMS = 64
_MIXTURE = MixtureSettings.of(leaves=1, expert="coefficient", steps=500)
_HYBRID = HybridSettings.of(
    corrector={"samples": 64, "steps": 300, "rollouts": 2, "batch_size": 16},
    router={"samples": 32, "validation": 16, "horizon": 24, "epochs": 4},
)
# Random media have hundreds of parameters, so more vectors would only add to the time.
_SMALL = CoarseSettings(leaves=4, rank=32, samples=256)


@dataclass(frozen=True)
class GridStudy:
    """A problem on a grid, and the parts of the model to train for it.

    `strangers` are out-of-distribution problems on the same grid, on which the model is also run.
    """

    problem: Elliptic
    coarse: CoarseSettings
    mixture_samples: int = 0
    hybrid: bool = False
    strangers: tuple[Elliptic, ...] = ()


_SQUARE, _OPEN, _FINE = Grid((65, 65)), Grid((65, 65), "absorbing"), Grid((129, 129))
_STUDIES = {
    "darcy": GridStudy(Darcy(_SQUARE), _SMALL, 1000, hybrid=True),
    "contrast": GridStudy(Darcy(_SQUARE, (1, 1e4)), _SMALL, 1000),
    "helmholtz-2d": GridStudy(Helmholtz(_SQUARE), _SMALL, 500, hybrid=True),
    "helmholtz-3d": GridStudy(Helmholtz(Grid((25, 25, 25)), 15), _SMALL),
    "helmholtz-few": GridStudy(
        Helmholtz(_OPEN, parameters=2),
        CoarseSettings(),
        strangers=(Helmholtz(_OPEN), Helmholtz(_OPEN, 15, 0.4, parameters=2)),
    ),
    "helmholtz-few-3d": GridStudy(
        Helmholtz(Grid((21, 21, 21), "absorbing"), 10, parameters=2),
        CoarseSettings(rank=48, samples=1024),
    ),
    "darcy-zones": GridStudy(
        Darcy(_FINE, (1, 100), zones=3),
        CoarseSettings(rank=64, samples=1280),
        strangers=(Darcy(_FINE, (1, 1e3)), Darcy(_FINE, (1e-2, 1e3), zones=3)),
    ),
}


def _in_hindsight(bench: Workbench) -> Tables:
    """Compare "auto" with the best single method on each `bench speed` contest, with no model."""
    rows: Table = []
    for name, contest in speed.contests(bench.data).items():
        make = partial(contest.problem.system, **contest.fields(contest.systems, seed=1))
        rows.append({"case": name, "model": "no"} | hindsight.untrained(make, contest.rtol))
    return {"hindsight": rows}


def _on_a_grid(family: GridStudy, bench: Workbench) -> Tables:
    problem, work, runner = family.problem, bench.work, bench.runner
    trained, bases, seconds = _train(family, work, runner)
    one_leaf = train_coarse(problem, family.coarse.model_copy(update={"leaves": 1}), runner, work)
    model = trained.judged(problem.system(**problem.draw(_SYSTEMS, VALIDATION_SEED)))
    make = partial(problem.system, **problem.draw(_SYSTEMS, TEST_SEED))
    times = hindsight.compare(make, RTOL, {"model": {"model": model}})
    alone = [name for name in times if name not in ("auto", "model")]
    tables = {
        "verdict": time_verdict(model, problem, _SYSTEMS, seconds),
        "ablations": ablations.ablations(trained, bases, one_leaf),
        "hindsight": [
            {"model": "no"} | hindsight.row(times, "auto", alone),
            {"model": "yes"} | hindsight.row(times, "model", alone),
        ],
    }
    if family.strangers:
        tables["guard"] = [ablations.guard(model, family.strangers)]
    return tables


def _train(
    family: GridStudy, work: str, runner: Runner
) -> tuple[Model, ReducedBases, dict[str, float]]:
    problem, mono = family.problem, None
    accelerators: list[Accelerator] = []
    # Other processes' CPU time cannot be read from here.
    watch = Stopwatch(CPU if isinstance(runner, LocalRunner) else WALL)
    with watch:
        if family.mixture_samples:
            pairs, grids = files.join(work, "data.parquet"), (problem.grid, problem.grid)
            generation.generate(problem, family.mixture_samples, 0, pairs, runner)
            settings = _MIXTURE.model_copy(update=dict(zip("xy", problem.pair, strict=True)))
            mono = train(pairs, settings, runner, work, grids)
    with watch:
        if family.hybrid:
            accelerators.append(train_hybrid(problem, _HYBRID, runner, work))
    with watch:
        bases = train_coarse(problem, family.coarse, runner, work)
    seconds = dict(zip(("mixture", "hybrid", "coarse"), watch.laps, strict=True))
    return Model(mono, problem, [*accelerators, bases]), bases, seconds


CASES = [
    *(PayoffCase(name, partial(_on_a_grid, one), ("grids",)) for name, one in _STUDIES.items()),
    PayoffCase("hindsight", _in_hindsight),
]

"""The verdict for several families, with ablations."""

from dataclasses import dataclass

from distmono import files
from distmono.bench.payoff import ablations
from distmono.bench.payoff.verdicts import VALIDATION_SEED, show, verdict
from distmono.bench.report import Report, Table
from distmono.bench.speed.contest import threads
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.core.runner import Runner
from distmono.core.timing import Stopwatch
from distmono.learned.accelerator import Accelerator
from distmono.learned.neural.settings import HybridSettings
from distmono.learned.neural.training import train_hybrid
from distmono.learned.reduced.coarse import CoarseSpaces
from distmono.learned.reduced.training import CoarseSettings, train_coarse
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import train
from distmono.model.model import Model
from distmono.problems import Darcy, Elliptic, Helmholtz, generation
from distmono.problems.problem import title

_SYSTEMS = 64
_MIXTURE = MixtureSettings.of(leaves=1, expert="coefficient", steps=500)
_HYBRID = HybridSettings.of(
    corrector={"samples": 64, "steps": 300, "rollouts": 2, "batch_size": 16},
    router={"samples": 32, "validation": 16, "horizon": 24, "epochs": 4},
)
# Random media have hundreds of parameters, so more vectors would only add to the time.
_SMALL = CoarseSettings(leaves=4, rank=32, samples=256)


@dataclass(frozen=True)
class PayoffCase:
    """`strangers` are problems on the same grid whose systems the model has never met."""

    problem: Elliptic
    coarse: CoarseSettings
    mixture_samples: int = 0
    hybrid: bool = False
    strangers: tuple[Elliptic, ...] = ()


_SQUARE, _OPEN, _FINE = Grid((65, 65)), Grid((65, 65), "absorbing"), Grid((129, 129))
FAMILIES = {
    "darcy": PayoffCase(Darcy(_SQUARE), _SMALL, 1000, hybrid=True),
    "contrast": PayoffCase(Darcy(_SQUARE, (1, 1e4)), _SMALL, 1000),
    "helmholtz-2d": PayoffCase(Helmholtz(_SQUARE), _SMALL, 500, hybrid=True),
    "helmholtz-3d": PayoffCase(Helmholtz(Grid((25, 25, 25)), 15), _SMALL),
    "helmholtz-few": PayoffCase(
        Helmholtz(_OPEN, parameters=2),
        CoarseSettings(),
        strangers=(Helmholtz(_OPEN), Helmholtz(_OPEN, 15, 0.4, parameters=2)),
    ),
    "helmholtz-few-3d": PayoffCase(
        Helmholtz(Grid((21, 21, 21), "absorbing"), 10, parameters=2),
        CoarseSettings(rank=48, samples=1024),
    ),
    "darcy-zones": PayoffCase(
        Darcy(_FINE, (1, 100), zones=3),
        CoarseSettings(rank=64, samples=1280),
        strangers=(Darcy(_FINE, (1, 1e3)), Darcy(_FINE, (1e-2, 1e3), zones=3)),
    ),
}


def chosen(case: str | None) -> list[str]:
    if case is not None and case not in FAMILIES:
        raise InputError(f"unknown case {case!r}; there are {', '.join(FAMILIES)}")
    return [case] if case else list(FAMILIES)


def run(case: str | None, out: str, runner: Runner) -> Table:
    """Write the report, and return the verdicts. Training uses `runner`; timing is done here."""
    report, work = (
        Report("Does learning pay in wall time?"),
        files.join(files.absolute(out), "work"),
    )
    rows: Table = []
    for name in chosen(case):
        # Training that an earlier attempt finished would be skipped, and so go uncounted.
        files.remove(work)
        family, problem = FAMILIES[name], FAMILIES[name].problem
        trained, spaces, seconds = _train(family, work, runner)
        alone = family.coarse.model_copy(update={"leaves": 1, "samples": 256})
        one_leaf = train_coarse(problem, alone, runner)
        with threads(1):
            model = trained.judged(problem.system(**problem.draw(_SYSTEMS, VALIDATION_SEED)))
            tables = {
                "verdict": verdict(model, _SYSTEMS, seconds),
                "ablations": ablations.ablations(trained, spaces, one_leaf),
                "router": [{"router's share of a solve": ablations.router_share(problem, spaces)}],
            }
            if family.strangers:
                tables["guard"] = [ablations.guard(model, family.strangers)]
        show(report, title(name, problem.grid), tables["verdict"])
        for section, table in tables.items():
            rows += [{"case": name, "section": section, **row} for row in table]
            if section != "verdict":
                report.table(table)
    report.write(out, rows)
    files.remove(work)
    return [row for row in rows if row.pop("section") == "verdict"]


def _train(
    family: PayoffCase, work: str, runner: Runner
) -> tuple[Model, CoarseSpaces, dict[str, float]]:
    problem, mono, accelerators = family.problem, None, list[Accelerator]()
    with (watch := Stopwatch()):
        if family.mixture_samples:
            pairs, grids = files.join(work, "data.parquet"), (problem.grid, problem.grid)
            generation.generate(problem, family.mixture_samples, 0, pairs, runner)
            settings = _MIXTURE.model_copy(update=dict(zip("xy", problem.pair, strict=True)))
            mono = train(pairs, settings, runner, work, grids)
    with watch:
        if family.hybrid:
            accelerators.append(train_hybrid(problem, _HYBRID, runner, work))
    with watch:
        spaces = train_coarse(problem, family.coarse, runner)
    seconds = dict(zip(("mixture", "hybrid", "coarse"), watch.laps, strict=True))
    return Model(mono, problem, [*accelerators, spaces]), spaces, seconds

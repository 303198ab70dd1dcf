"""The cases on steady finite-element families, with their targets."""

from functools import partial

from distmono.bench.payoff import outputs, studies
from distmono.bench.payoff.case import PayoffCase, Tables, Workbench
from distmono.bench.payoff.subject import Subject

_MEASURES: dict[str, outputs.Measure] = {
    "training": outputs.training,
    "outputs": outputs.over_superlu,
    "tree": outputs.over_one_leaf,
    "memory": outputs.peak_memory,
    "pymor": outputs.over_pymor,
    "fields": studies.over_superlu,
    "unaided": studies.over_no_model,
    "router": studies.router,
}

# Each family's measures, with their targets. None asks for the figure alone.
_TARGETS: dict[str, dict[str, float | None]] = {
    "thruster": {"training": 500, "outputs": 5_000, "memory": 1, "pymor": None, "fields": 160},
    "three-materials": {
        "training": 500,
        "outputs": 15_000,
        "tree": 4,
        "memory": 1,
        "pymor": None,
        "fields": 173,
    },
    "anemometer": {"training": 500, "outputs": 100_000, "tree": 4, "pymor": None, "fields": None},
    "five-materials": {
        "training": None,
        "outputs": 150,
        "pymor": None,
        "fields": 32,
        "router": None,
    },
    "sweep": {"training": None, "outputs": None, "fields": 130, "router": None},
    "stokes": {"unaided": 1},
}
_SLOW_TARGETS: dict[str, dict[str, float | None]] = {
    "nine-materials": {"training": None, "fields": 23},
    "elasticity": {"training": None, "fields": 4_586},
}
_OVER_UNTRAINED = {
    "three-materials": 8,
    "five-materials": 2.5,
    "sweep": 5,
    "nine-materials": 1.3,
    "elasticity": 20,
}


def _measured(family: str, measure: str, goal: float | None, bench: Workbench) -> Tables:
    return {"targets": _MEASURES[measure](Subject.named(family, bench), goal, bench)}


def _against_untrained(family: str, goal: float, bench: Workbench) -> Tables:
    return studies.against_untrained(Subject.named(family, bench), goal)


def _cases(targets: dict[str, dict[str, float | None]], *groups: str) -> list[PayoffCase]:
    return [
        PayoffCase(f"{family}/{measure}", partial(_measured, family, measure, goal), groups)
        for family, goals in targets.items()
        for measure, goal in goals.items()
    ]


CASES = [
    *_cases(_TARGETS, "targets", "studies"),
    *_cases(_SLOW_TARGETS, "studies"),
    *(
        PayoffCase(f"{family}/untrained", partial(_against_untrained, family, goal), ("studies",))
        for family, goal in _OVER_UNTRAINED.items()
    ),
]

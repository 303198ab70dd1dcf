"""The suite: its cases, the choice among them, and its report."""

from collections.abc import Callable, Sequence

from distmono import files
from distmono.bench.payoff import grids, nonlinear, steady, transient
from distmono.bench.payoff.case import PayoffCase, Tables, UnavailableError, Workbench
from distmono.core.errors import InputError
from distmono.job.contest import cpu_threads
from distmono.job.report import Report, Table
from distmono.work.runner import Runner

CASES: list[PayoffCase] = [
    *steady.CASES,
    *transient.CASES,
    *nonlinear.CASES,
    *grids.CASES,
]

_WORK = ".distmono-payoff"
_PRINTED = "verdict", "hindsight", "skipped", "targets"


def chosen(asked: Sequence[str] | None) -> list[PayoffCase]:
    """The cases that have one of these names, parts of a name, or groups; by default all."""
    known = dict.fromkeys(selector for case in CASES for selector in case.selectors)
    if strays := [selector for selector in asked or () if selector not in known]:
        plain = ", ".join(selector for selector in known if "/" not in selector)
        raise InputError(
            f"unknown case {strays[0]!r}; there are {plain}, and pairs such as {CASES[0].name}"
        )
    return [case for case in CASES if not asked or set(asked) & set(case.selectors)]


def run(
    cases: Sequence[PayoffCase],
    out: str,
    runner: Runner,
    data: str | None = None,
    begin: Callable[[str], None] = lambda name: None,
    systems: int | None = None,
    fineness: float = 1.0,
) -> list[Table]:
    """Write the report, and return its main tables. `begin` is told each case's name in turn.

    The report is written again after every case, so a run that is stopped keeps its figures.
    """
    bench = Workbench(files.join(files.absolute(out), _WORK), runner, data, systems, fineness)
    sections: Tables = {}
    for case in cases:
        begin(case.name)
        # Training that an earlier attempt finished would be skipped, and so go uncounted.
        files.remove(bench.work)
        try:
            with cpu_threads(1):
                tables = case.run(bench)
        except UnavailableError as reason:
            tables = {"skipped": [{"skipped because": str(reason)}]}
        for section, table in tables.items():
            sections.setdefault(section, []).extend({"case": case.name, **row} for row in table)
        _write(sections, out)
    files.remove(bench.work)
    return [sections[section] for section in _PRINTED if section in sections]


def _write(sections: Tables, out: str) -> None:
    report = Report("Does learning pay?")
    report.text("Every time is for one thread, on systems that training did not see.")
    for section, table in sections.items():
        report.heading(section.capitalize())
        report.table(table)
    report.write(out, [{"section": name, **row} for name in sections for row in sections[name]])

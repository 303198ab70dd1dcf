"""The parts of a job's report. Each adds to the page and to `rows`, and returns its summary."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from distmono.hybrid.examples import Examples
from distmono.hybrid.hybrid import Hybrid
from distmono.job import figures
from distmono.job.config import BenchmarkSection
from distmono.job.curves import Curves, contenders, record_curves
from distmono.job.report import Report, Table
from distmono.job.verdict import TEST_SEED
from distmono.model.model import Model
from distmono.pipelines.prediction import evaluate
from distmono.problems import LinearProblem
from distmono.solvers import Method, offers
from distmono.work.runner import Runner

_RTOL = 1e-8

Section = Callable[[Report, Table], list[str]]


def add_all(report: Report, rows: Table, parts: Sequence[Section], runner: Runner) -> list[str]:
    """Add `parts` in their order. They are made side by side, as tasks."""
    summary: list[str] = []
    for page, own_rows, sentences in runner.map("Testing for the report", _made, parts):
        report.extend(page)
        rows += own_rows
        summary += sentences
    return summary


def _made(section: Section) -> tuple[Report, Table, list[str]]:
    page, rows = Report(""), Table()
    return page, rows, section(page, rows)


def failures(report: Report, rows: Table, failed: Table) -> list[str]:
    if not failed:
        return []
    summary = f"data: the simulator failed on {len(failed)} of its samples, which are left out"
    report.heading("Samples that failed")
    report.sentence(summary, "The model has not seen such inputs. failures.json lists them all.")
    report.table(failed[:20])
    rows.append({"section": "data", "failed samples": len(failed)})
    return [f"{summary}; see failures.json"]


def predictions(
    report: Report, rows: Table, model: Model, draw: Callable[[], Mapping[str, Any]]
) -> list[str]:
    unseen = draw()
    info, errors = model.info(), evaluate(model, unseen)
    by_leaf, by_channel, by_step = (errors.pop(f"by_{k}", []) for k in ("leaf", "channel", "step"))
    leaves = f"{info['leaves']} {'leaf' if info['leaves'] == 1 else 'leaves'}"
    summary = (
        f"predict: {errors['mean_error']:.1%} mean error on {errors['samples']} unseen inputs, "
        f"from {leaves} and {info['active_parameters']:,} active parameters"
    )
    report.heading("Instant answers: the mixture")
    report.sentence(summary, "The tree keeps a split only where held-out data says that it helps.")
    report.text(" ".join(info["assumed"]))
    if by_step:
        report.figure(figures.horizon(by_step), "The error of roll-outs against their length")
        rows += [{"section": "roll-out", **row} for row in by_step]
    else:
        report.figure(
            figures.samples(model.mixture(), unseen),
            "The best, a middling and the worst prediction, with their errors",
        )
    for table in filter(None, (by_leaf, by_channel)):
        report.table([{name.replace("_", " "): v for name, v in row.items()} for row in table])
    rows.append({"section": "mixture", **errors})
    return [summary]


def convergence(
    report: Report,
    rows: Table,
    hybrid: Hybrid,
    problem: LinearProblem,
    settings: BenchmarkSection,
    runner: Runner,
) -> list[str]:
    examples = Examples.of(problem.system(**problem.draw(settings.systems, TEST_SEED)))
    methods = contenders(hybrid, examples)
    classical = offers.iteration(examples.system)
    rival = f"{classical.name} + {'CG' if examples.system.matrix.sign else 'GMRES'}"
    methods[rival] = Method(classical.correctors)
    work = partial(_roll_out, examples, settings.steps)
    curves = dict(
        zip(
            methods, runner.map("Benchmarking", work, list(methods.values()), gpu=True), strict=True
        )
    )

    table = [_row(name, curve) for name, curve in curves.items()]
    report.heading("Verified answers: correctors and routers")
    report.text(
        f"{settings.systems} unseen systems, {settings.steps} steps. HINTS, once, energy, the "
        "learned router and the oracle choose among the same correctors; only the oracle sees the "
        "solution. AUC is the error summed over the steps. Times are for one thread, a step at a "
        "time, which is slower than the fused loop that solve uses for multigrid."
    )
    report.figure(figures.curves(curves), "Relative residuals against steps and against time")
    report.table(table)
    report.heading("The router's choices")
    report.figure(
        figures.choices({name: curves[name] for name in ("learned", "oracle")}, hybrid.names),
        "The corrector that each system got at each step",
    )
    rows += [{"section": "correctors", **row} for row in table]
    steps = {row["method"]: row["steps to 1e-8"] or f"over {settings.steps}" for row in table}
    shown = {"learned": "learned router", "oracle": "oracle", "hints": "HINTS", rival: rival}
    return [
        "steps until every system is at 1e-8: "
        + ", ".join(f"{label} {steps[name]}" for name, label in shown.items())
    ]


def _roll_out(examples: Examples, steps: int, method: Method) -> Curves:
    return record_curves({"": method}, examples, steps)[""]


def _row(name: str, curve: Curves) -> dict[str, Any]:
    relative: Tensor = curve.residual / curve.residual[:, :1]
    reached = (relative <= _RTOL).all(0).nonzero()
    steps = int(reached[0]) if len(reached) else None
    return {
        "method": name,
        "AUC": float(curve.auc.mean()),
        "worst final residual": float(relative[:, -1].max()),
        "steps to 1e-8": steps,
        "ms a system to 1e-8": steps and 1e3 * float(curve.seconds[steps]) / len(relative),
        "ms a step": 1e3 * float(curve.seconds[-1]) / curve.choices.numel(),
    }

"""The job of a nonlinear problem: train its model, and test that on unseen systems."""

import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any, NamedTuple

import numpy as np

from distmono import files
from distmono.core.errors import ConvergenceWarning
from distmono.job import folder, inputs, schedule
from distmono.job.config import Config
from distmono.job.report import Report, Table
from distmono.job.verdict import TEST_SEED
from distmono.model.fitting import nonlinear_model
from distmono.model.model import Model
from distmono.problems import Nonlinear
from distmono.solvers import solve
from distmono.work import remote
from distmono.work.runner import Runner
from distmono.work.timing import Stopwatch

_SOLVED_ALONE = 8  # systems; each costs several times what one of a batch does


def run(config: Config, out: str, runner: Runner) -> list[str]:
    """Run the job in the claimed folder `out`, and return its summary as sentences."""
    assert config.problem is not None
    assert config.coarse is not None
    problem, work = config.problem.build(), files.join(out, folder.WORK)
    folder.begin(config, out)
    inputs.record(config, work)
    with Stopwatch() as training:
        model = nonlinear_model(problem, config.coarse, runner, work)
    model.save(files.join(out, folder.MODEL), overwrite=True)

    table = problem.inputs.draw(config.benchmark.systems, TEST_SEED)
    rtol, facts = config.coarse.rtol, model.info()["accelerators"]["snapshots"]
    # Each is a task, with a core to itself while this process waits. The longest goes first.
    works = [
        partial(_measured, problem, table, rtol=rtol),
        partial(_measured, problem, table, rtol=rtol, model=model),
        partial(_measured, problem, table[:_SOLVED_ALONE], rtol=rtol, method="newton"),
    ]
    (_, unaided), (solution, helped), (_, alone) = runner.map("Timing solves", call, works)
    solves = [
        {"method": "with the model"} | helped,
        {"method": "with no model"} | unaided,
        {"method": "each system alone"} | alone,
    ]
    predictions = _predictions(model, table, solution)
    summary = [
        f"train: {facts['solved']} systems solved in {training.seconds:.0f} s, "
        f"and {facts['failed']} left out with no solution",
        *(
            f"predict: {row['mean error']:.1e} mean error of {row['answer']}, "
            f"on {row['systems']} unseen systems"
            for row in predictions
        ),
        f"solve: {helped['ms']:.3g} ms a system to {rtol:.0e} with the model, "
        f"{unaided['ms']:.3g} with none, and {alone['ms']:.3g} for each system alone",
    ]
    report = Report(config.problem.name)
    report.text(". ".join(summary) + ".")
    report.heading("Instant answers")
    report.table(predictions)
    report.heading("Verified answers")
    report.text("Times and calls are for each system. The leaves' Jacobians are counted.")
    report.table(solves)
    sections = {"predictions": predictions, "solves": solves}
    rows = [{"section": name, **row} for name in sections for row in sections[name]]
    schedule.section(report, rows, out)
    report.write(out, rows)
    folder.remove_work(out)
    return summary


def counting(problem: Nonlinear, calls: Counter[str]) -> Nonlinear:
    """The same problem, which adds each call of its "residual" and "jacobian" to `calls`."""

    def counted(name: str) -> Callable[..., Any]:
        def function(*arguments: Any) -> Any:
            calls[name] += 1
            return getattr(problem, name)(*arguments)

        return function

    functions = counted("residual"), counted("jacobian")
    return Nonlinear(*functions, problem.start, problem.parameters, outputs=problem.outputs)


class _Answered(NamedTuple):
    u: Any
    outputs: Any
    converged: Any


def _measured(
    problem: Nonlinear, table: np.ndarray, **options: Any
) -> tuple[_Answered, dict[str, Any]]:
    calls = Counter[str]()
    quietly = warnings.catch_warnings(action="ignore", category=ConvergenceWarning)
    with remote.using(None), quietly, Stopwatch() as watch:
        solution = solve(counting(problem, calls).system(table), **options)
    return _Answered(solution.u, solution.outputs, solution.converged), {
        "systems": len(table),
        "converged": int(solution.converged.sum()),
        "ms": 1e3 * watch.seconds / len(table),
        "residuals": calls["residual"] / len(table),
        "Jacobians": calls["jacobian"] / len(table),
    }


def _predictions(model: Model, table: np.ndarray, solution: _Answered) -> Table:
    """The errors of the model's instant answers, against the systems that converged."""
    good, rows = solution.converged, []
    for name, exact in (("u", solution.u.T), ("the outputs", solution.outputs)):
        if exact is None or not good.any():
            continue
        answer = model.answer(table[good], field=name == "u")
        gaps, sizes = (np.linalg.norm(x, axis=1) for x in (answer.y - exact[good], exact[good]))
        errors = gaps / np.where(sizes > 0, sizes, 1)
        rows.append(
            {
                "answer": name,
                "systems": int(good.sum()),
                "mean error": float(errors.mean()),
                "worst error": float(errors.max()),
                "within the bound": None
                if answer.error is None
                else np.mean(errors <= answer.error),
            }
        )
    return rows

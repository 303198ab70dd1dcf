"""What each learned part adds, and what happens on systems unlike the training set."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distmono.core.errors import ConvergenceWarning
from distmono.job.report import Table
from distmono.job.verdict import TEST_SEED
from distmono.model.model import Model
from distmono.model.paths import Forced, Path, paths
from distmono.model.verdict import TOLERANCES, time_models
from distmono.problems import Elliptic
from distmono.reduced.bases import ReducedBases
from distmono.solvers import System, solve
from distmono.solvers.batch import Assistance
from distmono.work.timing import Stopwatch

_SYSTEMS = 16
_STRANGERS, _AT_ONCE = 1000, 50


@dataclass(frozen=True)
class _Unguessed:
    """A stand-in model that offers its leaves' correctors, but no initial guess."""

    bases: ReducedBases

    def assist(self, system: System, rtol: float | None) -> Assistance:
        leaves = self.bases.leaves(system, True)
        return Assistance(leaves=leaves and leaves._replace(guess=None, advice=None))


def ablations(model: Model, bases: ReducedBases, one_leaf: ReducedBases) -> Table:
    """Time every learned path, and the reduced bases without their tree or without their guess."""
    system = model.problem.system(**model.problem.draw(_SYSTEMS, TEST_SEED))
    every = model.every_accelerator()
    variants: dict[str, Any] = {path.name: Forced(every, path) for path in paths(every)}
    variants["coarse, no tree"] = Forced([one_leaf], Path(one_leaf.name, None))
    variants["routed, no guess"] = _Unguessed(bases)
    rows = []
    for rtol in TOLERANCES:
        timings = time_models(variants, system, rtol)
        rows += [
            {
                "rtol": rtol,
                "variant": name,
                "ms": 1e3 * seconds / _SYSTEMS,
                "speed-up": timings["classical"].seconds / seconds,
                "steps": float(solution.steps.sum()) / _SYSTEMS,
                "converged": int(solution.converged.sum()),
            }
            for name, (seconds, solution) in timings.items()
        ]
    return rows


def guard(model: Model, strangers: Sequence[Elliptic]) -> dict[str, Any]:
    """Count the systems of other families that converge without the model but not with it."""
    counts = {"systems": 0, "converge without": 0, "of those, fail with it": 0}
    watches = {"without": Stopwatch(), "with": Stopwatch()}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for batch in range(_STRANGERS // _AT_ONCE):
            problem = strangers[batch % len(strangers)]
            system, converged = problem.system(**problem.draw(_AT_ONCE, TEST_SEED + batch)), {}
            for name, helper in (("without", None), ("with", model)):
                with watches[name]:
                    converged[name] = solve(system, model=helper).converged
            counts["systems"] += len(system)
            counts["converge without"] += int(converged["without"].sum())
            counts["of those, fail with it"] += int(
                (converged["without"] & ~converged["with"]).sum()
            )
    return counts | {
        "time with over time without": watches["with"].seconds / watches["without"].seconds
    }

"""What each learned part adds, and what happens on systems unlike the training set."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distmono.bench.payoff.verdicts import TEST_SEED
from distmono.bench.report import Table
from distmono.core.errors import ConvergenceWarning
from distmono.learned.judging import TOLERANCES, race
from distmono.learned.paths import PATHS, Forced, follow
from distmono.model.model import Model
from distmono.problems import Elliptic
from distmono.solvers import Choice, Router, State, System, solve
from distmono.solvers.solver import Assistance

_SYSTEMS = 16
_STRANGERS, _AT_ONCE = 1000, 50


@dataclass(frozen=True)
class _Changed:
    """A model's routed path, with something changed."""

    model: Model
    change: Callable[[Assistance], Assistance]

    def assist(self, system: System, rtol: float | None) -> Assistance | None:
        routed = follow(self.model, "routed", system)
        return routed and self.change(routed)


class _Stopwatch:
    """A router that adds up the time that another takes."""

    def __init__(self, router: Router) -> None:
        self._router, self.seconds = router, 0.0

    def start(self, system: System) -> Callable[[State], Choice]:
        choose = self._router.start(system)

        def timed(state: State) -> Choice:
            start = time.perf_counter()
            choice = choose(state)
            self.seconds += time.perf_counter() - start
            return choice

        return timed


def ablations(model: Model, one_leaf: Model) -> Table:
    """Every path, winner or not, and the coarse spaces without their tree or their guess."""
    system = model.problem.system(**model.problem.draw(_SYSTEMS, TEST_SEED))
    variants: dict[str, Any] = {"classical": None}
    variants |= {path: Forced(model, path) for path in PATHS if follow(model, path, system)}
    variants["coarse, no tree"] = Forced(one_leaf, "coarse")
    variants["routed, no guess"] = _Changed(model, lambda routed: Assistance(method=routed.method))
    rows = []
    for rtol in TOLERANCES:
        timings = race({n: partial(solve, system, rtol=rtol, model=m) for n, m in variants.items()})
        rows += [
            {
                "rtol": rtol,
                "variant": name,
                "ms": 1e3 * seconds,
                "speed-up": timings["classical"].seconds / seconds,
                "steps": float(solution.steps.sum()) / _SYSTEMS,
                "converged": int(solution.converged.sum()),
            }
            for name, (seconds, solution) in timings.items()
        ]
    return rows


def router_share(model: Model) -> float:
    """The cost-aware router's share of the time of a solve that it steers from zero."""
    assert model.coarse is not None
    system = model.problem.system(**model.problem.draw(_SYSTEMS, TEST_SEED))
    watch = _Stopwatch(model.coarse.router)

    def watched(routed: Assistance) -> Assistance:
        assert routed.method is not None
        return Assistance(method=replace(routed.method, router=watch))

    start = time.perf_counter()
    solve(system, model=_Changed(model, watched))
    return watch.seconds / (time.perf_counter() - start)


def guard(model: Model, strangers: Sequence[Elliptic]) -> dict[str, Any]:
    """Count the systems of other families that converge without the model but not with it."""
    counts = {"systems": 0, "converge without": 0, "of those, fail with it": 0}
    seconds = {"without": 0.0, "with": 0.0}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for batch in range(_STRANGERS // _AT_ONCE):
            problem = strangers[batch % len(strangers)]
            system, converged = problem.system(**problem.draw(_AT_ONCE, TEST_SEED + batch)), {}
            for name, helper in (("without", None), ("with", model)):
                start = time.perf_counter()
                converged[name] = solve(system, model=helper).converged
                seconds[name] += time.perf_counter() - start
            counts["systems"] += len(system)
            counts["converge without"] += int(converged["without"].sum())
            counts["of those, fail with it"] += int(
                (converged["without"] & ~converged["with"]).sum()
            )
    return counts | {"time with over time without": seconds["with"] / seconds["without"]}

"""Time a model's learned paths against the classical solve, and keep those that win."""

import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distmono.core.errors import ConvergenceWarning
from distmono.learned.paths import PATHS, Forced, follow
from distmono.learned.reduced.coarse import kind_of
from distmono.learned.verdict import Verdict
from distmono.model.model import Model
from distmono.solvers import Solution, System, solve

TOLERANCES = (1e-3, 1e-6, 1e-8)

_MARGIN = 0.85  # A path must take less than this share of the time, or it may be noise.
_HOPELESS = 3.0  # times slower than the first contender; such a one gets no more turns
_MOST_TURNS = 25
_ENOUGH = 9.0  # turns times seconds: short turns are noisy, so they are repeated more often


class Timing(NamedTuple):
    """Seconds a system, and the solution that they bought."""

    seconds: float
    solution: Solution


def race(contenders: Mapping[str, Callable[[], Solution]]) -> dict[str, Timing]:
    """The contenders' median times. They take turns, so that a busy moment hits them alike."""
    laps: dict[str, list[float]] = {name: [] for name in contenders}
    solutions, running, began = {}, list(contenders), time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for turn in range(1 + _MOST_TURNS):
            for name in running:
                start = time.perf_counter()
                solutions[name] = contenders[name]()
                laps[name].append(time.perf_counter() - start)
            if turn == 0:  # It loaded kernels and weights, so it does not count.
                laps, began = {name: [] for name in laps}, time.perf_counter()
                continue
            running = [n for n in running if min(laps[n]) < _HOPELESS * max(laps[running[0]])]
            if turn * (time.perf_counter() - began) > _ENOUGH:
                break
    return {
        name: Timing(float(np.median(laps[name])) / len(solution.status), solution)
        for name, solution in solutions.items()
    }


def judge(model: Model, validation: System, tolerances: Iterable[float] = TOLERANCES) -> Model:
    """The model with its verdict, and without coarse spaces if they never win."""
    # A few systems are enough to rule out a path that is many times slower.
    few, paths = validation.select(slice(8)), [p for p in PATHS if follow(model, p, validation)]
    winners: dict[float, str | None] = {}
    for rtol in tolerances:
        trial = _race_paths(model, paths, few, rtol)
        hopeful = [p for p in paths if trial[p].seconds < _HOPELESS * trial["classical"].seconds]
        timings = _race_paths(model, hopeful, validation, rtol)
        classical, winners[rtol] = timings["classical"], None
        best = _MARGIN * classical.seconds
        for path in hopeful:  # from the simplest on, so a later one must again be clearly better
            seconds, solution = timings[path]
            if seconds < best and (solution.converged >= classical.solution.converged).all():
                winners[rtol], best = path, _MARGIN * seconds
    useful = {"coarse", "routed"} & set(winners.values())
    verdict = Verdict(kind_of(validation), winners)
    return replace(model, coarse=model.coarse if useful else None, verdict=verdict)


def _race_paths(model: Model, paths: list[str], system: System, rtol: float) -> dict[str, Timing]:
    helpers = {"classical": None} | {path: Forced(model, path) for path in paths}
    return race({n: lambda m=m: solve(system, rtol=rtol, model=m) for n, m in helpers.items()})

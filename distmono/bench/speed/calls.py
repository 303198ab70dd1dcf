"""Solves that come one call at a time, and families that learn with no model, beside SuperLU."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

from distmono.bench.speed.media import FiniteElements
from distmono.job import peers
from distmono.job.contest import RTOL
from distmono.job.report import Table
from distmono.problems import Family
from distmono.solvers import Solution, Solver, System, solve
from distmono.work.timing import Stopwatch, Timing, take_turns

_FAMILY_RTOL = 1e-6
_SYSTEMS, _CALLS, _LOADS = 1024, 2000, 200
_BY_SUPERLU = 8  # systems of a family, whose mean time stands for that of all
_TURNS = 3
_IN_A_ROW = 10  # short calls, which then find the caches as they would in a user's loop


def one_matrix(refinements: int, target: float) -> Table:
    """Time a call of `solve` on one finite-element matrix, with nothing kept from the last call."""
    matrix, f = _finite_elements(refinements)
    rivals = peers.settings("SuperLU", f.shape, RTOL)
    works = {name: partial(peer, matrix, f) for name, peer in rivals.items()}
    times = _in_rows({"ours": lambda: solve(System(matrix, f))} | works)
    ours = times.pop("ours")
    theirs = min(timing.seconds for timing in times.values())
    return [_over_superlu(f"one matrix of {len(f):,} unknowns", ours, theirs, 1, target)]


def new_load(refinements: int = 5, target: float = 0.8) -> Table:
    """Time a `Solver`'s later loads against SuperLU's kept factors, and many with the set-up."""
    matrix, f = _finite_elements(refinements)
    loads = f * np.random.default_rng(0).uniform(-1, 3, (_LOADS, len(f)))

    def by_us() -> Solution:
        solver = Solver(System(matrix, f))
        return _worst([solver.solve(load) for load in loads])

    def by_superlu() -> None:
        factors = splu(matrix.T, **peers.SMALL_PANELS)
        for load in loads:
            factors.solve(load, "T")

    whole = take_turns({"ours": by_us, "theirs": by_superlu}, _TURNS)
    solver, kept = Solver(System(matrix, f)), splu(matrix.T, **peers.SMALL_PANELS)
    # The matrix is symmetric, so SuperLU may solve with its transpose if that is quicker.
    works = {way: partial(kept.solve, loads[0], way) for way in "NT"}
    later = _in_rows({"ours": partial(solver.solve, loads[0]), **works})
    theirs = min(later[way].seconds for way in works)
    name = f"{_LOADS} loads with the set-up"
    return [
        _over_superlu(f"a new load of {len(f):,} unknowns", later["ours"], theirs, 1, target),
        _over_superlu(name, whole["ours"], whole["theirs"].seconds / _LOADS, _LOADS, target),
    ]


def whole_fields(make: Callable[[], Family], target: float) -> Table:
    """Time one `solve` of many systems with no model. Each turn starts from a new `Family`."""
    family = make()
    weights = _weights(family, _SYSTEMS)
    ours, theirs = _beside_superlu(family, weights, partial(_at_once, family, weights))
    return [_over_superlu(f"{_SYSTEMS:,} fields with no model", ours, theirs, _SYSTEMS, target)]


def sequence(make: Callable[[], Family], target: float) -> Table:
    """Time a new `Solver` that is given a family's systems one call after another."""
    family = make()
    weights = _weights(family, _CALLS)

    def one_by_one() -> Solution:
        solver = Solver(_anew(family).system(weights[0]))
        return _worst([solver.solve(weights=own, rtol=_FAMILY_RTOL) for own in weights])

    ours, theirs = _beside_superlu(family, weights, one_by_one)
    return [_over_superlu(f"{_CALLS:,} calls with no model", ours, theirs, _CALLS, target)]


def little_to_learn(make: Callable[[], Family], target: float) -> Table:
    """Time what trying to learn costs where a basis gains little, against methods that do not."""
    family = make()
    weights = _weights(family, _SYSTEMS)
    works = {name: partial(_at_once, family, weights, name) for name in ("auto", "factors", "mean")}
    times = take_turns(works, _TURNS)
    ours = times.pop("auto")
    best = min(times, key=lambda name: times[name].seconds)
    row = {
        "measure": f'time of {_SYSTEMS:,} fields over that of the method "{best}"',
        "value": ours.seconds / times[best].seconds if ours.result.converged.all() else np.inf,
        "at most": target,
        "ms": 1e3 * ours.seconds / _SYSTEMS,
        "ms of the rival": 1e3 * times[best].seconds / _SYSTEMS,
    }
    return [row]


def _in_rows(works: dict[str, Callable[[], Any]]) -> dict[str, Timing]:
    """Time one call of each of `works`, which take turns at several calls in a row."""

    def repeated(work: Callable[[], Any]) -> Any:
        for _ in range(_IN_A_ROW - 1):
            work()
        return work()

    times = take_turns({name: partial(repeated, work) for name, work in works.items()}, 100)
    return {name: Timing(one.seconds / _IN_A_ROW, one.result) for name, one in times.items()}


def _finite_elements(refinements: int) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    fields = FiniteElements(refinements).draw(1, seed=1)
    return fields["matrices"][0], fields["f"]


def _weights(family: Family, count: int) -> np.ndarray:
    return np.asarray(family.draw(count, seed=1)["weights"])


def _anew(family: Family) -> Family:
    """Return a family of the same terms that has analysed nothing yet."""
    return Family(family.matrices, family.f)


def _at_once(family: Family, weights: np.ndarray, method: str = "auto") -> Solution:
    return solve(_anew(family).system(weights), rtol=_FAMILY_RTOL, method=method)


def _beside_superlu(
    family: Family, weights: np.ndarray, ours: Callable[[], Solution]
) -> tuple[Timing, float]:
    """Return our timing, and SuperLU's seconds a system on matrices that are ready made."""
    system = family.system(weights[:_BY_SUPERLU])
    matrices = [system.matrix.to_scipy(sample) for sample in range(len(system))]
    f, watch = system.f[0].numpy(), Stopwatch()

    def by_superlu() -> None:
        for matrix in matrices:
            with watch:
                splu(matrix.T, **peers.SMALL_PANELS).solve(f, "T")

    timing = take_turns({"ours": ours, "theirs": by_superlu}, _TURNS)["ours"]
    return timing, statistics.median(watch.laps)


def _worst(solutions: list[Solution]) -> Solution:
    """Return a solution that did not converge, or else the last."""
    return next((one for one in solutions if one.status[0] != "converged"), solutions[-1])


def _over_superlu(
    what: str, ours: Timing, theirs: float, count: int, target: float
) -> dict[str, Any]:
    """Make a row from our timing of `count` solves and SuperLU's seconds for one."""
    solution: Any = ours.result
    return {
        "measure": f"speed over SuperLU, {what}",
        # A solve of ours that missed the tolerance has a speed-up of zero.
        "value": theirs * count / ours.seconds if solution.converged.all() else 0.0,
        "at least": target,
        "ms": 1e3 * ours.seconds / count,
        "ms of the rival": 1e3 * theirs,
    }

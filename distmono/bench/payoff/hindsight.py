"""Comparison of the router's time with that of the best single method, chosen in hindsight."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from distmono.core.errors import ConvergenceWarning, InputError
from distmono.solvers import Solution, System, offers, solve
from distmono.work.timing import Stopwatch, take_turns

TARGET = 1.3

_SECONDS = 3.0
_HOPELESS = 3.0  # times the router's time, on a few systems
_UNTHINKABLE = 30.0  # times the least modelled cost; such a method could run for hours


def single_methods(system: System, rtol: float) -> list[str]:
    """The names of the methods that suit the batch."""
    costs = {one.method.name: one.cost(-math.log10(rtol)) for one in offers.offers(system)}
    return [name for name, cost in costs.items() if cost < _UNTHINKABLE * min(costs.values())]


def compare(
    make: Callable[[], System], rtol: float, helped: Mapping[str, dict[str, Any]] | None = None
) -> dict[str, float]:
    """Return the milliseconds per system of "auto", of each single method, and of each `helped`.

    `helped` maps names to further options of `solve`. The time includes `make()`. A method that
    fails or is far slower than "auto" on the first sixteen systems is left out.
    """
    system = make()
    options = {"auto": {}, **(helped or {})}

    def run(rows: slice | None, **chosen: Any) -> Solution:
        return solve(make() if rows is None else system.select(rows), rtol=rtol, **chosen)

    def trial(method: str) -> float:
        try:
            run(slice(1), method=method, max_steps=2)  # loads its kernels
            with Stopwatch() as watch:
                converged = run(slice(16), method=method).converged.all()
        except InputError:  # It has no room, or does not suit after all.
            return math.inf
        return watch.seconds if converged else math.inf

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        slowest = _HOPELESS * trial("auto")
        names = [
            name for name in single_methods(system, rtol) if name == "mean" or trial(name) < slowest
        ]
        options |= {name: {"method": name} for name in names}
        works = {name: partial(run, None, **chosen) for name, chosen in options.items()}
        timings = take_turns(works, 7, _SECONDS, _HOPELESS)
    return {
        name: 1e3 * seconds / len(system)
        for name, (seconds, solution) in timings.items()
        if solution.converged.all()
    }


def row(times: Mapping[str, float], router: str, rivals: list[str]) -> dict[str, Any]:
    best = min((name for name in rivals if name in times), key=times.__getitem__, default=None)
    ratio = best and times.get(router, math.inf) / times[best]
    return {
        "ms router": times.get(router),
        "best single method": best,
        "ms single": best and times[best],
        "ratio": ratio,
        "met": ratio and ("yes" if ratio <= TARGET else "no"),
    }


def untrained(make: Callable[[], System], rtol: float) -> dict[str, Any]:
    times = compare(make, rtol)
    return row(times, "auto", [name for name in times if name != "auto"])

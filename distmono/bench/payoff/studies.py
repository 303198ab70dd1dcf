"""The measurements of a family's model on whole fields."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distmono.bench.payoff import hindsight
from distmono.bench.payoff.case import RTOL, Tables, Workbench, cpu_time, target
from distmono.bench.payoff.outputs import methods
from distmono.bench.payoff.subject import Subject
from distmono.job.report import Table
from distmono.job.verdict import VALIDATION_SEED
from distmono.model.paths import Forced, Path
from distmono.model.verdict import batch_size
from distmono.reduced.bases import ReducedBases
from distmono.reduced.training import CoarseSettings, train_coarse
from distmono.solvers import Solution, System
from distmono.solvers.batch import Assistance
from distmono.work.local_runner import LocalRunner
from distmono.work.timing import CPU, take_turns

_WARMING = 64  # samples, which load the kernels and factorise the centres
_FEW = 256  # samples of a solve that takes milliseconds for each
_TOO_SMALL = CoarseSettings(rtol=RTOL, leaves=4, rank=16, samples=4096)
_ROUTED = Path(ReducedBases.name, ReducedBases.name)


def over_superlu(subject: Subject, goal: float | None, bench: Workbench) -> Table:
    count, direct = batch_size(subject.family), subject.superlu.seconds
    seconds, solution = _seconds(subject, subject.model, count)
    note = f"{1e3 * seconds:.3g} ms against {1e3 * direct:.3g} ms; {methods(solution)}"
    ratio = direct / seconds if solution.converged.all() else None
    return [target(f"fields of {count:,} samples, over SuperLU", ratio, goal, note)]


def over_no_model(subject: Subject, goal: float | None, bench: Workbench) -> Table:
    rows = []
    for kind, field in (("fields", True), ("outputs", False)):
        without = _seconds(subject, None, _FEW, field)[0]
        seconds, solution = _seconds(subject, subject.model, _FEW, field)
        note = f"{1e3 * seconds:.3g} ms against {1e3 * without:.3g} ms; {methods(solution)}"
        ratio = without / seconds if solution.converged.all() else None
        rows.append(target(f"{kind} of {_FEW} samples, over no model", ratio, goal, note))
    return rows


def router(subject: Subject, goal: float | None, bench: Workbench) -> Table:
    """Time the same bases with the trained router and with the untrained one.

    A model whose guesses seldom miss has no trained router. Bases that are too small for the
    family are then trained in its place.
    """
    bases, which = subject.bases, "the model"
    if bases.router is None:
        training = subject.family.parts()[0]
        bases = train_coarse(training, _TOO_SMALL, LocalRunner(), bench.work)
        which = f"the model has no router, so bases of rank {max(bases.leaf_ranks)}"
    measure = "time with the trained router, over the untrained one's"
    if bases.router is None:
        return [target(measure, None, goal, f"{which}, whose training kept none either")]
    rows, weights = [], subject.weights(_FEW)
    rivals = {"trained": bases, "untrained": replace(bases, router=None)}
    for rtol in (RTOL, RTOL / 100):
        # The two times are close, so they are taken in turns.
        works = {
            name: partial(subject.solve, weights, Forced([one], _ROUTED), True, rtol)
            for name, one in rivals.items()
        }
        (trained, first), (untrained, second) = take_turns(works, clock=CPU).values()
        note = (
            f"{which}: {1e3 * trained / _FEW:.3g} ms ({methods(first)}) against "
            f"{1e3 * untrained / _FEW:.3g} ms ({methods(second)})"
        )
        ratio = trained / untrained if first.converged.all() else None
        rows.append(target(f"{measure}, to {rtol:.0e}", ratio, goal, note, at_most=True))
    return rows


@dataclass(frozen=True)
class _Always:
    """A stand-in model that follows its initial guess with the method `name`, if available."""

    bases: ReducedBases
    name: str

    def assist(self, system: System, rtol: float | None) -> Assistance:
        leaves = self.bases.leaves(system, True)
        assert leaves is not None

        def advice(samples: Any, digits: Any, names: Any, promised: Any) -> Any:
            return -promised * [name != self.name for name in names]

        return Assistance(name=self.bases.name, leaves=leaves._replace(advice=advice))


def against_untrained(subject: Subject, goal: float) -> Tables:
    """Time the model, every untrained method, and the model's guess before each single method."""
    make = partial(subject.family.system, subject.weights(batch_size(subject.family)))
    suited = {"centre", "factors"} & {"centre", *hindsight.single_methods(make(), RTOL)}
    after_guess = {f"guess, then {name}": _Always(subject.bases, name) for name in sorted(suited)}
    helped = {"model": subject.model, **after_guess}
    times = hindsight.compare(make, RTOL, {name: {"model": one} for name, one in helped.items()})
    alone = [name for name in times if name != "auto" and name not in helped]
    times["SuperLU"] = 1e3 * subject.superlu.seconds
    if not make().dtype.is_complex and (cholmod := subject.direct("CHOLMOD")):
        times["CHOLMOD"] = 1e3 * cholmod.seconds
    best = min((name for name in times if name not in helped), key=times.__getitem__)
    ours = times["model"]
    note = f"{ours:.3g} ms against {times[best]:.3g} ms by {best}"
    if ours < times[best]:
        solves = math.ceil(1e3 * subject.training.seconds / (times[best] - ours))
        note += f"; training is repaid after {solves:,} solves"
    measure = "fields, over the best untrained method"
    return {
        "targets": [target(measure, times[best] / ours, goal, note)],
        "times": [{"method": name, "ms": ms} for name, ms in times.items()],
        "hindsight": [
            {"model": "no"} | hindsight.row(times, "auto", alone),
            {"model": "yes"} | hindsight.row(times, "model", [*alone, *after_guess]),
        ],
    }


def _seconds(
    subject: Subject, model: Any, count: int, field: bool = True
) -> tuple[float, Solution]:
    """The seconds a sample of a solve of `count` samples, and its solution."""
    solve = partial(subject.solve, model=model, field=field)
    solve(subject.weights(_WARMING, VALIDATION_SEED))
    seconds, solution = cpu_time(partial(solve, subject.weights(count)))
    return seconds / count, solution

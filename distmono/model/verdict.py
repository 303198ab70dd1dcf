"""Whether a model's paths are faster than solving without them, as timed on one kind of device."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from distmono.core.errors import ConvergenceWarning
from distmono.model.paths import Forced, Path, paths
from distmono.problems import Family
from distmono.reduced.bases import ReducedBases
from distmono.solvers import System, solve
from distmono.solvers.accelerator import Accelerator, Signature
from distmono.work import remote
from distmono.work.runner import Runner
from distmono.work.timing import Timing, take_turns

TOLERANCES = (1e-3, 1e-6, 1e-8)

_MARGIN = 0.85  # A path must take less than this share of the time, or it may be noise.
_DECISIVE = 2.0  # a ratio of times that one turn is enough to show
_HOPELESS = 3.0  # times slower than the classical solve; such a path is timed no further


@dataclass(frozen=True)
class Verdict:
    """The result of timing a model's paths on systems of one `signature`.

    `winners` maps each timed tolerance to the fastest path, or to None if none clearly beat the
    classical solve.
    """

    signature: Signature
    winners: Mapping[float, Path | None]

    def path(self, system: System, rtol: float) -> Path | None:
        """The winner at the loosest timed tolerance that is at least as tight as `rtol`."""
        timed = [tolerance for tolerance in self.winners if tolerance <= rtol]
        suits = Signature.of(system) == self.signature
        return self.winners[max(timed)] if timed and suits else None

    def info(self) -> dict[str, Any]:
        winners = [{"rtol": r, "path": path and path.name} for r, path in self.winners.items()]
        return {"kind": str(self.signature), "winners": winners}

    def describe(self) -> dict[str, Any]:
        winners = [{"rtol": r, "path": path and path._asdict()} for r, path in self.winners.items()]
        return {"signature": self.signature.describe(), "winners": winners}

    @classmethod
    def restore(cls, record: Mapping[str, Any]) -> "Verdict":
        winners = {float(w["rtol"]): w["path"] and Path(**w["path"]) for w in record["winners"]}
        return cls(Signature.restore(record["signature"]), winners)


def batch_size(family: Family, bases: int = 16) -> int:
    """How many of a family's systems are timed. Each of its `bases` wants dozens at a time."""
    return max(64, min(1024, 64 * bases, 2**23 // family.terms.size))


def judge(
    accelerators: Sequence[Accelerator],
    validation: System,
    tolerances: Sequence[float],
    runner: Runner,
) -> Verdict:
    """Time every path on the `validation` systems, on their device, in a task a tolerance."""
    found = runner.map("Timing the paths", partial(_winner, accelerators, validation), tolerances)
    return Verdict(Signature.of(validation), dict(zip(tolerances, found, strict=True)))


def _winner(accelerators: Sequence[Accelerator], validation: System, rtol: float) -> Path | None:
    models = [Forced(accelerators, path) for path in paths(accelerators)]
    offered = {str(model.path): model for model in models if model.assist(validation)}
    hopeful = offered if _are_bases(accelerators) else _hopeful(offered, validation, rtol)
    timings = time_models(hopeful, validation, rtol, turns=1)
    if not _is_decided(timings):
        timings = time_models(hopeful, validation, rtol)
    classical, winner = timings.pop("classical"), None
    best = _MARGIN * classical.seconds
    for name, (seconds, solution) in timings.items():  # A later path must again win clearly.
        if seconds < best and (solution.converged >= classical.result.converged).all():
            winner, best = offered[name].path, _MARGIN * seconds
    return winner


def _are_bases(accelerators: Sequence[Accelerator]) -> bool:
    """Whether every path is a guess and the router's choices, which cannot take very long."""
    return all(isinstance(one, ReducedBases) for one in accelerators)


def _hopeful(offered: Mapping[str, Forced], validation: System, rtol: float) -> dict[str, Forced]:
    """Rule out, by a few systems and turns, any path that is many times slower than none."""
    trial = time_models(offered, validation.select(slice(8)), rtol, turns=2)
    slowest = _HOPELESS * trial.pop("classical").seconds
    return {name: offered[name] for name, one in trial.items() if one.seconds < slowest}


def _is_decided(timings: Mapping[str, Timing]) -> bool:
    """Whether the best path differs from "classical" by more than noise could explain."""
    classical, *learned = (timing.seconds for timing in timings.values())
    return not learned or not 1 / _DECISIVE < min(learned) / classical < _DECISIVE


def time_models(
    models: Mapping[str, Any], system: System, rtol: float, turns: int = 25
) -> dict[str, Timing]:
    """Time a solve with each model and, under the name "classical", with none."""
    every = {"classical": None, **models}
    works = {name: partial(solve, system, rtol=rtol, model=one) for name, one in every.items()}
    with remote.using(None), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return take_turns(works, turns, hopeless=_HOPELESS)

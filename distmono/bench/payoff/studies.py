"""A model of a finite-element family against every untrained method, one leaf, and pyMOR."""

import importlib.util
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distmono import files
from distmono.bench.payoff import families, hindsight
from distmono.bench.payoff.reduced_peer import time_pymor
from distmono.core.arrays import as_fields
from distmono.job.contest import Contest
from distmono.job.report import Table
from distmono.job.verdict import TEST_SEED, VALIDATION_SEED
from distmono.model.model import Model, load
from distmono.model.paths import Forced, Path
from distmono.model.verdict import batch_size
from distmono.problems import Family
from distmono.reduced.bases import ReducedBases
from distmono.reduced.training import CoarseSettings, train_coarse
from distmono.solvers import System, solve
from distmono.solvers.batch import Assistance
from distmono.work.local_runner import LocalRunner
from distmono.work.timing import CPU, Stopwatch

RTOL = 1e-6

_ONE_LEAF = CoarseSettings(rtol=RTOL, leaves=1, rank=512)
_SECONDS_FOR_A_PEER = 2.0


@dataclass(frozen=True)
class _Always:
    """A stand-in model that follows its initial guess with the method `name`, if available."""

    spaces: ReducedBases
    name: str

    def assist(self, system: System, rtol: float | None) -> Assistance:
        leaves = self.spaces.leaves(system, True)
        assert leaves is not None

        def advice(samples: Any, digits: Any, names: Any, promised: Any) -> Any:
            return -promised * [name != self.name for name in names]

        return Assistance(name=self.spaces.name, leaves=leaves._replace(advice=advice))


@dataclass(frozen=True)
class FamilyStudy:
    """A family's benchmark, with target speed-ups over SuperLU and the best untrained method."""

    family: Callable[[], Family]
    over_superlu: float
    over_untrained: float

    def run(self, work: str) -> dict[str, Table]:
        """Train a model, time it against its rivals, and return the tables by section.

        Everything runs in this process, so that the training's CPU time can be counted.
        """
        family = self.family()
        parts, count = family.parts(), batch_size(family)
        fields, folder = as_fields(parts[2].draw(count, TEST_SEED)), files.join(work, "model")
        validation = family.system(**parts[1].draw(count, VALIDATION_SEED))
        solve(validation.select(slice(8)), method="mean")  # loads the kernels
        with Stopwatch(CPU) as training:
            spaces = train_coarse(parts[0], CoarseSettings(rtol=RTOL), LocalRunner(), work)
            Model(None, family, [spaces]).judged(validation, [RTOL]).save(folder, overwrite=True)
        with Stopwatch(CPU) as loading:  # The first solve reads the leaves and factorises centres.
            model = load(folder)
            solve(model.problem.system(**fields), rtol=RTOL, model=model)
        one_leaf = train_coarse(parts[0], _ONE_LEAF, LocalRunner(), work)

        routed, (own,) = Path(spaces.name, spaces.name), model.accelerators
        assert isinstance(own, ReducedBases)
        helped = {"model": model, "one leaf": Forced([one_leaf], routed)}
        singles = ["centre"]
        if "factors" in hindsight.single_methods(validation, RTOL):
            singles.append("factors")
        helped |= {f"guess, then {name}": _Always(own, name) for name in singles}
        if own.router:
            helped["untrained router"] = Forced([replace(own, router=None)], routed)
        make = partial(model.problem.system, **fields)
        times = hindsight.compare(
            make, RTOL, {name: {"model": one} for name, one in helped.items()}
        )
        classical = [name for name in times if name not in helped]
        peers = {name: _peer(parts[2], name, fields) for name in ("SuperLU", "CHOLMOD")}
        times |= {name: ms for name, ms in peers.items() if ms}
        best = min((name for name in times if name not in helped), key=times.__getitem__)

        ranks, ours = [facts.rank for facts in own.facts], times["model"]
        notes = {
            "model": f"{len(ranks)} leaves of rank {min(ranks)} to {max(ranks)}",
            "one leaf": f"rank {one_leaf.facts[0].rank}",
        }
        if importlib.util.find_spec("pymor"):
            found = time_pymor(parts, RTOL, min(ms for ms in peers.values() if ms))
            times["pyMOR"], notes["pyMOR"] = found["ms"], found["note"]
        spent, saved = training.seconds + loading.seconds, (times[best] - ours) / 1e3
        ratios = times["SuperLU"] / ours, times[best] / ours
        summary = {
            "unknowns": family.terms.size,
            "ms": ours,
            "over SuperLU": ratios[0],
            "over untrained": ratios[1],
            "best untrained": best,
            "targets": f"{self.over_superlu:g}, {self.over_untrained:g}",
            "met": ", ".join(
                "yes" if ratio >= target else "no"
                for ratio, target in zip(
                    ratios, (self.over_superlu, self.over_untrained), strict=True
                )
            ),
            "over one leaf": times["one leaf"] / ours,
            "over pyMOR": times["pyMOR"] / ours if "pyMOR" in times else None,
            "CPU seconds to train and load": spent,
            "breaks even after": math.ceil(spent / saved) if saved > 0 else "never",
        }
        alone = [name for name in classical if name != "auto"]
        after_guess = [name for name in helped if name.startswith("guess")]
        return {
            "study": [summary],
            "times": [{"method": k, "ms": ms, "note": notes.get(k)} for k, ms in times.items()],
            "hindsight": [
                {"model": "no"} | hindsight.row(times, "auto", alone),
                {"model": "yes"} | hindsight.row(times, "model", alone + after_guess),
            ],
        }


def _peer(family: Family, name: str, fields: dict[str, Any]) -> float | None:
    """Milliseconds a system with the peer's best setting; None if it is missing or unsuited."""
    if name == "CHOLMOD" and fields["weights"].dtype.kind == "c":
        return None
    # On a large mesh SuperLU's default ordering would take minutes to lose.
    large = name == "SuperLU" and family.terms.size > 20_000
    contest = Contest(family, {}, rtol=RTOL, tried="symmetric" if large else "")
    if (tuned := contest.tune(name)) is None:
        return None
    runs = contest.time_peer(tuned[1], fields, slice(None), _SECONDS_FOR_A_PEER)
    return 1e3 * statistics.median(seconds for seconds, _ in runs)


STUDIES = {
    "three-materials": FamilyStudy(partial(families.sectors, 3), 100, 8),
    "sweep": FamilyStudy(families.sweep, 40, 5),
    "five-materials": FamilyStudy(partial(families.sectors, 5), 25, 2.5),
    "nine-materials": FamilyStudy(partial(families.sectors, 9), 12, 1.3),
    "elasticity": FamilyStudy(families.elasticity, 300, 20),
}

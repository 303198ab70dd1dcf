"""A judged model's time to tolerance on unseen systems, beside every untrained method."""

import math
import statistics
import warnings
from collections.abc import Mapping
from functools import partial
from operator import call
from typing import Any, NamedTuple

from distmono.core.errors import ConvergenceWarning
from distmono.job.contest import Contest, cpu_threads
from distmono.job.report import Report, Table
from distmono.model.model import Model
from distmono.solvers import Solution, solve
from distmono.work.local_runner import LocalRunner
from distmono.work.runner import Runner
from distmono.work.timing import take_turns

# Training hashes its seeds, so it never draws the systems that these two give.
VALIDATION_SEED, TEST_SEED = 1001, 1002

_SECONDS_FOR_A_PEER = 2.0
_HELPERS = {
    "classical": "nothing",
    "coarse": "reduced bases",
    "routed": "reduced bases and their correctors",
    "mixture": "the mixture",
    "hybrid": "the neural corrector",
}


def time_verdict(
    model: Model,
    problem: Any,
    systems: int,
    stage_seconds: Mapping[str, float],
    runner: Runner | None = None,
) -> Table:
    """Time solves on one thread with the model, without it and by the best peer.

    The table has a row for each tolerance that the model was judged at. `problem` draws the
    systems, which training must not have seen. Each tolerance is a task of the `runner`, which has
    a core to itself while this process waits.
    """
    fields = Contest(problem, {}).fields(systems, TEST_SEED)
    matrix, winners = problem.system(**fields).matrix, model.verdicts["cpu"].winners
    works: list[Any] = [partial(_raced, model, problem, fields, rtol) for rtol in winners]
    # On a definite problem in 3D, one factorisation takes as long as a hundred multigrid solves.
    # It takes the same time at any tolerance, so it is timed once.
    tries_factors = not matrix.definite or len(matrix.shape) < 3
    if tries_factors:
        works.append(partial(_peer, problem, "SuperLU", fields, next(iter(winners))))
    races = list((runner or LocalRunner()).map("Timing the verdict", call, works))
    factors = {"SuperLU": races.pop()} if tries_factors else {}

    rows = []
    for (rtol, path), race in zip(winners.items(), races, strict=True):
        peers = race.peers | factors
        peer = min(peers, key=peers.__getitem__)
        classical, learned = race.without / systems, race.helped / systems
        untrained = min(classical, peers[peer])
        stages = set(path or stage_seconds) - {"benchmark"}
        if "mixture" in stages:
            stages.add("data")
        training = sum(spent for stage, spent in stage_seconds.items() if stage in stages)
        breaks_even: int | str = "never"
        if path is not None and learned < untrained:
            breaks_even = math.ceil(training / (untrained - learned))
        rows.append(
            {
                "rtol": rtol,
                "path": path.name if path else "classical",
                "ms with model": 1e3 * learned,
                "ms without": 1e3 * classical,
                "best peer": peer,
                "ms peer": 1e3 * peers[peer],
                "speed-up": untrained / learned,
                "converged": race.converged,
                "training seconds": training,
                "breaks even after": breaks_even,
            }
        )
    return rows


class _Race(NamedTuple):
    """The seconds for a batch `without` the model and `helped` by it, and a system's by `peers`."""

    without: float
    helped: float
    converged: int
    peers: dict[str, float]


@cpu_threads(1)
def _raced(model: Model, problem: Any, fields: dict[str, Any], rtol: float) -> _Race:
    def run(helper: Model | None) -> Solution:
        return solve(problem.system(**fields), rtol=rtol, model=helper)

    peers = {}
    if problem.system(**fields).matrix.definite:
        peers["pyamg"] = _peer(problem, "pyamg", fields, rtol)
    works = {"without": partial(run, None), "with": partial(run, model)}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        without, helped = take_turns(works).values()
    return _Race(without.seconds, helped.seconds, int(helped.result.converged.sum()), peers)


@cpu_threads(1)
def _peer(problem: Any, name: str, fields: dict[str, Any], rtol: float) -> float:
    """Seconds a system with the peer's best setting, over as many systems as time allows."""
    contest = Contest(problem, {}, rtol=rtol)
    tuned = contest.tune(name)
    if tuned is None:  # No setting converges.
        return math.inf
    runs = contest.time_peer(tuned[1], fields, slice(None), _SECONDS_FOR_A_PEER)
    return statistics.mean(seconds for seconds, _ in runs)


def show_verdict(report: Report, heading: str, rows: Table, systems: int) -> list[str]:
    """Add a verdict to a page, and return it as a sentence for each tolerance."""
    report.heading(heading)
    report.text(
        f"Milliseconds for the whole field of a system, in a batch of {systems} unseen ones, on "
        "one thread and with set-up. The model is used only at the tolerances where it saved time "
        "after training. The speed-up is over the faster of the two solvers without it."
    )
    report.table(
        [
            {
                "tolerance": row["rtol"],
                "helped by": _HELPERS.get(row["path"], row["path"]),
                "converged": row["converged"],
                "ms with the model": row["ms with model"],
                "ms without": row["ms without"],
                f"ms by {row['best peer']}": row["ms peer"],
                "speed-up": row["speed-up"],
                "solves to repay training": row["breaks even after"],
            }
            for row in rows
        ]
    )
    return [_sentence(row) for row in rows]


def _sentence(row: Mapping[str, Any]) -> str:
    outcome = "learning never pays here"
    if row["breaks even after"] != "never":
        outcome = f"{row['speed-up']:.1f} times as fast, which repays the training after "
        outcome += f"{row['breaks even after']:,} solves"
    return (
        f"solve to {row['rtol']:.0e}: {outcome} (ms a system: {row['ms with model']:.3g} with the "
        f"model, {row['ms without']:.3g} without, {row['ms peer']:.3g} by {row['best peer']})"
    )

"""A judged model's time to tolerance on unseen systems, beside every untrained method."""

import math
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from distmono.bench.report import Report, Table
from distmono.bench.speed.contest import Contest, threads
from distmono.learned.judging import race
from distmono.learned.paths import PATHS
from distmono.model.model import Model
from distmono.solvers import Solution, solve

# Training draws its systems from hashed seeds, so these two are apart from all of it.
VALIDATION_SEED, TEST_SEED = 1001, 1002

_STAGES = {
    "mixture": ("data", "mixture"),
    "hybrid": ("data", "mixture", "hybrid"),
    "coarse": ("coarse",),
    "routed": ("coarse",),
}
_SECONDS_FOR_A_PEER = 2.0


def verdict(model: Model, systems: int, stage_seconds: Mapping[str, float]) -> Table:
    """A row for each tolerance that the model was judged at. Times are for one thread."""
    assert model.verdict is not None
    problem, rows = model.problem, []
    fields = Contest(problem, {}).fields(systems, TEST_SEED)
    definite = problem.system(**fields).matrix.definite
    # On a definite problem in 3D, one factorisation takes as long as a hundred multigrid solves.
    names = ["pyamg"] * definite + ["SuperLU"] * (problem.grid.ndim < 3 or not definite)

    def run(rtol: float, helper: Model | None) -> Solution:
        return solve(problem.system(**fields), rtol=rtol, model=helper)

    with threads(1):
        peers: dict[str, float] = {}
        for rtol, path in model.verdict.winners.items():
            # A factorisation takes the same time at any tolerance.
            peers |= {
                n: _peer(problem, n, fields, rtol) for n in names if n == "pyamg" or n not in peers
            }
            peer = min(peers, key=peers.__getitem__)
            timings = race({"without": partial(run, rtol, None), "with": partial(run, rtol, model)})
            untrained, learned = (
                min(timings["without"].seconds, peers[peer]),
                timings["with"].seconds,
            )
            stages = _STAGES[path] if path else set(stage_seconds) - {"benchmark"}
            training = sum(stage_seconds.get(stage, 0) for stage in stages)
            pays = path is not None and learned < untrained
            rows.append(
                {
                    "rtol": rtol,
                    "path": path or "classical",
                    "ms with model": 1e3 * learned,
                    "ms without": 1e3 * timings["without"].seconds,
                    "best peer": peer,
                    "ms peer": 1e3 * peers[peer],
                    "speed-up": untrained / learned,
                    "converged": int(timings["with"].solution.converged.sum()),
                    "training seconds": training,
                    "breaks even after": math.ceil(training / (untrained - learned))
                    if pays
                    else "never",
                }
            )
    return rows


def _peer(problem: Any, name: str, fields: dict[str, Any], rtol: float) -> float:
    """Seconds a system with the peer's best setting, over as many systems as time allows."""
    contest = Contest(problem, {}, rtol=rtol)
    tuned, times = contest.tune(name), list[float]()
    assert tuned is not None
    deadline = time.perf_counter() + _SECONDS_FOR_A_PEER
    for sample in range(len(fields["f"])):
        times.append(contest.time_peer(tuned[1], fields, sample)[0])
        if time.perf_counter() > deadline:
            break
    return sum(times) / len(times)


def show(report: Report, heading: str, rows: Table) -> list[str]:
    """Add a verdict to a page, and return it as a sentence for each tolerance."""
    report.heading(heading)
    used = "".join(f' "{p}" is: {PATHS[p]}.' for p in PATHS if any(r["path"] == p for r in rows))
    report.text(
        "Milliseconds a system on unseen systems, on one thread, with set-up. The model takes a "
        "learned path only at tolerances where that was faster on validation systems. The speed-up "
        f"is over the faster of distmono without a model and the peer.{used}"
    )
    report.table(rows)
    sentences = [_sentence(row) for row in rows]
    for sentence in sentences:
        report.text(sentence)
    return sentences


def _sentence(row: Mapping[str, Any]) -> str:
    outcome = "learning never pays here"
    if row["breaks even after"] != "never":
        outcome = f"{row['speed-up']:.1f} times as fast, which repays the training after "
        outcome += f"{row['breaks even after']:,} solves"
    return (
        f"solve to {row['rtol']:.0e}: {outcome} (ms a system: {row['ms with model']:.3g} with the "
        f"model, {row['ms without']:.3g} without, {row['ms peer']:.3g} by {row['best peer']})"
    )

"""Time `solve` and its peers on the same systems, taking turns."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import threadpoolctl
import torch

from distmono.bench.speed import peers
from distmono.core.arrays import Fields, as_numpy
from distmono.problems import Elliptic
from distmono.solvers import Solution, solve

RTOL = 1e-8
ROUNDS = 3
_SECONDS_A_TURN = 4.0


@dataclass(frozen=True)
class Contest:
    """`targets` says how many times faster than each peer we mean to be; None just compares."""

    problem: Elliptic
    targets: Mapping[str, float | None]
    systems: int = 64
    scattered: bool = field(default=False, kw_only=True)
    rtol: float = field(default=RTOL, kw_only=True)

    def fields(self, count: int, seed: int) -> Fields:
        fields = {name: as_numpy(array) for name, array in self.problem.draw(count, seed).items()}
        if self.scattered:  # Each point takes its material by chance, so there are no regions.
            fields["a"] = np.random.default_rng(seed).permuted(fields["a"], axis=1)
        return fields

    def run(self) -> list[dict[str, Any]]:
        fields = self.fields(self.systems, seed=1)
        tuned = {name: best for name in self.targets if (best := self.tune(name))}
        timed(self.problem, self.fields(1, seed=0))  # loads the kernels, as tuning did the peers'
        ours, theirs = [], {name: list[tuple[float, float]]() for name in tuned}
        for turn in range(ROUNDS):
            seconds, solution = timed(self.problem, fields, self.rtol)
            ours.append(seconds / self.systems)
            for name, (_, peer) in tuned.items():
                # Each turn takes its share of the systems, or as many as its time allows.
                deadline = time.perf_counter() + _SECONDS_A_TURN
                for sample in range(turn % self.systems, self.systems, ROUNDS):
                    theirs[name].append(self.time_peer(peer, fields, sample))
                    if time.perf_counter() > deadline:
                        break
        mine = 1e3 * float(np.mean(ours))
        rows: list[dict[str, Any]] = [
            {
                "solver": "distmono",
                "settings": ", ".join(sorted(set(solution.method))),
                "systems": self.systems,
                "milliseconds": mine,
                "steps": float(np.mean(as_numpy(torch.as_tensor(solution.steps)))),
                "residual": float(solution.residual.max()),
            }
        ]
        for name, (setting, _) in tuned.items():
            times, residuals = np.array(theirs[name]).T
            rows.append(
                {
                    "solver": name,
                    "settings": setting,
                    "systems": min(len(times), self.systems),
                    "milliseconds": 1e3 * float(times.mean()),
                    "residual": float(residuals.max()),
                    "ratio": 1e3 * float(times.mean()) / mine,
                    "target": self.targets[name],
                }
            )
        return rows

    def tune(self, name: str) -> tuple[str, peers.Solve] | None:
        """The peer's fastest setting that converges, on systems that the contest does not use."""
        fields = self.fields(4, seed=0)

        def score(peer: peers.Solve) -> tuple[bool, float]:
            runs = [self.time_peer(peer, fields, 0)]
            if runs[0][0] < 0.5:  # Quick enough to leave the first, cold run out.
                runs = [self.time_peer(peer, fields, sample) for sample in (1, 2, 3)]
            return max(run[1] for run in runs) > 2 * self.rtol, math.fsum(
                run[0] for run in runs
            ) / len(runs)

        shape = tuple(kept.stop - kept.start for kept in self.problem.grid.unknowns)
        choices = peers.settings(name, shape, self.rtol)
        return min(choices.items(), key=lambda choice: score(choice[1]), default=None)

    def time_peer(self, peer: peers.Solve, fields: Fields, sample: int) -> tuple[float, float]:
        """Seconds and residual. Unlike us, a peer is not charged for assembly or for the check."""
        system = self.problem.system(**{name: array[sample] for name, array in fields.items()})
        matrix, f = system.matrix.to_scipy(), as_numpy(system.f).ravel()
        start = time.perf_counter()
        u = peer(matrix, f)
        seconds = time.perf_counter() - start
        return seconds, float(np.linalg.norm(f - matrix @ u) / np.linalg.norm(f))


def timed(problem: Elliptic, fields: Fields, rtol: float = RTOL) -> tuple[float, Solution]:
    """All that a user waits for: checks, assembly, set-up, the solve and its verification."""
    start = time.perf_counter()
    solution = solve(problem.system(**fields), rtol=rtol)
    return time.perf_counter() - start, solution


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    with threadpoolctl.threadpool_limits(count):
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(before)

"""Time `solve` and its peers on the same systems, taking turns."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import threadpoolctl
import torch

from distmono.core import devices
from distmono.core.arrays import Fields, as_fields, as_numpy
from distmono.core.threads import threads
from distmono.job import peers
from distmono.linalg.nullspace import ANCHORED
from distmono.problems import LinearProblem
from distmono.solvers import Solution, solve
from distmono.work.timing import Stopwatch

RTOL = 1e-8
ROUNDS = 5
_SECONDS_A_TURN = 2.5
_SLACK = 2  # A peer may stop on its own estimate of the residual, just short of the true one.


@dataclass(frozen=True)
class Contest:
    """A timing comparison of `solve` with other solvers, its peers, on one problem.

    `targets` maps each peer to our target speed-up over it, or to None for no target. `problem`
    needs only `draw` and `system`. Only a peer's settings with `tried` in their name are tried.
    """

    problem: Any
    targets: Mapping[str, float | None]
    systems: int = 64
    scattered: bool = field(default=False, kw_only=True)
    tried: str = field(default="", kw_only=True)
    rtol: float = field(default=RTOL, kw_only=True)

    def fields(self, count: int, seed: int) -> Fields:
        fields = as_fields(self.problem.draw(count, seed))
        if self.scattered:  # Each point takes its material by chance, so there are no regions.
            fields["a"] = np.random.default_rng(seed).permuted(fields["a"], axis=1)
        return fields

    def run(self) -> list[dict[str, Any]]:
        """Time each solver, and return its row: medians over the rounds, and the ratios' range.

        A peer that misses the tolerance gets no ratio. The fastest of the others is `strongest`.
        """
        fields = self.fields(self.systems, seed=1)
        installed = [name for name in self.targets if self._settings(name, self.fields(1, seed=0))]
        tuned = {name: best for name in installed if (best := self.tune(name))}
        solved(self.problem, self.fields(min(16, self.systems), 0))  # loads kernels, as tuning did
        ours = Stopwatch()
        theirs: dict[str, list[np.ndarray]] = {name: [] for name in tuned}
        for turn in range(ROUNDS):
            with ours:
                solution = solved(self.problem, fields, self.rtol)
            share = slice(turn % self.systems, None, ROUNDS)
            for name, (_, peer) in tuned.items():
                theirs[name].append(np.array(self.time_peer(peer, fields, share, _SECONDS_A_TURN)))
        mine = 1e3 * np.array(ours.laps) / self.systems
        own = {
            "solver": "distmono",
            "settings": ", ".join(sorted(set(solution.method))),
            "systems": self.systems,
            "milliseconds": float(np.median(mine)),
            "steps": float(np.mean(as_numpy(torch.as_tensor(solution.steps)))),
            "residual": float(solution.residual.max()),
        }
        rows: list[dict[str, Any]] = []
        for name in installed:
            if name not in tuned:
                rows.append({"solver": name, "settings": "none converges"})
                continue
            times = 1e3 * np.array([runs[:, 0].mean() for runs in theirs[name]])
            residuals = np.concatenate(theirs[name])[:, 1]
            row = {
                "solver": name,
                "settings": tuned[name][0],
                "systems": min(len(residuals), self.systems),
                "milliseconds": float(np.median(times)),
                "residual": float(residuals.max()),
            }
            if self._reached(residuals):
                # A solve of ours that missed the tolerance has a speed-up of zero.
                ratios = times / mine if solution.converged.all() else np.zeros_like(times)
                row |= {"ratio": float(np.median(ratios)), "target": self.targets[name]}
                row |= {"lowest": float(ratios.min()), "highest": float(ratios.max())}
            rows.append(row)
        if rivals := [row for row in rows if "ratio" in row]:
            min(rivals, key=lambda row: row["milliseconds"])["strongest"] = "yes"
        return [own, *rows]

    def tune(self, name: str) -> tuple[str, peers.PeerSolve] | None:
        """The peer's fastest setting that converges, on systems that the contest does not use."""
        fields, seconds = self.fields(4, seed=0), {}
        choices = self._settings(name, fields)
        for setting, peer in choices.items():
            runs = np.array(self.time_peer(peer, fields, slice(1)))
            if runs[0, 0] < 0.5:  # Quick enough to leave the first, cold run's time out.
                runs = np.array([*runs, *self.time_peer(peer, fields, slice(1, None))])
            if self._reached(runs[:, 1]):
                seconds[setting] = runs[-3:, 0].mean()
        best = min(seconds, key=seconds.__getitem__, default=None)
        return None if best is None else (best, choices[best])

    def _settings(self, name: str, fields: Fields) -> dict[str, peers.PeerSolve]:
        choices = peers.settings(name, self.problem.system(**fields).matrix.shape, self.rtol)
        return {setting: peer for setting, peer in choices.items() if self.tried in setting}

    def _reached(self, residuals: np.ndarray) -> bool:
        return bool((residuals <= _SLACK * self.rtol).all())

    def time_peer(
        self, peer: peers.PeerSolve, fields: Fields, samples: slice, seconds: float = math.inf
    ) -> list[tuple[float, float]]:
        """Return a peer's (seconds, relative residual) on each of `samples`, until `seconds` pass.

        Unlike us, a peer is not charged for assembly or for the check, and gets its matrix
        without the cells that conduct nothing or touch no side.
        """
        system, whole, runs = self.problem.system(**fields), Stopwatch(), []
        for sample in range(len(system))[samples]:
            matrix, f = system.matrix.to_scipy(sample), as_numpy(system.f[sample]).ravel()
            if (nullspace := system.matrix.select(slice(sample, sample + 1)).nullspace) is not None:
                kept = as_numpy(nullspace.labels[0] == ANCHORED)
                matrix, f = matrix[kept][:, kept], f[kept]
            with Stopwatch() as watch:
                u = peer(matrix, f)
            runs.append((watch.seconds, float(np.linalg.norm(f - matrix @ u) / np.linalg.norm(f))))
            if whole.elapsed > seconds:
                break
        return runs


def solved(problem: LinearProblem, fields: Fields, rtol: float = RTOL) -> Solution:
    """Do all that a user waits for: checks, assembly, set-up, the solve and its verification."""
    return solve(problem.system(**fields), rtol=rtol)


@contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    """Limit torch and BLAS to `count` threads inside the block, and use no GPU."""
    with threads(count), threadpoolctl.threadpool_limits(count), devices.using("cpu"):
        yield

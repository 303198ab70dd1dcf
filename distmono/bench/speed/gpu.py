"""The cases that set the targets for a GPU. Each waits for the device before it stops its clock."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import spsolve
from torch import Tensor

from distmono.bench.speed import jax_peer
from distmono.core import devices
from distmono.core.arrays import as_numpy, norm
from distmono.core.grid import Grid
from distmono.job.contest import ROUNDS, RTOL
from distmono.job.report import Table
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import prepare
from distmono.model.model import Model
from distmono.problems import Burgers, Darcy
from distmono.problems.membrane import Membrane
from distmono.reduced.training import CoarseSettings, train_coarse
from distmono.solvers import Solution, solve
from distmono.work.local_runner import LocalRunner
from distmono.work.timing import Stopwatch, take_turns

_TUNING = 256  # systems, of another seed, on which the peer's settings are chosen


def _solved(problem: Darcy, a: Any, device: torch.device) -> Solution:
    """Do all that a user waits for: checks, assembly, set-up, the solve and its verification."""
    solution = solve(problem.system(a=a, f=1.0), rtol=RTOL, device=device)
    _finish(device)
    return solution


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _outcome(solution: Solution) -> dict[str, Any]:
    steps = float(torch.as_tensor(solution.steps).double().mean())
    found = {"settings": ", ".join(sorted(set(solution.method))), "steps": steps}
    return found | {"residual": float(solution.residual.max())}


@dataclass(frozen=True)
class ManySystems:
    """A batch of Darcy systems: from tensors on the device, from NumPy, and by the peer in JAX."""

    points: int = 129
    systems: int = 4096

    def __call__(self, device: torch.device) -> Table:
        problem = Darcy(Grid((self.points,) * 2))
        a = problem.draw(self.systems, seed=1)["a"]
        there = a.to(device)
        works: dict[str, Callable[[], Any]] = {
            "from tensors on the device": partial(_solved, problem, there, device),
            "from NumPy and back": partial(_solved, problem, as_numpy(a), device),
        }
        installed = jax_peer.runs_on(device)
        setting = self._tuned(problem, device) if installed else None
        if setting:
            works["JAX"] = jax_peer.prepared(as_numpy(a), RTOL, setting, device)
        timings, rows = take_turns(works, ROUNDS, seconds=30), []
        peer = timings.pop("JAX", None)
        for name, (seconds, solution) in timings.items():
            row = {"measure": f"microseconds a system, {name}", "value": 1e6 * seconds / len(a)}
            target = {"at most": 20} if solution.converged.all() else {"met": "no"}
            rows.append(row | target | _outcome(solution))
        if peer is None:
            why = "no setting converges" if installed else "no JAX for this device"
            return [*rows, {"measure": "times the speed of CG in JAX", "settings": why}]
        (u, steps), (seconds, solution) = peer.result, next(iter(timings.values()))
        residual = _residual(problem, there, u)
        theirs = {"settings": setting, "steps": float(steps), "residual": residual}
        rows.append(
            {"measure": "microseconds a system, CG in JAX", "value": 1e6 * peer.seconds / len(a)}
            | theirs
        )
        if residual <= 2 * RTOL:
            # A solve of ours that missed the tolerance has a speed-up of zero.
            ratio = peer.seconds / seconds if solution.converged.all() else 0.0
            rows.append({"measure": "times the speed of CG in JAX", "value": ratio, "at least": 5})
        return rows

    def _tuned(self, problem: Darcy, device: torch.device) -> str | None:
        a = problem.draw(min(_TUNING, self.systems), seed=0)["a"]
        works = {
            one: jax_peer.prepared(as_numpy(a), RTOL, one, device) for one in jax_peer.SETTINGS
        }
        seconds = {
            name: time
            for name, (time, (u, _)) in take_turns(works, 3).items()
            if _residual(problem, a.to(device), u) <= 2 * RTOL
        }
        return min(seconds, key=seconds.__getitem__, default=None)


def _residual(problem: Darcy, a: Tensor, u: Any) -> float:
    """The worst relative residual of the peer's unknowns, by our own matrices."""
    system = problem.system(a=a, f=1.0)
    left = system.residual(torch.from_numpy(np.array(u)).to(a.device))
    return float((norm(left) / norm(system.f)).max())


@dataclass(frozen=True)
class OneSystem:
    points: int = 257

    def __call__(self, device: torch.device) -> Table:
        problem = Darcy(Grid((self.points,) * 3))
        work = partial(_solved, problem, problem.draw(1, seed=1)["a"].to(device), device)
        seconds, solution = take_turns({"": work}, ROUNDS, seconds=30)[""]
        rate = (self.points - 2) ** 3 / seconds / 1e6 if solution.converged.all() else 0.0
        row = {"measure": "million unknowns a second", "value": rate, "at least": 500}
        return [row | _outcome(solution)]


@dataclass(frozen=True)
class Stage:
    """The stage that fits an expert at every node of a tree, from its shards to its files."""

    leaves: int = 256
    samples: int = 64_000
    effort: float = 1.0

    def __call__(self, device: torch.device) -> Table:
        problem = Burgers(Grid(128, "periodic"))
        options = {"leaves": self.leaves, "expert": "coefficient", "effort": self.effort}
        data, settings = problem.sample(self.samples, seed=1), MixtureSettings.of(**options)
        with tempfile.TemporaryDirectory() as work:
            tree = prepare(data, settings, work, declared=problem.symmetries)
            with Stopwatch() as watch:
                tree.train(LocalRunner())
                _finish(device)
            error = tree.pruned().info()["held_out_error"]
        count = len(tree.tree.leaves)
        said = f"{count} leaves, {len(tree.fits)} experts, held-out error {error:.2g}"
        row = {"measure": "seconds for the stage", "value": watch.seconds, "settings": said}
        return [row | ({"at most": 10} if count >= self.leaves else {"met": "no"})]


@dataclass(frozen=True)
class ManyOutputs:
    """The verified outputs of a family's samples, from weights on the device to outputs there."""

    cells: int = 80
    samples: int = 1_000_000
    rtol: float = 1e-6
    leaves: int | None = None

    def __call__(self, device: torch.device) -> Table:
        # Two materials and a sweep through the lowest resonances.
        family = Membrane(self.cells, frequencies=(4, 13)).family()
        settings = CoarseSettings(rtol=self.rtol, leaves=self.leaves)
        with tempfile.TemporaryDirectory() as work, devices.using("cpu"):
            bases = train_coarse(family, settings, LocalRunner(), work)
        model = Model(None, family, [bases])
        there = family.weights_for(family.draw(self.samples, 1)).to(device)

        def outputs() -> Solution:
            solution = solve(family.system(there), rtol=self.rtol, model=model, field=False)
            _finish(device)
            return solution

        seconds, solution = take_turns({"": outputs}, ROUNDS, seconds=10)[""]
        few = family.system(there[:4].cpu())
        fields = [spsolve(few.matrix.to_scipy(n).tocsc(), family.f) for n in range(4)]
        exact = [family.outputs @ u for u in fields]
        agrees = np.allclose(as_numpy(solution.outputs[:4]), exact, 100 * self.rtol, 0)
        measure = f"milliseconds for the outputs of {self.samples:,} samples"
        target = {"at most": 50} if agrees and solution.converged.all() else {"met": "no"}
        found = _outcome(solution)
        beyond = np.mean(solution.method != bases.name)
        found["settings"] += f"; {len(bases.leaf_ranks)} leaves, which miss {beyond:.2%}"
        return [{"measure": measure, "value": 1e3 * seconds} | target | found]


CASES: dict[str, Callable[[torch.device], Table]] = {
    "darcy-129": ManySystems(),
    "darcy-3d-257": OneSystem(),
    "burgers-stage": Stage(),
    "outputs": ManyOutputs(),
}

"""The cases in time: 200 steps under a signal that training never saw, against SuperLU's."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from distmono import files
from distmono.bench.payoff.case import PayoffCase, Tables, Workbench, cpu_time, target
from distmono.bench.payoff.outputs import methods
from distmono.bench.payoff.subject import Subject
from distmono.model.model import Model
from distmono.problems import Family
from distmono.reduced.training import CoarseSettings
from distmono.reduced.transient.training import train_transient
from distmono.solvers import Solution
from distmono.solvers.evolution import evolve
from distmono.solvers.stepping.schedule import GAMMA
from distmono.work.timing import CPU, Stopwatch

STEPS, SAMPLES, BATCH = 200, 2000, 64

_PEER_SAMPLES, _PEER_SECONDS = 16, 6.0
_ON_THE_MESH = 1e-7  # the agreement with SuperLU's steps that is asked of a run without a model

# Each family's mass matrices, its duration, and its tolerance and target with a model.
_FAMILIES = {
    "thruster": (["mass"], 5.0, 1e-4, 500),
    "anemometer": (["mass_solid", "mass_fluid"], 0.02, 1e-3, 1000),
}


@dataclass(eq=False)
class TimedFamily:
    """A family in time, with the runs of SuperLU that its cases share."""

    family: Family
    duration: float
    weights: np.ndarray

    @classmethod
    def named(cls, name: str, bench: Workbench) -> "TimedFamily":
        def make() -> TimedFamily:
            steady, file = Subject.named(name, bench), bench.data_file(f"families/{name}.mat")
            masses, duration, *_ = _FAMILIES[name]
            capacity = sum(files.read_matrix(f"{file}:{mass}") for mass in masses)
            return cls(replace(steady.family, capacity=capacity), duration, steady.weights(SAMPLES))

        return bench.once(("time", name), make)

    @property
    def dt(self) -> float:
        return self.duration / STEPS

    def signal(self, time: float) -> float:
        """Three pulses, and a jump in the middle of a step."""
        return math.sin(9 * time / self.duration) ** 2 + (time > 120.5 * self.dt)

    def run(self, count: int, steps: int = STEPS, **options: Any) -> Solution:
        system, times = self.family.system(self.weights[:count]), self.dt * np.arange(1, steps + 1)
        return evolve(system, 0, times, dt=self.dt, signal=self.signal, field=False, **options)

    @cached_property
    def superlu(self) -> tuple[float, np.ndarray]:
        """The median seconds of a run with one factorisation, and the first samples' outputs."""
        watch, outputs = Stopwatch(CPU), list[np.ndarray]()
        while len(outputs) < _PEER_SAMPLES and watch.seconds < _PEER_SECONDS:
            matrix = self.family.terms.sum(self.weights[len(outputs)])
            with watch:
                outputs.append(self._by_superlu(matrix))
        return float(np.median(watch.laps)), np.array(outputs)

    def _by_superlu(self, matrix: Any) -> np.ndarray:
        from scipy.sparse.linalg import splu

        family, dt = self.family, self.dt
        inertia = family.capacity / (GAMMA * dt)
        options = {"SymmetricMode": True}
        factors = splu((matrix + inertia).tocsc(), "MMD_AT_PLUS_A", 0.01, options=options)
        u, seen = np.zeros_like(family.f), []
        for step in range(STEPS):
            stage = factors.solve(inertia @ u + self.signal((step + GAMMA) * dt) * family.f)
            u += (1 / GAMMA - 1) * (stage - u)
            u = factors.solve(inertia @ u + self.signal((step + 1) * dt) * family.f)
            seen.append(family.outputs @ u)
        return np.array(seen)

    def compared(
        self, count: int, rtol: float, options: dict[str, Any]
    ) -> tuple[float | None, str]:
        """The speed of `count` runs over SuperLU's, or None unless all are right; and a note."""
        self.run(min(count, 8), 2, **options)  # This loads the kernels.
        seconds, solution = cpu_time(partial(self.run, count, **options))
        peer, exact = self.superlu
        exact, found = exact[:count], np.asarray(solution.outputs)[: len(exact)]
        gaps = np.linalg.norm(found - exact, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2))
        note = (
            f"{1e3 * seconds / count:.3g} ms against {1e3 * peer:.0f}; {methods(solution)}; "
            f"within {gaps.max():.0e} of SuperLU's on {len(exact)}"
        )
        is_right = solution.converged.all() and gaps.max() <= rtol
        return peer * count / seconds if is_right else None, note


def _with_a_model(name: str, bench: Workbench) -> Tables:
    subject, (*_, rtol, goal) = TimedFamily.named(name, bench), _FAMILIES[name]
    settings = CoarseSettings(dt=subject.dt, duration=subject.duration, rtol=rtol)
    with Stopwatch(CPU) as watch:
        transient = train_transient(subject.family, settings, bench.runner, bench.work)
    options = {"model": Model(None, subject.family, [transient]), "rtol": rtol}
    ratio, note = subject.compared(SAMPLES, rtol, options)
    ranks = transient.facts["ranks"]
    sizes = f"{watch.seconds:.3g} s; {len(ranks)} leaves of mean rank {np.mean(ranks):.0f}"
    measure = f"{STEPS} steps of {SAMPLES:,} samples with a model at {rtol:.0e}, over SuperLU"
    training = watch.seconds / subject.superlu[0]
    return {
        "targets": [
            target(measure, ratio, goal, note),
            target("training in time, in runs of SuperLU", training, None, sizes),
        ]
    }


def _without_a_model(name: str, bench: Workbench) -> Tables:
    subject, rows = TimedFamily.named(name, bench), []
    for count, goal, what in [(1, 1, "one system"), (BATCH, 3, f"a batch of {BATCH}")]:
        ratio, note = subject.compared(count, _ON_THE_MESH, {})
        rows.append(target(f"{STEPS} steps of {what}, over SuperLU", ratio, goal, note))
    return {"targets": rows}


CASES = [
    PayoffCase(f"{name}/{measure}", partial(case, name), ("targets", "time"))
    for name in _FAMILIES
    for measure, case in [("evolve", _with_a_model), ("steps", _without_a_model)]
]

"""The measurements of a family's model when only outputs are asked for."""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from distmono import files
from distmono.bench.payoff import one_leaf
from distmono.bench.payoff.case import RTOL, Workbench, cpu_time, require, target
from distmono.bench.payoff.reduced_peer import time_pymor
from distmono.bench.payoff.subject import Subject
from distmono.job.report import Table
from distmono.job.verdict import VALIDATION_SEED
from distmono.solvers import Solution

SAMPLES, MANY = 100_000, 1_000_000

_WARMING = 256  # samples, which load the leaves and their kernel
_AGREEMENT = 100 * RTOL  # with SuperLU, relative to the largest of its outputs

Measure = Callable[[Subject, float | None, Workbench], Table]
"""`measure(subject, goal, bench)` gives rows of targets."""


def over_superlu(subject: Subject, goal: float | None, bench: Workbench) -> Table:
    seconds, solution = _timed(subject, bench)
    direct = subject.superlu
    exact = direct.u @ subject.family.outputs.T
    gaps = np.linalg.norm(np.asarray(solution.outputs)[: len(exact)] - exact, axis=1)
    gap = gaps.max() / np.linalg.norm(exact, axis=1).max()
    is_right = solution.converged.all() and gap <= _AGREEMENT
    note = (
        f"{1e6 * seconds:.3g} us against {1e3 * direct.seconds:.3g} ms; {methods(solution)}; "
        f"within {gap:.0e} of SuperLU's on {len(exact)}"
    )
    ratio = direct.seconds / seconds if is_right else None
    return [target(f"outputs of {SAMPLES:,} samples, over SuperLU", ratio, goal, note)]


def over_pymor(subject: Subject, goal: float | None, bench: Workbench) -> Table:
    require("pymor", "pyMOR")
    seconds, note = time_pymor(subject)
    ratio = seconds / _timed(subject, bench)[0]
    return [target("verified outputs, over pyMOR's unverified ones", ratio, goal, note)]


def over_one_leaf(subject: Subject, goal: float | None, bench: Workbench) -> Table:
    ours, weights = _timed(subject, bench)[0], subject.weights(SAMPLES)
    rivals = one_leaf.finalists(subject)
    times = {name: _seconds(subject, model, weights)[0] for name, model in rivals.items()}
    best, ranks = min(times, key=times.__getitem__), subject.bases.leaf_ranks
    note = (
        f"{1e6 * ours:.3g} us by {len(ranks)} leaves of mean rank {np.mean(ranks):.0f}, against "
        f"{1e6 * times[best]:.3g} us by {best}"
    )
    return [target("the tree, over one leaf at its best rank", times[best] / ours, goal, note)]


def training(subject: Subject, goal: float | None, bench: Workbench) -> Table:
    seconds, ranks = subject.training.seconds, [facts.rank for facts in subject.bases.facts]
    note = f"{seconds:.3g} s; bases on the mesh of rank {', '.join(map(str, ranks))}"
    solves = seconds / subject.superlu.seconds
    return [target("training and verdict, in SuperLU solves", solves, goal, note, at_most=True)]


def peak_memory(subject: Subject, goal: float | None, bench: Workbench) -> Table:
    folder = files.join(bench.work, "model")
    subject.model.save(folder, overwrite=True)
    command = [sys.executable, "-m", f"{__package__}.memory_probe", folder, str(MANY)]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    size = found["bytes"] / 1e9 if found["converged"] == MANY else None
    note = f"{found['converged']:,} converged, in a new process that loads the model"
    measure = f"peak GB beyond the imports, for {MANY:,} samples"
    return [target(measure, size, goal, note, at_most=True)]


def methods(solution: Solution) -> str:
    """Say how many samples each method answered, and how many are unfinished if any are."""
    counts = Counter(solution.method.tolist()).most_common()
    parts = [f"{count:,} by {name}" for name, count in counts]
    if unfinished := int((~solution.converged).sum()):
        parts.append(f"{unfinished:,} UNFINISHED")
    return ", ".join(parts)


def _timed(subject: Subject, bench: Workbench) -> tuple[float, Solution]:
    work = partial(_seconds, subject, subject.model, subject.weights(SAMPLES))
    return bench.once((subject, "outputs"), work)


def _seconds(subject: Subject, model: Any, weights: np.ndarray) -> tuple[float, Solution]:
    """The seconds a sample of a solve for outputs, and its solution."""
    subject.solve(subject.weights(_WARMING, VALIDATION_SEED), model, field=False)
    seconds, solution = cpu_time(partial(subject.solve, weights, model, field=False))
    return seconds / len(weights), solution

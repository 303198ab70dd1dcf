"""Measurements without a peer: growth with the grid, threads, the first call, the main kernel."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from distmono.backends.numba import cycle
from distmono.backends.numba.compiler import kernel
from distmono.backends.numba.gangs import Gang, alone
from distmono.backends.numba.levels import flat_levels
from distmono.core.arrays import Fields
from distmono.core.grid import Grid
from distmono.job.contest import ROUNDS, Contest, solved
from distmono.job.report import Table
from distmono.problems import Darcy
from distmono.work.timing import take_turns, timed


def growth() -> Table:
    """Measure time and memory per unknown at 129 and 513 points a side, and their ratios."""
    nanoseconds, memory = {}, {}
    for n in (129, 513):
        problem, fields = _darcy(n)
        nanoseconds[n] = 1e9 * timed(partial(solved, problem, fields), ROUNDS).seconds
        memory[n] = _in_new_process(fields)["bytes"]
        for cost in (nanoseconds, memory):
            cost[n] /= 64 * (n - 2) ** 2
    rows: Table = []
    for unit, cost in {"nanoseconds": nanoseconds, "bytes": memory}.items():
        rows += [{"measure": f"{unit} an unknown at {n}", "value": float(cost[n])} for n in cost]
        rows.append(
            {"measure": f"{unit}, 513 over 129", "value": cost[513] / cost[129], "at most": 2}
        )
    return rows


def two_threads() -> Table:
    """Measure the speed-up of two threads over one, as a ratio of median times.

    A matrix product shows what the two cores can give.
    """
    matrix, rows = torch.ones(1024, 1024), []
    works: dict[str, Callable[[], Any]] = {
        f"at {n}": partial(solved, *_darcy(n)) for n in (129, 257)
    }
    for name, work in (works | {"for a matrix product": lambda: matrix @ matrix}).items():
        turns = take_turns({str(n): partial(_on_threads, n, work) for n in (2, 1)}, 4 * ROUNDS, 60)
        ratio = turns["1"].seconds / turns["2"].seconds
        row = {"measure": f"speed of two threads over one {name}", "value": ratio}
        rows.append(row | ({"at least": 1.7} if name in works else {}))
    return rows


def one_large_system(points: int = 129) -> Table:
    """Measure the speed-up of two threads over one on a single system in three dimensions."""
    problem = Darcy(Grid((points,) * 3))
    work = partial(solved, problem, Contest(problem, {}).fields(1, seed=1))
    turns = take_turns({str(n): partial(_on_threads, n, work) for n in (2, 1)}, 2 * ROUNDS, 10)
    row = {
        "measure": f"speed of two threads over one, one system of {points} cubed",
        "value": turns["1"].seconds / turns["2"].seconds,
        "at least": 1.6,
        "ms": 1e3 * turns["2"].seconds,
    }
    return [row]


def _on_threads(count: int, work: Callable[[], Any]) -> None:
    torch.set_num_threads(count)
    work()


def first_call() -> Table:
    fields = _darcy(129, systems=1)[1]
    _in_new_process(fields)  # fills the cache of kernels, if it is empty
    seconds = float(np.mean([_in_new_process(fields)["first_call"] for _ in range(ROUNDS)]))
    return [{"measure": "seconds of the first call, after imports", "value": seconds, "at most": 1}]


def main_kernel(sides: tuple[int, ...] = (129, 513, 4097)) -> Table:
    """Measure the smoothing sweep against the machine's memory bandwidth and arithmetic rate."""
    matrix = torch.ones(1024, 1024)
    peak = 2 * 1024**3 / timed(lambda: matrix @ matrix).seconds
    rows: Table = [{"measure": "GFLOP/s of a single-precision matrix product", "value": peak / 1e9}]
    rng = np.random.default_rng(0)
    for n in sides:
        views, points = flat_levels(Grid((n, n)), 1).views[0], n * n
        table, (out, x, f) = rng.random((5, points), "f4"), rng.random((3, points), "f4")
        sweep = timed(partial(_sweep, out, x, f, table, views, alone())).seconds
        stream = timed(partial(_stream, out, x, f, table)).seconds
        # A point of a sweep moves six values and takes 15 operations.
        rows += [
            {"measure": f"GB/s of a sweep at {n}", "value": 24 * points / sweep / 1e9},
            {"measure": f"share of the streaming rate at {n}", "value": stream / sweep},
            {
                "measure": f"share of the matrix product's rate at {n}",
                "value": 15 * points / sweep / peak,
            },
        ]
    return rows


@kernel
def _sweep(
    out: np.ndarray, x: np.ndarray, f: np.ndarray, table: np.ndarray, views: np.ndarray, gang: Gang
) -> None:
    """Run one smoothing sweep. This wrapper is needed since Python cannot call a `routine`."""
    cycle.sweep(out, x, f, table, np.float32(0.5), views, (False, False), False, gang)


@kernel
def _stream(out: np.ndarray, x: np.ndarray, f: np.ndarray, table: np.ndarray) -> None:
    """Moves the same memory as a sweep, and does next to nothing with it."""
    for i in range(len(out)):
        out[i] = x[i] + f[i] + table[0, i] + table[1, i] + table[3, i]


def _darcy(n: int, systems: int = 64) -> tuple[Darcy, Fields]:
    problem = Darcy(Grid((n, n)))
    return problem, Contest(problem, {}).fields(systems, seed=1)


def _in_new_process(fields: Fields) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "a.npy")
        np.save(path, fields["a"])
        command = [sys.executable, "-m", f"{__package__}.probe", path]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

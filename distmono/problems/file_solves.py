"""Solve the systems in a file, block by block, so that they need not fit in memory."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from distmono import files
from distmono.core.arrays import Fields
from distmono.core.errors import ConvergenceWarning, InputError
from distmono.core.runner import Runner
from distmono.files.storage import shown
from distmono.problems import Elliptic, LinearProblem
from distmono.problems.field_file import POINTS_IN_A_BLOCK, FieldFile
from distmono.solvers import Solution, System, solve
from distmono.solvers.solver import Learned

_RECORD = ("status", "residual", "steps", "method")


@dataclass(frozen=True)
class SolveOptions:
    """The options of `solve`."""

    rtol: float
    method: str
    max_steps: int | None
    model: Learned | None

    def solve(self, system: System) -> Fields:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            solution = solve(
                system,
                rtol=self.rtol,
                model=self.model,
                method=self.method,
                max_steps=self.max_steps,
            )
        return {name: getattr(solution, name) for name in ("u", *_RECORD)}


def solve_fields(
    source: FieldFile, problem: Elliptic, options: SolveOptions, out: str, runner: Runner
) -> Solution:
    """Write the solutions to `out`, and return their record without `u`.

    Where the problem's grid has one point more than the fields, they lack the far boundary: it
    takes its neighbour's values, and is left out of `u` again.
    """
    work = partial(_solve_block, source.path, source.shape, problem, options)
    records = []
    with files.array_writer(out) as writer:
        for results in runner.map("solving", work, source):
            writer.append(results)
            records.append({name: results[name] for name in _RECORD})
    return _joined(records)


def solve_arrays(
    source: files.Excerpt, problem: LinearProblem, options: SolveOptions, out: str, runner: Runner
) -> Solution:
    """The same for a problem with no grid, whose fields are read whole and by name."""
    with files.open_arrays(source) as data, files.about(source.path):
        system = problem.system(**{name: data.read(name) for name in problem.fields})
    (results,) = runner.map("solving", options.solve, [system])
    files.write_arrays(out, results | {"u": results["u"].reshape(system.matrix.size, -1).T})
    return _joined([results])


def solve_matrix(
    matrix: str, rhs: str, options: SolveOptions, out: str, runner: Runner
) -> Solution:
    """The same for a matrix's file and a file of right-hand sides, (n,) or (n, k)."""
    a, arrays = files.read_matrix(matrix), _right_hand_sides(rhs)
    named = [key for key in arrays if len(arrays) == 1 or key.lower() in ("b", "f", "rhs")]
    if len(named) != 1:
        raise InputError(f"{shown(rhs)} holds {', '.join(arrays)}; name the right-hand sides b")
    f = arrays[named[0]]
    if f.shape == (1, a.shape[0]) != (1, 1):  # MATLAB's and a spreadsheet's row of values
        f = f[0]
    with files.about(f"{shown(matrix)} with {shown(rhs)}"):
        System(a, f)
    columns, size = f.reshape(len(f), -1), max(256, POINTS_IN_A_BLOCK // len(f))
    blocks = [columns[:, start : start + size] for start in range(0, columns.shape[1], size)]
    results = list(runner.map("solving", partial(_solve_columns, a, options), blocks))
    record = _joined(results)
    u = np.hstack([block["u"] for block in results]).reshape(f.shape)
    files.write_arrays(out, {"u": u} | {name: getattr(record, name) for name in _RECORD})
    return record


def _right_hand_sides(path: str) -> Fields:
    if path.lower().endswith(".mtx"):
        return {"b": files.read_matrix(path).toarray()}
    return files.read_arrays(path)


def _solve_block(
    path: str,
    shape: tuple[int, ...],
    problem: Elliptic,
    options: SolveOptions,
    block: tuple[int, Fields],
) -> Fields:
    start, fields = block
    missing = [(0, 0), *((0, n - m) for n, m in zip(problem.grid.shape, shape, strict=True))]
    if problem.grid.shape != shape:
        fields = {k: np.pad(v, missing, "edge") if v.ndim else v for k, v in fields.items()}
    with files.about(path, start):
        system = problem.system(**fields)
    results = options.solve(system)
    return results | {"u": results["u"][:, *map(slice, shape)]}


def _solve_columns(matrix: Any, options: SolveOptions, columns: np.ndarray) -> Fields:
    return options.solve(System(matrix, columns))


def _joined(records: Sequence[Fields]) -> Solution:
    joined: dict[str, Any] = {k: np.concatenate([record[k] for record in records]) for k in _RECORD}
    return Solution(np.empty(0), **joined)

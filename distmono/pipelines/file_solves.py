"""Solve the systems in a file, block by block, so that they need not fit in memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from distmono import files
from distmono.core import memory
from distmono.core.arrays import Fields, as_numpy
from distmono.files.orientation import Orientation
from distmono.files.storage import shown
from distmono.pipelines.field_file import POINTS_IN_A_BLOCK, FieldFile
from distmono.pipelines.question import PARTS, RECORD, Question, samples_first, whole_names
from distmono.problems import Darcy, Elliptic, Family, LinearProblem, family_inputs
from distmono.problems.fields import SIDES
from distmono.problems.masks import require_masks
from distmono.solvers import Solution, System
from distmono.work.runner import Runner

_KEPT_VALUES = 1 << 22  # in the results of one block of a family
_RECORD_VALUES = 32  # as many numbers as take the room of a sample's record
_FEWEST = 64  # samples in a block, to share a method's set-up


def solve_fields(
    source: FieldFile, problem: Elliptic, question: Question, out: str, runner: Runner
) -> Solution:
    """Solve for the fields in `source`, write the results to `out`, and return them without `u`.

    `u` is written with its axes as the file has them.

    Where the problem's grid has one point more than the fields, they lack the far boundary: it
    takes its neighbour's values, and is left out of `u` again.
    """
    if question.flux:
        source.require_own_letters("the sides of --flux")
    stored = source.stored
    work = partial(_solve_block, source.path, stored.shape, stored.orientation, problem, question)
    records = []
    with files.array_writer(out, len(source.samples)) as writer:
        for results in runner.map("solving", work, source, gpu=problem.suits_gpus):
            writer.append(results)
            records.append({name: results[name] for name in RECORD})
    return _joined(records)


def solve_family(
    source: files.Excerpt, family: Family, question: Question, out: str, runner: Runner
) -> Solution:
    """Solve a family for the parameters or weights in `source`, in blocks sized by what is kept.

    The results are written to `out`, samples first, and returned without `u`.
    """
    weights = as_numpy(family_inputs.read_weights(family, source))
    step = max(_FEWEST, _KEPT_VALUES // (_RECORD_VALUES + question.kept_values(family)))
    blocks = [weights[start : start + step] for start in range(0, len(weights), step)]
    records = []
    with files.array_writer(out, len(weights)) as writer:
        for results in runner.map("solving", partial(_solve_weights, family, question), blocks):
            writer.append(results)
            records.append({name: results[name] for name in RECORD})
    return _joined(records)


def _solve_weights(family: Family, question: Question, weights: np.ndarray) -> Fields:
    return samples_first(question.about(family.system(weights)))


def solve_arrays(
    source: files.Excerpt, problem: LinearProblem, question: Question, out: str, runner: Runner
) -> Solution:
    """Solve a problem that has no grid, reading its fields whole and by name from `source`.

    The results are written to `out`, and returned without `u`.
    """
    with files.open_arrays(source) as data:
        fields = {name: data.read(name) for name in problem.fields}
    with files.about(source.path):
        system = problem.system(**fields)
    _require_memory_for_u(len(system) * system.matrix.size, question)
    (results,) = runner.map("solving", question.about, [system])
    u = _with_samples(results["u"], question)
    files.write_arrays(out, results | {"u": np.moveaxis(u, 0, -1)})
    return _joined([results])


def solve_matrix(matrix: str, rhs: str, question: Question, out: str, runner: Runner) -> Solution:
    """Solve the matrix in one file for the right-hand sides, (n,) or (n, k), in another.

    The results are written to `out`, and returned without `u`.
    """
    (a,), f = files.read_system([matrix], rhs)
    if f.shape == (1, a.shape[0]) and f.size > 1:  # MATLAB's and a spreadsheet's row of values
        f = f[0]
    with files.about(f"{shown(matrix)} with {shown(rhs)}"):
        System(a, f)
    _require_memory_for_u(f.size, question)
    columns, size = f.reshape(len(f), -1), max(256, POINTS_IN_A_BLOCK // len(f))
    blocks = [columns[:, start : start + size] for start in range(0, columns.shape[1], size)]
    results = list(runner.map("solving", partial(_solve_columns, a, question), blocks))
    u = np.concatenate([block.pop("u") for block in results], axis=1)
    others = {key: np.concatenate([block[key] for block in results]) for key in results[0]}
    files.write_arrays(out, {"u": u if f.ndim > 1 else u[:, 0]} | others)
    return _joined(results)


def _require_memory_for_u(values: int, question: Question) -> None:
    """Refuse a solve whose whole `u`, and the copy that is written, will not fit in memory."""
    times = 1 if question.times is None else len(question.times)
    memory.require(2 * 8 * values * times, f"holding {values * times:,} values of u")


def _with_samples(u: np.ndarray, question: Question) -> np.ndarray:
    """Return a matrix's solutions with an axis of samples, adding one for a single solution."""
    axes_of_one = 1 if question.times is None else 2
    return u[:, None] if u.ndim == axes_of_one else u


def _solve_block(
    path: str,
    shape: tuple[int, ...],
    orientation: Orientation,
    problem: Elliptic,
    question: Question,
    block: tuple[int, Fields],
) -> Fields:
    start, fields = block
    if problem.grid.shape != shape:
        fields = {
            name: _padded(name, field, problem.grid.shape, shape) for name, field in fields.items()
        }
    with files.about(path, start):
        if isinstance(problem, Darcy) and problem.values:
            _require_masks(fields)
        results = question.answer(problem, fields)
    if "u" in results:
        stored: Any = (..., *map(slice, shape))
        results["u"] = orientation.as_stored(results["u"][stored])
    return results


def _require_masks(fields: Fields) -> None:
    """Refuse a coefficient to which `--values` would not apply, since they have no other use."""
    parts = {name: field for name, field in fields.items() if whole_names([name]) == {"a"}}
    # Beside a mask along one axis, there may be a number along another.
    on_the_grid = {name: field for name, field in parts.items() if field.ndim}
    for name, field in (on_the_grid or parts).items():
        require_masks(field, name)


def _padded(
    name: str, field: np.ndarray, whole: tuple[int, ...], stored: tuple[int, ...]
) -> np.ndarray:
    missing = [(0, n - m) for n, m in zip(whole, stored, strict=True)]
    if field.ndim == len(whole):  # the values on one side
        del missing[SIDES[PARTS[name][1]][0]]
    return np.pad(field, [(0, 0), *missing], "edge") if field.ndim else field


def _solve_columns(matrix: Any, question: Question, columns: np.ndarray) -> Fields:
    return question.about(System(matrix, columns))


def _joined(records: Sequence[Fields]) -> Solution:
    joined: dict[str, Any] = {k: np.concatenate([record[k] for record in records]) for k in RECORD}
    return Solution(np.empty(0), **joined)

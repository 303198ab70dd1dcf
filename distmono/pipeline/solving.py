"""Solve the systems in a file, block by block, so that they need not fit in memory."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from distmono import files
from distmono.errors import ConvergenceWarning, InputError
from distmono.files.storage import shown
from distmono.grid import Grid
from distmono.model import Model
from distmono.problems import Elliptic
from distmono.solvers import Solution, System, solve
from distmono.work import Runner

_POINTS_IN_A_BLOCK = 2**22
_OTHER_NAMES = {"a": ("coeff", "nu", "x"), "f": ("forcing", "rhs", "x")}
_RECORD = ("status", "residual", "steps", "method")

Results = dict[str, np.ndarray]


@dataclass(frozen=True)
class Settings:
    """The options of `solve`."""

    rtol: float
    method: str
    max_steps: int | None
    model: Model | None

    def solve(self, system: System) -> Results:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            solution = solve(
                system,
                rtol=self.rtol,
                model=self.model,
                method=self.method,
                max_steps=self.max_steps,
            )
        return {name: getattr(solution, name) for name in ("u", *_RECORD)}


class FieldFile(Sequence[tuple[int, Results]]):
    """A problem's fields in an open file, as a sequence of (first sample, block of fields).

    Args:
        sources: For some of the problem's fields, the key that holds it or its constant value.
            Others are found by name, as are `boundary` and `robin` if the file has them.
    """

    def __init__(
        self, path: str, data: files.Arrays, kind: type[Elliptic], sources: Mapping[str, str]
    ) -> None:
        self.path, self._data = shown(path), data
        self.keys = {name: name for name in ("boundary", "robin") if name in data.shapes}
        self.constants: dict[str, float] = {}
        for name in kind.fields:
            source = sources.get(name) or self._find(name, first=name == kind.fields[0])
            try:
                self.constants[name] = float(source)
            except ValueError:
                self.keys[name] = source
        for key in self.keys.values():
            data.read(key, slice(0))  # says what the file has, if it lacks this
        shapes = {key: _without_channel(data.shapes[key]) for key in self.keys.values()}
        largest = max(shapes.values(), key=lambda shape: (len(shape), shape), default=())
        if not 2 <= len(largest) <= 4 or not largest[0]:
            raise InputError(
                f"{self.path}: fields need an axis of samples and 1 to 3 of the grid, "
                f"but their shapes are {shapes}"
            )
        self.samples, self.shape = largest[0], largest[1:]
        for key, shape in shapes.items():
            if shape not in (largest, self.shape, (1, *self.shape)) and math.prod(shape) != 1:
                raise InputError(f"{self.path}: {key} has shape {shape}, but must match {largest}")
        self._batched = {key for key, shape in shapes.items() if shape == largest}
        self._size = max(1, _POINTS_IN_A_BLOCK // math.prod(self.shape))

    def __len__(self) -> int:
        return math.ceil(self.samples / self._size)

    def __getitem__(self, block: Any) -> Any:
        start = range(0, self.samples, self._size)[block]
        fields = {name: np.asarray(value) for name, value in self.constants.items()}
        for name, key in self.keys.items():
            rows = slice(start, start + self._size) if key in self._batched else slice(None)
            array = self._data.read(key, rows)
            fields[name] = array.reshape((-1, *self.shape) if array.size > 1 else ())
        return start, fields

    def _find(self, name: str, first: bool) -> str:
        shapes = self._data.shapes
        # A data set's "x" is its input, so it can only stand for a problem's first field.
        others = [other for other in _OTHER_NAMES.get(name, ()) if first or other != "x"]
        for names in ([name], others):
            found = [key for key in shapes if key.lower() in names]
            found = [key for key in found if key.lower() != "x" or len(shapes[key]) > 1]
            if len(found) == 1:
                return found[0]
        if first and len(shapes) == 1 and "f" not in shapes:
            return next(iter(shapes))
        held = ", ".join(f"{key} {shape}" for key, shape in shapes.items())
        raise InputError(
            f"{self.path} has no field {name}; it has {held}. "
            f"Give its key or a number with {'--f' if name == 'f' else '--coefficient'}"
        )


def solve_fields(
    source: FieldFile, problem: Elliptic, settings: Settings, out: str, runner: Runner
) -> Solution:
    """Write the solutions to `out`, and return their record without `u`.

    Where the problem's grid has one point more than the fields, they lack the far boundary: it
    takes its neighbour's values, and is left out of `u` again.
    """
    work = partial(_solve_block, source.path, source.shape, problem, settings)
    records = []
    with files.array_writer(out) as writer:
        for results in runner.map("solving", work, source):
            writer.append(results)
            records.append({name: results[name] for name in _RECORD})
    return _joined(records)


def solve_matrix(matrix: str, rhs: str, settings: Settings, out: str, runner: Runner) -> Solution:
    """The same for a matrix's file and a file of right-hand sides, (n,) or (n, k)."""
    a, arrays = files.read_matrix(matrix), _right_hand_sides(rhs)
    named = [key for key in arrays if len(arrays) == 1 or key.lower() in ("b", "f", "rhs")]
    if len(named) != 1:
        raise InputError(f"{shown(rhs)} holds {', '.join(arrays)}; name the right-hand sides b")
    f = arrays[named[0]]
    _blaming(f"{shown(matrix)} with {shown(rhs)}", lambda: System(a, f))
    columns, size = f.reshape(len(f), -1), max(256, _POINTS_IN_A_BLOCK // len(f))
    blocks = [columns[:, start : start + size] for start in range(0, columns.shape[1], size)]
    results = list(runner.map("solving", partial(_solve_columns, a, settings), blocks))
    record = _joined(results)
    u = np.hstack([block["u"] for block in results]).reshape(f.shape)
    files.write_arrays(out, {"u": u} | {name: getattr(record, name) for name in _RECORD})
    return record


def _right_hand_sides(path: str) -> Results:
    if path.lower().endswith(".mtx"):
        return {"b": files.read_matrix(path).toarray()}
    return files.read_arrays(path)


def _solve_block(
    path: str,
    shape: tuple[int, ...],
    problem: Elliptic,
    settings: Settings,
    block: tuple[int, Results],
) -> Results:
    start, fields = block
    missing = [(0, 0), *((0, n - m) for n, m in zip(problem.grid.shape, shape, strict=True))]
    if problem.grid.shape != shape:
        fields = {k: np.pad(v, missing, "edge") if v.ndim else v for k, v in fields.items()}
    where = f"{path}, counting from sample {start}" if start else path
    results = settings.solve(_blaming(where, lambda: problem.system(**fields)))
    return results | {"u": results["u"][:, *map(slice, shape)]}


def _solve_columns(matrix: Any, settings: Settings, columns: np.ndarray) -> Results:
    return settings.solve(System(matrix, columns))


def grid_for(shape: tuple[int, ...], boundary: Any, extent: Any, far_end: bool) -> Grid:
    """The grid of fields of this shape, which may lack the `far_end` of each bounded axis."""
    grid = Grid(shape, boundary, extent)
    added = [0 if far_end or wraps else 1 for wraps in grid.periodic]
    return grid.with_shape([n + more for n, more in zip(shape, added, strict=True)])


def _without_channel(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:1], *(n for n in shape[1:] if n != 1))


def _blaming(where: str, build: Callable[[], System]) -> System:
    try:
        return build()
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def _joined(records: Iterable[Results]) -> Solution:
    columns = zip(*([record[name] for name in _RECORD] for record in records), strict=True)
    return Solution(np.empty(0), *map(np.concatenate, columns))

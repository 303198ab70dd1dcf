"""SDIRK steps with sparse factors: many steps in one call, with every stage's residual measured.

All vectors stay in the order of elimination. `solvers.stepping.stepper` is the reference.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch

from distmono.backends.numba import factors, limiter, supernodal
from distmono.backends.numba.affine import blank
from distmono.backends.numba.compiler import kernel
from distmono.backends.numba.lanes import LANES
from distmono.backends.numba.widths import get, nothing, plus_square, put
from distmono.backends.steps import PrincipleRows, Rule, StepMatrices
from distmono.work import stopping

_BETWEEN_CHECKS = 2**20  # unknowns times steps, after which a run may be cancelled
_FEWEST_FOR_LANES = 6  # samples; fewer are faster one at a time


class _Rows(NamedTuple):
    """A matrix in CSR form, whose values are numbers or lanes."""

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray


class _Stage(NamedTuple):
    """The stage matrix `matrix + rate mass`, with its factors and the scales of its rows."""

    matrix: _Rows
    mass: _Rows
    rate: float
    factors: supernodal.LaneFactors
    scales: np.ndarray


class March:
    """The state of up to eight runs, which `advance` takes through steps of one length.

    Args:
        loads: The terms of the right-hand side, (terms, samples, unknowns).
        start: (samples, unknowns).

    Attributes:
        residuals: Each sample's worst relative residual of a stage, plain or with scaled rows.
            A sample that has missed the tolerance is not followed further.
        solves: How many stages each has solved.
    """

    def __init__(
        self,
        analysis: factors.Analysis,
        equations: StepMatrices,
        loads: np.ndarray,
        start: np.ndarray,
        limits: PrincipleRows | None,
        rule: Rule,
    ) -> None:
        self._analysis, self._equations, self._rule = analysis, equations, rule
        order, count = analysis.order, len(start)
        self.residuals, self.solves = np.zeros(count), np.zeros(count, np.int64)
        self._teams: list[Any] = list(range(count))
        if count >= _FEWEST_FOR_LANES and not np.iscomplexobj(start):
            self._teams = [np.arange(LANES).clip(max=count - 1)]
        self._matrix, self._mass = (_reordered(*one, analysis) for one in equations[:2])
        view = equations.view
        self._view = _rows(view.indptr, analysis.place[view.indices], view.data)
        self._loads = loads[:, :, order].transpose(1, 0, 2).reshape(count, -1)
        self._u = [_packed(start[:, order], team) for team in self._teams]
        self._limits = limits and PrincipleRows(limits.applies, *(x[:, order] for x in limits[1:]))
        self._places = [_places(*one[:2], equations.pattern) for one in equations[:2]]

    def advance(
        self, length: float, signal: np.ndarray, kept: np.ndarray, frames: np.ndarray, first: int
    ) -> None:
        """Take a step for each row of `signal`, (steps, 2, terms).

        After each that is `kept`, the view of `u` goes to `frames`, (samples, frames, rows), from
        frame `first` on.
        """
        rate = 1 / (self._rule.gamma * length)
        in_lanes, scales = self._factorised(rate)
        for team, u in zip(self._teams, self._u, strict=True):
            samples = np.atleast_1d(team)
            own = in_lanes if u.ndim > 1 else factors.of_lane(in_lanes, team)
            matrix, mass = (
                one._replace(values=_packed(one.values, team)) for one in (self._matrix, self._mass)
            )
            stage = _Stage(matrix, mass, rate, own, _packed(scales, team))
            loads, limits = _packed(self._loads, team), self._limits_of(samples)
            room = _packed(np.zeros((len(self.solves), 8 * len(u)), u.dtype), team)
            work = tuple(np.split(room, 8))
            worst, solves = self.residuals[samples], self.solves[samples]
            rule, at_once, frame = self._rule, max(1, _BETWEEN_CHECKS // len(u)), first
            for start in range(0, len(signal), at_once):
                stopping.check()
                some = slice(start, start + at_once)
                seen = self._view, kept[some], frames, frame, samples
                _advance(u, stage, loads, signal[some], seen, limits, rule, work, worst, solves)
                frame += int(kept[some].sum())
            self.residuals[samples], self.solves[samples] = worst, solves

    def _factorised(self, rate: float) -> tuple[supernodal.LaneFactors, np.ndarray]:
        """The factors of the stage matrices, and the scales of their rows."""
        matrix, mass, pattern, _, symmetric = self._equations
        values = np.zeros((len(matrix[2]), pattern.nnz), matrix[2].dtype)
        values[:, self._places[0]] = matrix[2]
        values[:, self._places[1]] += rate * mass[2]
        sizes = np.add.reduceat(abs(values), pattern.indptr[:-1], 1)
        empty = sizes == 0  # Such a row leaves its unknown as it is.
        if empty.any():
            every = np.arange(pattern.shape[0] + 1)
            values[:, _places(every, every[:-1], pattern)] += empty
        found = self._analysis.factors(torch.from_numpy(values), symmetric)
        return found, (1 / (sizes + empty))[:, self._analysis.order]

    def _limits_of(self, samples: np.ndarray) -> PrincipleRows:
        if self._limits is None:
            none = np.zeros((0, len(samples)))
            return PrincipleRows(np.zeros(len(samples), bool), none, none, none > 0)
        return PrincipleRows(*(np.ascontiguousarray(one[samples].T) for one in self._limits))


def _rows(starts: np.ndarray, columns: np.ndarray, values: np.ndarray) -> _Rows:
    return _Rows(starts.astype(np.uint32), columns.astype(np.uint32), values)


def _reordered(
    starts: np.ndarray, indices: np.ndarray, values: np.ndarray, analysis: factors.Analysis
) -> _Rows:
    n, numbers = len(starts) - 1, np.arange(len(indices))
    entries = scipy.sparse.csr_array((numbers, analysis.place[indices], starts), (n, n))
    entries = entries[analysis.order]
    return _rows(entries.indptr, entries.indices, values[:, entries.data])


def _places(starts: np.ndarray, indices: np.ndarray, union: scipy.sparse.csr_array) -> Any:
    """Where the entries of a pattern lie among those of a `union` that contains it."""
    if len(indices) == union.nnz:
        return slice(None)
    firsts = union.shape[0] * np.arange(union.shape[0], dtype=np.int64)
    keys = np.repeat(firsts, np.diff(union.indptr)) + union.indices
    return np.searchsorted(keys, np.repeat(firsts, np.diff(starts)) + indices)


def _packed(batch: np.ndarray, team: int | np.ndarray) -> np.ndarray:
    """Copy one sample of `batch`, (samples, n), to (n,), or eight real ones to lanes, (n, 8)."""
    if isinstance(team, int):
        return batch[team].copy()
    rows = blank(batch.shape[1], np.empty(0, batch.dtype))
    rows[:] = batch[team].T
    return rows


@kernel
def _advance(
    u: np.ndarray,
    stage: _Stage,
    loads: np.ndarray,
    signal: np.ndarray,
    seen: tuple[_Rows, np.ndarray, np.ndarray, int, np.ndarray],
    limits: PrincipleRows,
    rule: Rule,
    work: tuple[np.ndarray, ...],
    worst: np.ndarray,
    solves: np.ndarray,
) -> None:
    f1, f2, image, rhs, first, change, inertia, new = work
    view, kept, frames, frame, samples = seen
    n, width, length = len(u), len(worst), 1 / (rule.gamma * stage.rate)
    breaks, every, bounds = (
        np.zeros(width, np.bool_),
        np.ones(width, np.bool_),
        np.empty((width, 2)),
    )
    for step in range(len(signal)):
        if not (worst <= rule.rtol).any():
            return
        for i in range(n):
            a = b = nothing(u)
            for term in range(signal.shape[2]):
                a = a + signal[step, 0, term] * get(loads, term * n + i)
                b = b + signal[step, 1, term] * get(loads, term * n + i)
            product = _row_times(stage.matrix, i, u)
            put(f1, i, a)
            put(f2, i, b)
            put(image, i, product)
            put(rhs, i, a - product)
        _solve(first, inertia, rhs, stage, every, worst, solves)
        for i in range(n):
            put(rhs, i, get(f2, i) - get(image, i) + (1 / rule.gamma - 1) * get(inertia, i))
        _solve(change, image, rhs, stage, every, worst, solves)
        for i in range(n):
            put(new, i, get(u, i) + get(change, i))
        if limits.applies.any():
            ends = _reals(u), _reals(new), _reals(f1), _reals(f2)
            limiter.find_breaks(breaks, bounds, *ends, limits, length, rule)
            if breaks.any():
                for i in range(n):
                    put(rhs, i, get(inertia, i) + get(f2, i) - get(f1, i))
                # Backward Euler, from the first stage.
                for share in (1.0, 1.0, 1 / rule.gamma - 3):
                    _solve(change, inertia, rhs, stage, breaks, worst, solves)
                    for i in range(n):
                        put(first, i, get(first, i) + share * get(change, i))
                        put(rhs, i, get(inertia, i))
                _set_sum(_reals(new), _reals(u), _reals(first), breaks)
            limiter.clamp(_reals(new), bounds, limits)
        for i in range(n):
            put(u, i, get(new, i))
        if kept[step]:
            _observe(frames, frame, samples, view, u, rhs)
            frame += 1


@kernel
def _reals(rows: np.ndarray) -> np.ndarray:
    """View the rows as (n, samples). One complex sample has its two parts as two columns."""
    return rows.reshape(-1).view(np.float64).reshape(len(rows), -1)


@kernel
def _set_sum(out: np.ndarray, a: np.ndarray, b: np.ndarray, marked: np.ndarray) -> None:
    for k in np.flatnonzero(marked):
        for i in range(len(out)):
            out[i, k] = a[i, k] + b[i, k]


@kernel
def _row_times(matrix: _Rows, i: int, x: np.ndarray) -> Any:
    total = nothing(x)
    for at in range(matrix.starts[i], matrix.starts[i + 1]):
        total = total + get(matrix.values, at) * get(x, matrix.columns[at])
    return total


@kernel
def _solve(
    x: np.ndarray,
    inertia: np.ndarray,
    f: np.ndarray,
    stage: _Stage,
    counted: np.ndarray,
    worst: np.ndarray,
    solves: np.ndarray,
) -> None:
    """Solve a stage for `x`, and set `inertia = rate M x`. Record the `counted` samples."""
    matrix, mass, rate, own, scales = stage
    for i in range(len(x)):
        put(x, i, get(f, i))
    supernodal.substitute(x, own)
    plain = scaled = whole = whole_scaled = nothing(scales)
    for i in range(len(x)):
        moved, load = rate * _row_times(mass, i, x), get(f, i)
        put(inertia, i, moved)
        left = load - moved - _row_times(matrix, i, x)
        plain, scaled = plus_square(plain, left), plus_square(scaled, get(scales, i) * left)
        whole = plus_square(whole, load)
        whole_scaled = plus_square(whole_scaled, get(scales, i) * load)
    squares = np.empty((4, *scales.shape[1:]))
    for row, total in enumerate((plain, whole, scaled, whole_scaled)):
        put(squares, row, total)
    sizes = squares.reshape(4, -1)
    for k in np.flatnonzero(counted):
        solves[k] += 1
        for row in (0, 2):
            relative = 0.0 if sizes[row, k] == 0 else np.sqrt(sizes[row, k] / sizes[row + 1, k])
            is_sound = np.isfinite(relative) and np.isfinite(sizes[row + 1, k])
            worst[k] = max(worst[k], relative if is_sound else np.inf)


@kernel
def _observe(
    frames: np.ndarray,
    frame: int,
    samples: np.ndarray,
    view: _Rows,
    u: np.ndarray,
    room: np.ndarray,
) -> None:
    """Set `frames[samples, frame] = view @ u`."""
    values = room.reshape(-1)
    for row in range(frames.shape[2]):
        total = nothing(u)
        for at in range(view.starts[row], view.starts[row + 1]):
            total = total + view.values[at] * get(u, view.columns[at])
        put(room, 0, total)
        for lane, sample in enumerate(samples):
            frames[sample, frame, row] = values[lane]

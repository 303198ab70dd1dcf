"""Sparse LU of many matrices of one pattern, which share one symbolic analysis."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.backends import FusedSolve, Goal, Host, Iterates
from distmono.core import memory
from distmono.core.arrays import as_numpy
from distmono.linalg import Affine, Matrix, Rows, Sparse
from distmono.linalg.matrix import Compressed
from distmono.solvers.correctors.fill import kept_analysis
from distmono.solvers.correctors.on_host import once_each
from distmono.solvers.state import Correct, by_parts, check_needs
from distmono.solvers.system import System

LANES = 8
"""How many matrices are factorised together, one in each SIMD lane, in the time of two."""

_PADDING = 1.25  # the panels of the supernodes over the entries of a factor


class SharedFactors:
    """Sparse LU without pivoting. A sample whose factors are unstable is left to another method.

    The object keeps the analysis of the last pattern that it met.
    """

    needs, together = ("shares_pattern",), LANES

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: Any = None
        self._threads = torch.get_num_threads()

    def prepare(self, system: System) -> Correct:
        matrix, invert = system.matrix, self._inverses(system.matrix)

        def correct(residual: Tensor, rows: Rows) -> Tensor:
            samples = np.arange(matrix.samples if matrix.samples > 1 else len(residual))
            if matrix.samples > 1:
                samples = samples[as_numpy(rows) if isinstance(rows, Tensor) else rows]
            return invert(residual, dict(enumerate(samples.tolist())))

        return correct if matrix.dtype.is_complex else by_parts(correct)

    def at_once(self, system: System) -> FusedSolve | None:
        """Return a direct solve with the factors, which skips the bookkeeping of an iteration.

        The caller checks the residual, and calls it again to refine the solution.
        """
        invert = self._inverses(system.matrix)

        def solve(_: Matrix, f: Tensor, goal: Goal) -> Iterates:
            goals = zip(goal.sizes.tolist(), goal.max_steps.tolist(), strict=True)
            wanted = [sizes[0] < math.inf and limit > 0 for sizes, limit in goals]
            u = invert(f, {row: row for row, is_wanted in enumerate(wanted) if is_wanted})
            steps, given_up = np.array(wanted, np.int64), np.zeros(len(wanted), bool)
            return Iterates(u, _beside(f, steps), _beside(f, given_up))

        return solve

    def _inverses(self, matrix: Matrix) -> Callable[[Tensor, dict[int, int]], Tensor]:
        """Return `invert(f, samples)`, which solves for the rows of `f` that `samples` maps to one.

        The other rows' solutions are zero. Matrices are factorised when they are first needed.
        """
        check_needs(self, matrix)
        is_shared = matrix.samples == 1
        factors = once_each(partial(self._factorise, matrix), math.ceil(matrix.samples / LANES))

        def invert(f: Tensor, samples: dict[int, int]) -> Tensor:
            loads = as_numpy(f).reshape(f.shape[0], -1)
            count, lanes = len(loads), 1 if is_shared and len(samples) == 1 else LANES
            # The last row takes the results of the lanes that are not wanted.
            blank = np.empty if len(samples) == count else np.zeros
            out, groups = blank((count + 1, matrix.size), loads.dtype), dict[int, list[int]]()
            for row, sample in samples.items():
                groups.setdefault(sample // lanes, [count] * lanes)[sample % lanes] = row
            loads = np.ascontiguousarray(loads if loads.strides[0] else loads[:1])
            for number, rows in groups.items():
                factors(0 if is_shared else number)(out, loads, tuple(rows))
            return _beside(f, out[:-1].reshape(f.shape))

        return invert

    def _factorise(self, matrix: Matrix, group: int) -> Callable[..., None]:
        if matrix.samples > LANES:
            matrix = matrix.select(slice(LANES * group, LANES * (group + 1)))
        entries = _pinned(matrix)
        analysis, triangles = self._analysis(matrix, entries), 1 if matrix.symmetric else 2
        # Every thread may be about to factorise eight matrices of its own.
        copies = 1 if matrix.samples == 1 else LANES * self._threads
        size = _PADDING * triangles * analysis.entries * matrix.dtype.itemsize
        memory.require(copies * size, "the factors")
        return analysis.factorise(entries.values.cpu().contiguous(), matrix.symmetric)

    def _analysis(self, matrix: Matrix, entries: Compressed) -> Any:
        with self._lock:
            if self._last is None or not self._last.is_of(entries.starts, entries.columns):
                if isinstance(matrix, Affine | Sparse):
                    self._last = kept_analysis(matrix)
                else:
                    self._last = Host.analyse(entries.starts, entries.columns)
            return self._last


def _beside(like: Tensor, values: np.ndarray) -> Tensor:
    return torch.from_numpy(values) if like.is_cpu else torch.from_numpy(values).to(like.device)


def _pinned(matrix: Matrix) -> Compressed:
    """Return the CSR entries, with the diagonal raised at the null space's `pins`."""
    entries = matrix.compressed()
    if matrix.nullspace is None:
        return entries
    diagonal, raised = np.flatnonzero(entries.rows == entries.columns), entries.values.clone()
    for sample, values in enumerate(raised):
        pins = diagonal[np.isin(entries.columns[diagonal], matrix.nullspace.pins(sample))]
        values[pins] = torch.where(values[pins] == 0, 1, 2 * values[pins])
    return entries._replace(values=raised)

"""Sparse LU of many matrices of one pattern, which share one symbolic analysis."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.backends import FusedSolve, Goal, Host, Iterates
from distmono.core import memory
from distmono.linalg import Affine, Matrix, Rows
from distmono.linalg.matrix import ALL, Compressed
from distmono.solvers.correctors.fill import analysis_of
from distmono.solvers.state import Correct, by_parts, check_needs
from distmono.solvers.system import System

LANES = 8
"""How many matrices are factorised together, one in each SIMD lane, in the time of one."""


class SharedFactors:
    """Sparse LU without pivoting. A sample whose factors are unstable is left to another method.

    The object keeps the analysis of the last pattern that it met.
    """

    needs, together = ("shares_pattern",), LANES

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: tuple[np.ndarray, np.ndarray, Any] | None = None
        self._threads = torch.get_num_threads()

    def prepare(self, system: System) -> Correct:
        matrix = system.matrix
        check_needs(self, matrix)
        every = torch.arange(matrix.samples)

        @cache
        def group(number: int) -> Callable[..., None]:
            some = matrix
            if matrix.samples > LANES:
                some = matrix.select(slice(LANES * number, LANES * (number + 1)))
            entries = _pinned(some)
            analysis = (
                analysis_of(some.terms) if isinstance(some, Affine) else self._analysis(entries)
            )
            triangles = 1 if some.symmetric else 2
            size = triangles * analysis.entries * LANES * matrix.dtype.itemsize
            # Every thread may be about to do the same.
            memory.require(1.1 * size * self._threads, "the factors of eight matrices")
            return analysis.factorise(entries.values.cpu().contiguous(), some.symmetric)

        def correct(residual: Tensor, rows: Rows) -> Tensor:
            f = residual.flatten(1).cpu().contiguous()
            # The last row takes the results of the lanes that are not wanted.
            f, out = torch.cat([f, f[:1]]), f.new_empty(len(f) + 1, f.shape[1])
            samples = (
                np.arange(len(residual))
                if matrix.samples == 1
                else every[rows.cpu() if isinstance(rows, Tensor) else rows].numpy()
            )
            for number in np.unique(samples // LANES).tolist():
                own = np.flatnonzero(samples // LANES == number)
                places = np.full(LANES, len(residual))
                places[samples[own] % LANES] = own
                group(number if matrix.samples > 1 else 0)(out, f, tuple(places.tolist()))
            return out[:-1].view(residual.shape).to(residual.device)

        return correct if matrix.dtype.is_complex else by_parts(correct)

    def at_once(self, system: System) -> FusedSolve | None:
        """Return a direct solve with the factors, which skips the bookkeeping of an iteration.

        The caller checks the residual, and calls it again to refine the solution.
        """
        correct = self.prepare(system)

        def solve(_: Matrix, f: Tensor, goal: Goal) -> Iterates:
            wanted = goal.sizes[:, 0].isfinite() & (goal.max_steps > 0)
            if wanted.all():
                u = correct(f, ALL)
            else:
                rows = wanted.nonzero()[:, 0]
                u = torch.zeros_like(f).index_copy_(0, rows, correct(f[rows], rows))
            return Iterates(u, wanted.long(), torch.zeros_like(wanted))

        return solve

    def _analysis(self, entries: Compressed) -> Any:
        with self._lock:
            if self._last is not None:
                starts, columns, analysis = self._last
                if _same(starts, entries.starts) and _same(columns, entries.columns):
                    return analysis
            analysis = Host.analyse(entries.starts, entries.columns)
            self._last = entries.starts, entries.columns, analysis
            return analysis


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a is b or np.array_equal(a, b)


def _pinned(matrix: Matrix) -> Compressed:
    """Return the CSR entries, with the diagonal raised at the null space's `pins`."""
    entries = matrix.compressed()
    if matrix.nullspace is not None:
        diagonal = np.flatnonzero(entries.rows == entries.columns)
        for sample, values in enumerate(entries.values):
            pins = diagonal[np.isin(entries.columns[diagonal], matrix.nullspace.pins(sample))]
            values[pins] = torch.where(values[pins] == 0, 1, 2 * values[pins])
    return entries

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
from distmono.solvers.correctors.direct import analysis_of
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
        self._lock, self._last = threading.Lock(), list[Any]()
        self._threads = torch.get_num_threads()

    def prepare(self, system: System) -> Correct:
        matrix = system.matrix
        check_needs(self, matrix)

        @cache
        def group(number: int) -> Callable[..., None]:
            some = (
                matrix.select(slice(LANES * number, LANES * (number + 1)))
                if len(every) > LANES
                else matrix
            )
            entries = _pinned(some)
            analysis = (
                analysis_of(some.terms) if isinstance(some, Affine) else self._analysis(entries)
            )
            size = analysis.entries * (2 - some.symmetric) * LANES * matrix.dtype.itemsize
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
                places, own = (
                    np.full(LANES, len(residual)),
                    np.flatnonzero(samples // LANES == number),
                )
                places[samples[own] % LANES] = own
                group(number if matrix.samples > 1 else 0)(out, f, tuple(places.tolist()))
            return out[:-1].view(residual.shape).to(residual.device)

        every = torch.arange(matrix.samples)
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
            known = zip(self._last[:2], entries[:2], strict=False)
            if not self._last or not all(a is b or np.array_equal(a, b) for a, b in known):
                self._last = [*entries[:2], Host.analyse(*entries[:2])]
            return self._last[2]


def _pinned(matrix: Matrix) -> Compressed:
    """Return the CSR entries, with the diagonal raised at the null space's `pins`."""
    entries = matrix.compressed()
    if matrix.nullspace is not None:
        diagonal = np.flatnonzero(entries.rows == entries.columns)
        for sample, values in enumerate(entries.values):
            pins = diagonal[np.isin(entries.columns[diagonal], matrix.nullspace.pins(sample))]
            values[pins] = torch.where(values[pins] == 0, 1, 2 * values[pins])
    return entries

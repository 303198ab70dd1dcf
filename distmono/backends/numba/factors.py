"""Supernodal factors of matrices that share a pattern: eight at a time, in lanes, or one alone."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from torch import Tensor

from distmono.backends.numba import supernodal
from distmono.backends.numba.analysis import Elimination, Supernodes
from distmono.backends.numba.compiler import unsigned
from distmono.backends.numba.lanes import LANES
from distmono.backends.numba.supernodal import GroupedEntries, LaneFactors, LaneSamples
from distmono.core.memory import empty_array

LaneSolve = Callable[[np.ndarray, np.ndarray, LaneSamples], None]


class Analysis(Elimination):
    """The symbolic factorisation of a CSR pattern, shared by all the matrices that have it."""

    def __init__(self, starts: np.ndarray, columns: np.ndarray) -> None:
        super().__init__(starts, columns)
        self._pattern = starts, columns

    def is_of(self, starts: np.ndarray, columns: np.ndarray) -> bool:
        pairs = zip(self._pattern, (starts, columns), strict=True)
        return all(own is given or np.array_equal(own, given) for own, given in pairs)

    @cached_property
    def _plan(self) -> tuple[Supernodes, GroupedEntries]:
        entries = supernodal.group_entries(*unsigned(*self._pattern), self.place)
        return self.supernodes(), GroupedEntries(*entries)

    def factorise(self, values: Tensor, symmetric: bool) -> LaneSolve:
        """Factorise up to eight matrices, given their CSR `values`, (samples, entries).

        Returns `solve(out, f, rows)`, in which lane k solves for `f[rows[k]]`, or for the last row
        of `f` if it has fewer, and writes `out[rows[k]]`. It uses matrix k, or the last matrix if
        there are fewer. There are eight `rows`, or for one matrix perhaps only one.
        """
        factors = self.factors(values, symmetric, 1 if len(values) == 1 else LANES)

        def solve(out: np.ndarray, f: np.ndarray, rows: LaneSamples) -> None:
            x = _in_lanes(len(self.order), len(rows), f.dtype)
            loads = tuple(min(row, len(f) - 1) for row in rows)
            supernodal.solve(out, rows, f, loads, x, self.place, factors)

        return solve

    def factors(self, values: Tensor, symmetric: bool, lanes: int = LANES) -> LaneFactors:
        """Return the factors themselves, for a kernel that calls `supernodal.substitute`."""
        nodes, entries = self._plan
        size, numbers = int(nodes.panels[-1]), values.numpy()
        lower, pivots = (_in_lanes(rows, lanes, numbers.dtype) for rows in (size, len(self.order)))
        upper = lower if symmetric else _in_lanes(size, lanes, numbers.dtype)
        factors = LaneFactors(lower, upper, pivots, nodes)
        samples = tuple(min(lane, len(values) - 1) for lane in range(lanes))
        supernodal.factorise(factors, 1 if symmetric else 2, numbers, samples, entries)
        return factors


def of_lane(factors: LaneFactors, lane: int) -> LaneFactors:
    """Return a copy of one matrix's factors, in a single lane.

    Factors in eight lanes that outgrow the cache are read from memory at every solve. One matrix's
    stay in it, so many solves with large factors are faster a sample at a time.
    """

    def numbers(rows: np.ndarray) -> np.ndarray:
        return rows.view(np.float64)[:, lane::LANES].flatten().view(rows.dtype)

    lower = numbers(factors.lower)
    upper = lower if factors.upper is factors.lower else numbers(factors.upper)
    return LaneFactors(lower, upper, numbers(factors.pivots), factors.nodes)


def _in_lanes(rows: int, lanes: int, dtype: np.dtype) -> np.ndarray:
    return empty_array((rows,) if lanes == 1 else (rows, lanes), dtype)

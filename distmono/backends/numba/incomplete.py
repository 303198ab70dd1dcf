"""The incomplete factorisation ILU(0), and van der Vorst's BiCGSTAB preconditioned by it."""

import numpy as np
import torch
from torch import Tensor

from distmono.backends.numba.compiler import gives_up, index, kernel
from distmono.backends.outcome import Goal, Iterates
from distmono.core.arrays import as_numpy
from distmono.linalg import Matrix

IncompleteFactors = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""ILU(0) factors in CSR form, as five arrays.

They are the row starts; the columns; the index of each row's first entry on or after the diagonal;
the entries of L, and of U with its rows divided by their pivots; and the inverse pivots.
"""


def incomplete_factors(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray
) -> IncompleteFactors:
    diagonals, entries, pivots = _factorise(starts, columns, values)
    return starts, columns, diagonals, entries, pivots


def incomplete_solve(factors: IncompleteFactors, f: np.ndarray) -> np.ndarray:
    out = np.empty_like(f)
    _substitute(out, np.ascontiguousarray(f), factors)
    return out


def bicgstab(matrix: Matrix, f: Tensor, goal: Goal) -> Iterates:
    """Solve for `f`, (samples, *matrix.shape), by ILU(0)-preconditioned BiCGSTAB from zero.

    A step is one application of the preconditioner, which is half a BiCGSTAB iteration.
    """
    starts, columns, values = matrix.compressed()
    scales, loads = as_numpy(matrix.row_scales.flatten(1)), as_numpy(f.flatten(1).contiguous())
    u, steps, factors = np.zeros_like(loads), np.zeros(len(f), np.int64), None
    limits = as_numpy(goal.sizes.contiguous())
    quit_ = np.zeros(len(f), bool)
    for sample in np.flatnonzero(np.isfinite(limits[:, 0])):
        own = sample % matrix.samples
        entries = as_numpy(values[own]).astype(loads.dtype, copy=False)
        if factors is None or matrix.samples > 1:
            factors = incomplete_factors(starts, columns, entries)
        most = limits[sample], int(goal.max_steps[sample]), goal.patience
        steps[sample], quit_[sample] = _bicgstab(
            u[sample], loads[sample].copy(), entries, factors, scales[own], *most
        )
    return Iterates(
        torch.from_numpy(u).view(f.shape), torch.from_numpy(steps), torch.from_numpy(quit_)
    )


@kernel
def _factorise(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, ...]:
    n, entries = len(starts) - 1, values.copy()
    middles, inverse, where = np.empty(n, starts.dtype), np.empty(n, values.dtype), np.full(n, -1)
    for i in range(n):
        start, stop, size = starts[i], starts[i + 1], 0.0
        for at in range(start, stop):
            where[columns[at]], size = at, size + abs(values[at])
        at = start
        while at < stop and columns[at] < i:
            k = columns[at]
            for other in range(middles[k], starts[k + 1]):
                if columns[other] > k and where[columns[other]] >= start:
                    entries[where[columns[other]]] -= entries[at] * entries[other]
            at += 1
        middles[i], pivot = at, entries[at] if at < stop and columns[at] == i else 0
        # A pivot that vanishes is replaced, since the factors need only be a preconditioner.
        inverse[i] = 1 / pivot if abs(pivot) > 1e-10 * size else 1 / size if size else 0
        for other in range(at, stop):
            entries[other] *= inverse[i] * (columns[other] > i)
    return middles, entries, inverse


@kernel
def _substitute(out: np.ndarray, f: np.ndarray, factors: IncompleteFactors) -> None:
    starts, columns, middles, entries, inverse = factors
    for i in range(len(f)):
        total = f[i]
        for at in range(index(starts[i]), index(middles[i])):
            total -= entries[at] * out[index(columns[at])]
        out[i] = total * inverse[i]
    for i in range(len(f) - 1, -1, -1):
        total = out[i]
        for at in range(index(middles[i]), index(starts[i + 1])):
            total -= entries[at] * out[index(columns[at])]
        out[i] = total


@kernel
def _bicgstab(
    u: np.ndarray,
    r: np.ndarray,
    values: np.ndarray,
    factors: IncompleteFactors,
    scales: np.ndarray,
    goal: np.ndarray,
    max_steps: int,
    patience: float,
) -> tuple[int, bool]:
    """Run BiCGSTAB on one system, updating `u` and `r`. Return its steps and whether it gave up.

    Inner products are weighted by the row `scales`, so that no row's scale matters.
    """
    starts, columns, n = factors[0], factors[1], len(u)
    shadow, p, z, v, t = np.empty((5, n), u.dtype)
    for i in range(n):
        shadow[i], p[i] = np.conj(r[i]) * scales[i] * scales[i], r[i]
    rho = alpha = _product(shadow, r)
    earlier = np.inf
    for step in range(1, max_steps + 1):
        source, image = (p, v) if step % 2 else (r, t)
        _substitute(z, source, factors)
        along, square = u.dtype.type(0), 0.0
        for i in range(n):
            total = u.dtype.type(0)
            for at in range(index(starts[i]), index(starts[i + 1])):
                total += values[at] * z[index(columns[at])]
            image[i], scaled = total, total * scales[i]
            along += np.conj(scaled) * r[i] * scales[i]
            square += (scaled * np.conj(scaled)).real
        divisor = _product(shadow, v) if step % 2 else square
        length = (rho if step % 2 else along) / divisor if divisor != 0 else 0
        if length == 0 or not np.isfinite(length):
            return step - 1, False
        plain = square = 0.0
        for i in range(n):
            u[i] += length * z[i]
            r[i] -= length * image[i]
            size = (r[i] * np.conj(r[i])).real
            plain, square = plain + size, square + size * scales[i] * scales[i]
        excess = max(np.sqrt(plain) / goal[0], np.sqrt(square) / goal[1])
        if not excess > 1:
            return step, False
        if step & (step - 1) == 0:
            if gives_up(step, excess, earlier, patience):
                return step, True
            earlier = excess
        if step % 2:
            alpha = length
        else:
            last, rho = rho, _product(shadow, r)
            beta = rho / last * alpha / length
            for i in range(n):
                p[i] = r[i] + beta * (p[i] - length * v[i])
    return max_steps, False


@kernel
def _product(x: np.ndarray, y: np.ndarray) -> complex:
    total = x.dtype.type(0)
    for i in range(index(len(x))):
        total += x[i] * y[i]
    return total

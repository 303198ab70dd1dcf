"""Weighted sums of small dense matrices, factorised eight at a time, one in each vector lane.

There is no pivoting. A leading block of a Galerkin matrix is the Galerkin matrix of the basis's
first vectors, and so is as regular as the whole; and every answer's residual is measured.
"""

import numpy as np
from torch import Tensor

from distmono.backends.numba.affine import blank, give_group, rows_of, take_group
from distmono.backends.numba.compiler import kernel
from distmono.backends.numba.lanes import (
    LANES,
    less_product,
    load,
    negative,
    reciprocal,
    spread,
    store,
    times,
    zero,
)


def dense_solve(terms: Tensor, weights: Tensor, vectors: Tensor, symmetric: bool) -> Tensor:
    out = vectors.new_empty(max(len(weights), len(vectors)), vectors.shape[1])
    _solve(out.numpy(), rows_of(terms), rows_of(weights), rows_of(vectors), symmetric)
    return out


@kernel
def _solve(
    out: np.ndarray, terms: np.ndarray, weights: np.ndarray, vectors: np.ndarray, symmetric: bool
) -> None:
    n = out.shape[1]
    w, x, room = blank(len(terms), out), blank(n, out), room_for(n, out)
    for first in range(0, len(out), LANES):
        take_group(w, weights, first)
        take_group(x, vectors, first)
        solve_in_lanes(x, terms, w, symmetric, room)
        give_group(out, first, x)


@kernel
def room_for(n: int, like: np.ndarray) -> np.ndarray:
    """Allocate the lanes in which `solve_in_lanes` works on matrices of size `n`."""
    return blank(n * (n + 10), like)


@kernel
def solve_in_lanes(
    x: np.ndarray, terms: np.ndarray, w: np.ndarray, symmetric: bool, room: np.ndarray
) -> None:
    """Replace the lanes `x`, (n, 8), by the solutions with the `terms` weighted by the lanes `w`.

    Each matrix is factorised as A = L D U, with unit triangles. L and the transpose of U are packed
    row by row. Four rows of each are found at a time, so that they stay in the cache while the
    finished rows pass by once. Until then they are also kept as L D and D U, in `working`.
    """
    n = len(x)
    entries = n * (n + 1) // 2
    inverses, working, lower = room[:n], room[n : 9 * n], room[9 * n : 9 * n + entries]
    upper = lower if symmetric else room[9 * n + entries :]
    for first in range(0, n, 4):
        # A short block repeats its last row.
        i1, i2, i3 = min(first + 1, n - 1), min(first + 2, n - 1), min(first + 3, n - 1)
        for j in range(i3 + 1):
            row = j * (j + 1) // 2
            for side in range(2 - symmetric):
                own, other = (upper, lower) if side else (lower, upper)
                start = 4 * n * side
                t0 = t1 = t2 = t3 = zero(x)
                for t in range(len(terms)):
                    b = negative(load(w, t))
                    line = terms[t, j] if side or symmetric else terms[t, :, j]
                    t0 = less_product(t0, spread(line[first]), b)
                    t1 = less_product(t1, spread(line[i1]), b)
                    t2 = less_product(t2, spread(line[i2]), b)
                    t3 = less_product(t3, spread(line[i3]), b)
                for k in range(j):
                    b, at = load(other, row + k), start + 4 * k
                    t0 = less_product(t0, load(working, at), b)
                    t1 = less_product(t1, load(working, at + 1), b)
                    t2 = less_product(t2, load(working, at + 2), b)
                    t3 = less_product(t3, load(working, at + 3), b)
                at = start + 4 * j
                store(working, at, t0)
                store(working, at + 1, t1)
                store(working, at + 2, t2)
                store(working, at + 3, t3)
                if j >= first and not side:
                    store(inverses, j, reciprocal(load(working, at + j - first)))
                for i in range(max(first, j + 1), i3 + 1):
                    entry = times(load(working, at + i - first), load(inverses, j))
                    store(own, i * (i + 1) // 2 + j, entry)
    for j in range(n):
        row, total = j * (j + 1) // 2, load(x, j)
        for k in range(j):
            total = less_product(total, load(lower, row + k), load(x, k))
        store(x, j, total)
    for j in range(n):
        store(x, j, times(load(x, j), load(inverses, j)))
    for j in range(n - 1, 0, -1):
        row, known = j * (j + 1) // 2, load(x, j)
        for k in range(j):
            store(x, k, less_product(load(x, k), load(upper, row + k), known))

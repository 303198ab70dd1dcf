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
    w, x, room = blank(len(terms), out), blank(n, out), blank(n * (n + 3), out)
    for first in range(0, len(out), LANES):
        take_group(w, weights, first)
        take_group(x, vectors, first)
        solve_in_lanes(x, terms, w, symmetric, room)
        give_group(out, first, x)


@kernel
def solve_in_lanes(
    x: np.ndarray, terms: np.ndarray, w: np.ndarray, symmetric: bool, room: np.ndarray
) -> None:
    """Replace the lanes `x`, (n, 8), by the solutions with the `terms` weighted by the lanes `w`.

    Crout's method factorises each matrix as A = L D^-1 U. L and the transpose of U are packed
    triangles, stored row by row in `room`, which has n (n + 3) rows of lanes.
    """
    n = len(x)
    entries = n * (n + 1) // 2
    scaled, pivots, lower = room[:n], room[n : 2 * n], room[2 * n : 2 * n + entries]
    upper = lower if symmetric else room[2 * n + entries :]
    for j in range(n):
        for side in range(2 - symmetric):
            own, other = (upper, lower) if side else (lower, upper)
            for k in range(j):
                store(scaled, k, times(load(other, j * (j + 1) // 2 + k), load(pivots, k)))
            # Four rows at a time, for independent sums. A short block repeats its last row.
            for i in range(j, n, 4):
                i1, i2, i3 = min(i + 1, n - 1), min(i + 2, n - 1), min(i + 3, n - 1)
                a0, a1 = i * (i + 1) // 2, i1 * (i1 + 1) // 2
                a2, a3 = i2 * (i2 + 1) // 2, i3 * (i3 + 1) // 2
                t0 = t1 = t2 = t3 = zero(x)
                for t in range(len(terms)):
                    b = negative(load(w, t))
                    line = terms[t, j] if side or symmetric else terms[t, :, j]
                    t0 = less_product(t0, spread(line[i]), b)
                    t1 = less_product(t1, spread(line[i1]), b)
                    t2 = less_product(t2, spread(line[i2]), b)
                    t3 = less_product(t3, spread(line[i3]), b)
                for k in range(j):
                    b = load(scaled, k)
                    t0 = less_product(t0, load(own, a0 + k), b)
                    t1 = less_product(t1, load(own, a1 + k), b)
                    t2 = less_product(t2, load(own, a2 + k), b)
                    t3 = less_product(t3, load(own, a3 + k), b)
                store(own, a0 + j, t0)
                store(own, a1 + j, t1)
                store(own, a2 + j, t2)
                store(own, a3 + j, t3)
        row, total = j * (j + 1) // 2, load(x, j)
        store(pivots, j, reciprocal(load(lower, row + j)))
        for k in range(j):
            total = less_product(total, load(lower, row + k), load(x, k))
        store(x, j, times(total, load(pivots, j)))
    for j in range(n - 1, 0, -1):
        for k in range(j):
            share = times(load(upper, j * (j + 1) // 2 + k), load(pivots, k))
            store(x, k, less_product(load(x, k), share, load(x, j)))

"""Products with weighted sums of terms, for eight samples at a time, one in each vector lane.

The terms' entries are read once for all eight. A last group that is short repeats its last sample.
"""

import numpy as np
from torch import Tensor

from distmono.backends.numba.compiler import kernel
from distmono.backends.numba.lanes import (
    LANES,
    conjugate,
    gather,
    inverse_or_zero,
    less_product,
    load,
    negative,
    plus,
    plus_square,
    scatter,
    spread,
    store,
    times,
    zero,
)
from distmono.backends.torch import affine as reference
from distmono.core.arrays import as_numpy, needs_gradient
from distmono.linalg.affine import Segments, Terms

EACH = tuple(range(LANES))


def affine_product(terms: Terms, weights: Tensor, u: Tensor) -> Tensor:
    if needs_gradient(weights, u):
        return reference.affine_product(terms, weights, u)
    out = u.new_empty(u.shape)
    _product(out.numpy(), rows_of(u), rows_of(terms.of_parts(weights).to(u.dtype)), terms.segments)
    return out


def affine_measure(terms: Terms, weights: Tensor, f: Tensor, u: Tensor | None) -> Tensor:
    sums, given = f.new_empty(len(f), 4), rows_of(f[:0] if u is None else u.to(f.dtype))
    weights = terms.of_parts(weights).to(f.dtype)
    _measure(sums.numpy(), rows_of(f), given, rows_of(weights), terms.segments)
    return sums


def rows_of(batch: Tensor) -> np.ndarray:
    """Convert a batch to a contiguous NumPy array, with one row if all the samples share it."""
    return as_numpy((batch if batch.stride(0) else batch[:1]).resolve_conj().contiguous())


@kernel
def group(first: int, batch: np.ndarray) -> tuple[int, ...]:
    """Return the indices of the eight rows from `first` on, clamped to the batch's last row."""
    last = len(batch) - 1
    a, b, c, d = min(first, last), min(first + 1, last), min(first + 2, last), min(first + 3, last)
    e, f, g = min(first + 4, last), min(first + 5, last), min(first + 6, last)
    return a, b, c, d, e, f, g, min(first + 7, last)


@kernel
def blank(rows: int, like: np.ndarray) -> np.ndarray:
    """Allocate an uninitialised array of lanes, (rows, 8), with the dtype of `like`.

    It is aligned to a cache line, since a load across two takes twice as long.
    """
    room = np.empty((rows + 1) * LANES * like.itemsize, np.uint8)
    start = np.int64(64 - room.ctypes.data % 64)
    return room[start : start + rows * LANES * like.itemsize].view(like.dtype).reshape(rows, LANES)


@kernel
def take_group(x: np.ndarray, batch: np.ndarray, first: int) -> None:
    """Copy eight rows of `batch`, (samples, n), from `first` on, into the lanes `x`, (n, 8)."""
    samples = group(first, batch)
    for i in range(batch.shape[1]):
        store(x, i, gather(batch, samples, i))


@kernel
def give_group(batch: np.ndarray, first: int, x: np.ndarray) -> None:
    """Copy the lanes `x`, (n, 8), into the rows of `batch`, (samples, n), from `first` on."""
    samples = group(first, batch)
    for i in range(batch.shape[1]):
        scatter(batch, samples, i, load(x, i))


@kernel
def multiply(y: np.ndarray, x: np.ndarray, weights: np.ndarray, terms: Segments) -> None:
    """Set `y = A x` in each lane. `x` and `y` are (unknowns, 8), and `weights` is (parts, 8)."""
    firsts, parts, starts, columns, values, _, _ = terms
    for i in range(len(x)):
        total = zero(x)
        for s in range(firsts[i], firsts[i + 1]):
            part = zero(x)
            for at in range(starts[s], starts[s + 1]):
                part = less_product(part, spread(values[at]), load(x, columns[at]))
            total = less_product(total, load(weights, parts[s]), part)
        store(y, i, total)


@kernel
def find_scales(scales: np.ndarray, weights: np.ndarray, first: int, terms: Segments) -> None:
    """Fill `scales`, (unknowns, 8), with the `row_scales` of the eight matrices from `first` on."""
    samples, sizes = group(first, weights), np.empty((weights.shape[1], LANES))
    for lane in range(LANES):
        for part in range(len(sizes)):
            sizes[part, lane] = -abs(weights[samples[lane], part])
    for i in range(len(scales)):
        total = zero(scales)
        for s in range(terms.firsts[i], terms.firsts[i + 1]):
            total = less_product(total, spread(terms.magnitudes[s]), load(sizes, terms.parts[s]))
        store(scales, i, inverse_or_zero(total))


@kernel
def _product(out: np.ndarray, u: np.ndarray, weights: np.ndarray, terms: Segments) -> None:
    x, y, w = blank(u.shape[1], u), blank(u.shape[1], u), blank(weights.shape[1], u)
    for first in range(0, len(out), LANES):
        take_group(w, weights, first)
        take_group(x, u, first)
        multiply(y, x, w, terms)
        give_group(out, first, y)


@kernel
def _measure(
    sums: np.ndarray, f: np.ndarray, u: np.ndarray, weights: np.ndarray, terms: Segments
) -> None:
    """Fill `sums`, (samples, 4), with the inner products r.r, Wr.Wr, Ws.Wr and Ws.Ws.

    Here r = f - A u, W holds the row scales and s the row sums. An empty `u` stands for zero, and
    only then are the last two computed.
    """
    n = f.shape[1]
    x, y, w = blank(n, f), blank(n, f), blank(weights.shape[1], f)
    scales, squares = blank(n, terms.values), np.empty((LANES, 4))
    for first in range(0, len(sums), LANES):
        take_group(w, weights, first)
        find_scales(scales, weights, first, terms)
        if len(u):
            take_group(x, u, first)
            multiply(y, x, w, terms)
        plain = scaled = length = zero(scales)
        overlap, samples = zero(x), group(first, f)
        for i in range(n):
            r, scale = gather(f, samples, i), load(scales, i)
            if len(u):
                r = plus(r, negative(load(y, i)))
            else:
                row = zero(x)  # minus its sum
                for s in range(terms.firsts[i], terms.firsts[i + 1]):
                    row = less_product(row, spread(terms.sums[s]), load(w, terms.parts[s]))
                row = times(scale, row)
                overlap = less_product(overlap, conjugate(row), times(scale, r))
                length = plus_square(length, row)
            plain, scaled = plus_square(plain, r), plus_square(scaled, times(scale, r))
        scatter(squares, EACH, 0, plain)
        scatter(squares, EACH, 1, scaled)
        scatter(squares, EACH, 3, length)
        for lane in range(min(LANES, len(sums) - first)):
            for column in range(4):
                sums[first + lane, column] = squares[lane, column]
        scatter(sums, group(first, sums), 2, overlap)

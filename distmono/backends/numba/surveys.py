"""Single passes over stencils: the norms of residuals, and connected pieces."""

from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from distmono.backends.numba.compiler import as_boxes, index, inlined, kernel, small, square
from distmono.backends.numba.gangs import Gang, in_a_gang, portion
from distmono.linalg import Stencil
from distmono.linalg.nullspace import ANCHORED, EMPTY


def stencil_measure(stencil: Stencil, f: Tensor, u: Tensor | None) -> Tensor | None:
    if stencil.drift:
        return None
    if stencil.dtype.is_complex or f.is_complex():
        f, u = f.to(torch.complex128), None if u is None else u.to(torch.complex128)
        stencil = stencil.map(lambda part: part.to(torch.complex128))
    loads = as_boxes(f)
    values = loads[:0] if u is None else as_boxes(u)
    sums = in_a_gang(partial(_measure, loads, values, *three_axes(stencil)), stencil.shape)
    return torch.from_numpy(np.concatenate(sums).sum(0))


def stencil_pieces(stencil: Stencil) -> Tensor:
    labels = np.empty((stencil.samples, stencil.size), np.int64)
    real = stencil.map(Tensor.abs) if stencil.dtype.is_complex else stencil
    _pieces(labels, *three_axes(real))
    return torch.from_numpy(labels)


def three_axes(stencil: Stencil) -> tuple[Any, ...]:
    """Return a stencil's faces, shift and periodic flags, padded to three axes for a kernel.

    A missing axis or shift is an empty array.
    """
    missing = 3 - len(stencil.shape)
    nothing = np.empty((0, 0, 0, 0), complex if stencil.dtype.is_complex else float)
    shift = nothing if stencil.shift is None else as_boxes(stencil.shift)
    faces = (*[nothing] * missing, *map(as_boxes, stencil.faces))
    return faces, shift, (*[False] * missing, *stencil.periodic)


@kernel
def _measure(
    f: np.ndarray,
    u: np.ndarray,
    faces: tuple[np.ndarray, ...],
    shift: np.ndarray,
    wraps: tuple[bool, ...],
    gang: Gang,
) -> np.ndarray:
    """Return the `Matrix.residual_sums` of this thread's pieces, (pieces, samples, 4).

    `f` and `u` are (samples, n0, n1, n2), and an empty `u` stands for zero.

    It works on one line of the last axis at a time, in one loop that vectorises. Arrays are taken
    flat, since slicing would cost more than a short line does. `deep`, `wide` and `along` are the
    faces of the three axes.
    """
    _, layers, lines, n = f.shape
    loads, values, shifts = f.ravel(), u.ravel(), shift.ravel()
    deep, wide, along = faces[0].ravel(), faces[1].ravel(), faces[2].ravel()
    x, one, count, sheet = np.zeros(n + 2, f.dtype), index(1), index(n), index(lines * n)
    # `outer` is 1 at the two end faces of a line, unless its axis is periodic.
    outer = np.zeros(n + 1)
    outer[0] = outer[n] = not wraps[2]
    first, last = portion(gang.pieces, gang)
    sums = np.zeros((last - first, len(f), 4), f.dtype)
    for sample in range(len(f)):
        own = [sample % max(1, len(part)) for part in (*faces, shift)]
        for piece in range(first, last):
            every = layers * lines
            for line in range(every * piece // gang.pieces, every * (piece + 1) // gang.pieces):
                i, j = divmod(line, lines)
                below, above, in_below, in_above = _neighbours(i, layers, lines * n, wraps[0])
                back, front, in_back, in_front = _neighbours(j, lines, n, wraps[1])
                at = index(((sample * layers + i) * lines + j) * n)
                a = index(((own[0] * (layers + 1) + i) * lines + j) * n)
                b = index(((own[1] * layers + i) * (lines + 1) + j) * n)
                c = index(((own[2] * layers + i) * lines + j) * (n + 1))
                d = index(((own[3] * layers + i) * lines + j) * n)
                plain, scaled, overlap, length = 0.0, 0.0, f.dtype.type(0), 0.0
                if len(u):
                    for k in range(count):
                        x[k + one] = values[at + k]
                    if wraps[2]:
                        x[0], x[n + 1] = x[n], x[1]
                    for k in range(count):
                        here, p, q = x[k + one], along[c + k], along[c + k + one]
                        left = loads[at + k] - p * (here - x[k]) - q * (here - x[k + one + one])
                        size = _size(p) + _size(q)
                        if len(wide):
                            p, q = wide[b + k], wide[b + k + count]
                            left -= p * (here - in_back * values[at + back + k])
                            left -= q * (here - in_front * values[at + front + k])
                            size += _size(p) + _size(q)
                        if len(deep):
                            p, q = deep[a + k], deep[a + k + sheet]
                            left -= p * (here - in_below * values[at + below + k])
                            left -= q * (here - in_above * values[at + above + k])
                            size += _size(p) + _size(q)
                        if len(shifts):
                            left, size = left - shifts[d + k] * here, size + _size(shifts[d + k])
                        plain += square(left)
                        scaled += square(left * (0.5 / size if size else 0.0))
                else:
                    for k in range(count):
                        p, q = along[c + k], along[c + k + one]
                        size, total = _size(p) + _size(q), outer[k] * p + outer[k + one] * q
                        if len(wide):
                            p, q = wide[b + k], wide[b + k + count]
                            size += _size(p) + _size(q)
                            total = total + (1 - in_back) * p + (1 - in_front) * q
                        if len(deep):
                            p, q = deep[a + k], deep[a + k + sheet]
                            size += _size(p) + _size(q)
                            total = total + (1 - in_below) * p + (1 - in_above) * q
                        if len(shifts):
                            size, total = size + _size(shifts[d + k]), total + shifts[d + k]
                        scale, left = 0.5 / size if size else 0.0, loads[at + k]
                        r, s = scale * left, scale * total
                        plain, scaled = plain + square(left), scaled + square(r)
                        overlap, length = overlap + np.conj(s) * r, length + square(s)
                sums[piece - first, sample, 0] += plain
                sums[piece - first, sample, 1] += scaled
                sums[piece - first, sample, 2] += overlap
                sums[piece - first, sample, 3] += length
    return sums


@small
def _size(number: complex) -> float:
    """Return what `Stencil.magnitudes` takes for the size of an entry."""
    return abs(number.real) + abs(number.imag)


@inlined
def _neighbours(at: int, count: int, stride: int, wraps: bool) -> tuple[int, int, float, float]:
    """Return the flat offsets to the previous and next line along an axis, and a mask for each.

    A mask is 0.0 if that line lies outside the domain, and otherwise 1.0.
    """
    before, after = -1 if at else count - 1, 1 if at < count - 1 else 1 - count
    inside = np.float64(wraps or at > 0), np.float64(wraps or at < count - 1)
    return index(before * stride), index(after * stride), inside[0], inside[1]


@kernel
def _pieces(
    labels: np.ndarray, faces: tuple[np.ndarray, ...], shift: np.ndarray, wraps: tuple[bool, ...]
) -> None:
    """Fill `labels`, (samples, unknowns), with a stencil's `Nullspace` labels, by union-find.

    Unknown p is node p + 1. Node 0 is the ground, to which a shift or a conducting boundary face
    connects.
    """
    shape = faces[2].shape[1], faces[2].shape[2], faces[2].shape[3] - 1
    strides = shape[1] * shape[2], shape[2], 1
    for sample, label in enumerate(labels):
        above, touched = (
            np.arange(len(label) + 1, dtype=np.int32),
            np.zeros(len(label) + 1, np.bool_),
        )
        for axis, both in enumerate(faces):
            face = both[sample % len(both)] if len(both) else np.empty((0, 0, 0))
            n, stride = shape[axis], strides[axis]
            for i in range(face.shape[0]):
                for j in range(face.shape[1]):
                    for k in range(face.shape[2]):
                        if face[i, j, k]:
                            at, after = (i, j, k)[axis], 1 + i * strides[0] + j * strides[1] + k
                            before = (
                                after - stride if at else wraps[axis] * (after + (n - 1) * stride)
                            )
                            after = after if at < n else wraps[axis] * (after - n * stride)
                            touched[before] = touched[after] = True
                            _join(above, before, after)
        if len(shift):
            for p, value in enumerate(shift[sample % len(shift)].ravel()):
                if value:
                    touched[p + 1] = True
                    _join(above, 0, p + 1)
        count = EMPTY
        for p in range(len(label)):  # A node's parent comes before it, and so is labelled already.
            parent = above[p + 1]
            if parent != p + 1:
                label[p] = label[parent - 1] if parent else ANCHORED
            else:
                count += touched[p + 1]
                label[p] = count if touched[p + 1] else EMPTY


@numba.njit(inline="always")
def _join(above: np.ndarray, a: int, b: int) -> None:
    """Unite the sets of `a` and `b` in the forest of parents `above`, by Rem's algorithm.

    The two paths are spliced on the way up, and the lower root stays.
    """
    while above[a] != above[b]:
        if above[a] < above[b]:
            a, b = b, a
        parent, above[a] = above[a], above[b]
        if parent == a:
            break
        a = parent

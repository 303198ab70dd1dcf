"""Single passes over matrices: the norms of residuals, connected pieces and symmetry."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from distmono.backends.numba.compiler import as_boxes, index, inlined, kernel
from distmono.linalg import Stencil
from distmono.linalg.matrix import ROUND_OFF, RowFacts
from distmono.linalg.nullspace import ANCHORED, EMPTY


def stencil_measure(stencil: Stencil, f: Tensor, u: Tensor | None) -> Tensor | None:
    if stencil.drift or f.is_complex():
        return None
    sums, loads = np.zeros((len(f), 4)), as_boxes(f)
    values = loads[:0] if u is None else as_boxes(u)
    _measure(sums, loads, values, *_three_axes(stencil))
    return torch.from_numpy(sums)


def stencil_pieces(stencil: Stencil) -> Tensor:
    labels = np.empty((stencil.samples, stencil.size), np.int64)
    real = stencil.map(Tensor.abs) if stencil.dtype.is_complex else stencil
    _pieces(labels, *_three_axes(real))
    return torch.from_numpy(labels)


def sparse_survey(matrix: Any) -> RowFacts:
    return RowFacts(
        *_survey(
            matrix.indptr.astype("i4", copy=False).view("u4"),
            matrix.indices.astype("i4", copy=False).view("u4"),
            matrix.data,
        )
    )


def _three_axes(stencil: Stencil) -> tuple[Any, ...]:
    """Return a stencil's faces, shift and periodic flags, padded to three axes for a kernel.

    A missing axis or shift is an empty array.
    """
    missing, nothing = 3 - len(stencil.shape), np.empty((0, 0, 0, 0))
    shift = nothing if stencil.shift is None else as_boxes(stencil.shift)
    faces = (*[nothing] * missing, *map(as_boxes, stencil.faces))
    return faces, shift, (*[False] * missing, *stencil.periodic)


@kernel
def _measure(
    sums: np.ndarray,
    f: np.ndarray,
    u: np.ndarray,
    faces: tuple[np.ndarray, ...],
    shift: np.ndarray,
    wraps: tuple[bool, ...],
) -> None:
    """Add the inner products r.r, Wr.Wr, Ws.Wr and Ws.Ws to the columns of `sums`, (samples, 4).

    Here r = f - A u is the residual, W holds the row scales and s the row sums. `f` and `u` are
    (samples, n0, n1, n2). An empty `u` stands for zero, and only then are the last two computed.

    It works on one line of the last axis at a time, in one loop that vectorises. Arrays are taken
    flat, since slicing would cost more than a short line does. `deep`, `wide` and `along` are the
    faces of the three axes.
    """
    _, layers, lines, n = f.shape
    loads, values, shifts = f.ravel(), u.ravel(), shift.ravel()
    deep, wide, along = faces[0].ravel(), faces[1].ravel(), faces[2].ravel()
    x, one, count, sheet = np.zeros(n + 2), index(1), index(n), index(lines * n)
    # `outer` is 1 at the two end faces of a line, unless its axis is periodic.
    outer = np.zeros(n + 1)
    outer[0] = outer[n] = not wraps[2]
    for sample in range(len(f)):
        own = [sample % max(1, len(part)) for part in (*faces, shift)]
        for i in range(layers):
            below, above, in_below, in_above = _neighbours(i, layers, lines * n, wraps[0])
            for j in range(lines):
                back, front, in_back, in_front = _neighbours(j, lines, n, wraps[1])
                at = index(((sample * layers + i) * lines + j) * n)
                a = index(((own[0] * (layers + 1) + i) * lines + j) * n)
                b = index(((own[1] * layers + i) * (lines + 1) + j) * n)
                c = index(((own[2] * layers + i) * lines + j) * (n + 1))
                d = index(((own[3] * layers + i) * lines + j) * n)
                plain = scaled = overlap = length = 0.0
                if len(u):
                    for k in range(count):
                        x[k + one] = values[at + k]
                    if wraps[2]:
                        x[0], x[n + 1] = x[n], x[1]
                    for k in range(count):
                        here, p, q = x[k + one], along[c + k], along[c + k + one]
                        left = loads[at + k] - p * (here - x[k]) - q * (here - x[k + one + one])
                        size = p + q
                        if len(wide):
                            p, q = wide[b + k], wide[b + k + count]
                            left -= p * (here - in_back * values[at + back + k])
                            left -= q * (here - in_front * values[at + front + k])
                            size += p + q
                        if len(deep):
                            p, q = deep[a + k], deep[a + k + sheet]
                            left -= p * (here - in_below * values[at + below + k])
                            left -= q * (here - in_above * values[at + above + k])
                            size += p + q
                        if len(shifts):
                            left, size = left - shifts[d + k] * here, size + abs(shifts[d + k])
                        plain += left * left
                        scaled += (left * (0.5 / size if size else 0.0)) ** 2
                else:
                    for k in range(count):
                        p, q = along[c + k], along[c + k + one]
                        size, total = p + q, outer[k] * p + outer[k + one] * q
                        if len(wide):
                            p, q = wide[b + k], wide[b + k + count]
                            size = size + p + q
                            total = total + (1 - in_back) * p + (1 - in_front) * q
                        if len(deep):
                            p, q = deep[a + k], deep[a + k + sheet]
                            size = size + p + q
                            total = total + (1 - in_below) * p + (1 - in_above) * q
                        if len(shifts):
                            size, total = size + abs(shifts[d + k]), total + shifts[d + k]
                        scale, left = 0.5 / size if size else 0.0, loads[at + k]
                        r, s = scale * left, scale * total
                        plain, scaled = plain + left * left, scaled + r * r
                        overlap, length = overlap + r * s, length + s * s
                for place, value in enumerate((plain, scaled, overlap, length)):
                    sums[sample, place] += value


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


@kernel
def _survey(starts: np.ndarray, columns: np.ndarray, values: np.ndarray) -> tuple[Any, ...]:
    n = len(starts) - 1
    diagonal, magnitudes, anchored = np.zeros(n, values.dtype), np.empty(n), np.empty(n, np.bool_)
    for i in range(n):
        across, size = values.dtype.type(0), 0.0
        for at in range(starts[i], starts[i + 1]):
            across, size = across + values[at], size + abs(values[at])
        magnitudes[i], anchored[i] = size, abs(across) > ROUND_OFF * size
    # Rows are visited in order, so each column's entries are met in the order of its own row's.
    mirror, roots, symmetric, hermitian = (
        starts[:-1].copy(),
        np.sqrt(ROUND_OFF * magnitudes),
        True,
        True,
    )
    for i in range(n):
        for at in range(mirror[i], starts[i + 1]):
            j, other = columns[at], values.dtype.type(0)
            if j == i:
                diagonal[i] = other = values[at]
            elif j > i and mirror[j] < starts[j + 1]:
                while columns[mirror[j]] < i and mirror[j] + 1 < starts[j + 1]:
                    unmatched = abs(values[mirror[j]]) <= roots[j] * roots[columns[mirror[j]]]
                    symmetric, hermitian = symmetric and unmatched, hermitian and unmatched
                    mirror[j] += 1
                if columns[mirror[j]] == i:
                    other = values[mirror[j]]
                    mirror[j] += 1
            symmetric &= abs(values[at] - other) <= roots[i] * roots[j]
            hermitian &= abs(values[at] - np.conj(other)) <= roots[i] * roots[j]
    if not symmetric:
        down, heights = np.zeros(n, values.dtype), np.zeros(n)
        for at in range(starts[n]):
            down[columns[at]] += values[at]
            heights[columns[at]] += abs(values[at])
        anchored |= np.abs(down) > ROUND_OFF * heights
    _spread(anchored, starts, columns, values)
    return diagonal, magnitudes, anchored, symmetric, hermitian


@kernel
def _spread(marks: np.ndarray, starts: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
    """Extend `marks` to every unknown that a marked one reaches, by breadth-first search."""
    queue, count = np.empty(len(marks) + 1, np.uint32), 0
    for i in range(len(marks)):
        queue[count], count = i, count + marks[i]
    for place in range(len(marks)):
        if place == count or count == len(marks):
            break
        for at in range(starts[queue[place]], starts[queue[place] + 1]):
            new = ~marks[columns[at]] & (values[at] != 0)
            marks[columns[at]] |= new
            queue[count], count = columns[at], count + new

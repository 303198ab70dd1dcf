"""Single passes over matrices: the norms of residuals, connected pieces and symmetry."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from distmono.backends.numba.compiler import as_boxes, index, kernel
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
    """The faces of three axes, the shift, and which axes wrap. What is missing has no samples."""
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
    """It works on a line of the last axis at a time, so that every loop vectorises."""
    _, layers, lines, n = f.shape
    left, size, total, nothing = np.zeros((4, n))
    padded, one = np.zeros(n + 2), index(1)
    for sample in range(len(f)):
        for i in range(layers):
            for j in range(lines):
                along, load = faces[2][sample % len(faces[2]), i, j], f[sample, i, j]
                own = shift[sample % len(shift), i, j] if len(shift) else nothing
                x = u[sample, i, j] if len(u) else nothing
                for k in range(index(n)):
                    padded[k + one] = x[k]
                if wraps[2]:
                    padded[0], padded[n + 1] = x[n - 1], x[0]
                for k in range(index(n)):
                    flow = along[k] * (x[k] - padded[k]) + along[k + one] * (
                        x[k] - padded[k + one + one]
                    )
                    left[k] = load[k] - own[k] * x[k] - flow
                    size[k], total[k] = abs(own[k]) + along[k] + along[k + one], own[k]
                if not wraps[2]:
                    total[0] += along[0]
                    total[n - 1] += along[n]
                for side in range(4):
                    axis, end = side // 2, side % 2
                    if not len(faces[axis]):
                        continue
                    down, right = (0, 1) if axis else (1, 0)
                    face = faces[axis][sample % len(faces[axis]), i + down * end, j + right * end]
                    there, across = i + down * (2 * end - 1), j + right * (2 * end - 1)
                    inside = wraps[axis] or (0 <= there < layers and 0 <= across < lines)
                    y = u[sample, there % layers, across % lines] if inside and len(u) else nothing
                    for k in range(index(n)):
                        left[k] -= face[k] * (x[k] - y[k])
                        size[k] += face[k]
                    for k in range(index(0 if inside else n)):
                        total[k] += face[k]
                plain = scaled = overlap = length = 0.0
                for k in range(index(n)):
                    scale = 0.5 / size[k] if size[k] else 0.0
                    r, s = scale * left[k], scale * total[k]
                    plain, scaled = plain + left[k] * left[k], scaled + r * r
                    overlap, length = overlap + r * s, length + s * s
                for place, value in enumerate((plain, scaled, overlap, length)):
                    sums[sample, place] += value


@kernel
def _pieces(
    labels: np.ndarray, faces: tuple[np.ndarray, ...], shift: np.ndarray, wraps: tuple[bool, ...]
) -> None:
    """Union-find, in which unknown p is node p + 1 and whatever anchors a piece is node 0."""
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
    """Rem's algorithm: the two paths are spliced on the way up, and the lower root stays."""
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
    """Mark all that can be reached from the marked unknowns, breadth first."""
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

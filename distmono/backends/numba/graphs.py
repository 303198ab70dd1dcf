"""Networks of conductances, and their coarsening by pairwise aggregation (Napov and Notay, 2012).

A network is a symmetric matrix with no positive entry off the diagonal and no negative row sum.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from distmono.backends.numba.compiler import index, kernel, unsigned
from distmono.backends.numba.surveys import three_axes
from distmono.linalg import Stencil

_PASSES = 3
_ENOUGH = 5  # nodes in an aggregate, on average, after which there is no further pass
_WORST_PAIR = 6.0  # A pair's bound on the two-level condition number.
_GROUNDED = 0.25  # With this share of its diagonal in its row sum, the smoother settles a node.


class Network(NamedTuple):
    """A weighted graph: the conductances between nodes in CSR form, and each node's row sum.

    The row sum, `leak`, is the node's conductance to ground. A link to the node itself is ignored.
    """

    starts: np.ndarray
    others: np.ndarray
    conductances: np.ndarray
    leak: np.ndarray

    @classmethod
    def of_matrix(cls, matrix: scipy.sparse.csr_array) -> "Network":
        leak = np.maximum(matrix @ np.ones(matrix.shape[0]), 0)
        starts, others = unsigned(matrix.indptr, matrix.indices)
        return cls(starts, others, -matrix.data, leak)

    @classmethod
    def of_stencil(cls, stencil: Stencil, cells: np.ndarray) -> "Network":
        """Return the network of one definite stencil's `cells`, which touch no other cell."""
        nodes = np.empty(stencil.size, np.uint32)
        nodes[cells] = np.arange(len(cells), dtype=np.uint32)
        faces, shift, wraps = three_axes(stencil)
        leak = shift.ravel()[cells] if len(shift) else np.zeros(len(cells))
        starts, others, conductances = _from_faces(faces, wraps, cells, nodes, leak)
        return cls(starts, others, conductances, leak)

    def coarsened(self, diagonal: np.ndarray) -> tuple["Network", np.ndarray]:
        """Return the network of the aggregates, and each node's aggregate, (n,).

        A node that is left to the smoother gets the number after the last aggregate's.
        """
        network, weights, groups = self, diagonal, None
        left_out = self.leak >= _GROUNDED * diagonal
        for _ in range(_PASSES):
            pairs, count = _pair(*network[:3], weights, left_out)
            *arrays, weights = _merge(*network, weights, pairs, count)
            network, left_out = Network(*arrays), np.zeros(count, bool)
            groups = pairs if groups is None else np.append(pairs, np.uint32(count)).take(groups)
            if _ENOUGH * count <= len(diagonal):
                break
        assert groups is not None
        return network, groups


@kernel
def _from_faces(
    faces: tuple[np.ndarray, ...],
    wraps: tuple[bool, ...],
    cells: np.ndarray,
    nodes: np.ndarray,
    leak: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the CSR arrays of the faces between `cells`, and add the outer ones to `leak`."""
    _, layers, lines, n = faces[2].shape
    n -= 1
    deep, wide, along = faces[0].ravel(), faces[1].ravel(), faces[2].ravel()
    starts, others = np.zeros(len(cells) + 1, np.uint32), np.empty(6 * len(cells) + 1, np.uint32)
    conductances, kept, line = np.empty(len(others)), index(0), 0
    i = j = 0
    for node in range(len(cells)):
        cell = cells[node]
        while cell >= (line + 1) * n:
            line += 1
            i, j = line // lines, line % lines
        k = cell - line * n
        # For each axis: its faces, the one before this cell, the stride, the place and the length.
        first = deep, cell, lines * n, i, layers, wraps[0]
        second = wide, cell + i * n, n, j, lines, wraps[1]
        third = along, cell + line, 1, k, n, wraps[2]
        for side in range(6):
            axis, onwards = (side, False) if side < 3 else (5 - side, True)
            face, at, stride, place, length, periodic = (
                first if axis == 0 else second if axis == 1 else third
            )
            if not len(face):
                continue
            conductance = face[index(at + stride if onwards else at)]
            step = stride if onwards else -stride
            if place == (length - 1 if onwards else 0):
                if not periodic:
                    leak[node] += conductance
                    continue
                step *= 1 - length
            others[kept], conductances[kept] = nodes[index(cell + step)], conductance
            kept += index(conductance > 0)
        starts[node + 1] = kept
    return starts, others[:kept], conductances[:kept]


@kernel
def _pair(
    starts: np.ndarray,
    others: np.ndarray,
    conductances: np.ndarray,
    weights: np.ndarray,
    left_out: np.ndarray,
) -> tuple[np.ndarray, int]:
    """Do one pass of pairwise aggregation. Return each node's aggregate, (n,), and their count.

    The nodes that are `left_out` get the index `count`. A node with no good free neighbour joins a
    neighbour's pair, or else stays alone.
    """
    n, count = len(weights), 0
    pairs = np.full(n, n, np.uint32)
    for i in range(index(n)):
        if pairs[i] < n or left_out[i]:
            continue
        best, partner = 1 / _WORST_PAIR, i
        for taken in (False, True):
            for k in range(starts[i], starts[i + 1]):
                j = others[k]
                if j != i and (pairs[j] < n) == taken and not left_out[j]:
                    # A light node that is taken must not tie two heavy ones together.
                    quality = conductances[k] * (1 / weights[i] + (not taken) / weights[j])
                    if quality > 1.001 * best:
                        best, partner = quality, j
            if partner != i:
                break
        if pairs[partner] == n:
            pairs[partner], count = count, count + 1
        pairs[i] = pairs[partner]
    for i in range(n):
        pairs[i] = min(pairs[i], count)
    return pairs, count


@kernel
def _merge(
    starts: np.ndarray,
    others: np.ndarray,
    conductances: np.ndarray,
    leak: np.ndarray,
    weights: np.ndarray,
    pairs: np.ndarray,
    count: int,
) -> tuple[np.ndarray, ...]:
    """Return the arrays of the `Network` of the aggregates `pairs`, and their summed `weights`.

    Conductances are only ever added, so no digits are lost to cancellation. `slots` holds the place
    of the link to each aggregate, if that is in the row at hand. Links within the aggregate, and to
    nodes that are left out, have slots past the end, which spares the inner loop any branch.
    """
    heads, following = np.full(count + 1, -1, np.int32), np.empty(len(leak), np.int32)
    for node in range(len(leak) - 1, -1, -1):
        following[node], heads[pairs[node]] = heads[pairs[node]], node
    firsts, leaks, sums = np.zeros(count + 1, np.uint32), np.empty(count), np.zeros(count)
    within, ground = index(len(others) + 2), index(len(others) + 3)
    columns, values = np.empty(len(others) + 4, np.uint32), np.empty(len(others) + 4)
    slots, kept = np.zeros(count + 1, np.uint32), index(1)
    slots[count] = ground
    for pair in range(count):
        i, first = np.int64(heads[pair]), kept
        slots[pair], values[within], values[ground] = within, 0, 0
        while i >= 0:
            values[ground] += leak[index(i)]
            sums[pair] += weights[index(i)]
            for k in range(starts[index(i)], starts[index(i + 1)]):
                other = pairs[others[k]]
                new = slots[other] < first
                slot = kept if new else index(slots[other])
                columns[kept], values[kept], slots[other] = other, 0, slot
                values[slot] += conductances[k]
                kept += index(new)
            i = np.int64(following[index(i)])
        firsts[pair + 1], leaks[pair], slots[pair] = kept - index(1), values[ground], 0
    return firsts, columns[1:kept], values[1:kept], leaks, sums

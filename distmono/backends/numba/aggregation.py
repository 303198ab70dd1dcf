"""Multigrid by pairwise aggregation with K-cycles, after Napov and Notay (2012).

It is for networks of conductances: symmetric matrices with no positive entry off the diagonal and
no negative row sum. Aggregates follow the strong conductances, in whatever direction they run.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

from distmono.backends.numba.compiler import index, kernel

_COARSEST = 1500
_PASSES = 3
_WORST_PAIR = 6.0  # A pair's bound on the two-level condition number.
_GROUNDED = 0.25  # With this share of its diagonal in its row sum, the smoother settles a node.


class Network(NamedTuple):
    """A weighted graph: the conductances between nodes in CSR form, and each node's row sum.

    The row sum, `leak`, is the node's conductance to ground.
    """

    starts: np.ndarray
    others: np.ndarray
    conductances: np.ndarray
    leak: np.ndarray


class Aggregation:
    """The aggregation hierarchy of one matrix. A call applies one K-cycle to a residual, (n,).

    The cycle is slightly nonlinear, because of its inner Krylov steps.
    """

    def __init__(self, matrix: scipy.sparse.csr_array) -> None:
        starts, columns = matrix.indptr.view("u4"), matrix.indices.view("u4")
        leak = np.maximum(matrix @ np.ones(matrix.shape[0]), 0)
        network = Network(starts, columns, -matrix.data, leak)
        self._levels: list[tuple[tuple[np.ndarray, ...], np.ndarray, int]] = []
        while True:
            lower = _lower_half(*network)
            if (size := len(network.leak)) <= _COARSEST:
                break
            weights = 1 / lower[-1]
            left_out, groups = network.leak >= _GROUNDED * weights, None
            for _ in range(_PASSES):
                pairs, count = _pair(*network[:3], weights, left_out)
                network = Network(*_merge(*network, pairs, count))
                weights, left_out = np.bincount(pairs, weights)[:count], np.zeros(count, bool)
                groups = pairs if groups is None else np.append(pairs, np.uint32(count))[groups]
                if 5 * count <= size:
                    break
            assert groups is not None
            if 3 * count > 2 * size:
                raise ArithmeticError("the aggregates do not grow")
            self._levels.append((lower, groups, count))
        half = scipy.sparse.csr_array(lower[2::-1], (size, size))
        whole = scipy.sparse.diags_array(1 / lower[-1]) - half - half.T
        self._coarsest = splu(whole.tocsc(), "MMD_AT_PLUS_A").solve if size else np.copy

    def __call__(self, residual: np.ndarray) -> np.ndarray:
        return self._cycle(0, residual, False)[0] if self._levels else self._coarsest(residual)

    def _cycle(self, level: int, f: np.ndarray, multiplied: bool) -> tuple[np.ndarray, np.ndarray]:
        """Run a cycle from `level`. Return the correction u, and `A u` (valid if `multiplied`)."""
        lower, groups, count = self._levels[level]
        u, work, coarse = np.empty_like(f), np.empty_like(f), np.zeros(count + 1)
        _down(u, work, coarse, f, groups, *lower)
        coarse[:-1], coarse[-1] = self._two_steps(level + 1, coarse[:-1]), 0
        _up(u, work, coarse, f, groups, multiplied, *lower)
        return u, work

    def _two_steps(self, level: int, f: np.ndarray) -> np.ndarray:
        """Solve a coarse level approximately by two steps of flexible CG, or the coarsest exactly.

        The Krylov steps make up for the crudeness of piecewise constant interpolation.
        """
        if level == len(self._levels):
            return self._coarsest(f)
        first, image = self._cycle(level, f, True)
        if not (energy := first @ image) > 0:
            return first
        rest = f - (length := first @ f / energy) * image
        second, other = self._cycle(level, rest, True)
        overlap = second @ image / energy
        new = second @ other - overlap**2 * energy
        step = second @ rest / new if new > 0 else 0.0
        return (length - step * overlap) * first + step * second


@kernel
def _lower_half(
    starts: np.ndarray, others: np.ndarray, conductances: np.ndarray, leak: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the conductances below the diagonal as three CSR arrays, and the inverse diagonal."""
    firsts, inverse, kept = np.zeros_like(starts), np.empty_like(leak), index(0)
    columns, values = np.empty(len(others) // 2 + 1, np.uint32), np.empty(len(others) // 2 + 1)
    for i in range(index(len(leak))):
        total = leak[i]
        for k in range(starts[i], starts[i + 1]):
            total += conductances[k] if others[k] != i else 0.0
            if others[k] < i and conductances[k] > 0 and kept < len(values):
                columns[kept], values[kept] = others[k], conductances[k]
                kept += index(1)
        firsts[i + 1], inverse[i] = kept, 1 / total
    return firsts, columns[:kept], values[:kept], inverse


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
    return np.minimum(pairs, np.uint32(count)), count


@kernel
def _merge(
    starts: np.ndarray,
    others: np.ndarray,
    conductances: np.ndarray,
    leak: np.ndarray,
    pairs: np.ndarray,
    count: int,
) -> tuple[np.ndarray, ...]:
    """Return the arrays of the coarse `Network`, whose nodes are the aggregates `pairs`.

    Conductances are only ever added, so no digits are lost to cancellation.
    """
    heads, following = np.full(count + 1, -1, np.int32), np.empty(len(leak), np.int32)
    for node in range(len(leak) - 1, -1, -1):
        following[node], heads[pairs[node]] = heads[pairs[node]], node
    firsts, leaks = np.zeros(count + 1, np.uint32), np.zeros(count)
    columns, values = np.empty(len(others), np.uint32), np.empty(len(others))
    ends, kept = np.zeros(count, np.uint32), index(0)
    for pair in range(count):
        i = np.int64(heads[pair])
        while i >= 0:
            leaks[pair] += leak[i]
            for k in range(starts[i], starts[i + 1]):
                other = pairs[others[k]]
                if other == count:
                    leaks[pair] += conductances[k]
                elif other != pair and ends[other] > firsts[pair]:
                    values[ends[other] - index(1)] += conductances[k]
                elif other != pair:
                    columns[kept], values[kept] = other, conductances[k]
                    kept += index(1)
                    ends[other] = kept
            i = np.int64(following[i])
        firsts[pair + 1] = kept
    return firsts, columns[:kept], values[:kept], leaks


@kernel
def _down(
    u: np.ndarray,
    residual: np.ndarray,
    coarse: np.ndarray,
    f: np.ndarray,
    groups: np.ndarray,
    starts: np.ndarray,
    others: np.ndarray,
    conductances: np.ndarray,
    inverse: np.ndarray,
) -> None:
    """Presmooth by a forward Gauss-Seidel sweep from zero; restrict the residual to `coarse`.

    The residual comes from the same pass over the matrix as the sweep.
    """
    for i in range(index(len(f))):
        total, residual[i] = f[i], 0
        for k in range(starts[i], starts[i + 1]):
            total += conductances[k] * u[others[k]]
        u[i] = total = total * inverse[i]
        for k in range(starts[i], starts[i + 1]):
            residual[others[k]] += conductances[k] * total
    for i in range(index(len(f))):
        coarse[groups[i]] += residual[i]


@kernel
def _up(
    u: np.ndarray,
    work: np.ndarray,
    coarse: np.ndarray,
    f: np.ndarray,
    groups: np.ndarray,
    multiplied: bool,
    starts: np.ndarray,
    others: np.ndarray,
    conductances: np.ndarray,
    inverse: np.ndarray,
) -> None:
    """Add the coarse correction to `u`, and postsmooth by a backward Gauss-Seidel sweep.

    If `multiplied`, leave `A u` in `work`.
    """
    for i in range(index(len(f))):
        u[i], work[i] = u[i] + coarse[groups[i]], 0
    for back in range(len(f)):
        i, earlier = index(len(f) - 1 - back), 0.0
        for k in range(starts[i], starts[i + index(1)]):
            earlier += conductances[k] * u[others[k]]
        u[i] = total = (f[i] + earlier + work[i]) * inverse[i]
        work[i] = f[i] + earlier
        for k in range(starts[i], starts[i + index(1)]):
            work[others[k]] += conductances[k] * total
    for i in range(index(len(f) * multiplied)):
        for k in range(starts[i], starts[i + 1]):
            work[i] -= conductances[k] * u[others[k]]

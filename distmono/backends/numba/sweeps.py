"""Gauss-Seidel sweeps and products on a network, of which only the lower half is stored.

A sweep waits for the node before, and for the end of each row to be predicted. So the link to the
node before is held apart and its value stays in a register, and each row has two more links in a
table of fixed width. That is all of a row of a grid, which then needs no inner loop.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from llvmlite import ir

from distmono.backends.numba.compiler import index, kernel
from distmono.backends.numba.graphs import Network
from distmono.backends.numba.lanes import intrinsic

_FAR = 64  # An empty place in the table points this far back, where nothing waits on it.


class LowerHalf(NamedTuple):
    """A network's links from each node to earlier ones.

    Attributes:
        chain: The conductance to the node just before, (n,).
        near: Two more of a node's neighbours, (2 n,), and `near_links` the conductances to them.
        rows: The node of each remaining link, in order, between two entries that are no node.
            `far` is its neighbour, and `far_links` its conductance.
        inverse: One over the diagonal.
    """

    chain: np.ndarray
    near: np.ndarray
    near_links: np.ndarray
    rows: np.ndarray
    far: np.ndarray
    far_links: np.ndarray
    leak: np.ndarray
    inverse: np.ndarray

    @classmethod
    def of(cls, network: Network) -> "LowerHalf":
        return cls(*_split(*network))

    def to_scipy(self) -> scipy.sparse.csc_array:
        """Return the network's whole matrix."""
        nodes = np.arange(len(self.leak))
        rows = np.concatenate([nodes[1:], nodes.repeat(2), self.rows[1:-1]])
        columns = np.concatenate([nodes[:-1], self.near, self.far[1:-1]])
        links = np.concatenate([self.chain[1:], self.near_links, self.far_links[1:-1]])
        half = scipy.sparse.csc_array((links, (rows, columns)), (len(nodes),) * 2)
        return (scipy.sparse.diags_array(1 / self.inverse) - half - half.T).tocsc()


@kernel
def _split(
    starts: np.ndarray, others: np.ndarray, conductances: np.ndarray, leak: np.ndarray
) -> tuple[np.ndarray, ...]:
    n, most = len(leak), len(others) + 2
    chain, inverse = np.empty(n), np.empty(n)
    near, near_links = np.empty(2 * n, np.uint32), np.empty(2 * n)
    rows, far, far_links = np.empty(most, np.uint32), np.empty(most, np.uint32), np.empty(most)
    rows[0], kept = n, index(1)
    for i in range(n):
        total, before, first = leak[i], 0.0, kept
        for k in range(starts[i], starts[i + 1]):
            j, link = np.int64(others[k]), conductances[k]
            link = link if j != i and link > 0 else 0.0
            total, before = total + link, before + (link if j == i - 1 else 0.0)
            rows[kept], far[kept], far_links[kept] = i, j, link
            kept += index((j < i - 1) & (link > 0))
        chain[i], inverse[i] = before, 1 / total
        for place in (index(2 * i), index(2 * i + 1)):
            filled = kept > first
            kept -= index(filled)
            near[place] = far[kept] if filled else max(i - _FAR, 0)
            near_links[place] = far_links[kept] if filled else 0.0
    rows[kept], end = n, kept + index(1)
    return chain, near, near_links, rows[:end], far[:end], far_links[:end], leak, inverse


@intrinsic
def _chained(_: Any, total: Any, share: Any, value: Any) -> Any:
    """Return `total + share * value` as one operation, which the compiler may not rearrange."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        double = values[0].type
        kind = ir.FunctionType(double, [double] * 3)
        fused = builder.module.declare_intrinsic("llvm.fmuladd", [double], kind)
        return builder.call(fused, [values[1], values[2], values[0]])

    return total(total, share, value), emit


@kernel
def down(
    u: np.ndarray,
    residual: np.ndarray,
    coarse: np.ndarray,
    f: np.ndarray,
    groups: np.ndarray,
    half: LowerHalf,
) -> None:
    """Presmooth by a forward sweep from zero, and restrict the residual to `coarse`.

    The residual comes from the same pass over the matrix as the sweep.
    """
    chain, near, near_links, rows, far, far_links, _, inverse = half
    one = k = index(1)
    u[0] = value = 0.0
    before = index(0)
    for i in range(index(len(f))):
        a, b, p, q = near[i + i], near[i + i + one], near_links[i + i], near_links[i + i + one]
        total, first = f[i] + p * u[a] + q * u[b], k
        while rows[k] == i:
            total, k = total + far_links[k] * u[far[k]], k + one
        value = _chained(total * inverse[i], chain[i] * inverse[i], value)
        u[i], residual[i] = value, 0
        residual[a] += p * value
        residual[b] += q * value
        residual[before] += chain[i] * value
        while rows[first] == i:
            residual[far[first]] += far_links[first] * value
            first += one
        before = i
    coarse[:] = 0
    for i in range(index(len(f))):
        coarse[groups[i]] += residual[i]


@kernel
def up(
    u: np.ndarray,
    work: np.ndarray,
    coarse: np.ndarray,
    f: np.ndarray,
    groups: np.ndarray,
    half: LowerHalf,
) -> None:
    """Add the `coarse` correction to `u`, and postsmooth by a backward sweep."""
    chain, near, near_links, rows, far, far_links, _, inverse = half
    for i in range(index(len(f))):
        u[i], work[i] = u[i] + coarse[groups[i]], f[i]
    one, k, value, after = index(1), index(len(rows) - 2), 0.0, 0.0
    for place in range(len(f) - 1, -1, -1):
        i = index(place)
        a, b, p, q = near[i + i], near[i + i + one], near_links[i + i], near_links[i + i + one]
        total, last = work[i] + p * u[a] + q * u[b] + chain[i] * u[index(max(place - 1, 0))], k
        while rows[k] == i:
            total, k = total + far_links[k] * u[far[k]], k - one
        value = _chained(total * inverse[i], after * inverse[i], value)
        u[i], after = value, chain[i]
        work[a] += p * value
        work[b] += q * value
        while rows[last] == i:
            work[far[last]] += far_links[last] * value
            last -= one


@kernel
def multiply(
    image: np.ndarray, x: np.ndarray, r: np.ndarray, q: np.ndarray, half: LowerHalf
) -> tuple[float, float, float]:
    """Set `image = A x`, and return the products of `x` with it, with `r` and with `q`.

    It takes differences first, which keep their digits at any contrast.
    """
    chain, near, near_links, rows, far, far_links, leak, _ = half
    one, before = index(1), index(0)
    energy = slope = overlap = 0.0
    for i in range(index(len(x))):
        a, b, here = near[i + i], near[i + i + one], x[i]
        drops = here - x[a], here - x[b], here - x[before]
        flows = near_links[i + i] * drops[0], near_links[i + i + one] * drops[1]
        back, lost = chain[i] * drops[2], leak[i] * here
        image[i] = flows[0] + flows[1] + back + lost
        image[a] -= flows[0]
        image[b] -= flows[1]
        image[before] -= back
        energy += flows[0] * drops[0] + flows[1] * drops[1] + back * drops[2] + lost * here
        slope, overlap, before = slope + here * r[i], overlap + here * q[i], i
    for k in range(one, index(len(rows) - 1)):
        drop = x[rows[k]] - x[far[k]]
        flow = far_links[k] * drop
        image[rows[k]] += flow
        image[far[k]] -= flow
        energy += flow * drop
    return energy, slope, overlap


@kernel
def advance(
    vectors: np.ndarray, r: np.ndarray, scales: np.ndarray, turn: float, length: float
) -> tuple[float, float]:
    """Take a step of conjugate gradients, and return the plain and scaled norms of the new `r`.

    `vectors` are the iterate, the direction and its image, and a correction and its image.
    """
    u, p, q, z, w = vectors[0], vectors[1], vectors[2], vectors[3], vectors[4]
    plain = scaled = 0.0
    for i in range(len(r)):
        p[i], q[i] = z[i] - turn * p[i], w[i] - turn * q[i]
        u[i], r[i] = u[i] + length * p[i], r[i] - length * q[i]
        plain, scaled = plain + r[i] * r[i], scaled + (scales[i] * r[i]) ** 2
    return np.sqrt(plain), np.sqrt(scaled)

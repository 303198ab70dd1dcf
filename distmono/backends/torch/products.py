"""Reference kernels: matrix products, null spaces, symmetry tests and triangular solves."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn.functional import pad

from distmono.core.devices import moved
from distmono.linalg import Product, Rows, Sparse, Stencil, take
from distmono.linalg.matrix import ROUND_OFF, RowFacts
from distmono.linalg.nullspace import ANCHORED, EMPTY
from distmono.linalg.triangle import LowerTriangle


def stencil_product(stencil: Stencil, u: Tensor) -> Tensor:
    """`A u`, (samples, *shape)."""
    terms = [stencil.flows(u, axis).diff(dim=axis + 1) for axis in range(len(stencil.shape))]
    return sum(terms[1:], terms[0] if stencil.shift is None else terms[0] + stencil.shift * u)


def stencil_measure(stencil: Stencil, f: Tensor, u: Tensor | None) -> Tensor | None:
    """Compute `Matrix.residual_sums` in one pass.

    A result of None, which the reference always gives, leaves the work to the matrix's own code.
    """
    return None


def sparse_measure(sparse: Sparse, f: Tensor, u: Tensor | None) -> Tensor | None:
    """Do for `Sparse` matrices what `stencil_measure` does for stencils."""
    return None


def stencil_pieces(stencil: Stencil) -> Tensor:
    """The labels of a symmetric stencil's `Nullspace`, (samples, unknowns).

    This is Shiloach and Vishkin's search for connected components: each root is hooked to the least
    root beside its tree, and paths are halved. Unknown p is node p + 1, and node 0 is the anchor.
    """
    count, shape = stencil.samples, (stencil.samples, *stencil.shape)
    roots = torch.arange(stencil.size + 1, device=stencil.device).expand(count, -1)
    nodes, empty = roots[:, 1:], (stencil.magnitudes == 0).flatten(1)
    roots = pad(nodes * ~(stencil.anchors().flatten(1) | empty), (1, 0))
    while True:
        own, hooked = roots[:, 1:].view(shape), roots.clone()
        for dim, (face, n) in enumerate(zip(stencil.faces, stencil.shape, strict=True), 1):
            joined, other = face.narrow(dim, 0, n) != 0, own.roll(1, dim)
            joined.narrow(dim, 0, 1).logical_and_(joined.new_full((), stencil.periodic[dim - 1]))
            other = other.where(joined, own)
            pair = own.maximum(other).flatten(1), own.minimum(other).flatten(1)
            hooked.scatter_reduce_(1, *pair, "amin")
        for _ in range(4):
            hooked = hooked.gather(1, hooked)
        if torch.equal(hooked, roots):
            break
        roots = hooked
    numbers = pad((roots[:, 1:] == nodes).cumsum(1) + EMPTY, (1, 0), value=ANCHORED)
    return numbers.gather(1, roots[:, 1:]).masked_fill(empty, EMPTY)


def sparse_survey(matrix: Any) -> RowFacts:
    """The `RowFacts` of a SciPy matrix."""
    sizes = abs(matrix)
    rows, columns = (abs(matrix.sum(axis)) > ROUND_OFF * sizes.sum(axis) for axis in (1, 0))
    roots = scipy.sparse.diags_array(np.maximum(sizes.sum(1), 1e-300) ** -0.5)
    same = [
        abs(roots @ (matrix - b) @ roots).max() <= ROUND_OFF for b in (matrix.T, matrix.T.conj())
    ]
    return RowFacts(
        matrix.diagonal(), sizes.sum(1), matrix.sum(1), rows | columns, same[0], same[1]
    )


def sparse_product(matrices: Sequence[Any], device: torch.device) -> Product:
    """Return the batched product with SciPy's `matrices`, held block-diagonally on `device`."""
    blocks = scipy.sparse.block_diag(matrices, format="csr")
    starts, columns, values = map(torch.tensor, (blocks.indptr, blocks.indices, blocks.data))
    with warnings.catch_warnings(action="ignore"):
        joined = torch.sparse_csr_tensor(starts, columns, values, blocks.shape).to(device)

    def multiply(u: Tensor, rows: Rows) -> Tensor:
        if len(matrices) == 1:
            return (joined.to(u.dtype) @ u.T).T
        spread = u.new_zeros(len(matrices), u.shape[1])
        spread[rows] = u
        return (joined.to(u.dtype) @ spread.reshape(-1, 1)).reshape(spread.shape)[rows]

    return multiply


def forward_substitution(triangle: LowerTriangle) -> Product:
    """Return a function that solves with the lower triangles, by level scheduling.

    A level of unknowns depends only on earlier levels, so it is solved all at once.
    """
    starts, j, values, inverse_diagonal = triangle
    i, depth = np.repeat(np.arange(len(starts) - 1), np.diff(starts)), [0] * (len(starts) - 1)
    for row, column in zip(i.tolist(), j.tolist(), strict=True):
        depth[row] = max(depth[row], depth[column] + 1)
    levels = np.array(depth)

    def by_level(labels: np.ndarray) -> list[np.ndarray]:
        order = np.argsort(labels, kind="stable")
        return np.split(order, np.searchsorted(labels[order], np.arange(1, levels.max() + 1)))

    def sent(parts: list[np.ndarray]) -> Sequence[Tensor]:
        joined = moved(torch.from_numpy(np.concatenate(parts)), values.device)
        return joined.split([len(part) for part in parts])

    entries = by_level(levels[i])
    indices = by_level(levels), entries, [i[own] for own in entries], [j[own] for own in entries]
    fronts = list(zip(*map(sent, indices), strict=True))

    def solve(b: Tensor, rows: Rows) -> Tensor:
        x, below, scale = triangle.copy_of(b), take(values, rows), take(inverse_diagonal, rows)
        for unknowns, own, i, j in fronts:
            x = x.index_add(1, i, below[:, own] * x[:, j], alpha=-1)
            x = x.index_copy(1, unknowns, x[:, unknowns] * scale[:, unknowns])
        return x.view(b.shape)

    return solve

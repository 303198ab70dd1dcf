"""Products with matrices, and solves with their triangles, in torch."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.linalg import Product, Rows, take
from distmono.linalg.triangle import LowerTriangle


def stencil_product(
    faces: Sequence[Tensor], shift: Tensor | None, periodic: Sequence[bool], u: Tensor
) -> Tensor:
    terms = [] if shift is None else [shift * u]
    for dim, (face, wraps) in enumerate(zip(faces, periodic, strict=True), 1):
        first, last = u.narrow(dim, 0, 1), u.narrow(dim, -1, 1)
        before, after = (last, first) if wraps else (torch.zeros_like(first),) * 2
        terms.append(-(face * u.diff(dim=dim, prepend=before, append=after)).diff(dim=dim))
    return sum(terms[1:], terms[0])


def sparse_product(matrices: Sequence[Any], device: torch.device) -> Product:
    """The matrices lie down the diagonal of one, so that a batch takes one product."""
    import scipy.sparse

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
    """Level scheduling: a front of unknowns needs only earlier fronts, so it is solved at once."""
    starts, j, values, inverse_diagonal = triangle
    i, depth = np.repeat(np.arange(len(starts) - 1), np.diff(starts)), [0] * (len(starts) - 1)
    for row, column in zip(i.tolist(), j.tolist(), strict=True):
        depth[row] = max(depth[row], depth[column] + 1)
    levels = np.array(depth)

    def by_level(labels: np.ndarray) -> list[np.ndarray]:
        order = np.argsort(labels, kind="stable")
        return np.split(order, np.searchsorted(labels[order], np.arange(1, levels.max() + 1)))

    fronts = [
        [torch.from_numpy(index).to(values.device) for index in (unknowns, own, i[own], j[own])]
        for unknowns, own in zip(by_level(levels), by_level(levels[i]), strict=True)
    ]

    def solve(b: Tensor, rows: Rows) -> Tensor:
        x, below, scale = triangle.copy_of(b), take(values, rows), take(inverse_diagonal, rows)
        for unknowns, own, i, j in fronts:
            x = x.index_add(1, i, below[:, own] * x[:, j], alpha=-1)
            x = x.index_copy(1, unknowns, x[:, unknowns] * scale[:, unknowns])
        return x.view(b.shape)

    return solve

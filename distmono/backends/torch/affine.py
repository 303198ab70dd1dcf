"""Products with weighted sums of terms, and solves with small dense matrices."""

import warnings

import numpy as np
import torch
from torch import Tensor

from distmono.linalg import Terms

_MATRIX_VALUES = 2**26  # in the dense matrices that exist at a time


def affine_product(terms: Terms, weights: Tensor, u: Tensor) -> Tensor:
    """Return `A u`, (samples, unknowns), differentiably in both `u` and `weights`.

    `weights` is (samples or 1, terms).
    """
    if (key := (u.device, u.dtype)) not in terms.cache:
        firsts, parts, starts, columns, values, *_ = terms.segments
        rows = np.repeat(np.arange(terms.size), np.diff(firsts))
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
            indices = [torch.tensor(x.astype(np.int64)) for x in (starts, columns, parts, rows)]
            shape, numbers = (len(parts), terms.size), torch.tensor(values, dtype=u.dtype)
            matrix = torch.sparse_csr_tensor(indices[0], indices[1], numbers, shape)
            terms.cache[key] = [x.to(u.device) for x in (matrix, *indices[2:])]
    matrix, parts_of, rows_of = terms.cache[key]
    products = (matrix @ u.T) * terms.of_parts(weights).T[parts_of]
    return u.new_zeros(terms.size, len(u)).index_add(0, rows_of, products).T


def affine_measure(terms: Terms, weights: Tensor, f: Tensor, u: Tensor | None) -> Tensor | None:
    """Return the sums that `stencil_measure` describes, (samples, 4), for an affine family.

    None, which the reference always returns, leaves the work to the matrix's generic code.
    """
    return None


def dense_solve(terms: Tensor, weights: Tensor, vectors: Tensor, symmetric: bool) -> Tensor:
    """Solve dense systems whose matrices are weighted sums of `terms`, (terms, n, n).

    `weights` is (samples, terms), and the right-hand sides `vectors` are (samples, n); either may
    have one row. All have one dtype. A singular matrix gives NaN or infinity.
    """
    count, most = max(len(weights), len(vectors)), max(1, _MATRIX_VALUES // terms[0].numel())
    if count > most:
        parts = (x.expand(count, -1).split(most) for x in (weights, vectors))
        return torch.cat([dense_solve(terms, w, b, symmetric) for w, b in zip(*parts, strict=True)])
    matrices = torch.tensordot(weights, terms, 1).expand(count, -1, -1)
    return solve_each(matrices, vectors.expand(count, -1))


def solve_each(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Solve `matrices`, (samples, n, n), for `vectors`, (samples, n), with no check or wait."""
    columns = vectors[..., None]
    if matrices.is_cpu:  # There torch's batched LU can hang once threads have been limited.
        pairs = zip(matrices, columns, strict=True)
        return torch.stack([torch.linalg.solve_ex(*pair).result[:, 0] for pair in pairs])
    return torch.linalg.solve_ex(matrices, columns).result[..., 0]

"""The norms of a reduced solution's residual, at a cost that does not depend on the mesh.

The residual `f - A(w) u` of `u = x V` is a combination of the loads and of the images `A_q v_j`.
So its norm is that of the same combination of the columns of R, the triangle of their QR
factorisation. Their Gram matrix would serve too, but would lose half of the digits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from distmono.backends.packed import SAFE_NORMS
from distmono.core.arrays import as_numpy, dot, norm, ratio
from distmono.linalg import Affine
from distmono.solvers.projection.projected import promoted

_BLOCK_ROWS = 8192
_MOST_COLUMNS = 3072  # of a triangle
_SPREAD_VALUES = 2**22  # in the differences of weights that exist at a time
_TINY = 1e-150  # stands for a typical weight of zero


def largest_rank(terms: int, loads: int) -> int:
    """The most vectors whose triangles are worth having, for so many terms of A and of `f`."""
    return (_MOST_COLUMNS - loads) // terms


def row_scales(typical: Affine) -> Tensor:
    """The scales, (unknowns,), that a solve gives to the rows of the one matrix `typical`."""
    return (typical.row_scales if typical.balance is None else typical.balance.rows)[0]


def triangles_of(typical: Affine, loads: Tensor, vectors: Tensor) -> Tensor:
    """Factorise the columns `[f_1, ..., A_1 v_1, A_2 v_1, ..., A_1 v_2, ...]`.

    Returns two triangles, (2, m, m): that of the plain columns, and that with the row scales of the
    one matrix `typical`. A leading block is the triangle of the first few `vectors`.
    """
    terms, scales = typical.terms, row_scales(typical).cpu()
    loads, vectors = (one.cpu() for one in promoted(loads, vectors))
    columns = np.ascontiguousarray(as_numpy(vectors).T)
    m = len(loads) + len(vectors) * len(terms)
    found, step = vectors.new_zeros(2, m, m), max(_BLOCK_ROWS, 4 * m)
    for start in range(0, terms.size, step):
        rows = slice(start, start + step)
        images = np.stack([term[rows] @ columns for term in terms.matrices], 2)
        block = torch.cat([loads[:, rows].T, torch.from_numpy(images).flatten(1)], 1)
        for triangle, own in zip(found, (block, scales[rows, None] * block), strict=True):
            stacked = torch.cat([triangle, own]) if start else own
            factor = torch.linalg.qr(stacked, mode="r").R
            triangle[: len(factor)] = factor
    return found


def has_a_safe_norm(f: Tensor) -> Tensor:
    """Mark each `f` that is zero, or whose residuals can be squared down to its round-off."""
    size = norm(f)
    return (f == 0).all(1) | ((size > SAFE_NORMS[0]) & (size < SAFE_NORMS[1]))


def residual_norms(triangles: Tensor, weights: Tensor, shares: Tensor, x: Tensor) -> Tensor:
    """The plain and the scaled norm, (samples, 2), of the residuals of the coefficients `x`."""
    triangles, weights, shares, x = promoted(triangles, weights, shares, x)
    mixes = torch.cat([shares, -(x[:, :, None] * weights[:, None, :]).flatten(1)], 1)
    return _for_each(triangles, lambda triangle: norm(mixes @ triangle.T))


@dataclass(frozen=True, eq=False)
class Yardstick:
    """What a residual's norms are compared with, so that `rtol` means what it does on the mesh.

    There both norms are relative to `f`, or to the residual of a datum if there is one. Here they
    are always relative to the residual of the best constant, which is no larger. There each sample
    has its own row scales. Here all have those of one typical matrix, and the scaled norm is raised
    by the most that this could hide. So a sample that passes here would pass on the mesh.

    Attributes:
        triangles: The `triangles_of` the constant vector.
        typical: The sizes of the typical matrix's weights, (terms,).
        largest_shares: For each term, its largest share in the size of a row of that matrix.
    """

    triangles: Tensor
    typical: Tensor
    largest_shares: Tensor

    @classmethod
    def of(cls, typical: Affine, loads: Tensor) -> Self:
        terms, weights = typical.terms, typical.weights[0].abs().cpu().clamp_min(_TINY)
        sizes = torch.from_numpy(terms.row_sizes).view(-1, len(terms), terms.size).sum(0)
        sizes = weights[:, None] * sizes
        ones = torch.ones(1, terms.size, dtype=typical.dtype)
        return cls(triangles_of(typical, loads, ones), weights, ratio(sizes, sizes.sum(0)).amax(1))

    def relative(self, norms: Tensor, weights: Tensor, shares: Tensor) -> Tensor:
        """Turn `residual_norms` into two relative residuals, (samples, 2).

        The first is `|f - A u| / |f|`. The second is the one that must meet `rtol`. Both are NaN
        where the `units` are.
        """
        units = self.units(weights, shares)
        relative = torch.stack([norms[:, 0] / units[:, 0], (norms / units[:, 1:]).amax(1)], 1)
        is_exact = (norms == 0).all(1) & ~units[:, 0].isnan()
        return relative.masked_fill(is_exact[:, None], 0)

    def units(self, weights: Tensor, shares: Tensor) -> Tensor:
        """The norm of `f`, and the units of a residual's two norms, as (samples, 3).

        They are NaN if `f` is so small or so large that the squares in a norm could leave the range
        of double precision. Such a sample is left to the mesh, where it is rescaled.
        """
        triangles, weights, shares = promoted(self.triangles, weights, shares)
        loads = shares.shape[1]

        def beside_a_constant(triangle: Tensor) -> Tensor:
            f, row_sums = shares @ triangle[:, :loads].T, weights @ triangle[:, loads:].T
            constant = ratio(dot(row_sums, f), norm(row_sums) ** 2)
            return norm(f - constant[:, None] * row_sums)

        plain, scaled = _for_each(triangles, beside_a_constant).unbind(1)
        plain_f, scaled_f = (shares @ triangle[:, :loads].T for triangle in triangles)
        at_a_time = max(1, _SPREAD_VALUES // len(self.typical) ** 2)
        spread = torch.cat([self._spread(some) for some in weights.split(at_a_time)])
        units = torch.stack([norm(plain_f).expand_as(plain), plain, scaled / spread], 1)
        is_safe = has_a_safe_norm(plain_f) & has_a_safe_norm(scaled_f)
        return units.where(is_safe[:, None], torch.nan)

    def _spread(self, weights: Tensor) -> Tensor:
        """Bound the ratio of the greatest to the least factor by which a row's size has changed.

        A row's factor is a mean of the weights' own factors, in which no term has more than its
        `largest_shares`. The extremes of such means are linear programmes, here in their dual form.
        """
        factors = weights.abs() / self.typical
        above = factors[:, None, :] - factors[:, :, None]
        most = factors + (self.largest_shares * above.clamp_min(0)).sum(2)
        least = factors + (self.largest_shares * above.clamp_max(0)).sum(2)
        return most.amin(1) / least.amax(1)


def _for_each(triangles: Tensor, size: Callable[[Tensor], Tensor]) -> Tensor:
    return torch.stack([size(triangle) for triangle in triangles], 1)

"""The loads that a model in time serves, and how a start other than zero is expressed by them.

With `u = u0 + v`, the change v starts from rest under the further load `-A u0`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.core.arrays import norm, ratio
from distmono.linalg import Affine, Matrix, take
from distmono.linalg.matrix import ROUND_OFF
from distmono.problems.family import Family
from distmono.solvers.projection.projected import promoted

_BLOCK_VALUES = 2**21


@dataclass(frozen=True, eq=False)
class Loads:
    """The terms of a family's `f`, and then those of `A 1` if a uniform start is to be served.

    Attributes:
        vectors: (loads, unknowns).
        scales: The factors on the rows under which loads are compared, (unknowns,).
        shares: A weight for each load that gives it a fair part in training, (loads,).
    """

    vectors: Tensor
    scales: Tensor
    shares: Tensor

    @classmethod
    def of(cls, family: Family, typical: Affine, uniform_start: bool) -> "Loads":
        """`typical` is the stage matrix with weights of the usual sizes, the capacity's last."""
        scales = typical.row_scales[0].sqrt()
        ones = scales.new_ones(())
        vectors, shares = family.loads, ratio(ones, norm(scales * family.loads))
        if uniform_start:
            sums = np.stack([_row_sums(term) for term in family.matrices])
            present = np.flatnonzero(sums.any(1))
            own, weights = torch.from_numpy(sums[present]), typical.weights[0, present].abs()
            # They share one factor, so that a term whose sums are only rounding stays small.
            size = (weights * norm(scales * own)).norm()
            vectors = torch.cat(promoted(vectors, own))
            shares = torch.cat([shares, ratio(weights, size)])
        return cls(vectors, scales, shares)

    @cached_property
    def _inverse(self) -> Tensor:
        scaled = self.scales * self.vectors
        sizes = ratio(self.scales.new_ones(()), norm(scaled))
        return torch.linalg.pinv(sizes[:, None] * scaled, rtol=1e-10) * sizes

    def of_start(self, matrix: Matrix, u0: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Fit `A u0` by the loads. Returns their weights, (count, loads), and the misfit."""
        size, fits, misfits = max(8, _BLOCK_VALUES // matrix.size), [], []
        for first in range(0, count, size):
            rows = slice(first, min(first + size, count))
            own, u = matrix.select(rows), take(u0, rows).expand(rows.stop - first, -1)
            image, inverse, vectors = promoted(
                self.scales * own.apply(u), self._inverse, self.vectors
            )
            fits.append(image @ inverse)
            left = norm(image - self.scales * (fits[-1] @ vectors))
            noise = ROUND_OFF * norm(self.scales * own.magnitudes * u)
            misfits.append(ratio((left - noise).clamp(min=0), norm(image)))
        return torch.cat(fits), torch.cat(misfits)


def _row_sums(term: scipy.sparse.csr_array) -> np.ndarray:
    sums = term.sum(1)
    return np.where(abs(sums) > ROUND_OFF * abs(term).sum(1), sums, 0)

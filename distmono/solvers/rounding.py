"""How far round-off alone moves the solution of a system."""

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import norm, ratio
from distmono.core.devices import moved
from distmono.linalg import Matrix

EPSILON = torch.finfo(torch.float64).eps


def unitless(matrix: Matrix, u: Tensor) -> Tensor:
    """Return `u` in the units that balance the matrix's columns."""
    return u if matrix.balance is None else u / matrix.balance.columns


def row_sizes(matrix: Matrix) -> Tensor:
    """Return the size of the terms in each row of `A u`, for a `u` whose `unitless` form is one."""
    if matrix.balance is None:
        return matrix.magnitudes
    return ratio(matrix.balance.rows.new_ones(()), matrix.balance.rows)


def noise(matrix: Matrix, u: Tensor) -> Tensor:
    """Bound the plain and scaled residual norms that rounding `u` would cause, as (samples, 2)."""
    y = unitless(matrix, u)
    return EPSILON * torch.stack([norm(row_sizes(matrix) * y), norm(y)], 1)


def probe(matrix: Matrix, like: Tensor) -> Tensor:
    """Return a right-hand side, shaped as `like` is, that mimics the round-off in a product.

    It is that of a `u` whose `unitless` form has a norm of one. So the `unitless` norm of its
    solution is the relative error that round-off causes, whichever method is used.
    """
    draws = np.random.default_rng(0).standard_normal(matrix.shape)
    signs = moved(torch.from_numpy(EPSILON * draws / np.linalg.norm(draws)), like.device)
    return matrix.project((row_sizes(matrix) * signs).to(like.dtype).expand_as(like).contiguous())

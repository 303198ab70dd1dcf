"""Scales for the rows and columns of matrices whose unknowns come in very different units."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from distmono.core.arrays import ratio

UNEVEN = 1e3
"""The ratio between two scales beyond which a matrix counts as badly scaled."""

_MOST_SWEEPS = 200
_CLOSE_ENOUGH = 1.2  # the factor within which every column must sum to one

Apply = Callable[[Tensor], Tensor]


class Balance(NamedTuple):
    """Scales R and C for which the rows of `R |A| C` sum to one, and its columns nearly so.

    `u / columns` is then free of units. Both are (samples or 1, *shape), and `rows` is zero for an
    empty row.
    """

    rows: Tensor
    columns: Tensor


def mixes_units(diagonal: Tensor, magnitudes: Tensor, absolute: Apply, transposed: Apply) -> Tensor:
    """Mark the matrices that scaling the rows alone may not balance, (samples,).

    Scaling the rows is enough where each has a strong diagonal entry. It also is beside constraints
    on such unknowns, whose diagonal entries are zero, unless a multiplier's column is left tiny.

    Args:
        diagonal: The absolute values on the diagonal. `magnitudes` are the sums along the rows.
        absolute: The product with `|A|`. `transposed` is that with its transpose.
    """
    weak = UNEVEN * diagonal < magnitudes
    if not weak.any():
        return weak.any(1)
    constraint = (diagonal == 0) & (absolute(weak.double()) == 0)
    visible = UNEVEN * transposed(_inverse(magnitudes)) > 1
    return (weak & ~(constraint & visible)).any(1)


def balanced(
    wanted: Tensor, magnitudes: Tensor, absolute: Apply, transposed: Apply
) -> Balance | None:
    """Balance the matrices marked `wanted` by Sinkhorn and Knopp's iteration.

    Balancing sums, unlike balancing the largest entries, brings out a block that is tiny beside
    its neighbours, such as a small viscosity beside a gradient. A matrix keeps columns of one if
    they would come out nearly even, or if its pattern is singular and so admits no balance. The
    result is None if all do.
    """
    columns, going = torch.ones_like(magnitudes), wanted
    for _ in range(_MOST_SWEEPS):
        if not going.any():
            break
        sums = columns * transposed(_inverse(absolute(columns)))
        sums = sums.where(sums != 0, 1)
        going = going & ~(sums.maximum(1 / sums).amax(1) <= _CLOSE_ENOUGH)
        columns = torch.where(going[:, None], columns / sums, columns)
    uneven = ~going & (columns.amax(1) > UNEVEN * columns.amin(1))
    if not uneven.any():
        return None
    columns = torch.where(uneven[:, None], columns / columns.amax(1, keepdim=True), 1)
    return Balance(_inverse(absolute(columns)), columns)


def _inverse(values: Tensor) -> Tensor:
    return ratio(values.new_ones(()), values)

"""How kernels are compiled, and what several of them share."""

from typing import Any

import numba
import numpy as np
from torch import Tensor

from distmono.core.arrays import as_numpy

# Sums may be reordered so that loops vectorise, but NaN and infinity keep their meaning.
kernel: Any = numba.njit(
    cache=True, nogil=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy"
)

index: Any = numba.uint64
"""Kernels index with unsigned numbers, or numba's check for negative ones stops vectorisation."""


def as_boxes(batch: Tensor) -> np.ndarray:
    """A batch as a contiguous array with three grid axes, so that one kernel serves 1D to 3D."""
    shape = (len(batch), *[1] * (4 - batch.ndim), *batch.shape[1:])
    return as_numpy(batch.contiguous()).reshape(shape)


@kernel
def gives_up(steps: int, excess: float, earlier: float, patience: float) -> bool:
    """`solvers.method.gives_up` for one sample, when `steps` is a power of two."""
    left = steps / 2 * np.log(excess) / np.log(earlier / excess)
    return steps >= max(4, patience / 5) and not 0 <= left <= patience

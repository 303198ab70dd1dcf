"""How kernels are compiled."""

from typing import Any

import numba

# Sums may be reordered so that loops vectorise, but NaN and infinity keep their meaning.
kernel: Any = numba.njit(
    cache=True, nogil=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy"
)

index: Any = numba.uint64
"""Kernels index with unsigned numbers, or numba's check for negative ones stops vectorisation."""

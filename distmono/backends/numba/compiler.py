"""How kernels are compiled, and when they take over from the torch forms."""

from typing import Any

import numba
import torch
from torch import Tensor

# Sums may be reordered so that loops vectorise, but NaN and infinity keep their meaning.
kernel: Any = numba.njit(
    cache=True, nogil=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy"
)

index: Any = numba.uint64
"""Kernels index with unsigned numbers, or numba's check for negative ones stops vectorisation."""

_DEVICES = {"cpu"}


def runs_compiled(*tensors: Tensor) -> bool:
    """Whether a kernel can work on these tensors: they are on the CPU and need no gradient."""
    differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    return tensors[0].device.type in _DEVICES and not differentiated

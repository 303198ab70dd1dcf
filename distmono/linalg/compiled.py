"""How kernels are compiled, and when they take over from the torch forms."""

import numba
import torch
from torch import Tensor

# Sums may be reordered so that loops vectorise, but NaN and infinity keep their meaning.
kernel = numba.njit(
    cache=True, nogil=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy"
)

_DEVICES = {"cpu"}


def runs_compiled(*tensors: Tensor) -> bool:
    """Whether a kernel can work on these tensors: they are on the CPU and need no gradient."""
    differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    return tensors[0].device.type in _DEVICES and not differentiated

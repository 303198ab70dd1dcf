"""Where fitting may use bfloat16 or TF32, which are much faster on hardware that has them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 natively. Emulating it would be slower than single."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and native()


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32, in which a GPU rounds the factors of float32 products to 11 bits.

    Residuals and a tree's distances are in double precision, which this never touches.
    """
    matmul = torch.backends.cuda.matmul
    name, value = "fp32_precision", "tf32" if allowed else "ieee"
    if not hasattr(matmul, name):  # before torch 2.9
        name, value = "allow_tf32", allowed  # type: ignore[assignment]
    usual = getattr(matmul, name)
    setattr(matmul, name, value)
    try:
        yield
    finally:
        setattr(matmul, name, usual)

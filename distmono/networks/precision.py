"""Where fitting may use bfloat16 or TF32, which are much faster on hardware that has them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 natively. Emulating it would be slower than single."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and native()


class _Switches:
    """torch's switches for TF32, which all threads share.

    They follow the latest request that is still open, and are the user's own when none is.
    """

    def __init__(self) -> None:
        products, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        self._owners: list[Any] = [products, cudnn]
        self._name, self._values = "allow_tf32", dict[bool, Any]({True: True, False: False})
        if hasattr(products, "fp32_precision"):  # from torch 2.9
            self._owners = [products, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
            self._name, self._values = "fp32_precision", {True: "tf32", False: "ieee"}
        self._lock = threading.Lock()
        self._requests: dict[object, bool] = {}
        self._usual: list[Any] = []

    def open(self, key: object, allowed: bool) -> None:
        with self._lock:
            if not self._requests:
                self._usual = [getattr(owner, self._name) for owner in self._owners]
            self._requests[key] = allowed
            self._set()

    def close(self, key: object) -> None:
        with self._lock:
            del self._requests[key]
            self._set()

    def _set(self) -> None:
        values = self._usual
        if self._requests:
            latest = next(reversed(self._requests.values()))
            values = [self._values[latest]] * len(self._owners)
        for owner, value in zip(self._owners, values, strict=True):
            setattr(owner, self._name, value)


_switches = _Switches()


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32, in which a GPU rounds the factors of float32 products to 11 bits.

    It covers matrix products, convolutions and recurrent layers. Residuals and a tree's distances
    are in double precision, which this never touches.
    """
    key = object()
    _switches.open(key, allowed)
    try:
        yield
    finally:
        _switches.close(key)

"""The kernels, once for each kind of device. A system takes its backend when it is made."""

from functools import cache

from torch import device as Device  # Here `torch` is the name of a backend.

from distmono.backends.numba import Host, NumbaBackend
from distmono.backends.outcome import FusedSolve, Goal, Iterates
from distmono.backends.torch import Backend
from distmono.backends.triton import TritonBackend, why_unusable

BACKENDS: dict[str, Backend] = {"cpu": NumbaBackend()}
"""The backend of each device type that has a fixed one.

Otherwise a GPU gets Triton's if that can run, and any other device the reference backend.
"""


def for_device(device: Device) -> Backend:
    return BACKENDS.get(device.type) or (_for_gpus() if device.type == "cuda" else Backend())


@cache
def _for_gpus() -> Backend:
    return Backend() if why_unusable() else TritonBackend()

"""The kernels, once for each kind of device. A system takes its backend when it is made."""

from torch import device as Device  # Here `torch` is the name of a backend.

from distmono.backends.numba import Host, NumbaBackend
from distmono.backends.outcome import FusedSolve, Goal, Iterates
from distmono.backends.torch import Backend

BACKENDS: dict[str, Backend] = {"cpu": NumbaBackend()}
"""By the type of a device. Any other type gets the reference, which is plain torch."""


def for_device(device: Device) -> Backend:
    return BACKENDS.get(device.type) or Backend()

"""Selection of the CPU or a GPU, and transfers between them."""

import copy
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from distmono.core.errors import InputError

Device: TypeAlias = str | torch.device
"""One of "auto", "cpu", "cuda" and "cuda:N"."""

CPU = torch.device("cpu")

WORTH_A_GPU = 2**17
"""The fewest values in a batch for which "auto" moves NumPy arrays to a GPU."""

MOST_TO_INVERT = 2**13
"""The most unknowns for which a GPU keeps a dense inverse, not sparse factors on the host."""

_MOST_PINNED = 2**28  # bytes of one copy; torch never gives pinned memory back

Weights = TypeVar("Weights")

_chosen: ContextVar[str] = ContextVar("device", default="auto")
_copies = WeakIdKeyDictionary()
_copying, _loading = threading.Lock(), threading.Lock()


def checked(device: Device) -> str:
    """Validate a device's name and return it. The device need not exist on this machine."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name := str(device)):
        raise InputError(f'device is "auto", "cpu", "cuda" or "cuda:N", not {device!r}')
    return name


@contextmanager
def using(device: Device) -> Iterator[None]:
    """Make "auto" mean `device` inside the block.

    This is how commands, fits and Ray's workers select their device.
    """
    token = _chosen.set(wanted(device))
    try:
        yield
    finally:
        _chosen.reset(token)


def wanted(device: Device = "auto") -> str:
    """Return the name of `device` or, for "auto", the name that an enclosing `using` has set.

    The result is "auto" if neither names a device.
    """
    return _chosen.get() if (name := checked(device)) == "auto" else name


@cache
def has_gpus() -> bool:
    """Whether the driver lists a GPU.

    Unlike `gpus`, it does not initialise CUDA, which a forked child could then not use.
    """
    return torch.cuda.device_count() > 0


def gpus() -> list[torch.device]:
    """The GPUs that torch can use, the current one first."""
    if not torch.cuda.is_available():
        return []
    count, first = torch.cuda.device_count(), torch.cuda.current_device()
    return [torch.device("cuda", (first + n) % count) for n in range(count)]


def every(device: Device = "auto") -> list[torch.device]:
    """The devices that a name stands for: "cuda" is every GPU, and so is "auto" if there is one."""
    if (name := wanted(device)) == "cpu":
        return [CPU]
    if name == "auto":
        return gpus() or [CPU]
    if not (found := gpus()):
        raise InputError(f"the device {name} is not there: {why_no_gpu()}")
    if name != "cuda" and int(name.partition(":")[2]) >= len(found):
        raise InputError(f"the device {name} is not there: torch sees {len(found)} GPU(s)")
    return found if name == "cuda" else [torch.device("cuda", int(name.partition(":")[2]))]


def resolve(device: Device = "auto") -> torch.device:
    """Return the device that a name stands for, or the first if it stands for several."""
    return every(device)[0]


def for_batch(device: Device, home: torch.device, movable: bool) -> list[torch.device]:
    """Return the devices on which to process a batch that is stored on the device `home`.

    "auto" moves a batch from the CPU to a GPU only if it is `movable`.
    """
    name = wanted(device)
    if home.type != "cpu" and (checked(device) == "auto" or name == home.type):
        return [home]
    return [home] if name == "auto" and not movable else every(name)


def why_no_gpu() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    return "torch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES"


def free_bytes(device: torch.device) -> int:
    """Return a GPU's free memory, including what torch's allocator holds but is not using."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def moved(values: Tensor, device: torch.device) -> Tensor:
    """Return `values.to(device)`, without materialising broadcast axes.

    A copy from the host to a GPU is asynchronous, unless it is too large to pin.
    """
    if values.device == device:
        return values
    core = values
    if not values.requires_grad:  # Otherwise each element has a gradient of its own.
        core = values[tuple(slice(1 if step == 0 else None) for step in values.stride())]
    pinned = core.is_cpu and device.type == "cuda" and core.nbytes <= _MOST_PINNED
    if pinned:
        # Pinning keeps the strides, and cannot copy into a tensor whose elements overlap.
        core = core.contiguous().pin_memory()
    return core.to(device, non_blocking=pinned).expand_as(values)


def resident(weights: Weights, device: torch.device) -> Weights:
    """Return a tensor or a module on `device`, as a cached copy that is renewed if it changes.

    The copy lives as long as the original, which stays where it is for other threads. Anything
    else, such as a function, is returned as it is.
    """
    if isinstance(weights, Tensor):
        if weights.device == device:
            return weights
        parts: list[Tensor] = [weights]
    else:
        parts = (
            [*weights.parameters(), *weights.buffers()] if isinstance(weights, nn.Module) else []
        )
        if all(part.device == device for part in parts):
            return weights
    versions = [0 if part.is_inference() else part._version for part in parts]
    return _kept(weights, device, versions)


def resident_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Return a NumPy array as a tensor on `device`, cached. The array must never change."""
    return torch.from_numpy(array) if device.type == "cpu" else _kept(array, device, [])


def _kept(original: Any, device: torch.device, versions: list[int]) -> Any:
    # Without the lock, a second copy could free the one that another stream's kernel is reading.
    with _copying:
        copies = _copies.setdefault(original, {})
        if device not in copies or copies[device][0] != versions:
            copies[device] = versions, _uploaded(original, device)
        return copies[device][1]


@torch.inference_mode(False)  # or the copy could never carry a gradient later
def _uploaded(original: Any, device: torch.device) -> Any:
    """Return a copy on `device`, and wait for it, so that any stream may use it."""
    if isinstance(original, nn.Module):
        return copy.deepcopy(original).to(device)
    return torch.as_tensor(original).detach().to(device)


@contextmanager
def own_stream(device: torch.device, number: int) -> Iterator[None]:
    """Run the block on CUDA stream `number`, and synchronise that stream at the end.

    With one stream per thread, one thread's copies overlap another's computation.
    """
    with _loading:
        _load_linear_algebra(device)
        stream = _stream(device, number)
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


@cache
def _load_linear_algebra(device: torch.device) -> None:
    """Make a first call to `torch.linalg`, which fails if several threads make it at once."""
    torch.linalg.inv_ex(torch.ones(1, 1, device=device))


@cache
def _stream(device: torch.device, number: int) -> torch.cuda.Stream:
    """Return a cached CUDA stream, since torch keeps freed memory for the stream that used it."""
    return torch.cuda.Stream(device)

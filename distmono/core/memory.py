"""Checks of free memory, and an allocator that avoids page faults on large arrays."""

import math
import weakref
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import psutil

from distmono.core.errors import InputError

if TYPE_CHECKING:  # Reading a file asks how much memory is free, and should not wait for torch.
    import torch
    from torch import Tensor

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_UNCAPPED = 1 << 60
_ALWAYS_FITS = 16 << 20  # Less is not worth the time that asking takes.
_CACHE_LINE, _HUGE_PAGE = 64, 2 << 20
_SMALLEST_KEPT, _LARGEST_KEPT = 128 << 10, 40 << 20  # glibc reuses smaller blocks itself
# The next batch usually has the shape of the last, so it takes over that one's memory.
_idle_small, _idle_large = deque[np.ndarray](maxlen=12), deque[np.ndarray](maxlen=8)


class OutOfMemory(InputError):
    """Raised before work starts, if it would need more memory than is free."""


def available() -> int:
    """Return the bytes that this process can still allocate, within its cgroup and its rlimits."""
    free, process = [psutil.virtual_memory().available], psutil.Process()
    for limit in _cgroup_limits():
        with suppress(OSError, ValueError):  # It says "max", or the group has gone.
            if (cap := int(limit.read_text())) < _UNCAPPED:
                free.append(cap - _anonymous(limit.with_name("memory.stat").read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        for kind, taken in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
            if (cap := process.rlimit(kind)[0]) > 0:
                free.append(cap - getattr(process.memory_info(), taken))
    return max(0, min(free))


@cache
def _cgroup_limits() -> list[Path]:
    """Return the memory-limit files of this process's cgroup and of its ancestors.

    Slurm and systemd nest cgroups, so a limit may be set at any level.
    """
    limits = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            limits += [_CGROUPS / controllers / folder / name for folder in (own, *own.parents)]
    return [limit for limit in limits if limit.exists()]


def _anonymous(statistics: str) -> int:
    """Return a cgroup's anonymous memory in bytes, which omits the reclaimable page cache."""
    counts = dict(map(str.split, statistics.splitlines()))
    return int(counts.get("anon") or counts["total_rss"])


def require(size: float, what: str) -> None:
    """Raise `OutOfMemory` unless `size` bytes are free. `what` names the work in the message."""
    if size > _ALWAYS_FITS and size > (free := available()):
        raise OutOfMemory(
            f"{what} would take {size / 1e9:.3g} GB, but {free / 1e9:.3g} GB are free"
        )


def empty(shape: tuple[int, ...], like: "Tensor") -> "Tensor":
    """Return an uninitialised tensor as `like.new_empty` does, but with fewer page faults.

    A large tensor on the CPU reuses a freed buffer, or is aligned for huge pages.
    """
    if not like.is_cpu or math.prod(shape) * like.element_size() < _SMALLEST_KEPT:
        return like.new_empty(shape)
    import torch

    # Torch keeps this very object for as long as any view of the tensor lives.
    return torch.from_numpy(empty_array(shape, _numpy_type(like.dtype)))


def empty_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised array as `empty` does. It must outlive any NumPy view of it."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_KEPT:
        return np.empty(shape, dtype)
    large = size >= 2 * _HUGE_PAGE
    idle, boundary = (_idle_large, _HUGE_PAGE) if large else (_idle_small, _CACHE_LINE)
    room = _room(size, idle, boundary)
    array = room.view(dtype).reshape(shape)
    if size <= _LARGEST_KEPT:
        # At exit it would also run for an array that is still in use.
        weakref.finalize(array, idle.append, room).atexit = False
    return array


@cache
def _numpy_type(dtype: "torch.dtype") -> np.dtype:
    import torch

    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def _room(size: int, idle: deque[np.ndarray], boundary: int) -> np.ndarray:
    with suppress(IndexError):  # Another thread took the last one.
        for _ in range(len(idle)):
            if len(room := idle.pop()) == size:  # The latest is the likeliest to be in the cache.
                return room
            idle.appendleft(room)
    # NumPy asks for huge pages, but only aligned memory gets them.
    ragged = np.empty(size + 2 * boundary, np.uint8)
    start = -ragged.ctypes.data % boundary
    return ragged[start : start + size]


def copied(values: "Tensor") -> "Tensor":
    """Return a contiguous copy. Systems need one, since callers may overwrite their arrays."""
    if values.nbytes < _SMALLEST_KEPT and values.is_contiguous():
        return values.clone()
    return empty(values.shape, values).copy_(values)

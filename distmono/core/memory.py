"""How much memory is free, and an allocator that spares large arrays their page faults."""

import math
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from distmono.core.errors import InputError

_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = [
    (_CGROUP / "memory.max", _CGROUP / "memory.stat"),
    (_CGROUP / "memory/memory.limit_in_bytes", _CGROUP / "memory/memory.stat"),
]
_ALWAYS_FITS = 16 << 20  # Less is not worth the time that asking takes.
_HUGE_PAGE = 2 << 20
_LARGEST_KEPT = 40 << 20
# The next batch usually has the shape of the last, so it takes over that one's memory.
_idle: deque[np.ndarray] = deque(maxlen=8)


class OutOfMemory(InputError):
    """Work was not begun, because it would need more memory than is free."""


def available() -> int:
    """The bytes that this process can still take, within any cap on its cgroup or itself."""
    free, process = [psutil.virtual_memory().available], psutil.Process()
    for limit, used in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # There is no such file, or it says "max".
            free.append(int(limit.read_text()) - _anonymous(used.read_text()))
    if hasattr(process, "rlimit") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free.append(cap - process.memory_info().vms)
    return min(free)


def _anonymous(statistics: str) -> int:
    """A cgroup's memory without its cache of files, which the kernel can take back."""
    counts = dict(map(str.split, statistics.splitlines()))
    return int(counts.get("anon") or counts["total_rss"])


def require(size: float, what: str) -> None:
    if size > _ALWAYS_FITS and size > (free := available()):
        raise OutOfMemory(
            f"{what} would take {size / 1e9:.3g} GB, but {free / 1e9:.3g} GB are free"
        )


def empty(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Like `like.new_empty`, but in memory that is used already or comes in huge pages."""
    size = math.prod(shape) * like.element_size()
    if not like.is_cpu or size < 2 * _HUGE_PAGE:
        return like.new_empty(shape)
    room = _room(size)
    # Torch keeps this very object for as long as any view of the tensor lives.
    array = room.view(like.new_empty(0).numpy(force=True).dtype).reshape(shape)
    if size <= _LARGEST_KEPT:
        weakref.finalize(array, _idle.append, room)
    return torch.from_numpy(array)


def _room(size: int) -> np.ndarray:
    with suppress(IndexError):  # Another thread took the last one.
        for _ in range(len(_idle)):
            if len(room := _idle.popleft()) == size:
                return room
            _idle.append(room)
    # NumPy asks for huge pages, but only aligned memory gets them.
    ragged = np.empty(size + 2 * _HUGE_PAGE, np.uint8)
    start = -ragged.ctypes.data % _HUGE_PAGE
    return ragged[start : start + size]


def copied(values: Tensor) -> Tensor:
    """A contiguous copy, which a system needs since callers refill their arrays for the next."""
    return empty(values.shape, values).copy_(values)

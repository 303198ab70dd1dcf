"""An allocator that reuses large arrays, since page faults take longer than filling one."""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_LARGEST_KEPT = 40 << 20
# The next batch usually has the shape of the last, so it takes over that one's memory.
_idle: deque[np.ndarray] = deque(maxlen=5)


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

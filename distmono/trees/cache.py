"""A least-recently-used cache of the leaves of a tree."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

Value = TypeVar("Value")


class LeafCache(Generic[Value]):
    """An LRU cache that reads and decodes a leaf's file when the leaf is first needed.

    Args:
        read: Gives the content of a leaf's file.
        decode: Turns that content into a value on a device.
        memory: The most bytes of content to keep, though one leaf always stays. None is no limit.
    """

    def __init__(
        self,
        read: Callable[[int], bytes],
        decode: Callable[[bytes, torch.device], Value],
        memory: int | None = None,
    ) -> None:
        self.read, self.memory, self._decode = read, memory, decode
        self._held: OrderedDict[tuple[int, torch.device], tuple[Value, int]] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": OrderedDict(), "_bytes": 0, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def held(self) -> set[int]:
        """The leaves that are in memory."""
        with self._lock:
            return {leaf for leaf, _ in self._held}

    def get(self, leaf: int, device: torch.device) -> Value:
        key = (leaf, device)
        with self._lock:
            if key not in self._held:
                content = self.read(leaf)
                self._bytes += len(content)
                while self._held and self.memory is not None and self._bytes > self.memory:
                    self._bytes -= self._held.popitem(last=False)[1][1]
                # A tensor made in a caller's inference mode could never carry a gradient later.
                with torch.inference_mode(False):
                    self._held[key] = self._decode(content, device), len(content)
            self._held.move_to_end(key)
            return self._held[key][0]


def read_leaf(read: Callable[[str], bytes], name: str, leaf: int) -> bytes:
    """Read a leaf's file from a model. `name` is a format string that takes the leaf's number."""
    return read(name.format(leaf))

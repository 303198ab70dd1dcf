"""The state of a long fit, saved now and then so that a repeated fit carries on from there."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from distmono import files
from distmono.work import team

SECONDS = 60.0


class Checkpoint:
    """Saves and restores the state of one fit in the file `path`; with None, saves nothing.

    The path must identify the fit, its data and its settings. A fit's state is a list of tensors
    that it changes in place, and the device's random state.
    """

    def __init__(self, path: str | None, device: torch.device) -> None:
        self._path, self._saved = path, time.monotonic()
        self._random = torch.cuda if device.type == "cuda" else torch.random
        self._kind = device.type
        self._where = [device] if device.type == "cuda" else []  # for the calls of `_random`

    def resume(self, state: Sequence[Tensor]) -> int:
        """Fill `state` from the file, if there is one, and return how many steps were done."""
        if self._path is None or not files.exists(self._path):
            return 0
        stored = files.read_tensors(self._path)
        for number, tensor in enumerate(state):
            tensor.copy_(stored[str(number)])
        if self._kind in stored:
            self._random.set_rng_state(stored[self._kind], *self._where)
        return int(stored["steps"])

    @property
    def due(self) -> bool:
        if self._path is None or not team.current().leads:
            return False
        return time.monotonic() - self._saved >= SECONDS

    def save(self, state: Sequence[Tensor], steps: int) -> None:
        assert self._path
        own = {"steps": torch.tensor(steps), self._kind: self._random.get_rng_state(*self._where)}
        files.write_tensors(self._path, {str(n): tensor for n, tensor in enumerate(state)} | own)
        self._saved = time.monotonic()

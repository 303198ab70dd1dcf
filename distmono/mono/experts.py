"""The networks at the leaves, loaded on demand under a memory budget."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from distmono.errors import InputError
from distmono.networks import Blueprint, CoefficientNetwork, load_weights
from distmono.networks.coefficient import PackedNetwork

# An expert's hidden state is many times its input, so it takes this many values at a time.
_CHUNK = 1 << 18
# Small experts run side by side while their weights, and their rows, still fit in cache.
_STACK_BYTES = 1 << 20
_STACK_ROWS = 64


class _Standardised(nn.Module):
    """Shows any network its leaf's data with no mean and unit spread."""

    x_mean: Tensor
    x_spread: Tensor
    y_mean: Tensor
    y_spread: Tensor

    def __init__(self, blueprint: Blueprint, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        source, target = blueprint.source, blueprint.target
        self.register_buffer("x_mean", torch.zeros(source.channels, *[1] * source.grid.ndim))
        self.register_buffer("x_spread", torch.ones(()))
        self.register_buffer("y_mean", torch.zeros(target.shape))
        self.register_buffer("y_spread", torch.ones(()))

    def adapt(self, x: Tensor, y: Tensor) -> None:
        self.x_mean.copy_(x.mean([0, *range(2, x.ndim)], keepdim=True)[0])
        self.x_spread.copy_((x - self.x_mean).square_().mean().sqrt().clamp_min(1e-6))
        self.y_mean.copy_(y.mean(0))
        self.y_spread.copy_((y - self.y_mean).square_().mean().sqrt().clamp_min(1e-12))
        if adapt := getattr(self.network, "adapt", None):
            adapt((x - self.x_mean) / self.x_spread, (y - self.y_mean) / self.y_spread)

    def forward(self, x: Tensor) -> Tensor:
        y = self.network((x - self.x_mean) / self.x_spread)
        if y.shape[1:] != self.y_mean.shape:
            raise InputError(
                f"the expert returned shape {tuple(y.shape)}, "
                f"not {(len(x), *self.y_mean.shape)}: (samples, channels, *grid)"
            )
        return self.y_mean + self.y_spread * y


def new_expert(blueprint: Blueprint, seed: int = 0) -> CoefficientNetwork | _Standardised:
    """An expert that has yet to be adapted to its leaf and fitted."""
    network = blueprint.build(seed)
    return network if type(network) is CoefficientNetwork else _Standardised(blueprint, network)


class Experts:
    """Holds the most recently used experts, up to `memory` bytes of weights but at least one.

    `read(leaf)` returns a leaf's safetensors file. All share a blueprint, and so have one size.
    """

    def __init__(
        self, blueprint: Blueprint, read: Callable[[int], bytes], memory: int | None = None
    ) -> None:
        self.blueprint, self.read, self.memory = blueprint, read, memory
        self._size, self._room = 0, sys.maxsize  # known once an expert has been read
        self._held: OrderedDict[tuple[int, torch.device], Any] = OrderedDict()
        self._last_stack: tuple[Any, Any] = None, None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Experts, (self.blueprint, self.read, self.memory)

    def held(self) -> set[int]:
        """The leaves whose experts are in memory."""
        with self._lock:
            return {leaf for leaf, _ in self._held}

    def ask(self, x: Tensor, leaf: Tensor) -> Tensor:
        """Each input's answer from the expert of its leaf."""
        numbers = leaf.numpy(force=True)
        counts, held = np.bincount(numbers), self.held()
        # Experts in memory go first, before loading the others evicts them.
        asked = sorted(counts.nonzero()[0].tolist(), key=lambda number: number not in held)
        turn = np.zeros_like(counts)
        turn[asked] = range(len(asked))
        order, counts = turn[numbers].argsort(kind="stable"), counts[asked]
        packed = isinstance(self.get(asked[0], x.device), PackedNetwork)
        small = packed and 4 * self._size <= _STACK_BYTES
        stacked = small and len(asked) > 1 and counts.max() <= _STACK_ROWS
        y, rows = (self._side_by_side if stacked else self._in_turn)(x, asked, counts, order)
        return y.index_select(0, torch.from_numpy(rows[order.argsort()]).to(x.device))

    def _in_turn(
        self, x: Tensor, asked: list[int], counts: np.ndarray, order: np.ndarray
    ) -> tuple[Tensor, np.ndarray]:
        """Answers, and which row of them belongs to each of the inputs `order`."""
        groups = x.index_select(0, torch.from_numpy(order).to(x.device)).split(counts.tolist())
        rows = max(1, _CHUNK // self.blueprint.source.size)
        answers = [
            self.get(number, x.device)(part)
            for number, group in zip(asked, groups, strict=True)
            for part in group.split(rows)
        ]
        return torch.cat(answers), np.arange(len(order))

    def _side_by_side(
        self, x: Tensor, asked: list[int], counts: np.ndarray, order: np.ndarray
    ) -> tuple[Tensor, np.ndarray]:
        """Like `_in_turn`, with every expert's inputs padded to one length."""
        used = np.arange(counts.max()) < counts[:, None]
        table = np.zeros(used.shape, dtype=np.int64)
        table[used] = order
        step, answers = min(self._room, _STACK_BYTES // self._size), []
        for start in range(0, len(asked), step):
            rows = table[start : start + step]
            inputs = x.index_select(0, torch.from_numpy(rows.ravel()).to(x.device))
            experts = self._together(asked[start : start + step], x.device)
            answers.append(experts(inputs.view(*rows.shape, -1)))
        y = answers[0] if len(answers) == 1 else torch.cat(answers)
        return y.flatten(0, 1), np.flatnonzero(used)

    def _together(self, leaves: list[int], device: torch.device) -> Callable[[Tensor], Tensor]:
        """The next batch often wants the same stack, so it is kept if there is no budget."""
        key, stack = self._last_stack
        if key != (leaves, device):
            with torch.inference_mode(False):
                stack = PackedNetwork.together([self.get(leaf, device) for leaf in leaves])
            if self.memory is None:
                self._last_stack = (leaves, device), stack
        return stack

    def get(self, leaf: int, device: torch.device) -> Any:
        """A leaf's expert, as a function of a batch on `device`."""
        key = (leaf, device)
        with self._lock:
            if key not in self._held:
                if len(self._held) == self._room:
                    self._held.popitem(last=False)
                content = self.read(leaf)
                self._held[key], self._size = self._load(content, device), len(content)
                if self.memory is not None:
                    self._room = max(1, self.memory // self._size)
            self._held.move_to_end(key)
            return self._held[key]

    # Tensors made in a caller's inference mode could never be used for a gradient afterwards.
    @torch.inference_mode(False)
    def _load(self, content: bytes, device: torch.device) -> Callable[[Tensor], Tensor]:
        expert = new_expert(self.blueprint)
        load_weights(expert, safetensors.torch.load(content)).requires_grad_(False).to(device)
        return PackedNetwork(expert) if isinstance(expert, CoefficientNetwork) else expert

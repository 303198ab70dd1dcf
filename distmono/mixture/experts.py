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

from distmono.core.errors import InputError
from distmono.networks import Blueprint, CoefficientNetwork, load_weights
from distmono.networks.packed import PackedNetwork

# An expert's hidden state is many times its input, so it takes this many values at a time.
_CHUNK = 1 << 18
# With fewer bytes of weights than this, calling torch takes longer than the arithmetic.
_SMALL = 1 << 17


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
        order, ends = numbers.argsort(kind="stable"), counts.cumsum().tolist()
        groups = {number: order[ends[number] - counts[number] : ends[number]] for number in asked}
        small = isinstance(self.get(asked[0], x.device), PackedNetwork) and self._size <= _SMALL
        return (self._compiled if small and x.is_cpu and not x.requires_grad else self._torch)(
            x, groups
        )

    def _torch(self, x: Tensor, groups: dict[int, np.ndarray]) -> Tensor:
        order = torch.from_numpy(np.concatenate(list(groups.values()))).to(x.device)
        inputs = x.index_select(0, order).split([len(rows) for rows in groups.values()])
        rows = max(1, _CHUNK // self.blueprint.source.size)
        answers = [
            self.get(number, x.device)(part)
            for number, group in zip(groups, inputs, strict=True)
            for part in group.split(rows)
        ]
        return torch.cat(answers).index_select(0, order.argsort())

    def _compiled(self, x: Tensor, groups: dict[int, np.ndarray]) -> Tensor:
        from distmono.backends.numba.mixture import forward

        inputs, device = x.flatten(1).contiguous().numpy(), x.device
        y = np.empty((len(inputs), self.blueprint.target.size), np.float32)
        for number, rows in groups.items():
            expert = self.get(number, device)
            forward(y, inputs, rows, expert.values, expert.widths)
        return torch.from_numpy(y.reshape(-1, *self.blueprint.target.shape))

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

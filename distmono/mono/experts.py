"""The networks at the leaves, loaded on demand under a memory budget."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from distmono.errors import InputError
from distmono.networks import Blueprint, CoefficientNetwork, load_weights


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

    `read(leaf)` returns a leaf's safetensors file.
    """

    def __init__(
        self, blueprint: Blueprint, read: Callable[[int], bytes], memory: int | None = None
    ) -> None:
        self.blueprint, self.read, self.memory = blueprint, read, memory
        self._held: OrderedDict[tuple[int, torch.device], Callable[[Tensor], Tensor]] = (
            OrderedDict()
        )
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Experts, (self.blueprint, self.read, self.memory)

    def held(self) -> set[int]:
        """The leaves whose experts are in memory."""
        with self._lock:
            return {leaf for leaf, _ in self._held}

    def get(self, leaf: int, device: torch.device) -> Callable[[Tensor], Tensor]:
        key = (leaf, device)
        with self._lock:
            if key not in self._held:
                content = self.read(leaf)
                # Every expert has the same blueprint, and so the same size.
                room = None if self.memory is None else max(1, self.memory // len(content))
                while room is not None and len(self._held) >= room:
                    self._held.popitem(last=False)
                self._held[key] = self._load(content, device)
            self._held.move_to_end(key)
            return self._held[key]

    # Tensors made in a caller's inference mode could never be used for a gradient afterwards.
    @torch.inference_mode(False)
    def _load(self, content: bytes, device: torch.device) -> Callable[[Tensor], Tensor]:
        expert = new_expert(self.blueprint)
        load_weights(expert, safetensors.torch.load(content)).requires_grad_(False).to(device)
        return expert.frozen() if isinstance(expert, CoefficientNetwork) else expert

"""The networks at the leaves, loaded on demand under a memory budget."""

from collections.abc import Callable
from functools import partial

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from distmono import backends
from distmono.core.errors import InputError
from distmono.networks import Blueprint, CoefficientNetwork, Interpolant, load_weights
from distmono.trees.cache import LeafCache


class _Standardised(nn.Module):
    """Wraps a network so that it sees its leaf's data with zero mean and unit variance."""

    x_mean: Tensor
    x_spread: Tensor
    y_mean: Tensor
    y_spread: Tensor

    def __init__(self, blueprint: Blueprint, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        source, target = blueprint.source, blueprint.target
        self.register_buffer("x_mean", torch.zeros(source.channels, *[1] * len(source.shape[1:])))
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


def new_expert(blueprint: Blueprint, seed: int = 0) -> nn.Module:
    """An expert that has yet to be adapted to its leaf and fitted."""
    network = blueprint.build(seed)
    scales_itself = type(network) in (CoefficientNetwork, Interpolant)
    return network if scales_itself else _Standardised(blueprint, network)


class Experts(LeafCache[Callable[[Tensor], Tensor]]):
    """A mixture's experts, which share a blueprint. `read(leaf)` gives a safetensors file."""

    def __init__(
        self, blueprint: Blueprint, read: Callable[[int], bytes], memory: int | None = None
    ) -> None:
        super().__init__(read, partial(_decoded, blueprint), memory)
        self.blueprint = blueprint

    def ask(self, x: Tensor, leaf: Tensor) -> Tensor:
        """The output for each of `x`, (samples, channels, *grid), from the expert of its leaf."""
        numbers = leaf.numpy(force=True)
        counts, held = np.bincount(numbers), self.held()
        # Experts in memory go first, before loading the others evicts them.
        asked = sorted(counts.nonzero()[0].tolist(), key=lambda number: number not in held)
        order, starts = numbers.argsort(kind="stable"), [0, *counts.cumsum().tolist()]
        groups = {number: order[starts[number] : starts[number + 1]] for number in asked}
        expert = partial(self.get, device=x.device)
        return backends.for_device(x.device).ask_experts(x, groups, expert)


def _decoded(
    blueprint: Blueprint, content: bytes, device: torch.device
) -> Callable[[Tensor], Tensor]:
    expert = new_expert(blueprint)
    load_weights(expert, safetensors.torch.load(content)).requires_grad_(False).to(device)
    return expert.packed() if isinstance(expert, CoefficientNetwork) else expert

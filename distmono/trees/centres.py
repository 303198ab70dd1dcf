"""A tree's centres as ReLU MLPs of position, as in the mixture paper's Lemma 1."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from distmono.networks import Schedule, Space, load_weights, optimise, weights

_WIDTH = 32


class CentreNetworks(nn.Module):
    """One MLP for each of `count` centres, stacked so that they run and are fitted together."""

    def __init__(self, space: Space, count: int) -> None:
        super().__init__()
        self.space = space
        generator = torch.Generator().manual_seed(0)
        sizes = list(pairwise([space.features().shape[1], _WIDTH, _WIDTH, space.channels]))
        # Siblings start alike, so that their errors largely cancel in a comparison.
        self.matrices = nn.ParameterList(
            torch.randn(m, n, generator=generator).repeat(count, 1, 1) / math.sqrt(m)
            for m, n in sizes
        )
        self.biases = nn.ParameterList(
            torch.randn(1, n, generator=generator).repeat(count, 1, 1) / 2 for _, n in sizes
        )

    def forward(self, positions: Tensor) -> Tensor:
        """Every centre at `positions`, of shape (centres, positions, channels)."""
        hidden = positions
        for layer, (matrix, bias) in enumerate(zip(self.matrices, self.biases, strict=True)):
            hidden = (hidden.relu() if layer else hidden) @ matrix + bias
        return hidden

    @torch.no_grad()
    def values(self) -> Tensor:
        """The centres' values at the space's points, (centres, space.size)."""
        blocks = [self(positions) for positions in self.space.features().split(1024)]
        return torch.cat(blocks, dim=1).transpose(1, 2).flatten(1)

    def only(self, nodes: Sequence[int]) -> "CentreNetworks":
        networks = CentreNetworks(self.space, len(nodes))
        load_weights(networks, {name: part[list(nodes)] for name, part in weights(self).items()})
        return networks

    @classmethod
    def imitate(cls, space: Space, centres: Tensor, seed: int) -> "CentreNetworks":
        """Fit MLPs to centres that are given by their values."""
        level = centres.mean()
        targets = (centres - level).view(len(centres), space.channels, -1).permute(2, 0, 1)

        def loss(networks: nn.Module, positions: Tensor, wanted: Tensor) -> Tensor:
            return (networks(positions).transpose(0, 1) - wanted).square().mean((1, 2))

        networks, data = cls(space, len(centres)), (space.features(), targets)
        optimise(networks, loss, data, data, Schedule(600, 128, 2e-2, weight_decay=0, seed=seed))
        networks.requires_grad_(False).biases[-1] += level
        return networks

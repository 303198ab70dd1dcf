"""DeepONet: a branch network gives coefficients, and a trunk network the functions they weigh."""

import torch
from torch import Tensor, nn

from distmono.networks.mlp import mlp
from distmono.networks.space import Space


class DeepONet(nn.Module):
    """Branch and trunk have `depth` hidden layers of `width` units, and meet in `rank` terms."""

    positions: Tensor

    def __init__(
        self, source: Space, target: Space, rank: int = 64, width: int = 128, depth: int = 2
    ) -> None:
        super().__init__()
        self.target, self.rank = target, rank
        self.register_buffer("positions", target.features(), persistent=False)
        self.branch = mlp(source.size, rank * target.channels, width, depth)
        self.trunk = mlp(self.positions.shape[1], rank, width, depth)
        self.bias = nn.Parameter(torch.zeros(target.channels, 1))
        # With torch's default scale the trunk starts almost linear, and learns detail slowly.
        with torch.no_grad():
            next(self.trunk.parameters()).mul_(4)

    def forward(self, x: Tensor) -> Tensor:
        coefficients = self.branch(x.flatten(1)).view(x.shape[0], -1, self.rank)
        y = coefficients @ self.trunk(self.positions).T + self.bias
        return y.view(-1, *self.target.shape)

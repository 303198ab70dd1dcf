"""The neural operator of the mixture paper's Definition 2, in full."""

import torch
from torch import Tensor, nn

from distmono.networks.bases import check_basis, make_basis
from distmono.networks.mlp import mlp
from distmono.networks.space import Space


class FiniteRankNetwork(nn.Module):
    """A rank-`rank` integral operator, `depth` pointwise tanh layers, and another such operator.

    Each integral operator has a bias function, an MLP of `bias_depth` hidden layers. Hidden
    functions have `width` components and live on the output's grid. Call `adapt` before fitting.
    """

    phi: Tensor
    psi: Tensor
    quadrature: Tensor
    positions: Tensor

    def __init__(
        self,
        source: Space,
        target: Space,
        rank: int = 24,
        width: int = 12,
        depth: int = 2,
        bias_depth: int = 1,
        basis: str = "pod",
    ) -> None:
        super().__init__()
        self.source, self.target, self.basis = source, target, check_basis(basis)
        self.register_buffer("phi", torch.zeros(rank, source.size // source.channels))
        self.register_buffer("psi", torch.zeros(rank, target.size // target.channels))
        self.register_buffer("quadrature", Space(target.points).weights().float(), persistent=False)
        self.register_buffer("positions", target.features(), persistent=False)
        features = self.positions.shape[1]
        # The matrices C[m, n] of the mixture paper's (6a) and (6b), laid side by side.
        self.first = nn.Linear(rank * source.channels, rank * width, bias=False)
        self.last = nn.Linear(rank * width, rank * target.channels, bias=False)
        self.first_bias = mlp(features, width, width, bias_depth, nn.Tanh)
        self.last_bias = mlp(features, target.channels, width, bias_depth, nn.Tanh)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def adapt(self, x: Tensor, y: Tensor) -> None:
        """Choose the scalar bases, which every channel shares. Phi includes its quadrature."""
        inputs, outputs, rank = Space(self.source.points), Space(self.target.points), len(self.phi)
        self.phi.copy_(make_basis(self.basis, inputs, rank, x.flatten(0, 1)) * inputs.weights())
        self.psi.copy_(make_basis(self.basis, outputs, rank, y.flatten(0, 1)))

    def forward(self, x: Tensor) -> Tensor:
        batch, rank = x.shape[0], len(self.phi)
        lifted = self.first((x.flatten(2) @ self.phi.T).flatten(1)).view(batch, rank, -1)
        hidden = self.psi.T @ lifted + self.first_bias(self.positions)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        mixed = self.last(((self.psi * self.quadrature) @ hidden).flatten(1)).view(batch, -1, rank)
        return (mixed @ self.psi + self.last_bias(self.positions).T).view(-1, *self.target.shape)

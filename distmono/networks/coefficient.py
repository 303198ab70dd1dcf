"""The fast special case of the mixture paper's Definition 2: hidden functions are constant."""

import torch
from torch import Tensor, nn

from distmono.backends.torch.mixture import Perceptron
from distmono.networks.bases import check_basis, make_basis, thinned
from distmono.networks.mlp import mlp
from distmono.networks.space import Space


def rows_at_once(space: Space) -> int:
    """How many functions to take at a time, so that their copies stay far smaller than a shard."""
    return max(64, (1 << 18) // space.size)


class CoefficientNetwork(nn.Module):
    """Project on `rank` functions, apply an MLP, and expand in `output_rank` functions.

    Call `adapt` before fitting. The bases span the data's departures from its mean, so on a
    small leaf a low rank goes far.
    """

    encoder: Tensor
    offset: Tensor
    decoder: Tensor
    mean: Tensor

    def __init__(
        self,
        source: Space,
        target: Space,
        rank: int = 32,
        output_rank: int = 32,
        width: int = 64,
        depth: int = 3,
        basis: str = "pod",
    ) -> None:
        super().__init__()
        self.source, self.target, self.basis = source, target, check_basis(basis)
        rank, output_rank = min(rank, source.size), min(output_rank, target.size)
        self.register_buffer("encoder", torch.zeros(rank, source.size))
        self.register_buffer("offset", torch.zeros(rank))
        self.register_buffer("decoder", torch.zeros(output_rank, target.size))
        self.register_buffer("mean", torch.zeros(target.size))
        self.mlp = mlp(rank, output_rank, width, depth, nn.SiLU)

    def adapt(self, x: Tensor, y: Tensor) -> None:
        """Take means, bases and scales from training pairs."""
        x_mean, basis, spread = self._survey(self.source, len(self.encoder), x)
        # One scale for all: whitening would magnify the directions that matter least.
        self.encoder.copy_(basis * self.source.weights() / spread.max().clamp_min(1e-30))
        self.offset.copy_(-self.encoder @ x_mean.to(self.encoder))
        y_mean, basis, spread = self._survey(self.target, len(self.decoder), y)
        self.decoder.copy_(basis * (spread * spread.max()).sqrt()[:, None])
        self.mean.copy_(y_mean)

    def _survey(self, space: Space, rank: int, fields: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean of `fields`, a basis for the centred fields, and their RMS coefficients."""
        mean = fields.flatten(1).mean(0)
        basis = make_basis(self.basis, space, rank, thinned(fields.flatten(1), rank) - mean)
        weighted, blocks = (basis * space.weights()).T.to(mean), fields.split(rows_at_once(space))
        squares = [
            ((some.flatten(1) - mean) @ weighted).double().square().sum(0) for some in blocks
        ]
        return mean, basis, (torch.stack(squares).sum(0) / len(fields)).sqrt().cpu()

    def forward(self, x: Tensor) -> Tensor:
        coefficients = self.mlp(torch.addmm(self.offset, x.flatten(1), self.encoder.T))
        return torch.addmm(self.mean, coefficients, self.decoder).view(-1, *self.target.shape)

    def packed(self) -> Perceptron:
        """The fitted network without its modules, whose overhead would outweigh its arithmetic."""
        linear = [(part.bias, part.weight.T) for part in self.mlp if isinstance(part, nn.Linear)]
        layers = [(self.offset, self.encoder.T), *linear, (self.mean, self.decoder)]
        return Perceptron(layers, self.target.shape)

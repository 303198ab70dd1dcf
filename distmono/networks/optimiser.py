"""AdamW and Muon for a stack of independent networks. A lone network is a stack of one.

Experts are so small that torch's optimisers would take longer than the gradient, and importing
them takes longer than fitting a leaf.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from distmono.networks.precision import has_bfloat16

_BETAS = (0.9, 0.99)
_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
# A smaller matrix has few directions to balance, and AdamW's longer steps serve it better.
_SHORTEST_SIDES = (4, 32)
_LANES = 64


class Optimiser:
    """AdamW or Muon for `parameters`, real tensors whose first axis counts a stack's members.

    With `muon`, weight matrices follow their orthogonalised Nesterov momentum, scaled to the size
    of an AdamW step so that one rate serves both. A member's gradient is clipped to the norm
    `clip`, and ignored if it is not finite. No member affects another, and nothing reads a device.
    """

    def __init__(
        self, parameters: Sequence[Tensor], weight_decay: float, clip: float, muon: bool
    ) -> None:
        self._parameters = [parameter.detach() for parameter in parameters]
        self._decay, self._clip = weight_decay, clip
        # The betas' powers are a tensor, so that a CUDA graph of a step advances them too.
        self._betas = torch.tensor(_BETAS, dtype=torch.float64).to(parameters[0].device)
        self._powers = torch.ones_like(self._betas)
        # Matrices of one shape are orthogonalised together. None stands for AdamW's parameters.
        self._groups: dict[tuple[int, int] | None, list[int]] = defaultdict(list)
        for number, parameter in enumerate(parameters):
            shape = (parameter.shape[1:2].numel(), parameter.shape[2:].numel())
            large = min(shape) >= _SHORTEST_SIDES[0] and max(shape) >= _SHORTEST_SIDES[1]
            self._groups[shape if muon and large else None].append(number)
        self._means = {
            shape: torch.zeros_like(self._joined(self._parameters, numbers))
            for shape, numbers in self._groups.items()
        }
        self._square = torch.zeros_like(self._means.get(None, torch.zeros(0)))

    def moments(self) -> list[Tensor]:
        """The optimiser's state: every tensor that a step changes, except the parameters."""
        return [*self._means.values(), self._square, self._powers]

    def step(self, gradients: Sequence[Tensor], rates: Tensor) -> None:
        """Update the first `len(rates)` members from their `gradients`, each at its own rate."""
        live = len(rates)
        joined = {shape: self._joined(gradients, own) for shape, own in self._groups.items()}
        size = torch.stack([part.norm(dim=1) for part in joined.values()], dim=1).norm(dim=1)
        share = (self._clip / size).clamp_max_(1).nan_to_num_(0)[:, None]
        rates = rates.to(share)[:, None].where(share > 0, 0)
        kept = 1 - rates * self._decay
        for shape, gradient in joined.items():
            gradient, mean = gradient.mul_(share).nan_to_num_(0), self._means[shape][:live]
            change = _muon(gradient, mean, shape) if shape else self._adam(gradient, mean)
            change, start = change.mul_(rates), 0
            for number in self._groups[shape]:
                parameter = self._parameters[number][:live]
                end = start + parameter.shape[1:].numel()
                parameter.mul_(kept.view(-1, *[1] * (parameter.ndim - 1)))
                parameter.sub_(change[:, start:end].view(parameter.shape))
                start = end

    def _adam(self, gradient: Tensor, mean: Tensor) -> Tensor:
        first, second = _BETAS
        square = self._square[: len(mean)]
        mean.lerp_(gradient, 1 - first)
        square.lerp_(gradient.square_(), 1 - second)
        of_mean, of_square = 1 - self._powers.mul_(self._betas)
        return mean / (square / of_square).sqrt_().add_(1e-8).mul_(of_mean)

    @staticmethod
    def _joined(tensors: Sequence[Tensor], numbers: Sequence[int]) -> Tensor:
        """Concatenate the tensors `numbers` as (members, entries).

        Rows are padded so that vector instructions round every row alike.
        """
        rows = [tensors[number].reshape(len(tensors[number]), -1) for number in numbers]
        if padding := -sum(row.shape[1] for row in rows) % _LANES:
            rows.append(rows[0].new_zeros(len(rows[0]), padding))
        return torch.cat(rows, dim=1)


def _muon(gradient: Tensor, momentum: Tensor, shape: tuple[int, int]) -> Tensor:
    ahead = gradient.lerp_(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
    whole = ahead.shape[1] - ahead.shape[1] % math.prod(shape)
    change = orthogonalised(ahead[:, :whole].reshape(-1, *shape))
    return change.reshape(len(ahead), -1).to(ahead.dtype).mul_(0.2 * math.sqrt(max(shape)))


def orthogonalised(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps that bring the singular values of (count, rows, columns) near one."""
    a, b, c = _NEWTON_SCHULZ
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / matrices.flatten(1).norm(dim=1).add_(1e-20)[:, None, None]
    x = x.mT if tall else x
    # Torch picks a kernel for smaller bfloat16 matrices by their number, and rounds differently.
    if x.shape[1] > 16 and has_bfloat16(x.device):
        x = x.bfloat16()
    x = x.contiguous()
    for _ in range(5):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x

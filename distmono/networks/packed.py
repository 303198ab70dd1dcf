"""A fitted coefficient network without its modules, for prediction.

A leaf's arithmetic takes less time than calling torch does. The torch form makes few calls, and
`mono.kernels.forward` makes one.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from distmono.networks.coefficient import CoefficientNetwork


class PackedNetwork:
    """Affine layers, with SiLU after all but the first and the last two."""

    def __init__(self, network: CoefficientNetwork) -> None:
        linear = [(part.bias, part.weight.T) for part in network.mlp if isinstance(part, nn.Linear)]
        layers = [(network.offset, network.encoder.T), *linear, (network.mean, network.decoder)]
        parts = [part.detach() for layer in layers for part in layer]
        values = torch.cat([part.flatten() for part in parts])
        pieces = values.split([part.numel() for part in parts])
        self._parts = [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
        self.values = values.numpy() if values.is_cpu else None
        self.widths = np.array([network.source.size, *(len(bias) for bias, _ in layers)])
        self._output = network.target.shape

    def __call__(self, x: Tensor) -> Tensor:
        values = x.flatten(1)
        for at in range(0, len(self._parts), 2):
            values = torch.addmm(self._parts[at], values, self._parts[at + 1])
            if 0 < at < len(self._parts) - 4:
                values = silu(values)
        return values.view(-1, *self._output)

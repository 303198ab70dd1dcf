"""A fitted coefficient network without its modules, for prediction.

A leaf's arithmetic takes less time than calling torch does. The torch form makes few calls, and a
kernel makes one.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from distmono.linalg.compiled import index, kernel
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
        self._values = values.numpy() if values.is_cpu else None
        self._widths = np.array([network.source.size, *(len(bias) for bias, _ in layers)])
        self._output = network.target.shape

    def __call__(self, x: Tensor) -> Tensor:
        values = x.flatten(1)
        for at in range(0, len(self._parts), 2):
            values = torch.addmm(self._parts[at], values, self._parts[at + 1])
            if 0 < at < len(self._parts) - 4:
                values = silu(values)
        return values.view(-1, *self._output)

    def fill(self, y: np.ndarray, x: np.ndarray, rows: np.ndarray) -> None:
        """Write the answers for some `rows` of the flat inputs `x` into those rows of `y`."""
        _forward(y, x, rows, self._values, self._widths)


@kernel
def _forward(
    y: np.ndarray, x: np.ndarray, rows: np.ndarray, weights: np.ndarray, widths: np.ndarray
) -> None:
    values, at = np.empty((len(rows), widths[0]), np.float32), 0
    for i, row in enumerate(rows):
        for k in range(index(widths[0])):
            values[i, k] = x[row, k]
    for layer in range(len(widths) - 1):
        n, m = widths[layer], widths[layer + 1]
        bias, matrix = weights[at : at + m], weights[at + m : at + m + n * m].reshape(n, m)
        values, at = values @ matrix, at + m + n * m
        for i in range(len(rows)):
            for k in range(index(m)):
                values[i, k] += bias[k]
        if 0 < layer < len(widths) - 3:
            _silu(values.ravel())
    for i, row in enumerate(rows):
        for k in range(index(widths[-1])):
            y[row, k] = values[i, k]


@kernel
def _silu(values: np.ndarray) -> None:
    """The library's exp does not vectorise, so this squares a short series eight times."""
    for i in range(index(len(values))):
        t = min(max(-values[i], -30.0), 30.0) / 256
        power = 1 + t * (1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t / 120))))
        for _ in range(8):
            power *= power
        values[i] /= np.float32(1 + power)

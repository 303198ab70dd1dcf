"""The multilayer perceptron of the mixture paper's Definition 1."""

from itertools import pairwise

from torch import nn


def mlp(
    inputs: int, outputs: int, width: int, depth: int, activation: type[nn.Module] = nn.GELU
) -> nn.Sequential:
    """`depth` hidden layers of `width` units, then a linear one."""
    sizes = [inputs, *[width] * depth]
    hidden = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*hidden, nn.Linear(sizes[-1], outputs))

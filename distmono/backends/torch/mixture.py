"""The two steps of a prediction, in torch: down the tree, and through each input's expert."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_FEW_NODES = 32  # for one product with all the centres to beat a product a node
_CHUNK = 1 << 18  # values an expert takes at a time, since its hidden state is many times more


def descend(
    points: Tensor, directions: Tensor, sizes: np.ndarray, onward: np.ndarray
) -> np.ndarray:
    """The leaf node of each of `points`, (samples, values), in a tree whose root has children.

    A point steps from a node to the child in `onward[node]` for which `directions[child] . point
    + sizes[child]` is least, the first on a tie. Rows are padded with their first entry, and a
    leaf leads to itself.
    """

    def scores(some: Tensor, nodes: Any) -> np.ndarray:
        products = some.double() @ directions[nodes].to(some.device).T
        return products.numpy(force=True) + sizes[nodes]

    nodes = np.zeros(len(points), np.int64)
    every = scores(points, slice(None)) if len(onward) <= _FEW_NODES else None
    waiting = [(0, np.arange(len(points)))]
    for node, rows in waiting:
        nodes[rows] = node
        if onward[node, 0] != node and len(rows):
            children = list(dict.fromkeys(onward[node].tolist()))
            found = scores(points[rows], children) if every is None else every[rows][:, children]
            closest = found.argmin(1)
            waiting += [(child, rows[closest == place]) for place, child in enumerate(children)]
    return nodes


def ask_experts(
    x: Tensor, groups: Mapping[int, np.ndarray], expert: Callable[[int], Any]
) -> Tensor:
    """The outputs for `x`, whose rows `groups[leaf]` go through the function `expert(leaf)`."""
    order = torch.from_numpy(np.concatenate(list(groups.values()))).to(x.device)
    inputs = x.index_select(0, order).split([len(rows) for rows in groups.values()])
    answers = [
        expert(leaf)(part)
        for leaf, group in zip(groups, inputs, strict=True)
        for part in group.split(max(1, _CHUNK // x[0].numel()))
    ]
    return torch.cat(answers).index_select(0, order.argsort())


class Perceptron:
    """Affine `layers` of (bias, matrix), with SiLU after all but the first and the last two.

    `weights` holds them end to end, for a kernel. An output is given the shape `shape`.
    """

    def __init__(self, layers: Sequence[tuple[Tensor, Tensor]], shape: tuple[int, ...]) -> None:
        parts = [part.detach() for layer in layers for part in layer]
        self.weights, self.shape = torch.cat([part.flatten() for part in parts]), shape
        pieces = self.weights.split([part.numel() for part in parts])
        self._parts = [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
        self.widths = np.array([len(layers[0][1]), *(len(bias) for bias, _ in layers)])

    def __call__(self, x: Tensor) -> Tensor:
        values = x.flatten(1)
        for at in range(0, len(self._parts), 2):
            values = torch.addmm(self._parts[at], values, self._parts[at + 1])
            if 0 < at < len(self._parts) - 4:
                values = torch.nn.functional.silu(values)
        return values.view(-1, *self.shape)

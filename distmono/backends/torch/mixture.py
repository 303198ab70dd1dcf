"""The steps of a prediction, in torch: alignment, the tree, and each input's expert."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu
from torch.nn.utils.rnn import pad_sequence

from distmono.core.devices import moved, resident, resident_array

_FEW_NODES = 32  # for one product with all the centres to beat a product a node
# Larger networks and groups have enough arithmetic to run alone, and would only add padding.
_STACK_WEIGHTS, _STACK_ROWS = 1 << 21, 128
_MOST_SCORES = 1 << 25
TIE = 1e-5
"""The share of the largest score by which two may differ and still count as equal."""
_CHUNK = 1 << 18  # values an expert takes at a time, since its hidden state is many times more


def shift(fields: Tensor, angles: Tensor, axis: int) -> Tensor:
    """Shift each sample u(t) to u(t + angle) along an `axis` of period 2 pi, by Fourier phases.

    An even grid cannot hold its highest mode shifted, so that one moves by the nearest whole
    number of cells. The map is then orthogonal, and the opposite angle undoes it.
    """
    n = int(fields.shape[axis])
    modes = torch.arange(n // 2 + 1, device=fields.device)
    phases = angles[:, None] * modes
    if n % 2 == 0:
        whole = (angles.detach() * (n / 2 / math.pi)).round() % 2
        phases = torch.cat([phases[:, :-1], math.pi * whole[:, None]], dim=1)
    phases = phases.view(-1, *[1] * (fields.ndim - 2), n // 2 + 1)
    return multiply_modes(fields, phases.cos(), phases.sin(), axis)


def multiply_modes(fields: Tensor, real: Tensor, imaginary: Tensor, axis: int) -> Tensor:
    """Multiply the Fourier modes along `axis` by `real + i imaginary`, (..., n // 2 + 1)."""
    n, lines = int(fields.shape[axis]), fields.movedim(axis, fields.ndim - 1)
    if not torch.jit.is_tracing():
        spectrum = torch.fft.rfft(lines) * torch.complex(real, imaginary)
        return torch.fft.irfft(spectrum, n).movedim(-1, axis)
    # An exported graph has no complex numbers, so there the transform is two real matrices.
    modes = torch.arange(n // 2 + 1)
    waves = torch.arange(n)[:, None] * modes % n * (2 * math.pi / n)
    even, odd = waves.cos(), waves.sin()
    a, b, counts = lines @ even, lines @ odd, torch.where(2 * modes % n == 0, 1 / n, 2 / n)
    a, b = a * real + b * imaginary, b * real - a * imaginary
    return (a @ (even * counts).T + b @ (odd * counts).T).movedim(fields.ndim - 1, axis)


def phases(rows: Tensor, waves: Tensor) -> tuple[Tensor, Tensor]:
    """Return the phases and the amplitudes of some Fourier modes in `rows`, (samples, values).

    Both are (samples, modes). `waves`, (2 * modes, values), holds each mode's cosine and then its
    sine.
    """
    parts = rows @ waves.T
    cosine, sine = parts[:, ::2], parts[:, 1::2]
    # The small term keeps the gradient finite where there is no such mode.
    return torch.atan2(sine, cosine + 1e-15), (cosine.square() + sine.square()).detach().sqrt()


def likest(rows: Tensor, patterns: Tensor) -> Tensor:
    """Return the index of the pattern that has the largest inner product with each row.

    `rows` is (samples, values), and `patterns` is (patterns, values).
    """
    scores = rows.detach() @ patterns.T
    return first_largest(scores, TIE * scores.abs().amax(1, keepdim=True))


def first_largest(scores: Tensor, tie: Tensor) -> Tensor:
    """Return the index of each row's first score that is within `tie`, (rows, 1), of its largest.

    A symmetric input has equal scores. Round-off, which changes with the size of the batch, must
    not choose among them.
    """
    return torch.minimum(scores, scores.amax(1, keepdim=True) - tie).argmax(1)


def permute(rows: Tensor, index: Tensor, signs: Tensor, element: Tensor) -> Tensor:
    """Apply a signed permutation to each of `rows`, (samples, values).

    A row becomes `signs[g] * row[index[g]]`, where g is its entry of `element`. Element 0 is the
    identity.
    """
    return rows.gather(1, index.index_select(0, element)) * signs.index_select(0, element)


def descend(
    points: Tensor, directions: Tensor, sizes: np.ndarray, onward: np.ndarray
) -> np.ndarray:
    """The leaf node of each of `points`, (samples, values), in a tree whose root has children.

    A point steps from a node to the child in `onward[node]` for which `directions[child] . point
    + sizes[child]` is least, the first on a tie. Rows are padded with their first entry, and a
    leaf leads to itself.
    """
    if not points.is_cpu:
        return _descend_at_once(points, directions, sizes, onward)

    def scores(some: Tensor, nodes: Any) -> np.ndarray:
        products = some.double() @ directions[nodes].T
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


def _descend_at_once(
    points: Tensor, directions: Tensor, sizes: np.ndarray, onward: np.ndarray
) -> np.ndarray:
    """Do what `descend` does with one GPU synchronisation, by scoring every node at once.

    That is faster on a GPU than asking for a few nodes' scores at each level.
    """
    lengths, children = (resident_array(table, points.device) for table in (sizes, onward))
    height, level = 0, np.zeros(1, np.int64)
    while (onward[level, 0] != level).any():  # Some node of this level has children.
        height, level = height + 1, np.unique(onward[level])
    found = []
    for some in points.split(max(1, _MOST_SCORES // max(len(onward), points.shape[1]))):
        scores = torch.addmm(lengths, some.double(), resident(directions, points.device).T)
        nodes = torch.zeros_like(scores[:, 0], dtype=torch.long)
        for _ in range(height):
            rivals = children.index_select(0, nodes)
            nodes = rivals.gather(1, scores.gather(1, rivals).argmin(1, keepdim=True))[:, 0]
        found.append(nodes)
    return torch.cat(found).numpy(force=True)


def ask_experts(
    x: Tensor, groups: Mapping[int, np.ndarray], expert: Callable[[int], Any]
) -> Tensor:
    """Apply `expert(leaf)` to the rows `groups[leaf]` of `x`; return the outputs in x's order."""
    order = moved(torch.from_numpy(np.concatenate(list(groups.values()))), x.device)
    inputs = x.index_select(0, order).split([len(rows) for rows in groups.values()])
    chunk = _CHUNK if x.is_cpu else 16 * _CHUNK
    answers, waiting = list[Tensor](), list[tuple[Perceptron, Tensor]]()
    for leaf, group in zip(groups, inputs, strict=True):
        network = expert(leaf)
        weights = network.weights.numel() if isinstance(network, Perceptron) else math.inf
        stacks = 64 * weights <= _STACK_WEIGHTS and len(group) <= _STACK_ROWS
        if waiting and (not stacks or len(waiting) * weights >= _STACK_WEIGHTS):
            answers += _ask_stack(waiting)
            waiting = []
        if stacks:
            waiting.append((network, group))
        else:
            answers += map(network, group.split(max(1, chunk // x[0].numel())))
    if waiting:
        answers += _ask_stack(waiting)
    return torch.cat(answers).index_select(0, order.argsort())


def _ask_stack(groups: Sequence[tuple["Perceptron", Tensor]]) -> list[Tensor]:
    """Evaluate several networks, each on its own inputs, by one batched product per layer."""
    networks, inputs = zip(*groups, strict=True)
    values = pad_sequence([group.flatten(1) for group in inputs], batch_first=True)
    layers = Perceptron.stacked(networks)
    for layer, (bias, matrix) in enumerate(layers):
        values = torch.baddbmm(bias, values, matrix)
        values = silu(values) if 0 < layer < len(layers) - 2 else values
    return [y[: len(x)].view(-1, *networks[0].shape) for y, x in zip(values, inputs, strict=True)]


class Perceptron:
    """An MLP for inference, whose `layers` are pairs of a bias, (m,), and a matrix, (n, m).

    SiLU follows every layer but the first and the last two. `weights` holds the layers end to end,
    for a kernel. Each output is reshaped to `shape`.
    """

    PADDING = 16
    """How many numbers a kernel may read past the end of `weights`."""

    def __init__(self, layers: Sequence[tuple[Tensor, Tensor]], shape: tuple[int, ...]) -> None:
        parts = [part.detach() for layer in layers for part in layer]
        padded = torch.cat([*(part.flatten() for part in parts), parts[0].new_zeros(self.PADDING)])
        self.weights, self.shape = padded[: -self.PADDING], shape
        pieces = self.weights.split([part.numel() for part in parts])
        self._parts = [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
        self.widths = np.array([len(layers[0][1]), *(len(bias) for bias, _ in layers)])

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self._parts[::2], self._parts[1::2], strict=True))

    @staticmethod
    def stacked(networks: Sequence["Perceptron"]) -> list[tuple[Tensor, Tensor]]:
        """Stack each layer's biases, (networks, 1, m), and matrices, (networks, n, m)."""
        rows, parts = torch.stack([network.weights for network in networks]), networks[0]._parts
        pieces = rows.split([part.numel() for part in parts], dim=1)
        views = [
            p.unflatten(1, (-1, part.shape[-1])) for p, part in zip(pieces, parts, strict=True)
        ]
        return list(zip(views[::2], views[1::2], strict=True))

    def __call__(self, x: Tensor) -> Tensor:
        values = x.flatten(1)
        for at in range(0, len(self._parts), 2):
            values = torch.addmm(self._parts[at], values, self._parts[at + 1])
            if 0 < at < len(self._parts) - 4:
                values = silu(values)
        return values.view(-1, *self.shape)

"""Prediction for small models, whose arithmetic takes less time than calling torch does."""

from collections.abc import Callable, Mapping

import numpy as np
import scipy.fft
import torch
from torch import Tensor

from distmono.backends.numba.compiler import index, kernel
from distmono.backends.torch.mixture import Perceptron


def shift(fields: Tensor, angles: Tensor, axis: int) -> Tensor:
    """The last axis only. On short lines SciPy's transforms are faster than torch's."""
    n, spectrum = fields.shape[axis], scipy.fft.rfft(fields.contiguous().numpy())
    _turn(spectrum.reshape(len(spectrum), -1, n // 2 + 1), angles.contiguous().numpy(), n)
    return torch.from_numpy(scipy.fft.irfft(spectrum, n, overwrite_x=True))


def permute(rows: Tensor, index: Tensor, signs: Tensor, element: Tensor) -> Tensor:
    moved = np.empty(rows.shape, np.float32)
    _permute(moved, rows.contiguous().numpy(), index.numpy(), signs.numpy(), element.numpy())
    return torch.from_numpy(moved)


def descend(
    points: Tensor, directions: Tensor, sizes: np.ndarray, onward: np.ndarray
) -> np.ndarray:
    nodes = np.zeros(len(points), np.int64)
    _descend(nodes, points.contiguous().numpy(), directions.numpy(), sizes, onward)
    return nodes


def ask(x: Tensor, groups: Mapping[int, np.ndarray], expert: Callable[[int], Perceptron]) -> Tensor:
    inputs, shape = x.flatten(1).contiguous().numpy(), expert(next(iter(groups))).shape
    y = np.empty((len(x), *shape), np.float32)
    flat = y.reshape(len(x), -1)
    for leaf, rows in groups.items():
        network = expert(leaf)
        _forward(flat, inputs, rows, network.weights.numpy(), network.widths)
    return torch.from_numpy(y)


@kernel
def _turn(spectrum: np.ndarray, angles: np.ndarray, n: int) -> None:
    """Multiply mode k of each sample's lines, (samples, lines, modes), by exp(i k angle)."""
    modes = spectrum.shape[2]
    phases = np.empty(modes, np.complex128)
    for row in range(len(spectrum)):
        angle = np.float64(angles[row])
        phases[0], step, known = 1, complex(np.cos(angle), np.sin(angle)), 1
        while known < modes:  # Doubling, so that the products do not wait for each other.
            for k in range(index(min(known, modes - known))):
                phases[index(known) + k] = phases[k] * step
            step, known = step * step, 2 * known
        if n % 2 == 0:
            phases[-1] = 1 - 2 * (np.rint(angles[row] * np.float32(n / 2 / np.pi)) % 2)
        for line in range(spectrum.shape[1]):
            for k in range(index(modes)):
                spectrum[row, line, k] *= np.complex64(phases[k])


@kernel
def _permute(
    moved: np.ndarray, rows: np.ndarray, places: np.ndarray, signs: np.ndarray, element: np.ndarray
) -> None:
    for row in range(len(rows)):
        own, sign = places[element[row]], signs[element[row]]
        for k in range(index(rows.shape[1])):
            moved[row, k] = sign * rows[row, index(own[k])]


@kernel
def _descend(
    nodes: np.ndarray,
    points: np.ndarray,
    directions: np.ndarray,
    sizes: np.ndarray,
    onward: np.ndarray,
) -> None:
    """Take each point from its entry of `nodes` down to a leaf."""
    for row in range(len(points)):
        while onward[nodes[row], 0] != nodes[row]:
            rivals, least = onward[nodes[row]], np.inf
            nodes[row] = rivals[0]
            for child in rivals:
                score = 0.0
                for k in range(index(points.shape[1])):
                    score += points[row, k] * directions[child, k]
                if score + sizes[child] < least:
                    nodes[row], least = child, score + sizes[child]


@kernel
def _forward(
    y: np.ndarray, x: np.ndarray, rows: np.ndarray, weights: np.ndarray, widths: np.ndarray
) -> None:
    """Write a `Perceptron`'s answers for some `rows` of `x` into those rows of `y`."""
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

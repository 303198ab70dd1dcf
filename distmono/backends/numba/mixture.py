"""Prediction for small models, whose arithmetic takes less time than calling torch does."""

import numpy as np
import scipy.fft
import torch
from torch import Tensor

from distmono.backends.numba.compiler import index, inlined, kernel
from distmono.backends.torch.mixture import TIE

_MANY_VALUES = 1 << 14


def shift(fields: Tensor, angles: Tensor, axis: int) -> Tensor:
    """Shift periodic fields by Fourier phases as the reference does, along the last axis only.

    Small batches use SciPy's FFT: torch's is faster, but takes longer to start.
    """
    n, few = fields.shape[axis], fields.numel() < _MANY_VALUES
    spectrum = scipy.fft.rfft(fields.numpy()) if few else torch.fft.rfft(fields).numpy()
    spectrum = np.ascontiguousarray(spectrum)
    lines = spectrum.view(np.float32).reshape(len(spectrum), -1, 2 * (n // 2 + 1))
    _turn(lines, angles.contiguous().numpy(), n)
    if few:
        return torch.from_numpy(scipy.fft.irfft(spectrum, n, overwrite_x=True))
    return torch.fft.irfft(torch.from_numpy(spectrum), n)


def phases(rows: Tensor, waves: Tensor) -> tuple[Tensor, Tensor]:
    parts = _products(rows.contiguous().numpy(), waves.numpy())
    angles = np.arctan2(parts[:, 1::2], parts[:, ::2] + np.float32(1e-15))
    return torch.from_numpy(angles), torch.from_numpy(np.abs(parts.view(np.complex64)))


def likest(rows: Tensor, patterns: Tensor) -> Tensor:
    scores = _products(rows.contiguous().numpy(), patterns.numpy())
    return torch.from_numpy(_first_largest(scores, TIE))


def permute(rows: Tensor, index: Tensor, signs: Tensor, element: Tensor) -> Tensor:
    moved = np.empty(rows.shape, np.float32)
    _permute(moved, rows.contiguous().numpy(), index.numpy(), signs.numpy(), element.numpy())
    return torch.from_numpy(moved)


def descend(
    points: Tensor, directions: Tensor, sizes: np.ndarray, onward: np.ndarray
) -> np.ndarray:
    nodes = np.zeros(points.shape[0], np.int64)
    _descend(nodes, points.contiguous().numpy(), directions.numpy(), sizes, onward)
    return nodes


@kernel
def _turn(lines: np.ndarray, angles: np.ndarray, n: int) -> None:
    """Multiply mode k of each sample's lines, (samples, lines, 2 * modes), by exp(i k angle)."""
    modes, two = n // 2 + 1, index(2)
    cosines, sines = np.empty(modes + 8, np.float32), np.empty(modes + 8, np.float32)
    for row in range(len(lines)):
        angle = np.float64(angles[row])
        powers(cosines, sines, complex(np.cos(angle), np.sin(angle)), angles[row], n)
        for line in lines[row]:
            for k in range(index(modes)):
                a, b = line[two * k], line[two * k + index(1)]
                line[two * k] = a * cosines[k] - b * sines[k]
                line[two * k + index(1)] = a * sines[k] + b * cosines[k]


@inlined
def powers(cosines: np.ndarray, sines: np.ndarray, one: complex, angle: float, n: int) -> None:
    """Fill in the phases by which a shift multiplies the modes on `n` points, and up to 8 more.

    `one` is exp(i angle).
    """
    phase, leap = 1 + 0j, (one * one) * (one * one)
    leap *= leap
    for k in range(index(8)):
        cosines[k], sines[k], phase = phase.real, phase.imag, phase * one
    # Eight modes apart, so that the products do not wait for each other.
    c, s = np.float32(leap.real), np.float32(leap.imag)
    for k in range(index(n // 16 * 8)):
        a, b = cosines[k], sines[k]
        cosines[k + index(8)], sines[k + index(8)] = a * c - b * s, a * s + b * c
    if n % 2 == 0:
        whole = np.rint(angle * np.float32(n / 2 / np.pi))
        cosines[n // 2], sines[n // 2] = 1 - 2 * (int(whole) & 1), 0


@kernel
def _products(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return `rows @ others.T`, where `others` has only a few rows."""
    products = np.empty((len(rows), len(others)), np.float32)
    for row in range(len(rows)):
        for other in range(len(others)):
            total = np.float32(0)
            for k in range(index(rows.shape[1])):
                total += rows[row, k] * others[other, k]
            products[row, other] = total
    return products


@kernel
def _first_largest(scores: np.ndarray, tie: float) -> np.ndarray:
    """Return the index of each row's first score that is within the share `tie` of its largest."""
    places = np.zeros(len(scores), np.int64)
    for row in range(len(scores)):
        largest, size = -np.inf, 0.0
        for score in scores[row]:
            largest, size = max(largest, score), max(size, abs(score))
        for place in range(scores.shape[1]):
            if scores[row, place] >= largest - tie * size:
                places[row] = place
                break
    return places


@kernel
def _permute(
    moved: np.ndarray, rows: np.ndarray, places: np.ndarray, signs: np.ndarray, element: np.ndarray
) -> None:
    for row in range(len(rows)):
        own, sign = places[element[row]], signs[element[row]]
        if element[row] == 0:
            for k in range(index(rows.shape[1])):
                moved[row, k] = rows[row, k]
        else:
            for k in range(index(rows.shape[1])):
                moved[row, k] = sign[k] * rows[row, index(own[k])]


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

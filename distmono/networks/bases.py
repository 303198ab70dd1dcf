"""Bases that are orthonormal in a space's quadrature inner product.

A basis is a float64 matrix with one flattened function a row, coarsest first. It always has the
rank that was asked for: rows that the grid or the data cannot fill are zero.
"""

import itertools
import math
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.linalg.eigenbases import waves
from distmono.networks.space import Space

BASES = ("pod", "fourier", "polynomial")
_DEGREE = 3


def check_basis(kind: str) -> str:
    if kind not in BASES:
        raise InputError(f"unknown basis {kind!r}; use {', '.join(BASES)}")
    return kind


def make_basis(kind: str, space: Space, rank: int, samples: Tensor) -> Tensor:
    """The basis named `kind`. Only POD looks at `samples`."""
    if check_basis(kind) == "pod":
        return pod(space, rank, samples)
    return fourier(space, rank) if kind == "fourier" else polynomial(space, rank)


def thinned(samples: Tensor, rank: int) -> Tensor:
    """An evenly strided subset of `samples`, which bounds the cost of a POD of this `rank`.

    A few dozen samples a mode are enough to settle the leading modes.
    """
    return samples[:: math.ceil(len(samples) / max(2048, 32 * rank))]


def pod(space: Space, rank: int, samples: Tensor) -> Tensor:
    """The `rank` leading POD (proper orthogonal decomposition) modes, (rank, space.size)."""
    root = space.weights().sqrt()
    rows = thinned(samples, rank).flatten(1).cpu() * root
    # Subspace iteration, since only the leading directions of a large matrix are wanted.
    generator = torch.Generator().manual_seed(0)
    span = torch.randn(len(root), min(rank + 16, *rows.shape), generator=generator).double()
    for _ in range(3):
        span = torch.linalg.qr(rows.T @ torch.linalg.qr(rows @ span).Q).Q
    _, values, rotation = torch.linalg.svd(rows @ span, full_matrices=False)
    # Directions at the round-off of single precision are noise.
    kept = rotation[values > 1e-6 * values[0]] @ span.T
    return _with_rank(kept / root, rank)


def fourier(space: Space, rank: int) -> Tensor:
    """The lowest Fourier modes: sines and cosines on a periodic axis, and cosines on others."""
    free = ["periodic" if wraps else "neumann" for wraps in space.grid.periodic]
    grid = Grid(space.grid.shape, free, space.grid.extent, space.grid.placement)
    return _products(space, rank, lambda _, axis, count: waves(grid, axis, count)[1])


def polynomial(space: Space, rank: int) -> Tensor:
    """Piecewise cubics on ever finer dyadic intervals, as in the mixture paper's Proposition 1."""

    def pieces(grid: Grid, axis: int, count: int) -> Tensor:
        unit = grid.points(axis) / grid.extent[axis]
        # Each piece after the first adds a polynomial on the left half of a dyadic interval.
        intervals = [(0.0, 1.0)] + [
            (start / 2**level, 0.5 / 2**level)
            for level in range(math.ceil(math.log2(count)) + 1)
            for start in range(2**level)
        ]
        rows = [
            (2 * (unit - start) / length - 1) ** power
            * ((start <= unit) & ((unit < start + length) | (length == 1)))
            for start, length in intervals
            for power in range(_DEGREE + 1)
        ]
        return torch.stack(rows)

    return _products(space, rank, pieces)


def _products(space: Space, rank: int, family: Callable[[Grid, int, int], Tensor]) -> Tensor:
    """The coarsest tensor products of a one-dimensional family, for each channel in turn."""
    grid = space.grid
    count = math.ceil(rank / space.channels)
    axes = []
    for axis, n in enumerate(grid.shape):
        most = min(n, count)
        axes.append(_orthonormal(family(grid, axis, most), grid.axis_weights(axis), most))
    indices = itertools.product(*(range(len(functions)) for functions in axes))
    coarsest = sorted(indices, key=lambda index: sum(i * i for i in index))[:count]
    scalar = torch.stack(
        [reduce(torch.kron, [f[i] for f, i in zip(axes, index, strict=True)]) for index in coarsest]
    )
    each = torch.einsum("kp,cd->kcdp", scalar, torch.eye(space.channels).double())
    return _with_rank(each.reshape(-1, space.size), rank)


def _orthonormal(functions: Tensor, weights: Tensor, count: int) -> Tensor:
    """Gram-Schmidt, skipping each function that those before it already span on the grid."""
    weights = weights / weights.sum()
    kept = functions[:0]
    for function in functions:
        for _ in range(2):
            function = function - (kept @ (weights * function)) @ kept
        size = (weights @ function.square()).sqrt()
        if size > 1e-8:
            kept = torch.cat([kept, function[None] / size])
        if len(kept) == count:
            break
    return kept


def _with_rank(basis: Tensor, rank: int) -> Tensor:
    return torch.cat([basis[:rank], basis.new_zeros(max(0, rank - len(basis)), basis.shape[1])])

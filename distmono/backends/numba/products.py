"""Products with matrices, and solves with their triangles, on the CPU."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.backends.numba.compiler import index, kernel
from distmono.backends.torch import products as reference
from distmono.core.arrays import as_numpy, needs_gradient
from distmono.linalg import Product, Rows, Stencil, take
from distmono.linalg.triangle import LowerTriangle


def stencil_product(stencil: Stencil, u: Tensor) -> Tensor:
    if stencil.drift or needs_gradient(u, *stencil.parts):
        return reference.stencil_product(stencil, u)
    out = u.new_zeros(u.shape) if stencil.shift is None else (stencil.shift * u).contiguous()
    flat, values = out.numpy().reshape(len(u), -1), _flat(u)
    for dim, (face, wraps) in enumerate(zip(stencil.faces, stencil.periodic, strict=True), 1):
        _add_outflow(flat, values, _flat(face), u.shape[dim], math.prod(u.shape[dim + 1 :]), wraps)
    return out


def sparse_product(matrices: Sequence[Any], device: torch.device) -> Product:
    differentiable = cache(lambda: reference.sparse_product(matrices, device))

    def multiply(u: Tensor, rows: Rows) -> Tensor:
        if needs_gradient(u):
            return differentiable()(u, rows)
        if len(matrices) == 1:
            return torch.from_numpy((matrices[0] @ as_numpy(u).T).T)
        pairs = zip(torch.arange(len(matrices))[rows].tolist(), as_numpy(u), strict=True)
        return torch.from_numpy(np.stack([matrices[sample] @ x for sample, x in pairs]))

    return multiply


def forward_substitution(triangle: LowerTriangle) -> Product:
    def solve(b: Tensor, rows: Rows) -> Tensor:
        x, parts = triangle.copy_of(b), (as_numpy(take(part, rows)) for part in triangle[2:])
        _substitute(as_numpy(x), triangle.starts, triangle.columns, *parts)
        return x.view(b.shape)

    return solve


def _flat(batch: Tensor) -> np.ndarray:
    return as_numpy(batch.contiguous().flatten(1))


@kernel
def _add_outflow(
    out: np.ndarray, u: np.ndarray, faces: np.ndarray, n: int, inner: int, periodic: bool
) -> None:
    """Add one axis's part of `A u`. Each sample is flat, with the axis's points `inner` apart."""
    step, last, wrap = index(inner), index((n - 1) * inner), 1.0 if periodic else 0.0
    for sample in range(len(u)):
        y, x, face = out[sample], u[sample], faces[sample % len(faces)]
        for line in range(len(x) // (n * inner)):
            at, f = index(line * n * inner), index(line * (n + 1) * inner)
            # Seen flat, all but the two end layers make one long loop whatever the axis.
            for k in range(step, last):
                i = at + k
                y[i] += face[f + k] * (x[i] - x[i - step]) + face[f + k + step] * (
                    x[i] - x[i + step]
                )
            for k in range(step):
                near, far = at + k, at + last + k
                y[near] += face[f + k] * (x[near] - wrap * x[far])
                y[far] += face[f + last + step + k] * (x[far] - wrap * x[near])
                if n > 1:
                    y[near] += face[f + k + step] * (x[near] - x[near + step])
                    y[far] += face[f + last + k] * (x[far] - x[far - step])


@kernel
def _substitute(
    x: np.ndarray, starts: np.ndarray, columns: np.ndarray, values: np.ndarray, scale: np.ndarray
) -> None:
    for sample in range(len(x)):
        y, entries, factor = x[sample], values[sample % len(values)], scale[sample % len(scale)]
        for i in range(len(y)):
            total = y[i]
            for at in range(starts[i], starts[i + 1]):
                total -= entries[at] * y[columns[at]]
            y[i] = total * factor[i]

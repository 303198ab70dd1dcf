"""Forward substitution with the lower triangles of a batch of matrices."""

from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.backends.numba.compiler import kernel, runs_compiled
from distmono.core.arrays import as_numpy
from distmono.linalg.matrix import ALL, Matrix, Rows, take
from distmono.linalg.stencil import Stencil


class LowerTriangle:
    """What lies below the diagonal, with the unknowns in C order, under a diagonal of one's choice.

    Args:
        matrix: The matrices. Their entries are kept in one pattern of compressed rows.
        inverse_diagonal: (samples or 1, *matrix.shape).
    """

    def __init__(self, matrix: Matrix, inverse_diagonal: Tensor) -> None:
        i, j, values = _of_stencil(matrix) if isinstance(matrix, Stencil) else _of_any(matrix)
        order = np.argsort(i, kind="stable")
        self._i, self._j = i[order], j[order]
        self._starts = np.searchsorted(self._i, np.arange(matrix.size + 1))
        self._values = values[:, torch.from_numpy(order)].to(matrix.device).contiguous()
        self._scale = inverse_diagonal.flatten(1).contiguous()

    def solve(self, b: Tensor, rows: Rows = ALL) -> Tensor:
        """Solve for `b`, which holds a vector for each of the samples `rows`."""
        values, scale = take(self._values, rows), take(self._scale, rows)
        dtype = torch.promote_types(b.dtype, torch.promote_types(values.dtype, scale.dtype))
        x = b.flatten(1).to(dtype, copy=True, memory_format=torch.contiguous_format)
        if runs_compiled(x):
            _substitute(as_numpy(x), self._starts, self._j, as_numpy(values), as_numpy(scale))
            return x.view(b.shape)
        for unknowns, entries, i, j in self._fronts:
            x = x.index_add(1, i, values[:, entries] * x[:, j], alpha=-1)
            x = x.index_copy(1, unknowns, x[:, unknowns] * scale[:, unknowns])
        return x.view(b.shape)

    @cached_property
    def _fronts(self) -> list[tuple[Tensor, ...]]:
        """Sets of unknowns that need only those of earlier sets, each with its entries.

        Solving a set at a time is parallel, yet gives exactly the lexicographic answer.
        """
        depth = _depths(self._starts, self._j)
        count = depth.max() + 1
        fronts = zip(_groups(depth, count), _groups(depth[self._i], count), strict=True)
        return [
            tuple(
                torch.from_numpy(index).to(self._values.device)
                for index in (unknowns, entries, self._i[entries], self._j[entries])
            )
            for unknowns, entries in fronts
        ]


def _groups(labels: np.ndarray, count: int) -> list[np.ndarray]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.searchsorted(labels[order], np.arange(1, count)))


def _of_stencil(matrix: Stencil) -> tuple[np.ndarray, np.ndarray, Tensor]:
    index = np.arange(matrix.size).reshape(matrix.shape)
    samples = max(map(len, matrix.faces))
    pairs, values = [], []
    for axis, (face, n) in enumerate(zip(matrix.faces, matrix.shape, strict=True)):
        first = 0 if matrix.periodic[axis] else 1
        joined = np.arange(first, n)
        pairs.append(np.stack([index.take(at, axis).ravel() for at in (joined - 1, joined)]))
        values.append(-face.detach().narrow(axis + 1, first, n - first).flatten(1))
    ends = np.concatenate(pairs, axis=1)
    return ends.max(0), ends.min(0), torch.cat([v.expand(samples, -1) for v in values], dim=1)


def _of_any(matrix: Matrix) -> tuple[np.ndarray, np.ndarray, Tensor]:
    lower = [scipy.sparse.tril(matrix.to_scipy(s), -1, "coo") for s in range(matrix.samples)]
    keys = [part.row.astype(np.int64) * matrix.size + part.col for part in lower]
    pattern = np.unique(np.concatenate(keys))
    values = torch.zeros(len(lower), len(pattern), dtype=matrix.dtype)
    for row, key, part in zip(values.numpy(), keys, lower, strict=True):
        row[np.searchsorted(pattern, key)] = part.data
    return pattern // matrix.size, pattern % matrix.size, values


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


@kernel
def _depths(starts: np.ndarray, columns: np.ndarray) -> np.ndarray:
    depth = np.zeros(len(starts) - 1, np.int64)
    for i in range(len(depth)):
        for at in range(starts[i], starts[i + 1]):
            depth[i] = max(depth[i], depth[columns[at]] + 1)
    return depth

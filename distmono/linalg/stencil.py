"""The matrix of a diffusion equation on a grid, stored as conductances."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.backends.numba.compiler import index, kernel, runs_compiled
from distmono.core.arrays import as_numpy
from distmono.core.grid import Grid
from distmono.linalg.matrix import ALL, Matrix, Rows, take


@dataclass(eq=False)
class Stencil(Matrix):
    """`(A u)[i] = shift[i] u[i] + the sum over i's faces of face * (u[i] - u[beyond it])`.

    Beyond an outer face lies zero, or the other end of a periodic axis. That one form covers
    every boundary: the outer face conducts for Dirichlet, is zero for Neumann, and carries the
    coefficient for Robin. Differences keep their digits at any contrast, which a stored diagonal
    would not.

    Attributes:
        faces: For each axis, (samples or 1, *shape) with one more entry along that axis. On a
            periodic axis the first and the last are the same face.
        shift: (samples or 1, *shape), or None for zero.
        grid: Where the unknowns lie. Each row is scaled by the share of a whole cell that its
            unknown owns, a half on a side, which keeps the matrix symmetric.
    """

    faces: tuple[Tensor, ...]
    shift: Tensor | None
    grid: Grid

    def __post_init__(self) -> None:
        self.shape = tuple(kept.stop - kept.start for kept in self.grid.unknowns)
        self.periodic = self.grid.periodic
        self.samples = max(len(part) for part in self.parts)
        complex_ = any(part.is_complex() for part in self.parts)
        self.dtype = torch.complex128 if complex_ else self.faces[0].dtype
        self.device = self.faces[0].device

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.faces if self.shift is None else (*self.faces, self.shift)

    @cached_property
    def definite(self) -> bool:
        # Problems refuse negative conductances, so only the shift is in question.
        return not self.dtype.is_complex and (self.shift is None or bool(self.shift.min() >= 0))

    @cached_property
    def floating(self) -> Tensor | None:
        if any("dirichlet" in sides for sides in self.grid.boundary):
            return None
        anchors = [] if self.shift is None else [self.shift]
        for axis, face in enumerate(self.faces):
            if not self.periodic[axis]:
                anchors += [face.narrow(axis + 1, end, 1) for end in (0, -1)]
        floating = torch.ones(self.samples, dtype=torch.bool, device=self.device)
        for anchor in anchors:
            floating &= (anchor == 0).flatten(1).all(1)
        return floating if floating.any() else None

    def apply(self, u: Tensor, rows: Rows = ALL) -> Tensor:
        u = u.to(torch.promote_types(u.dtype, self.dtype))
        out = None if self.shift is None else take(self.shift, rows) * u
        if not runs_compiled(u, *self.parts):
            flows = [self._outflow(u, axis, rows) for axis in range(len(self.shape))]
            return sum(flows[1:], flows[0] if out is None else flows[0] + out)
        out = u.new_zeros(u.shape) if out is None else out.contiguous()
        flat, values = out.numpy().reshape(len(u), -1), _flat(u)
        for axis, (face, n) in enumerate(zip(self.faces, self.shape, strict=True)):
            inner = math.prod(self.shape[axis + 1 :])
            _add_outflow(flat, values, _flat(take(face, rows)), n, inner, self.periodic[axis])
        return out

    def _outflow(self, u: Tensor, axis: int, rows: Rows) -> Tensor:
        dim = axis + 1
        first, last = u.narrow(dim, 0, 1), u.narrow(dim, -1, 1)
        before, after = (last, first) if self.periodic[axis] else (torch.zeros_like(first),) * 2
        flux = take(self.faces[axis], rows) * u.diff(dim=dim, prepend=before, append=after)
        return -flux.diff(dim=dim)

    def select(self, rows: Rows) -> Self:
        return self if self.samples == 1 else self.map(lambda part: take(part, rows))

    def adjoint(self) -> Self:
        return self.map(lambda part: part.detach().conj().resolve_conj())

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The stencil with `function` applied to its faces and its shift."""
        shift = None if self.shift is None else function(self.shift)
        return replace(self, faces=tuple(map(function, self.faces)), shift=shift)

    def _find_diagonal(self) -> Tensor:
        terms = [] if self.shift is None else [self.shift]
        for axis, (face, n) in enumerate(zip(self.faces, self.shape, strict=True)):
            terms += [face.narrow(axis + 1, 0, n), face.narrow(axis + 1, 1, n)]
        return sum(terms[1:], terms[0]).detach()

    def to_scipy(self, sample: int = 0) -> scipy.sparse.csr_array:
        one = self.select(slice(sample, sample + 1))
        index = np.arange(self.size, dtype=np.int32).reshape(self.shape)
        entries = [(index, index, as_numpy(one.diagonal()[0]))]
        for axis, face in enumerate(one.faces):
            # Face i lies between unknowns i - 1 and i; face 0 joins two only if it wraps round.
            joined = np.arange(0 if self.periodic[axis] else 1, self.shape[axis])
            before, after = index.take(joined - 1, axis), index.take(joined, axis)
            value = -as_numpy(face[0]).take(joined, axis)
            entries += [(before, after, value), (after, before, value)]
        i, j, values = (np.concatenate(arrays, axis=None) for arrays in zip(*entries, strict=True))
        return scipy.sparse.csr_array((values, (i, j)), shape=(self.size, self.size))


def cell_shares(grid: Grid, axis: int) -> Tensor:
    """The share of a whole cell that each unknown owns along an axis."""
    return (grid.axis_weights(axis) / grid.spacing[axis])[grid.unknowns[axis]]


def weighted(grid: Grid, field: Tensor, skip: int = -1) -> Tensor:
    """Scale a batch by its unknowns' shares of a cell, along every axis but `skip`."""
    for axis, sides in enumerate(grid.boundary):
        if axis != skip and not set(sides) <= {"dirichlet", "periodic"}:
            shares = cell_shares(grid, axis).to(field.device)
            field = field * shares.reshape(-1, *[1] * (grid.ndim - 1 - axis))
    return field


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

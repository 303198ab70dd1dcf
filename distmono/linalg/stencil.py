"""The matrix of a diffusion equation on a grid, stored as conductances."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy
from distmono.core.grid import Grid
from distmono.linalg.matrix import ALL, Entries, Matrix, Products, Rows, take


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
    grid: Grid = field()
    products: Products

    symmetric = shares_pattern = True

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
    def has_constant_nullspace(self) -> Tensor | None:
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
        faces = [take(face, rows) for face in self.faces]
        shift = None if self.shift is None else take(self.shift, rows)
        return self.products.stencil_product(faces, shift, self.periodic, u)

    def select(self, rows: Rows) -> Self:
        return self if self.samples == 1 else self.map(lambda part: take(part, rows))

    def adjoint(self) -> Self:
        return self.map(lambda part: part.detach().conj().resolve_conj())

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The stencil with `function` applied to each of its parts."""
        return self.with_parts([function(part) for part in self.parts])

    def with_parts(self, parts: Sequence[Tensor]) -> Self:
        shift = None if self.shift is None else parts[-1]
        return replace(self, faces=tuple(parts[: len(self.faces)]), shift=shift)

    def _find_diagonal(self) -> Tensor:
        terms = [] if self.shift is None else [self.shift]
        for axis, (face, n) in enumerate(zip(self.faces, self.shape, strict=True)):
            terms += [face.narrow(axis + 1, 0, n), face.narrow(axis + 1, 1, n)]
        return sum(terms[1:], terms[0]).detach()

    def entries(self) -> Entries:
        index = np.arange(self.size, dtype=np.int32).reshape(self.shape)
        i, j, values = [index], [index], [self.diagonal()]
        for axis, (face, n) in enumerate(zip(self.faces, self.shape, strict=True)):
            # Face i lies between unknowns i - 1 and i; face 0 joins two only if it wraps round.
            first = 0 if self.periodic[axis] else 1
            before, after = (index.take(np.arange(first, n) - back, axis) for back in (1, 0))
            i, j = [*i, before, after], [*j, after, before]
            values += [-face.detach().narrow(axis + 1, first, n - first)] * 2
        joined = torch.cat([part.flatten(1).expand(self.samples, -1) for part in values], 1)
        return Entries(np.concatenate(i, axis=None), np.concatenate(j, axis=None), joined)

    def to_scipy(self, sample: int = 0) -> scipy.sparse.csr_array:
        i, j, values = self.select(slice(sample, sample + 1)).entries()
        return scipy.sparse.csr_array((as_numpy(values[0]), (i, j)), shape=(self.size, self.size))


def cell_shares(grid: Grid, axis: int) -> Tensor:
    """The share of a whole cell that each unknown owns along an axis."""
    return (grid.axis_weights(axis) / grid.spacing[axis])[grid.unknowns[axis]]


def weighted(grid: Grid, batch: Tensor, skip: int = -1) -> Tensor:
    """Scale a batch by its unknowns' shares of a cell, along every axis but `skip`."""
    for axis, sides in enumerate(grid.boundary):
        if axis != skip and not set(sides) <= {"dirichlet", "periodic"}:
            shares = cell_shares(grid, axis).to(batch.device)
            batch = batch * shares.reshape(-1, *[1] * (grid.ndim - 1 - axis))
    return batch

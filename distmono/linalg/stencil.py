"""The matrix of a diffusion or transport equation on a grid, stored as conductances."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy
from distmono.core.devices import moved
from distmono.core.grid import Grid
from distmono.linalg.matrix import ALL, Compressed, Matrix, Products, Rows, take
from distmono.linalg.nullspace import ANCHORED, EMPTY, Nullspace
from distmono.linalg.sparse import Sparse


@dataclass(eq=False)
class Stencil(Matrix):
    """A finite-volume matrix: `(A u)[i]` is `shift[i] u[i]` plus the net flux out of cell i.

    The flow from the unknown before a face to the one after it is `face * (before - after) +
    drift * (before + after) / 2`. Beyond an outer face lies zero, or the other end of a periodic
    axis. That one form covers every boundary: the outer face conducts for Dirichlet, is zero for
    Neumann, and carries the coefficient for Robin. Differences keep their digits at any contrast,
    which a stored diagonal would not.

    Attributes:
        faces: For each axis, (samples or 1, *shape) with one more entry along that axis. On a
            periodic axis the first and the last are the same face. `drift` is alike, or empty.
        shift: (samples or 1, *shape), or None for zero.
        grid: Where the unknowns lie. Each row is scaled by the share of a whole cell that its
            unknown owns, a half on a side, which keeps diffusion symmetric.
        holes: Whether faces inside the domain may be zero, and so cut it into pieces.
    """

    faces: tuple[Tensor, ...]
    shift: Tensor | None
    grid: Grid = field()
    products: Products
    drift: tuple[Tensor, ...] = ()
    holes: bool = False

    shares_pattern = True

    def __post_init__(self) -> None:
        self.shape = tuple(kept.stop - kept.start for kept in self.grid.unknowns)
        self.periodic = self.grid.periodic
        self.samples = max(len(part) for part in self.parts)
        complex_ = any(part.is_complex() for part in self.parts)
        self.dtype = torch.complex128 if complex_ else self.faces[0].dtype
        self.device = self.faces[0].device

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return (*self.faces, *self.drift, *(() if self.shift is None else (self.shift,)))

    def with_parts(self, parts: Sequence[Tensor]) -> Self:
        axes, shift = len(self.faces), None if self.shift is None else parts[-1]
        drift = tuple(parts[axes : axes + len(self.drift)])
        return replace(self, faces=tuple(parts[:axes]), drift=drift, shift=shift)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The stencil with `function` applied to each of its parts."""
        return self.with_parts([function(part) for part in self.parts])

    def to(self, device: torch.device, products: Products) -> Self:
        return replace(self, products=products).map(lambda part: moved(part, device).contiguous())

    @property
    def symmetric(self) -> bool:
        return not self.drift

    @property
    def stored_entries(self) -> int:
        return self.size * (2 * len(self.shape) + 1)

    @cached_property
    def sign(self) -> int:
        # Problems refuse negative conductances, so only the shift is in question.
        real = self.symmetric and not self.dtype.is_complex
        return int(real and (self.shift is None or bool(self.shift.min() >= 0)))

    @cached_property
    def is_z_matrix(self) -> Tensor:
        # A conductance is never negative, nor less than half the drift.
        real = torch.ones(self.samples, dtype=torch.bool, device=self.device)
        for part in filter(Tensor.is_complex, self.parts):
            real &= (part.imag == 0).flatten(1).all(1)
        return real

    @cached_property
    def nullspace(self) -> Nullspace | None:
        if not self.holes and any("dirichlet" in sides for sides in self.grid.boundary):
            return None
        if self.drift:
            each = [self.to_scipy(sample) for sample in range(self.samples)]
            return Sparse(each, self.device, self.products).nullspace
        if self.holes:
            return Nullspace.of(self.products.stencil_pieces(self.map(Tensor.detach)))
        floats = ~self.anchors().flatten(1).any(1, keepdim=True)
        return Nullspace.of((floats * (EMPTY + 1)).expand(-1, self.size))

    @cached_property
    def traps(self) -> bool:
        """Whether some connected piece has no outflow and a null vector that is not constant.

        The columns of such a piece sum to zero, so the matrix is singular in a way that `nullspace`
        does not describe. It applies only to a stencil with drift.
        """
        faces, noise = [face.detach().clone() for face in self.faces], 1e-12 * self.magnitudes
        for axis, wraps in enumerate(self.periodic):
            faces[axis] = faces[axis].expand(self.samples, *faces[axis].shape[1:]).contiguous()
            for end in () if wraps else (0, -1):
                outer, drift = (
                    part.narrow(axis + 1, end, 1) for part in (faces[axis], self.drift[axis])
                )
                leaving = (outer + (0.5 if end else -0.5) * drift.detach()).abs()
                outer.copy_(leaving * (leaving > noise.narrow(axis + 1, end, 1)))
        closed = replace(self, faces=tuple(faces), drift=(), holes=True).nullspace
        if closed is None:
            return False
        known = ANCHORED if self.nullspace is None else self.nullspace.labels
        return bool(((closed.labels > EMPTY) & (known == ANCHORED)).any())

    def anchors(self) -> Tensor:
        """Mark the unknowns with a nonzero shift or boundary conductance, (samples, *shape)."""
        anchors = torch.zeros(self.samples, *self.shape, dtype=torch.bool, device=self.device)
        if self.shift is not None:
            anchors |= self.shift != 0
        for dim, (face, wraps) in enumerate(zip(self.faces, self.periodic, strict=True), 1):
            for end in () if wraps else (0, -1):
                anchors.narrow(dim, end, 1).logical_or_(face.narrow(dim, end, 1) != 0)
        return anchors

    @cached_property
    def width(self) -> float:
        return 1.5 * self.size / sum(self.shape)

    def apply(self, u: Tensor, rows: Rows = ALL) -> Tensor:
        u = u.to(torch.promote_types(u.dtype, self.dtype))
        return self.products.stencil_product(self if rows is ALL else self.select(rows), u)

    def flows(self, u: Tensor, axis: int) -> Tensor:
        """Return the flux through each face of an axis, positive towards the axis's far end.

        The result is (samples, *shape) with one more entry along that axis.
        """
        before, after = self.beside(u, axis, 0)
        flows = self.faces[axis] * (before - after)
        return flows + self.drift[axis] * (before + after) / 2 if self.drift else flows

    def beside(self, values: Tensor, axis: int, beyond: float) -> tuple[Tensor, Tensor]:
        """Return the `values` before and after each face of an axis, each shaped like the faces.

        `beyond` is the value outside a boundary that is not periodic.
        """
        dim, n = axis + 1, self.shape[axis]
        first, last = values.narrow(dim, 0, 1), values.narrow(dim, -1, 1)
        ends = (last, first) if self.periodic[axis] else (torch.full_like(first, beyond),) * 2
        padded = torch.cat([ends[0], values, ends[1]], dim)
        return padded.narrow(dim, 0, n + 1), padded.narrow(dim, 1, n + 1)

    def residual_sums(self, f: Tensor, u: Tensor | None) -> Tensor | None:
        return self.products.stencil_measure(self, f, u)

    def select(self, rows: Rows) -> Self:
        return self if self.samples == 1 else self.map(lambda part: take(part, rows))

    def adjoint(self) -> Self:
        other = self.map(lambda part: part.detach().conj().resolve_conj())
        if not self.drift:
            return other
        # The transpose carries values upstream, and has the same diagonal.
        divergence = [drift.diff(dim=dim) for dim, drift in enumerate(other.drift, 1)]
        upstream = replace(other, drift=tuple(-drift for drift in other.drift))
        return upstream.plus_diagonal(sum(divergence[1:], divergence[0]))

    def plus_diagonal(self, diagonal: Tensor) -> Self:
        shift = diagonal if self.shift is None else self.shift + diagonal
        return replace(self, shift=shift.contiguous())

    def without(self, held: Tensor) -> Self:
        """Eliminate the unknowns marked `held`, as if fixed at zero.

        Their rows and columns become empty. Their neighbours keep their diagonal entries.
        """
        pairs = (self.beside(held, axis, False) for axis in range(len(self.shape)))
        cut = [before | after for before, after in pairs]
        removed = self._on_faces(cut)
        kept = replace(self._on_faces([~mask for mask in cut]), shift=None, holes=True)
        return kept.plus_diagonal(removed._summed_diagonal() * ~held)

    def _on_faces(self, masks: Sequence[Tensor]) -> Self:
        """The stencil in which only the faces marked in each axis's mask carry anything."""
        faces = tuple(face * masks[axis] for axis, face in enumerate(self.faces))
        drift = tuple(drift * masks[axis] for axis, drift in enumerate(self.drift))
        return replace(self, faces=faces, drift=drift)

    def _summed_diagonal(self) -> Tensor:
        terms = [] if self.shift is None else [self.shift]
        for dim, (face, n) in enumerate(zip(self.faces, self.shape, strict=True), 1):
            terms += [face.narrow(dim, 0, n), face.narrow(dim, 1, n)]
        terms += [drift.diff(dim=dim) / 2 for dim, drift in enumerate(self.drift, 1)]
        return sum(terms[1:], terms[0])

    def _find_diagonal(self) -> Tensor:
        return self._summed_diagonal().detach()

    @cached_property
    def magnitudes(self) -> Tensor:
        """An estimate of the rows' absolute sums, (samples or 1, *shape).

        It is twice the diagonal that the absolute values of the faces and the shift would give.
        """
        return 2 * (self if self.sign else replace(self, drift=()).map(_size)).diagonal()

    def compressed(self) -> Compressed:
        starts, columns, order = _pattern(self.shape, self.periodic)
        values = [self.diagonal()]
        for axis, (face, n) in enumerate(zip(self.faces, self.shape, strict=True)):
            first = 0 if self.periodic[axis] else 1
            both = [-face] * 2
            if self.drift:
                both = [self.drift[axis] / 2 - face, -self.drift[axis] / 2 - face]
            values += [one.detach().narrow(axis + 1, first, n - first) for one in both]
        joined = torch.cat([part.flatten(1).expand(self.samples, -1) for part in values], 1)
        ordered = torch.from_numpy(as_numpy(joined).take(order, 1))  # twice as fast as torch's
        return Compressed(starts, columns, ordered.to(self.device))

    def to_scipy(self, sample: int = 0) -> scipy.sparse.csr_array:
        starts, columns, values = self.select(slice(sample, sample + 1)).compressed()
        parts = as_numpy(values[0]), columns.copy(), starts.copy()
        return scipy.sparse.csr_array(parts, shape=(self.size, self.size))


def _size(part: Tensor) -> Tensor:
    """Return `|real| + |imag|`, since the square root in `abs` would cost as much as a product."""
    return part.real.abs() + part.imag.abs() if part.is_complex() else part.abs()


@lru_cache(maxsize=1)
def _pattern(
    shape: tuple[int, ...], periodic: tuple[bool, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a stencil's CSR row starts and columns, and the order of its entries.

    The order gives each entry's index in the values that `Stencil.compressed` concatenates.
    """
    index = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    i, j = [index], [index]
    for axis, (n, wraps) in enumerate(zip(shape, periodic, strict=True)):
        # Face k lies between unknowns k - 1 and k; face 0 joins two only if it wraps round.
        faces = np.arange(0 if wraps else 1, n)
        before, after = index.take(faces - 1, axis), index.take(faces, axis)
        i, j = [*i, before, after], [*j, after, before]
    rows, columns = np.concatenate(i, axis=None), np.concatenate(j, axis=None)
    places = scipy.sparse.csr_array((np.arange(len(rows)), (rows, columns)), (index.size,) * 2)
    return places.indptr, places.indices, places.data


def cell_shares(grid: Grid, axis: int) -> Tensor:
    """The share of a whole cell that each unknown owns along an axis."""
    return (grid.axis_weights(axis) / grid.spacing[axis])[grid.unknowns[axis]]


def weighted(grid: Grid, batch: Tensor, skip: int = -1) -> Tensor:
    """Scale a batch by its unknowns' shares of a cell, along every axis but `skip`."""
    for axis, sides in enumerate(grid.boundary):
        has_half_cells = grid.placement == "ends" and not set(sides) <= {"dirichlet", "periodic"}
        if has_half_cells and axis != skip:
            shares = moved(cell_shares(grid, axis), batch.device)
            batch = batch * shares.reshape(-1, *[1] * (grid.ndim - 1 - axis))
    return batch

"""Finite volumes for `-div(a grad u) + div(v u) + c u = f`, with any boundary on any side.

Everything here is torch, so gradients reach the coefficients and the boundary data.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from distmono import backends
from distmono.core.arrays import needs_gradient
from distmono.core.grid import Grid
from distmono.core.memory import empty
from distmono.linalg import Stencil
from distmono.linalg.stencil import weighted
from distmono.problems.fields import Side, on_side


class Equation(NamedTuple):
    """The differential operator, given by coefficient fields of (samples or 1, *grid.shape).

    Attributes:
        a: The diffusion coefficient, one field for each axis.
        c: The reaction coefficient, or None for zero.
        v: The velocity, one field for each axis, or empty.
        q: The Robin coefficient in `a du/dn + q u = g`, as a layer on each side that has one.
        harmonic: Whether a face takes the harmonic mean of `a` beside it, or the arithmetic one.
        active: A mask of the points where `a > 0` along some axis; None if `a` has no zeros.
    """

    grid: Grid
    a: tuple[Tensor, ...]
    c: Tensor | None = None
    v: tuple[Tensor, ...] = ()
    q: Mapping[Side, Tensor] = {}
    harmonic: bool = False
    active: Tensor | None = None

    @property
    def is_isotropic(self) -> bool:
        """Whether every axis has the very same field `a`."""
        return all(a is self.a[0] for a in self.a)

    def stencil(self, sealed: bool = False) -> Stencil:
        """Assemble the finite-volume matrix.

        If `sealed`, every grid point is an unknown, and all but periodic sides have zero flux.
        """
        grid = self.grid
        if sealed:
            kinds = ["periodic" if wraps else "neumann" for wraps in grid.periodic]
            grid = Grid(grid.shape, kinds, grid.extent, grid.placement)
        faces, drift = zip(
            *(self._faces(grid, axis, sealed) for axis in range(grid.ndim)), strict=True
        )
        shift = None
        if self.c is not None:
            shift = weighted(grid, self.inside(self.c)[:, *grid.unknowns]).contiguous()
        products = backends.for_device(self.a[0].device)
        return Stencil(
            faces, shift, grid, products, drift if self.v else (), self.active is not None
        )

    def inside(self, values: Tensor, side: Side | None = None) -> Tensor:
        """Return a field, or its layer on `side`, with zeros at points that are not `active`."""
        if self.active is None:
            return values
        return values * (self.active if side is None else on_side(self.active, side))

    def outflow(self, side: Side, g: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return `(rate, supply)`, the coefficients of the flux through a side with the data `g`.

        The outflow per unit volume from the side's points is `rate * u - supply`.
        """
        (axis, end), kind = side, self.grid.boundary[side[0]][side[1]]
        h, a = self.grid.spacing[axis], on_side(self.a[axis], side)
        outward = (1 if end else -1) * self._side_velocity(side) / h if self.v else 0 * a
        if kind == "dirichlet":  # The side lies half a cell away.
            face = _fitted(2 * a / h**2, outward) if self.v else 2 * a / h**2
            rate, share = face + outward / 2, face - outward / 2
        else:
            rate, share = outward + self.q.get(side, 0) / h, a.new_full((), 1 / h)
            if self.v and self.grid.placement == "centres":  # The slope changes the u that leaves.
                share = share * (-outward * h**2 / 2 / a.where(a > 0, 1)).clamp(max=1).exp()
        return self.inside(rate, side), self.inside(share * g + 0 * a, side)

    def load(self, matrix: Stencil, data: Mapping[Side, Tensor]) -> Tensor:
        """Return the boundary data's part of the right-hand sides, (samples or 1, *matrix.shape).

        `matrix` is the result of `stencil()`.
        """
        grid, terms = self.grid, {}
        for (axis, end), g in data.items():
            if grid.boundary[axis][end] == "dirichlet" and grid.placement == "ends":
                face = on_side(matrix.faces[axis], (axis, end))
                drift = on_side(matrix.drift[axis], (axis, end)) if self.v else 0
                terms[axis, end] = (face + (-0.5 if end else 0.5) * drift) * _across(grid, g, axis)
            else:
                supply = self.outflow((axis, end), g)[1]
                terms[axis, end] = weighted(grid, _across(grid, supply, axis), skip=axis)
        like = sum(term.flatten(1)[:, 0] for term in terms.values()) + self.a[0].new_zeros(1)
        load = like.new_zeros(len(like), *matrix.shape)
        for side, term in terms.items():
            on_side(load, side).add_(term)
        return load

    def _faces(self, grid: Grid, axis: int, sealed: bool) -> tuple[Tensor, Tensor]:
        """Return the face conductances along an axis, and the advective coefficients (drifts).

        Without a velocity, the second result is only a placeholder.
        """
        h, a = grid.spacing[axis], self.a[axis]
        if self.active is not None:
            joined = torch.logical_and(*_neighbours(grid, a > 0, axis))
            a = a.where(a > 0, 1)
        averaged = torch.reciprocal(a, out=_room(a)) if self.harmonic else a
        before, after = _neighbours(grid, averaged, axis)
        face = torch.add(before, after, out=_room(before))
        if not self.harmonic:
            face = face.mul_(0.5 / h**2)
        else:
            in_place = None if face.requires_grad else face
            face = torch.div(face.new_full((), 2 / h**2), face, out=in_place)
        faces, drifts = [face if self.active is None else face * joined], []
        if self.v:
            drift = torch.add(*_neighbours(grid, self.v[axis], axis)) / (2 * h)
            if self.active is not None:
                drift = drift * torch.logical_and(*_neighbours(grid, self.active, axis))
            faces, drifts = [_fitted(faces[0], drift)], [drift]
        for end, kind in zip((0, -1), grid.boundary[axis], strict=True):
            if kind == "periodic" or (kind == "dirichlet" and grid.placement == "ends"):
                continue
            side, place = (axis, end), len(faces) if end else 0
            if sealed:
                outer = torch.zeros_like(on_side(face, side))
            else:
                outer = _across(grid, self.outflow(side, 0.0)[0], axis)
            if self.v:
                velocity = _across(grid, self.inside(self._side_velocity(side), side), axis)
                drift = torch.zeros_like(velocity) if sealed else velocity / h
                drifts.insert(place, drift)
                outer = outer - (0.5 if end else -0.5) * drift
            faces.insert(place, outer)
        return _joined(grid, faces, axis), _joined(grid, drifts, axis) if self.v else face

    def _side_velocity(self, side: Side) -> Tensor:
        """Return the velocity component along a side's axis, on that side.

        From cell centres it is extrapolated linearly, and set to zero where that gives at most a
        quarter of its value at the last centre, or the opposite sign.
        """
        axis, end = side
        edge = on_side(self.v[axis], side)
        if self.grid.placement == "ends":
            return edge
        beyond = 1.5 * edge - 0.5 * self.v[axis].narrow(axis + 1, -2 if end else 1, 1)
        return beyond * (beyond * edge > edge**2 / 4)


def _room(like: Tensor) -> Tensor | None:
    return None if needs_gradient(like) else empty(like.shape, like)


def _fitted(diffusion: Tensor, drift: Tensor) -> Tensor:
    """Return the Scharfetter-Gummel conductance, `D x coth(x)` with `x = drift / 2D`.

    It is exact for constant coefficients in 1D, and never less than half the drift, so that
    nothing oscillates.
    """
    floor = diffusion.maximum(drift.abs() / 100)
    x = drift / 2 / floor.where(floor > 0, 1)
    slow = x.abs() < 1e-4
    return torch.where(slow, diffusion * (1 + x**2 / 3), drift / 2 / x.where(~slow, 1).tanh())


def _neighbours(grid: Grid, field: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """A field's values before and after each face between two points along an axis."""
    dim, lines = axis + 1, _across(grid, field, axis)
    if grid.periodic[axis]:
        lines = torch.cat([lines.narrow(dim, -1, 1), lines, lines.narrow(dim, 0, 1)], dim)
    return lines.narrow(dim, 0, lines.shape[dim] - 1), lines.narrow(dim, 1, lines.shape[dim] - 1)


def _joined(grid: Grid, pieces: list[Tensor], axis: int) -> Tensor:
    if len(pieces) > 1:
        samples = max(map(len, pieces))
        pieces = [
            torch.cat([piece.expand(samples, *piece.shape[1:]) for piece in pieces], axis + 1)
        ]
    return weighted(grid, pieces[0], skip=axis).contiguous()


def _across(grid: Grid, field: Tensor, axis: int) -> Tensor:
    """Restrict a field to the unknowns along every axis except `axis`, which stays whole."""
    index = [slice(None) if other == axis else kept for other, kept in enumerate(grid.unknowns)]
    return field[:, *index]

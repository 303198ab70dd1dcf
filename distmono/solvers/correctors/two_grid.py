"""The two-grid step that the greedy-router paper calls multigrid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import along_axes, ratio
from distmono.core.errors import InputError
from distmono.linalg import Rows, Stencil, take
from distmono.solvers.correctors.smoothers import Jacobi
from distmono.solvers.state import Correct, stencil_for
from distmono.solvers.system import System

_SWEEPS = 3
_WEIGHT = 0.8


@dataclass(frozen=True)
class TwoGrid:
    """A two-grid step: three damped Jacobi sweeps each on the fine, coarse and fine grid.

    The coarse grid has every other point, and the Galerkin matrix of linear interpolation. Its
    problem is smoothed but not solved, so convergence slows as the grid grows. `Multigrid` is the
    one to solve with.
    """

    needs = ("grid", "symmetric")

    def prepare(self, system: System) -> Correct:
        matrix = stencil_for(self, system)
        if min(matrix.shape) < 3:
            raise InputError("the two-grid step needs a grid with 3 or more unknowns on each axis")
        up = [
            _interpolation(n, sides).to(matrix.device)
            for n, sides in zip(matrix.shape, matrix.grid.boundary, strict=True)
        ]
        down = [one.T for one in up]
        smooth = Jacobi(_WEIGHT).prepare(system)
        coarse_scale = ratio(
            torch.tensor(_WEIGHT, dtype=torch.float64), _coarse_diagonal(matrix, up)
        )

        def correct(residual: Tensor, rows: Rows) -> Tensor:
            def fine(u: Tensor) -> Tensor:
                return smooth(residual - matrix.apply(u, rows), rows)

            def coarse(u: Tensor) -> Tensor:
                restricted = along_axes(down, residual - matrix.apply(u, rows))
                return along_axes(up, take(coarse_scale, rows) * restricted)

            u = _sweep(fine, smooth(residual, rows), _SWEEPS - 1)
            return _sweep(fine, _sweep(coarse, u, _SWEEPS), _SWEEPS)

        return correct


def _sweep(change: Callable[[Tensor], Tensor], u: Tensor, count: int) -> Tensor:
    for _ in range(count):
        u = u + change(u)
    return u


def _interpolation(n: int, sides: tuple[str, str]) -> Tensor:
    """Linear interpolation along an axis from every other unknown, (n, coarse unknowns)."""
    near, far = (side == "dirichlet" for side in sides)
    kept = np.arange(int(near), n, 2)
    # A Dirichlet side is a knot too, at which every hat is zero.
    knots = np.concatenate([[-1] if near else [], kept, [n] if far else []])
    period = n if sides[0] == "periodic" else None
    hats = [np.interp(np.arange(n), knots, knots == knot, period=period) for knot in kept]
    return torch.from_numpy(np.stack(hats, axis=1))


def _coarse_diagonal(matrix: Stencil, up: Sequence[Tensor]) -> Tensor:
    """The diagonal of `P^T A P`: the energy of each coarse hat function."""
    squares = [one.T.square() for one in up]
    terms = [] if matrix.shift is None else [along_axes(squares, matrix.shift)]
    for axis, (face, hats) in enumerate(zip(matrix.faces, up, strict=True)):
        edge = torch.zeros_like(hats[:1])
        # A periodic axis stores its first face twice, so the second copy gets no slope.
        before, after = (hats[-1:], hats[-1:]) if matrix.periodic[axis] else (edge, edge)
        slopes = hats.diff(dim=0, prepend=before, append=after).T.square()
        terms.append(along_axes([*squares[:axis], slopes, *squares[axis + 1 :]], face))
    return sum(terms[1:], terms[0]).detach()

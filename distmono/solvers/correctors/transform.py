"""Fast diagonalisation: a solve in each axis's sines, cosines or Fourier modes."""

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from distmono.core.arrays import along_axes, norm, per_sample
from distmono.core.devices import resident
from distmono.linalg import Rows, Stencil, take
from distmono.linalg.dense import Factors
from distmono.linalg.eigenbases import Eigenbasis, eigenbasis
from distmono.linalg.stencil import weighted
from distmono.solvers.state import Correct, by_parts, stencil_for
from distmono.solvers.system import System

MOST_COUPLED_MODES = 2500
# Modes up to this many times the mean k^2 are solved together, in 1D, 2D and 3D. More would save
# steps, but cost more to factorise than those steps take.
_COUPLED_UP_TO = (5.0, 5.0, 4.0)


@dataclass(frozen=True)
class Transform:
    """A fast-diagonalisation solve with the mean coefficients, exact if they are constant.

    On Helmholtz with a varying `k`, the low modes that can resonate are solved together, by a small
    dense factorisation for each system. The transforms are dense products: up to several hundred
    points an axis they beat an FFT, and they take any size and any boundary.
    """

    needs = ("grid", "symmetric")

    def prepare(self, system: System) -> Correct:
        matrix = stencil_for(self, system)
        scale, modes, rest = _separate(matrix.map(Tensor.detach))
        weights = weighted(matrix.grid, scale.new_ones(1, *matrix.shape))
        mean = per_sample(rest.flatten(1).sum(1) / weights.sum(), rest)
        eigenvalues = reduce(lambda total, new: total[..., None] + new, [m.values for m in modes])
        spectrum = per_sample(scale, rest) * eigenvalues + mean
        lost = spectrum.abs() <= per_sample(1e-14 * spectrum.flatten(1)[:, -1].abs(), rest)
        inverse = torch.where(lost, 0, 1 / spectrum)

        variation, coupled = rest - mean * weights, None
        if not matrix.definite and variation.abs().max() > 1e-12 * mean.abs().max():
            # It is an approximation now, for which single precision is enough and twice as fast.
            single = torch.complex64 if matrix.dtype.is_complex else torch.float32
            modes = [Eigenbasis(*(part.to(single) for part in mode)) for mode in modes]
            inverse, square = inverse.to(single), (mean.flatten() / scale).abs().median()
            low = _lowest(eigenvalues.real, _COUPLED_UP_TO[len(modes) - 1] * float(square))
            pairs = zip(variation.to(single), spectrum.flatten(1)[:, low].to(single), strict=True)
            coupled = low, Factors(_coupling(v, modes, low) + own.diag() for v, own in pairs)

        def correct(residual: Tensor, rows: Rows) -> Tensor:
            size = per_sample(norm(residual).clamp_min(1e-300), residual)
            amplitudes = along_axes([m.forward for m in modes], (residual / size).to(inverse.dtype))
            solved = amplitudes * take(inverse, rows)
            if coupled is not None:
                low, factors = coupled
                solved.flatten(1)[:, low] = factors.solve(amplitudes.flatten(1)[:, low], rows)
            return along_axes([mode.back for mode in modes], solved) * size

        return correct if matrix.dtype.is_complex else by_parts(correct)


def resonant_modes(system: System) -> float:
    """Estimate how many near-resonant modes `Transform` would couple if it had no limit."""
    matrix = stencil_for(Transform(), system)
    square = 0.0 if matrix.shift is None else float(matrix.shift.flatten(1).mean(1).abs().max())
    wavenumber = math.sqrt(_COUPLED_UP_TO[matrix.grid.ndim - 1] * square)
    pairs = zip(matrix.shape, matrix.grid.extent, strict=True)
    ball = (1, math.pi / 4, math.pi / 6)[matrix.grid.ndim - 1]
    return ball * math.prod(min(n, 1 + wavenumber * length / math.pi) for n, length in pairs)


def _separate(matrix: Stencil) -> tuple[Tensor, list[Eigenbasis], Tensor]:
    """Split the matrices into `scale` times a separable Laplacian, plus a diagonal `rest`.

    Returns `scale`, (samples or 1,), each axis's eigenbasis, and `rest`, (samples or 1, *shape).
    """
    grid = matrix.grid
    ones = torch.ones(1, *matrix.shape, dtype=matrix.dtype, device=matrix.device)
    rest = (0 * ones if matrix.shift is None else ones * matrix.shift).repeat(
        matrix.samples if matrix.shift is None or len(matrix.shift) == 1 else 1, *[1] * grid.ndim
    )
    units = [weighted(grid, ones.narrow(axis + 1, 0, 1), axis) for axis in range(grid.ndim)]
    units = [unit / h**2 for unit, h in zip(units, grid.spacing, strict=True)]
    inner = matrix.faces[0][:, 1 : max(2, matrix.shape[0])]
    scale = (inner / units[0]).real.flatten(1).mean(1)
    modes = []
    for axis, (face, unit) in enumerate(zip(matrix.faces, units, strict=True)):
        ends: list[complex] = []
        for end in (0, -1):
            if grid.boundary[axis][end] in ("dirichlet", "periodic"):
                ends.append(2.0 if grid.placement == "centres" else 1.0)
            else:
                outer, model = face.narrow(axis + 1, end, 1), per_sample(scale, face) * unit
                ends.append((outer / model).mean().item())
                rest.narrow(axis + 1, end, 1).add_(outer - ends[-1] * model)
        found = eigenbasis(grid, axis, *ends)
        modes.append(
            Eigenbasis(*(resident(part, matrix.device).to(matrix.dtype) for part in found))
        )
    return scale, modes, rest


def _lowest(eigenvalues: Tensor, limit: float) -> Tensor:
    """Return the flat indices of the modes with eigenvalues up to `limit`, lowest first.

    There is at least one, and at most `MOST_COUPLED_MODES`.
    """
    below = (eigenvalues.flatten() <= max(limit, float(eigenvalues.min()))).nonzero()[:, 0]
    return below[eigenvalues.flatten()[below].argsort()[:MOST_COUPLED_MODES]]


def _coupling(diagonal: Tensor, modes: list[Eigenbasis], low: Tensor) -> Tensor:
    """The Galerkin projection of a diagonal matrix on the modes `low`, (modes, modes)."""
    pairs, rows, columns = [], torch.zeros_like(low), torch.zeros_like(low)
    for mode, place in zip(modes, torch.unravel_index(low, diagonal.shape), strict=True):
        n = int(place.max()) + 1
        pairs.append((mode.forward[:n, None] * mode.back.T[:n]).flatten(0, 1))
        rows, columns = (rows * n + place) * n, columns * n * n + place
    return along_axes(pairs, diagonal[None]).take(rows[:, None] + columns)

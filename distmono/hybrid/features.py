"""The LSTM router's input features. No feature depends on the scale of `f` or of the matrix."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from distmono.core.arrays import dot, norm, ratio
from distmono.core.grid import Grid
from distmono.hybrid.waves import Waves
from distmono.problems.grid_system import GridSystem
from distmono.solvers import State, System

_BANDS = (0.5, 1, 2, 3, 4, 6, 8, 11, 16, 23, 32)  # their edges, in periods across the domain
_FLOOR = 1e-12


def feature_count(correctors: int, gridded: bool) -> int:
    return (2 * (len(_BANDS) + 1) + 3 if gridded else 0) + 4 + correctors


class Features:
    """Computes the router's features along one iterative solve.

    Call it once a step. It returns (samples, features), with values of order one.
    """

    def __init__(self, system: System, correctors: int) -> None:
        self._system, self._correctors = system, correctors
        self._bands = _bands(system.grid, system.device) if isinstance(system, GridSystem) else None
        self._last: Tensor | None = None

    def __call__(self, state: State) -> Tensor:
        size = norm(state.residual)
        change = _log(ratio(size, size if self._last is None else self._last))
        self._last = size
        # The error's Rayleigh quotient is out of reach, but the residual's is one product away.
        matrix = self._system.matrix
        relaxed = matrix.apply(ratio(state.residual, matrix.diagonal()))
        columns = [
            change.clamp(-3, 3),
            (100 * change).asinh() / 4,
            _log(ratio(dot(state.residual, relaxed).abs(), size.square())) / 3,
            _log(ratio(norm(relaxed), size)) / 3,
        ]
        chosen = size.new_zeros(len(size), self._correctors)
        if state.choice is not None:
            chosen.scatter_(1, state.choice[:, None], 1)
        parts = [torch.stack(columns, dim=1), chosen]
        if self._bands is not None:
            parts.append(self._bands(self._system.on_grid(state.residual)))
        return torch.cat(parts, dim=1).nan_to_num(0, 0, 0).float()


class _Bands:
    """Estimates the error's energy by band of wavenumbers, taking the matrix for a Laplacian."""

    def __init__(self, grid: Grid, device: torch.device) -> None:
        self._waves = Waves(grid, max(grid.shape), torch.float64).to(device)
        periods = self._waves.wavenumbers
        band = torch.bucketize(periods.amax(1), periods.new_tensor(_BANDS), right=True)
        steps = periods.new_tensor(grid.spacing) / periods.new_tensor(grid.extent)
        # The eigenvalue of the matrix over its diagonal, which sets what a smoother does.
        damping = 2 * (math.pi * periods * steps).sin().square().mean(1, keepdim=True)
        members = torch.nn.functional.one_hot(band, len(_BANDS) + 1)
        smoothest = steps.square().mean() / (2 * grid.ndim)
        weights = torch.cat([members, damping, damping.square()], dim=1)
        self._weights = weights / (damping + smoothest).square()

    def __call__(self, fields: Tensor) -> Tensor:
        parts = (
            torch.stack([fields.real, fields.imag], 1) if fields.is_complex() else fields[:, None]
        )
        sums = self._waves.analyse(parts).square().sum(1) @ self._weights
        shares = ratio(sums, sums[:, :-2].sum(1, keepdim=True))
        bands, mean, mean_square = shares[:, :-2], shares[:, -2:-1], shares[:, -1:]
        # The last of these is the Jacobi weight that would leave the least error.
        moments = [_log(mean) / 3, _log(mean_square) / 3, _log(ratio(mean, mean_square))]
        return torch.cat([bands.sqrt(), _log(bands) / 8 + 1, *moments], dim=1)


_bands = lru_cache(maxsize=4)(_Bands)


def _log(values: Tensor) -> Tensor:
    return values.clamp_min(_FLOOR).log()

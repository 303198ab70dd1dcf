"""Networks made to be correctors: linear in the residual, as the inverse of a matrix is.

Their input has the residual's channels first, as many as the output has, and then the
coefficients'. The coefficients pass once through a nonlinear network, which sets up the linear map.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from distmono.core.errors import InputError
from distmono.hybrid.waves import Waves
from distmono.networks import FNO, Space
from distmono.networks.bases import pod
from distmono.networks.mlp import mlp


class LinearNetwork(nn.Module, ABC):
    def __init__(self, source: Space, target: Space, **sizes: int) -> None:
        super().__init__()
        for name, size in sizes.items():
            if type(size) is not int or size < 1:
                raise InputError(f"{name} must be a positive whole number, not {size!r}")
        if source.points != target.points or source.channels < target.channels:
            raise InputError("this network needs its output on the grid of its input")
        self.target, self.parts = target, target.channels
        self.coefficient_channels = source.channels - target.channels

    @abstractmethod
    def gates(self, coefficients: Tensor) -> Tensor:
        """The gates: functions of the coefficients that multiply the residual and correction.

        They are computed once for a system, as (samples or 1, gates, *grid).
        """

    @abstractmethod
    def correct(self, residual: Tensor, gates: Tensor) -> Tensor: ...

    def forward(self, x: Tensor) -> Tensor:
        return self.correct(x[:, : self.parts], self.gates(x[:, self.parts :]))


class GreenNetwork(LinearNetwork):
    """One linear Fourier layer on the wavenumbers below `modes`, between gates set by an FNO.

    It is a Green's function `sum of g_i(x) K_ij(x, y) g_j(y)` over `width` gates `g`, with each
    `K` diagonal in the Laplacian's eigenfunctions. Higher wavenumbers are left to the smoothers.
    """

    scale: Tensor

    def __init__(self, source: Space, target: Space, modes: int = 8, width: int = 6) -> None:
        super().__init__(source, target, modes=modes, width=width)
        self.waves = Waves(source.grid, modes)
        self.width = width if self.coefficient_channels else 1
        if self.coefficient_channels:
            coefficients = Space(source.grid, self.coefficient_channels)
            self.gate = FNO(coefficients, Space(source.grid, width), width=8, depth=2)
        channels = self.width * self.parts
        first = torch.arange(channels) < self.parts
        self.shared = nn.Parameter(first.float().diag())
        self.each = nn.Parameter(torch.zeros(len(self.waves.eigenvalues), channels, channels))
        self.register_buffer("scale", torch.ones(()))

    @torch.no_grad()
    def adapt(self, x: Tensor, y: Tensor) -> None:
        """Set the output's initial scale from a least-squares fit to the training pairs."""
        rows = slice(0, None, max(1, len(x) // 256))
        guess, y = self(x[rows]).flatten(1), y[rows].flatten(1)
        fitted = ((guess * y).sum(1) / guess.square().sum(1)).nanmedian()
        self.scale *= fitted.nan_to_num(1.0)

    def gates(self, coefficients: Tensor) -> Tensor:
        if not self.coefficient_channels:
            return coefficients.new_ones(1, 1, *coefficients.shape[2:])
        # The first gate starts open and the others nearly shut.
        gates = 0.3 * self.gate(coefficients)
        return torch.cat([1 + gates[:, :1], gates[:, 1:]], dim=1)

    def correct(self, residual: Tensor, gates: Tensor) -> Tensor:
        amplitudes = self.waves.analyse((gates[:, :, None] * residual[:, None]).flatten(1, 2))
        # Weights are relative to an elliptic inverse's decay, so that one rate suits them all.
        decay = self.scale / (1 + self.waves.eigenvalues)
        mixing = (self.shared + self.each) * decay[:, None, None]
        mixed = torch.bmm(amplitudes.permute(2, 0, 1).contiguous(), mixing).permute(1, 2, 0)
        fields = self.waves.synthesise(mixed.contiguous()).unflatten(1, (self.width, self.parts))
        return (gates[:, :, None] * fields).sum(1)


class LowRankNetwork(LinearNetwork):
    """A dense linear map on the `rank` leading POD modes of the errors. It needs no geometry.

    Each unknown's gates follow from its own coefficients. Call `adapt` before fitting.
    """

    basis: Tensor
    fitted: Tensor

    def __init__(self, source: Space, target: Space, rank: int = 64) -> None:
        super().__init__(source, target, rank=rank)
        rank = min(rank, target.size)
        self.register_buffer("basis", torch.zeros(rank, target.size))
        self.register_buffer("fitted", torch.zeros(rank, rank))
        self.mixing = nn.Parameter(torch.zeros(rank, rank))
        if self.coefficient_channels:
            self.gate = mlp(2 * self.coefficient_channels, 2, width=16, depth=1)

    @torch.no_grad()
    def adapt(self, x: Tensor, y: Tensor) -> None:
        """Take the POD basis from the training errors, and an initial map by least squares."""
        # Residuals are all of one size, so the errors that the inverse magnifies most lead.
        x, y = x[:, : self.parts].flatten(1).double(), y.flatten(1).double()
        basis = nn.functional.normalize(pod(self.target, len(self.basis), y), dim=1)
        self.basis.copy_(basis)
        self.fitted.copy_(torch.linalg.pinv(x @ basis.T, rtol=1e-6) @ (y @ basis.T))

    def gates(self, coefficients: Tensor) -> Tensor:
        if not self.coefficient_channels:
            return coefficients.new_ones(1, 2, *coefficients.shape[2:])
        local = coefficients.flatten(2).mT
        both = torch.cat([local, local.mean(1, keepdim=True).expand_as(local)], dim=2)
        return (0.3 * self.gate(both)).exp().mT.unflatten(2, coefficients.shape[2:])

    def correct(self, residual: Tensor, gates: Tensor) -> Tensor:
        amplitudes = (gates[:, :1] * residual).flatten(1) @ self.basis.T @ self.fitted
        amplitudes = amplitudes + amplitudes @ self.mixing / len(self.mixing) ** 0.5
        return gates[:, 1:] * (amplitudes @ self.basis).view_as(residual)

"""Corrosion detection: from the voltage outside a pipe to the Robin coefficient inside it."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.problems.refinement import refined
from distmono.work import remote

_PITS = 2
_SOUND_WALL = 0.5
_TOLERANCE = 1e-6
_MOST_POINTS = 1 << 12


@dataclass(frozen=True)
class Corrosion:
    """Maps the measured voltage `x` on a pipe's outer wall to the coefficient `y` on its inner one.

    The voltage u is harmonic in the annulus between `radius` and 1. A unit current enters
    everywhere on the outer wall, and du/dn + q u = 0 on the inner one. With q positive this keeps u
    positive, so the data determine q. The grid goes once round the pipe. Measurements carry
    white noise, of `noise` times their root mean square.
    """

    grid: Grid
    radius: float = 0.7
    noise: float = 0.002

    name: ClassVar[str] = "corrosion"
    pair: ClassVar[tuple[str, str]] = ("x", "y")
    symmetries: ClassVar[tuple[str, ...]] = ("shift", "mirror")
    default_boundary: ClassVar[str] = "periodic"

    def __post_init__(self) -> None:
        if self.grid.periodic != (True,):
            raise InputError("corrosion needs a periodic grid of one axis, such as 64")
        if not 0 < self.radius < 1:
            raise InputError(f"radius must lie between 0 and 1, not {self.radius}")
        if not 0 <= self.noise < math.inf:
            raise InputError(f"noise must be finite and not negative, not {self.noise}")

    def sample(self, count: int, seed: int) -> dict[str, Tensor]:
        """Draw walls with two pits each, of random place, depth and width.

        The noisy voltage `x` and the Robin coefficient `y` are each (count, n).
        """
        generator = torch.Generator().manual_seed(seed)
        pits = torch.rand(count, 3, _PITS, 1, dtype=torch.float64, generator=generator)
        voltage = torch.cat(remote.each("Sampling", self._measure, pits.split(128)))
        noise = torch.randn(voltage.shape, dtype=torch.float64, generator=generator)
        x = voltage + self.noise * voltage.square().mean(1, keepdim=True).sqrt() * noise
        return {"x": x, "y": _coefficient(pits, self.grid.shape[0])}

    def _measure(self, pits: Tensor) -> Tensor:
        """Return the outer voltage at the grid's points, from finer meshes until two agree."""
        (n,) = self.grid.shape

        def on_mesh(pits: Tensor, points: int) -> Tensor:
            return self.reference(_coefficient(pits, points))[:, :: points // n]

        most = max(_MOST_POINTS, 2 * n)
        voltage = refined(on_mesh, pits, n, most, lambda _, u: _TOLERANCE * u.norm(dim=1))
        if voltage is None:
            raise InputError(f"the corrosion reference solver cannot resolve radius {self.radius}")
        return voltage

    def reference(self, q: Tensor) -> Tensor:
        """Return the outer voltage for Robin coefficients `q`, both (samples, angles).

        The angles are evenly spaced, and there may be any number of them. The annulus is solved
        exactly, Fourier mode by mode, which leaves a system on the inner wall.
        """
        points = q.shape[1]
        modes = torch.arange(points // 2 + 1, dtype=torch.float64)
        thickness = -math.log(self.radius)
        symbol = modes / self.radius * (modes * thickness).tanh()
        current = torch.fft.irfft(symbol * torch.fft.rfft(torch.eye(points).double()), points)
        factor, failed = torch.linalg.cholesky_ex(current + torch.diag_embed(q))
        if failed.any() or (q < 0).any() or not q.any(1).all():
            raise InputError("the Robin coefficient must not be negative, nor zero everywhere")
        inner = torch.cholesky_solve(torch.full_like(q, 1 / self.radius)[..., None], factor)[..., 0]
        damped = torch.fft.rfft(inner) / (modes * thickness).clamp_max(700).cosh()
        return thickness + torch.fft.irfft(damped, points)


def _coefficient(pits: Tensor, points: int) -> Tensor:
    place, depth, width = pits.unbind(1)
    angle = 2 * math.pi * (torch.arange(points, dtype=torch.float64) / points - place)
    bumps = (1 + 3 * depth) * ((angle.cos() - 1) / (0.2 + 0.3 * width) ** 2).exp()
    return _SOUND_WALL + bumps.sum(1)

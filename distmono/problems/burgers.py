"""Viscous Burgers flow on a periodic interval: u_t + u u_x = viscosity u_xx."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from distmono.core import devices
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.problems.refinement import refined
from distmono.work import remote

_TOLERANCE = 1e-6
_MOST_POINTS = 1 << 14


@dataclass(frozen=True)
class Burgers:
    """Maps the initial velocity `x` to the velocity `y` at `time`.

    Random inputs are Gaussian with covariance 625 amplitude^2 (25 - Laplace)^-smoothness and no
    mean. Other smoothnesses than 2 are scaled to leave the lowest mode as it is.
    """

    grid: Grid
    viscosity: float = 0.01
    time: float = 0.5
    amplitude: float = 1.0
    smoothness: float = 2.0

    name: ClassVar[str] = "burgers"
    pair: ClassVar[tuple[str, str]] = ("x", "y")
    symmetries: ClassVar[tuple[str, ...]] = ("shift", "mirror")
    default_boundary: ClassVar[str] = "periodic"
    suits_gpus: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.grid.periodic != (True,):
            raise InputError("burgers needs a periodic grid of one axis, such as 128")
        for name in ("viscosity", "time", "amplitude", "smoothness"):
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"{name} must be positive and finite, not {getattr(self, name)}")

    def sample(self, count: int, seed: int) -> dict[str, Tensor]:
        return self.label(self.propose(count, seed))

    def propose(self, count: int, seed: int) -> dict[str, Tensor]:
        """Draw random inputs `x`, (count, n), without the far costlier outputs."""
        (n,) = self.grid.shape
        generator = torch.Generator().manual_seed(seed)
        symbol = (2 * math.pi * torch.arange(1, (n + 1) // 2, dtype=torch.float64)) ** 2 + 25
        spread = 25 * self.amplitude / symbol[:1] * (symbol[:1] / symbol) ** (self.smoothness / 2)
        noise = torch.randn(count, len(spread), dtype=torch.complex128, generator=generator)
        spectrum = torch.nn.functional.pad(noise * spread, (1, 0))
        return {"x": torch.fft.irfft(spectrum, n, norm="forward")}

    def label(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        """Solve for inputs drawn by `propose`, and return `x` and `y`, each (samples, n)."""
        x = torch.as_tensor(inputs["x"])
        flows = remote.each("Sampling", self.reference, x.split(512), gpu=True)
        return {"x": x, "y": torch.cat(flows)}

    def reference(self, x: Tensor) -> Tensor:
        """Return the velocity at `time` for the initial velocities `x`, both (samples, n).

        The quadrature of the Cole-Hopf solution is refined until two successive results agree.
        """
        (n,), home = self.grid.shape, x.device
        x = x.to(devices.for_batch("auto", home, movable=False)[0])
        most = max(_MOST_POINTS, 4 * n)
        y = refined(self._cole_hopf, x, 2 * n, most, lambda x, _: _TOLERANCE * x.norm(dim=1))
        if y is None:
            raise InputError(
                f"the Burgers reference solver cannot resolve viscosity {self.viscosity} at time "
                f"{self.time} for these velocities; raise the viscosity or lower the amplitude"
            )
        return y.to(home)

    def _cole_hopf(self, x: Tensor, points: int) -> Tensor:
        """Evaluate the Cole-Hopf solution, (samples, n), by quadrature on `points` points.

        With phi = exp(-integral of u / 2 viscosity), both phi and u phi obey the heat equation.

        Phi spans many orders of magnitude, so an FFT would drown its troughs in round-off. A sum
        against the positive heat kernel keeps their relative accuracy.
        """
        (n,), (length,) = self.grid.shape, self.grid.extent
        spectrum = torch.fft.rfft(x.double(), norm="forward")
        if n % 2 == 0:
            spectrum[:, -1] /= 2
        modes = torch.arange(spectrum.shape[1], dtype=torch.float64, device=x.device)
        waves = 2j * math.pi / length * modes
        # The mean velocity only carries the rest along.
        mean = spectrum[:, :1].real
        carried = spectrum * (-waves * mean * self.time).exp()
        spectrum = carried.where(waves != 0, 0)
        velocity = torch.fft.irfft(spectrum, points, norm="forward")
        potential = torch.fft.irfft(spectrum / waves.where(waves != 0, 1), points, norm="forward")
        phi = ((potential.amin(1, keepdim=True) - potential) / (2 * self.viscosity)).exp()

        fine, own = (
            grid.points(0).to(x.device) for grid in (self.grid.with_shape([points]), self.grid)
        )
        gaps = fine[:, None] - own
        diffusion = 4 * self.viscosity * self.time
        images = 1 + math.ceil(6 * math.sqrt(diffusion) / length)
        kernel = sum(
            (-((gaps + image * length) ** 2) / diffusion).exp()
            for image in range(-images, images + 1)
        )
        return mean + ((velocity * phi) @ kernel) / (phi @ kernel)

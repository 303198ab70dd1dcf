"""The Darcy benchmark of the FNO paper (Li et al., 2021), made again from its recipe."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.problems.darcy import Darcy
from distmono.solvers import solve

_RTOL = 1e-6
_POINTS_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class DarcyBenchmark:
    """Maps the coefficient `a` to the pressure `u`, where `-div(a grad u) = 1` in a square.

    `a` is 12 or 3 by the sign of a Gaussian field of covariance (9 - Laplace)^-2 with Neumann
    sides. Each sample is solved on a grid `stride` times as fine and then strided, so `a` does not
    quite determine `u`. The paper's grid is 85 x 85, solved at 421 x 421. The samples follow its
    distribution, but are not those of its file.
    """

    grid: Grid
    stride: int = 5

    name: ClassVar[str] = "darcy-benchmark"
    pair: ClassVar[tuple[str, str]] = ("a", "u")
    symmetries: ClassVar[tuple[str, ...]] = ("mirror", "swap")

    def __post_init__(self) -> None:
        if self.grid.ndim != 2 or self.grid != Grid(self.grid.shape):
            raise InputError(f"{self.name} needs the unit square with Dirichlet sides, as in 85x85")
        if self.stride < 1:
            raise InputError(f"stride must be 1 or more, not {self.stride}")

    def sample(self, count: int, seed: int) -> dict[str, Tensor]:
        """Draw coefficients `a` and solve for `u`, each of shape (count, *grid.shape)."""
        fine = Grid([(n - 1) * self.stride + 1 for n in self.grid.shape])
        generator = torch.Generator().manual_seed(seed)
        waves = [math.pi * torch.arange(n, dtype=torch.float64) for n in fine.shape]
        rows, columns = (
            (fine.points(axis)[:, None] * k).cos() * torch.where(k > 0, math.sqrt(2), 1)
            for axis, k in enumerate(waves)
        )
        gain = 1 / (waves[0][:, None] ** 2 + waves[1] ** 2 + 9)
        gain[0, 0] = 0
        a, u = (torch.empty(count, *self.grid.shape, dtype=torch.float64) for _ in range(2))
        kept = slice(None, None, self.stride)
        for some in torch.arange(count).split(max(1, _POINTS_AT_ONCE // gain.numel())):
            noise = torch.stack([torch.randn(fine.shape, generator=generator) for _ in some])
            medium = torch.where(rows @ (noise * gain) @ columns.T >= 0, 12.0, 3.0).double()
            a[some] = medium[:, kept, kept]
            solution = solve(Darcy(fine).system(a=medium, f=1.0), rtol=_RTOL)
            u[some] = torch.as_tensor(solution.u)[:, kept, kept]
        return {"a": a, "u": u}

"""The three problems, with their data and the size of their experts."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor

from distmono.core.grid import Grid
from distmono.mixture.training.settings import MixtureSettings
from distmono.problems import Burgers, Corrosion, Darcy

_TEST_SAMPLES = 1000


@dataclass(frozen=True, eq=False)
class Study:
    """`large` fixes all but the width of the one expert that is as large as 16 leaves together."""

    problem: Any
    samples: int
    steps: int
    small: dict[str, int]
    large: dict[str, int]
    fno_widths: tuple[int, ...]

    def settings(self, **changes: Any) -> MixtureSettings:
        usual = {"expert": "coefficient", "options": self.small, "steps": self.steps}
        return MixtureSettings.of(**usual | {"min_samples": 16, "learning_rate": 3e-2} | changes)

    @property
    def grids(self) -> tuple[Grid, Grid]:
        return self.problem.grid, self.problem.grid

    def training(self) -> dict[str, Tensor]:
        return pairs(self.problem, self.samples, 1)

    def test(self) -> dict[str, Tensor]:
        return pairs(self.problem, _TEST_SAMPLES, 2)


@cache
def pairs(problem: Any, count: int, seed: int) -> dict[str, Tensor]:
    sample = problem.sample(count, seed)
    return {name: sample[key].float() for name, key in zip("xy", problem.pair, strict=True)}


STUDIES = {
    "burgers": Study(
        Burgers(Grid(128, "periodic")),
        samples=16000,
        steps=1200,
        small={"rank": 10, "output_rank": 14, "width": 32},
        large={"rank": 16, "output_rank": 32, "depth": 3},
        fno_widths=(4, 8, 16),
    ),
    "darcy": Study(
        Darcy(Grid((33, 33))),
        samples=4000,
        steps=250,
        small={"rank": 32, "output_rank": 32, "width": 32},
        large={"rank": 256, "output_rank": 256, "depth": 2},
        fno_widths=(16,),
    ),
    "corrosion": Study(
        Corrosion(Grid(64, "periodic")),
        samples=8000,
        steps=400,
        small={"rank": 16, "output_rank": 16, "width": 32},
        large={"rank": 24, "output_rank": 32, "depth": 3},
        fno_widths=(16,),
    ),
}

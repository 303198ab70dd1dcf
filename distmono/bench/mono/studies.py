"""The problems, with their data and the settings of the single networks that they are run against.

Those settings were chosen on validation samples. No choice has seen the test samples.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import Tensor

from distmono.core.grid import Grid
from distmono.problems import Burgers, Corrosion, DarcyBenchmark

_TEST_SAMPLES = 1000


@dataclass(frozen=True, eq=False)
class Study:
    """A problem on which the mixture is compared with single networks.

    `large` holds the options, except the width, of the single expert that is as large as the whole
    mixture. If it is None, the study has no rivals. `settings` override the mixture's defaults.
    """

    problem: Any
    samples: int
    large: dict[str, int] | None = None
    fno_widths: tuple[int, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def grids(self) -> tuple[Grid, Grid] | None:
        return self.problem.grid, self.problem.grid

    def training(self) -> dict[str, Tensor]:
        return pairs(self.problem, self.samples, 1)

    def test(self) -> dict[str, Tensor]:
        return pairs(self.problem, _TEST_SAMPLES, 2)


@cache
def pairs(problem: Any, count: int, seed: int) -> dict[str, Tensor]:
    sample = problem.sample(count, seed)
    return {name: sample[key].float() for name, key in zip("xy", problem.pair, strict=True)}


_DARCY = DarcyBenchmark(Grid((85, 85)))
STUDIES = {
    "burgers": Study(
        Burgers(Grid(128, "periodic")), 16000, {"rank": 24, "output_rank": 32, "depth": 3}, (8, 16)
    ),
    "corrosion": Study(
        Corrosion(Grid(64, "periodic")), 8000, {"rank": 24, "output_rank": 32, "depth": 3}, (16,)
    ),
    "darcy": Study(_DARCY, 1000),
    "darcy-long": Study(_DARCY, 1000, settings={"effort": 3}),
}

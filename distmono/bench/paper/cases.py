"""The router paper's experiments: its problems, its ensembles, and how each router is trained."""

from dataclasses import dataclass

from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.hybrid.settings import HybridSettings
from distmono.hybrid.training import Plan
from distmono.problems import Elliptic, Poisson, ScreenedPoisson

_LINE, _SQUARE = Grid(65, "periodic"), Grid((33, 33), "periodic")

PROBLEMS: dict[str, Elliptic] = {
    "poisson-1d": Poisson(_LINE),
    "poisson-2d": Poisson(_SQUARE),
    "screened-1d": ScreenedPoisson(_LINE),
    "screened-2d": ScreenedPoisson(_SQUARE),
}
CASES = (*PROBLEMS, "ensemble")
FAMILIES = ("jacobi", "gauss-seidel", "two-grid")
PRESETS = ("default", "paper")

_WEIGHTS = (0.5, 0.67, 0.75, 0.8, 1)

# Table 3's network, fitted as the default one is. It shows how much of a gain is the network's.
_DEEPONET = {
    "network": "deeponet",
    "samples": 1024,
    "steps": 3000,
    "batch_size": 64,
    "learning_rate": 3e-3,
}


@dataclass(frozen=True)
class Cell:
    """One experiment of the router paper: a problem, and the correctors of a router to train on it.

    Attributes:
        classical: The classical correctors that the router has besides the network.
        control: Whether this is a control, with a DeepONet in place of the preset's network.
    """

    case: str
    problem: str
    family: str
    classical: tuple[str, ...]
    control: bool = False

    @property
    def steps(self) -> int:
        return 100 if self.family == "two-grid" else 300

    @property
    def period(self) -> int:
        """The period of HINTS, which applies the network once in this many steps."""
        return 15 if self.family == "two-grid" else 25

    def plan(self, preset: str, seed: int) -> Plan:
        router: dict[str, float] = {}
        if preset == "paper":
            more = {"samples": 1024, "validation": 128} if self.case == "ensemble" else {}
            router = {"horizon": self.steps, **more}
        elif self.control and self.problem.startswith("screened"):
            # This network does not remove the constant mode, so the late steps count too.
            router = {"horizon": self.steps, "samples": 64, "passes": 10, "window_start": 0.05}
        settings = {
            "preset": preset,
            "classical": self.classical,
            "corrector": _DEEPONET if self.control else {},
            "router": router,
            "seed": seed,
        }
        return Plan(PROBLEMS[self.problem], HybridSettings.model_validate(settings), FAMILIES)


def cells(case: str | None, preset: str) -> list[Cell]:
    """Return the experiments of one case, or of all cases if `case` is None."""
    if case not in (None, *CASES):
        raise InputError(f"unknown case {case!r}; use {', '.join(CASES)}")
    if preset not in PRESETS:
        raise InputError(f"unknown preset {preset!r}; use {', '.join(PRESETS)}")
    single = [
        Cell(problem, problem, family, (family,), control)
        for control in ((False,) if preset == "paper" else (False, True))
        for problem in PROBLEMS
        for family in FAMILIES
    ]
    several = [
        Cell("ensemble", problem, "jacobi", tuple(f"jacobi:{w}" for w in _WEIGHTS[:count]))
        for problem in ("poisson-1d", "screened-1d")
        for count in range(1, len(_WEIGHTS) + 1)
    ]
    return [cell for cell in single + several if case in (None, cell.case)]

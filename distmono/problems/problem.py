"""The protocols that a problem implements. A user's own problem needs no base class."""

from typing import Any, ClassVar, Protocol, runtime_checkable

from torch import Tensor

from distmono.core.grid import Grid
from distmono.solvers import System


class Problem(Protocol):
    """A dataclass of options that can make data. It may have a `grid`, as its first field.

    For a job's mixture it also names the keys of its input and its output in `pair`, and may
    have an `output_grid`.
    """

    name: ClassVar[str]

    def sample(self, count: int, seed: int) -> dict[str, Tensor]:
        """Random inputs with their outputs: any named arrays, real or complex, samples first."""


@runtime_checkable
class LinearProblem(Problem, Protocol):
    """A problem that `solve` takes. `fields` names the arguments of `system`."""

    @property
    def fields(self) -> tuple[str, ...]: ...

    def system(self, *args: Any, **fields: Any) -> System:
        """The batch of systems for fields that each have their samples first."""

    def draw(self, count: int, seed: int) -> dict[str, Tensor]:
        """Random fields for `system`."""


def grid_of(problem: Any) -> Grid | None:
    return getattr(problem, "grid", None)


def grids_of(problem: Any) -> tuple[Grid, Grid] | None:
    """The grids of a problem's input and output, if it has any."""
    grid = grid_of(problem)
    return None if grid is None else (grid, getattr(problem, "output_grid", grid))


def title(name: str, grid: Grid | None) -> str:
    return f"{name} on {' x '.join(map(str, grid.shape))} points" if grid else name

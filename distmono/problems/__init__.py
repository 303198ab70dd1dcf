"""One equation a file, each with its random inputs and its reference solver."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

from torch import Tensor

from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.problems.burgers import Burgers
from distmono.problems.corrosion import Corrosion
from distmono.problems.darcy import Darcy
from distmono.problems.elliptic import Elliptic
from distmono.problems.helmholtz import Helmholtz
from distmono.problems.poisson import Poisson
from distmono.problems.screened_poisson import ScreenedPoisson


class Problem(Protocol):
    """A frozen dataclass of a grid and options, that can make data.

    Attributes:
        pair: The keys, in a sample, of a mixture's input and its output.
    """

    name: ClassVar[str]
    pair: ClassVar[tuple[str, str]]
    default_boundary: ClassVar[str]

    @property
    def grid(self) -> Grid: ...

    @property
    def output_grid(self) -> Grid: ...

    def sample(self, count: int, seed: int) -> dict[str, Tensor]:
        """Random inputs with their checked labels."""


PROBLEMS: dict[str, Any] = {
    problem.name: problem
    for problem in (Poisson, ScreenedPoisson, Darcy, Helmholtz, Burgers, Corrosion)
}


def find(name: str) -> Any:
    """The class of the problem of this name."""
    if name not in PROBLEMS:
        close = "".join(
            f" (did you mean {n}?)" for n in difflib.get_close_matches(name, PROBLEMS, 1)
        )
        raise InputError(f"unknown problem {name!r}{close}; there are {', '.join(PROBLEMS)}")
    return PROBLEMS[name]


def create(name: str, grid: Grid, options: Mapping[str, Any]) -> Any:
    """Build a problem from a user's words, checking the names and the types of its options."""
    from pydantic import TypeAdapter, ValidationError

    kind = find(name)
    types: dict[str, Any] = {
        field.name: field.type for field in dataclasses.fields(kind) if field.name != "grid"
    }
    checked = {}
    for option, value in options.items():
        if option not in types:
            raise InputError(
                f"{name} has no option {option!r}; it has {', '.join(types) or 'none'}"
            )
        try:
            checked[option] = TypeAdapter(types[option]).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{name}'s option {option}: {error.errors()[0]['msg']}") from error
    return kind(grid, **checked)


def describe(problem: Any) -> dict[str, Any]:
    """A problem as JSON values, from which `restore` builds it again."""
    options = dataclasses.asdict(problem)
    return {"name": problem.name, "grid": options.pop("grid"), "options": options}


def restore(description: Mapping[str, Any]) -> Any:
    return create(description["name"], Grid(**description["grid"]), description["options"])

"""The built-in equations, one per file with its random inputs, and the registry of problems."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.core.registry import Registry
from distmono.problems.burgers import Burgers
from distmono.problems.corrosion import Corrosion
from distmono.problems.darcy import Darcy
from distmono.problems.darcy_benchmark import DarcyBenchmark
from distmono.problems.elliptic import Elliptic
from distmono.problems.family import Family
from distmono.problems.helmholtz import Helmholtz
from distmono.problems.membrane import Membrane
from distmono.problems.nonlinear import Nonlinear
from distmono.problems.poisson import Poisson
from distmono.problems.problem import LinearProblem, Problem, grid_of, grids_of
from distmono.problems.screened_poisson import ScreenedPoisson
from distmono.problems.transport import Transport

_BUILT_IN: list[Any] = [Poisson, ScreenedPoisson, Darcy, Helmholtz, Transport, Burgers, Corrosion]
_BUILT_IN += [DarcyBenchmark, Family, Membrane]
_FAMILY_FILE = "family.safetensors"
PROBLEMS = Registry("problem", "distmono.problems", {kind.name: kind for kind in _BUILT_IN})


def register_problem(name: str, cls: type) -> None:
    """Register your own problem by name, so that commands, jobs and model folders can use it.

    `cls` is a dataclass of JSON options with `sample(count, seed)`; docs/architecture.md has an
    example. An installed package can offer one to every process, as an entry point in the group
    `distmono.problems`.
    """
    PROBLEMS.add(name, cls if name in PROBLEMS.built_in else _named(name, cls))


def find(name: str) -> Any:
    """The class of the problem of this name."""
    return _named(name, PROBLEMS[name])


def _named(name: str, kind: Any) -> Any:
    if not (dataclasses.is_dataclass(kind) and hasattr(kind, "sample")):
        raise InputError(f"the problem {name!r} must be a dataclass with sample(count, seed)")
    if vars(kind).get("name", name) != name:
        raise InputError(f"the class of the problem {name!r} has the name {vars(kind)['name']!r}")
    kind.name = name  # type: ignore[union-attr]
    return kind


def grid_for(name: str, shape: Any, boundary: Any = None, extent: Any = 1.0) -> Grid | None:
    """Build a problem's grid from a user's options, or return None if there is no `shape`.

    The boundary conditions default to the problem's `default_boundary`.
    """
    sides = boundary or getattr(find(name), "default_boundary", "dirichlet")
    return None if shape is None else Grid(shape, sides, extent)


def has_grid(kind: Any) -> bool:
    return any(field.name == "grid" for field in dataclasses.fields(kind))


def create(name: str, grid: Grid | None, options: Mapping[str, Any]) -> Any:
    """Build the problem called `name`, checking the names and the types of its options."""
    from pydantic import TypeAdapter, ValidationError

    kind, checked = find(name), dict[str, Any]({"grid": grid} if grid else {})
    if has_grid(kind) != bool(grid):
        raise InputError(f"{name} {'has no' if grid else 'needs a'} grid")
    known = [field.name for field in dataclasses.fields(kind) if field.name != "grid"]
    for option, value in options.items():
        if option not in known:
            raise InputError(
                f"{name} has no option {option!r}; it has {', '.join(known) or 'none'}"
            )
        try:
            checked[option] = TypeAdapter(get_type_hints(kind)[option]).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{name}'s option {option}: {error.errors()[0]['msg']}") from error
    try:
        made = kind(**checked)
    except TypeError as error:  # An option with no default was left out.
        raise InputError(f"{name}: {error}") from error
    return made.family() if isinstance(made, Membrane) else made


def describe(problem: Any) -> dict[str, Any]:
    """Return a problem as JSON values, from which `restore` builds it again.

    A `Family` is made of arrays, and so gives only their sizes; its `encoded` file holds them.
    """
    if isinstance(problem, Family):
        sizes = {"weights": problem.count, "unknowns": problem.terms.size}
        if problem.outputs is not None:
            sizes["outputs"] = problem.outputs.shape[0]
        if problem.parameters is not None:
            sizes |= {"parameters": problem.parameters, "formulas": problem.formulas}
        return {"name": Family.name, "grid": None, "options": sizes}
    options = dataclasses.asdict(problem)
    return {"name": problem.name, "grid": options.pop("grid", None), "options": options}


def contents(problem: Any) -> list[tuple[str, bytes]]:
    """The files that a problem adds to a model's folder."""
    return [(_FAMILY_FILE, problem.encoded())] if isinstance(problem, Family) else []


def restore(record: Mapping[str, Any], read: Callable[[str], bytes] | None = None) -> Any:
    if record["name"] == Family.name and read:
        return Family.decoded(read(_FAMILY_FILE))
    return create(record["name"], record["grid"] and Grid(**record["grid"]), record["options"])

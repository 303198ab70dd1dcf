"""A solve in the form that files and HTTP requests use: flat, named arrays in and out."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from distmono.core.arrays import Fields, as_fields
from distmono.core.errors import ConvergenceWarning, InputError
from distmono.problems.darcy import Darcy
from distmono.problems.family import Family
from distmono.problems.fields import AXES, SIDES
from distmono.solvers import Solution, Solver, System, solve
from distmono.solvers.evolution import evolve
from distmono.solvers.learning import Knowledge
from distmono.solvers.request import Learned

RECORD = ("status", "residual", "steps", "method")
DATA = ("boundary", "robin", "fixed", "u0", "capacity")
"""The arrays that any problem on a grid may be given, beside its own fields."""

PARTS = {
    f"{name}_{key}": (name, key)
    for names, keys in [(("a", "v"), AXES), (("boundary", "robin"), SIDES)]
    for name in names
    for key in keys
}
"""The flat name of each entry of a mapping: `a_x` stands for `a={"x": ...}`."""


@dataclass(frozen=True)
class Question:
    """The options of `solve`, or of `evolve` if `times` is given, and the outputs wanted.

    Attributes:
        field: If false, only a family's outputs are kept, and `error` is theirs.
        effective: Asks for Darcy's effective tensor in place of `u`.
        knowledge: What earlier solves of the same `Family` have learned. This one adds to it.
        guard: Makes a context manager around the work that may read the model's files.
    """

    rtol: float = 1e-8
    method: str = "auto"
    max_steps: int | None = None
    model: Learned | None = None
    field: bool = True
    flux: bool = False
    error: bool = False
    effective: bool = False
    times: Sequence[float] | None = None
    dt: float | None = None
    knowledge: Knowledge | None = None
    guard: Callable[[], AbstractContextManager[Any]] = nullcontext

    def __post_init__(self) -> None:
        if (self.times is None) != (self.dt is None):
            raise InputError("times and dt go together")
        if self.effective and (self.flux or self.error or self.times is not None):
            raise InputError("effective takes the place of u, and so of its flux, error and times")
        if self.times is not None and self.error:
            raise InputError(
                "the error of a run in time is that of its steps; halve dt and compare"
            )
        if self.method != "auto" and (self.effective or self.times is not None):
            raise InputError("effective and times choose their own method")

    def check_field(self, problem: Any) -> None:
        """Refuse to drop the field of a problem that would have nothing else to give."""
        if not self.field and getattr(problem, "outputs", None) is None:
            raise InputError("only a family that has outputs can be solved without its field")

    def kept_values(self, family: Family) -> int:
        """How many values the answer has for each of a family's samples."""
        outputs = 0 if family.outputs is None else family.outputs.shape[0]
        unknowns = family.terms.size if self.field else 0
        return (outputs + unknowns) * len(self.times or [0])

    def answer(self, problem: Any, fields: Mapping[str, Any]) -> Fields:
        """Solve `problem` for `fields`, given by flat names, and return the results by name.

        Bad fields raise `InputError`, but a failure to converge shows only in `status`.
        """
        given = nested(fields)
        start = {name: given.pop(name) for name in ("u0", "capacity") if name in given}
        if not self.effective:
            return self.about(problem.system(**given), **start)
        if not isinstance(problem, Darcy):
            raise InputError(f"only darcy has an effective tensor, not {problem.name}")
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return _arrays(problem._homogenised(given["a"], self.rtol), "effective")

    def about(self, system: System, u0: Any = 0.0, capacity: Any = None) -> Fields:
        """Solve or evolve `system`, and return `u`, any outputs and the `RECORD` arrays."""
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            if self.dt is not None:
                found = self._evolved(system, u0, capacity)
            else:
                system.check_steady()
                with self.guard():
                    found = self._solved(system)
        extra = {f"flux_{side}": found.flux(side) for side in found.sides} if self.flux else {}
        if self.error:
            extra["error"] = found.error
        return _arrays(found, "u") | as_fields(extra)

    def _evolved(self, system: System, u0: Any, capacity: Any) -> Solution:
        options: Any = {"dt": self.dt, "capacity": capacity, "rtol": self.rtol, "field": self.field}
        if system.capacity is None:  # Only a family with a capacity can have a model in time.
            return evolve(system, u0, self.times, **options)
        options["model"] = self.model
        with self.guard():
            return evolve(system, u0, self.times, **options)

    def _solved(self, system: System) -> Solution:
        options: Any = {"rtol": self.rtol, "max_steps": self.max_steps, "field": self.field}
        if self.knowledge is None or system.loads is None or system.device.type != "cpu":
            return solve(system, model=self.model, method=self.method, **options)
        solver = Solver(system, model=self.model, method=self.method)
        solver.knowledge, solver.keeps_blocks = self.knowledge, False
        self.knowledge.sequence += len(system)
        return solver.solve(**options)


def whole_names(names: Any) -> set[str]:
    """Return the arguments of `system` that flat names belong to, such as `a` for `a_x`."""
    return {PARTS[name][0] if name in PARTS else name for name in names}


def nested(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Group flat fields into the arguments of `system`: `a_x` becomes `a={"x": ...}`."""
    given = {name: value for name, value in fields.items() if name not in PARTS}
    for flat, (name, key) in PARTS.items():
        if flat in fields and name in fields:
            raise InputError(f"both {name} and {flat} are given; give one field, or its parts")
        if flat in fields:
            given.setdefault(name, {})[key] = fields[flat]
    return given


def _arrays(solution: Solution, name: str) -> Fields:
    arrays = {name: solution.u} | {key: getattr(solution, key) for key in ("outputs", *RECORD)}
    return as_fields({key: array for key, array in arrays.items() if array is not None})


def samples_first(results: Fields) -> Fields:
    """Move the unknowns to the last axis of `u`, for a problem that has no grid."""
    return {key: np.moveaxis(x, 0, -1) if key == "u" else x for key, x in results.items()}


def defaults_of(problem: Any) -> set[str]:
    """The fields that a problem, or its class, lets a caller leave out."""
    arguments = inspect.signature(problem.system).parameters.values()
    return {one.name for one in arguments if one.default is not one.empty}

"""Checking a request's fields against the model and the limits, before any work is spent on it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distmono.core.arrays import Fields, as_numpy
from distmono.core.errors import InputError
from distmono.files.bodies import TooLarge
from distmono.model.model import Model
from distmono.pipelines.question import DATA, PARTS, Question, defaults_of, whole_names
from distmono.problems import Family, LinearProblem, grid_of
from distmono.problems.fields import SIDES
from distmono.serving.settings import Limits
from distmono.solvers.evolution import intervals

_OPTIONS = ("rtol", "max_steps", "flux", "error", "effective", "times", "dt")


class Gradient(NamedTuple):
    """Asks for the gradient of `sum(weights * output)` with respect to the input `source`."""

    source: str
    output: str
    weights: np.ndarray


class Solve(NamedTuple):
    """A checked request.

    Attributes:
        shape: The grid's shape, or () if the problem has none.
        values: How many values it solves for, over all samples and steps in time.
        rows: The fields, each with an axis of samples; None unless it can join a batch.
        lone: Whether no field came with an axis of samples, so that `u` has none.
    """

    shape: tuple[int, ...]
    fields: Fields
    question: Question
    samples: int
    values: int
    rows: Fields | None = None
    lone: bool = False
    gradient: Gradient | None = None


def checked_inputs(fields: Fields, model: Model, limits: Limits) -> tuple[Fields, int]:
    """Validate a prediction's inputs, and return them with a size for batching.

    The size is the number of values in the largest array needed to compute `y`.
    """
    if model.reduced:
        name = "x" if "x" in fields else "weights"
        _check_names(fields, [name], [])
        weights = as_numpy(model.problem.checked(fields[name]))
        _check_at_most(name, "samples", len(weights), limits.samples)
        values = len(weights) * unknowns_of(model.problem)
        _check_at_most(name, "values to predict", values, limits.predict_values)
        return {"weights": weights}, values
    mono = model.mixture()
    names = mono.source.keys
    _check_names(fields, names, [])
    growth = 1.0
    for name, part in zip(names, mono.source.parts, strict=True):
        x = fields[name]
        fewest_axes = 2 if part.plain is None else 1
        if x.ndim < fewest_axes or x.size == 0:
            wanted = ", ".join(map(str, ["samples", *part.shape()]))
            raise InputError(f"{name} has shape {x.shape}, but the model takes ({wanted})")
        if len(x) != len(fields[names[0]]):
            raise InputError(
                f"{name} has {len(x)} samples, but {names[0]} has {len(fields[names[0]])}"
            )
        _check_size(name, len(x), x.shape[1:] or (1,), part.shape() or (1,), limits)
        # An output that shares an input's axes grows with it.
        growth = max(growth, x[0].size / math.prod(part.shape()))
    values = math.ceil(len(x) * max(mono.source.space.size, mono.target.space.size) * growth)
    _check_at_most(names[0], "values to predict", values, limits.predict_values)
    return fields, values


def checked_solve(fields: Fields, model: Model, limits: Limits) -> Solve:
    """Validate a request to solve, and return it as a `Solve`. Its largest field sets the grid."""
    if not isinstance(model.problem, LinearProblem):
        raise InputError("this model records no equation to solve; one from `distmono run` does")
    grid = grid_of(model.problem)
    own, spare = list(model.problem.fields), optional_fields(model.problem)
    if _flag(fields, "effective"):
        spare.add("f")
    known = [*own, *(DATA if grid else ("u0", "capacity"))]
    parts = [flat for flat, (name, _) in PARTS.items() if grid and name in known]
    required = [name for name in own if name not in spare | whole_names(set(fields) & set(parts))]
    _check_names(
        fields, required, [name for name in [*known, *parts, *_OPTIONS] if name not in required]
    )
    given = {name: field for name, field in fields.items() if name not in _OPTIONS}
    question = _question(fields, limits)
    frames = len(question.times or [0])
    steps = int(intervals(question.times, question.dt)[1].sum()) if question.times else 1
    # With `max_steps`, a status would depend on the method, which is chosen for a whole batch.
    joins = not (question.times or question.effective or "max_steps" in fields)
    if grid is None:
        # A family of one term takes a flat list of samples.
        flat = isinstance(model.problem, Family) and model.problem.count == 1
        counts = {
            k: field.size if flat else len(np.atleast_2d(field)) for k, field in given.items()
        }
        for name, count in counts.items():
            _check_at_most(name, "samples", count, limits.samples)
        most = max(counts.values())
        _check_at_most("times", "samples to return", most * frames, limits.samples)
        values = most * unknowns_of(model.problem)
        _check_at_most(own[0], "values to solve for", frames * values, limits.solve_values)
        solve = Solve((), given, question, most, steps * values)
        return _joinable(solve, model.problem) if joins and values else solve
    ndim, sides = grid.ndim, {name for name in given if name.partition("_")[2] in SIDES}
    shapes = {
        name: field.shape[-ndim:]
        for name, field in given.items()
        if name not in sides and field.ndim >= ndim and math.prod(field.shape[-ndim:]) > 1
    }
    name = max(shapes, key=lambda name: math.prod(shapes[name]), default="f")
    shape = shapes.get(name, grid.shape)
    if min(shape) < 3:
        raise InputError(f"{name} has shape {given[name].shape}; an axis needs 3 or more points")
    sample_axes = {key: ndim - 1 if key in sides else ndim for key in given}
    batches = [field for key, field in given.items() if field.ndim > sample_axes[key]]
    samples = max(map(len, batches), default=1)
    _check_size(name, samples, shape, grid.shape, limits)
    _check_at_most(
        name, "values to solve for", frames * samples * math.prod(shape), limits.solve_values
    )
    solve = Solve(shape, given, question, samples, steps * samples * math.prod(shape))
    return _joinable(solve, model.problem) if joins else solve


def optional_fields(problem: Any) -> set[str]:
    """The fields that a request may leave out. A family needs all of its own."""
    return set() if isinstance(problem, Family) else defaults_of(problem)


def unknowns_of(problem: Any) -> int:
    """Return the number of values in one sample's `u`, or 0 if a user's problem does not say."""
    if grid := grid_of(problem):
        return math.prod(grid.shape)
    return problem.terms.size if isinstance(problem, Family) else 0


def sample_shape(problem: Any, name: str, points: tuple[int, ...] = ()) -> tuple[int, ...]:
    """Return the shape of one sample of a field, on the problem's grid or one of shape `points`."""
    if (grid := grid_of(problem)) is None:
        return (problem.count,)
    points, side = points or grid.shape, SIDES.get(name.partition("_")[2])
    return points if side is None else points[: side[0]] + points[side[0] + 1 :]


def _joinable(solve: Solve, problem: Any) -> Solve:
    """Return `solve` with `rows` and `lone` set, so that it can join a batch.

    If a field has an unexpected shape, `solve` is returned unchanged, and the solver reports it.
    """
    rows, lone = {}, True
    for name, field in solve.fields.items():
        one = sample_shape(problem, name, solve.shape)
        if field.shape == one or (field.ndim == 0 and solve.shape and name != "fixed"):
            rows[name] = np.array(field, ndmin=1 + len(one), copy=None)
        elif field.shape in ((1, *one), (solve.samples, *one)) and field.size:
            rows[name], lone = field, False
        else:
            return solve
    return solve._replace(rows=rows, lone=lone)


def _question(fields: Fields, limits: Limits) -> Question:
    steps = _positive(fields, "max_steps", limits.steps)
    if steps % 1 or steps > limits.steps:
        raise InputError(f"max_steps must be a whole number up to {limits.steps}, not {steps:g}")
    times, dt = fields.get("times"), _positive(fields, "dt", 1) if "dt" in fields else None
    if times is not None:
        _check_at_most("times", "entries", times.size, limits.steps)
        _check_at_most("times", "steps of dt", int(intervals(times, dt)[1].sum()), limits.steps)
    elif unused := {"u0", "capacity"} & set(fields):
        raise InputError(f"{' and '.join(unused)} would go unused without times and dt")
    wanted: dict[str, Any] = {name: _flag(fields, name) for name in ("flux", "error", "effective")}
    moments = None if times is None else times.ravel().tolist()
    return Question(
        _positive(fields, "rtol", 1e-8), max_steps=int(steps), times=moments, dt=dt, **wanted
    )


def _flag(fields: Fields, name: str) -> bool:
    value = np.asarray(fields.get(name, False))
    if value.size != 1 or value.item() not in (0, 1):
        raise InputError(f"{name} must be true or false")
    return bool(value.item())


def _check_names(fields: Fields, required: Sequence[str], optional: Sequence[str]) -> None:
    known = [*required, *optional]
    faults = [f"{name} is missing" for name in required if name not in fields]
    faults += [f"{name[:40]} is unknown" for name in fields if name not in known]
    if faults:
        raise InputError(f"{', '.join(faults)}; the fields are {', '.join(known)}")
    for name, field in fields.items():
        if field.dtype.kind not in "biufc":
            raise InputError(f"{name} must hold numbers")


def _check_size(
    name: str, samples: int, shape: Sequence[int], own: Sequence[int], limits: Limits
) -> None:
    _check_at_most(name, "samples", samples, limits.samples)
    _check_at_most(name, "points on an axis", max(shape), max(limits.axis_points, *own))


def _check_at_most(name: str, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise TooLarge(f"{name} has {count} {what}; the limit is {limit}")


def _positive(fields: Fields, name: str, default: float) -> float:
    value = np.asarray(fields.get(name, default))
    if value.size != 1 or value.dtype.kind not in "iuf" or not 0 < value.item() < math.inf:
        raise InputError(f"{name} must be one positive number")
    return float(value.item())

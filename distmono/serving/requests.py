"""Checking a request's fields against the model and the limits, before any work is spent on it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distmono.core.arrays import Fields
from distmono.core.errors import InputError
from distmono.files.bodies import TooLarge
from distmono.model.model import Model
from distmono.pipelines.question import DATA, PARTS, Question, defaults_of, whole_names
from distmono.problems import Family, LinearProblem, family_inputs, grid_of
from distmono.problems.fields import SIDES
from distmono.serving.settings import Limits
from distmono.solvers.stepping.schedule import Timetable

_OPTIONS = ("rtol", "max_steps", "field", "flux", "error", "effective", "times", "dt")
_OF_TIME = ("u0", "capacity")


class Derivative(NamedTuple):
    """Asks for a product with the Jacobian of `output` by the input `source`.

    It is the gradient of `sum(vector * output)`; or if `forward`, the output's rate of change as
    the input moves along `vector`.
    """

    source: str
    output: str
    vector: np.ndarray
    forward: bool = False


class Predict(NamedTuple):
    """A checked request to predict. `values` counts those of the largest array that it forms."""

    x: Fields
    field: bool
    values: int
    steps: int | None = None


class Solve(NamedTuple):
    """A checked request to solve.

    Attributes:
        shape: The grid's shape, or () if the problem has none.
        values: How many values it forms, over all samples and steps in time.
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
    derivative: Derivative | None = None


def checked_inputs(fields: Fields, model: Model, limits: Limits) -> Predict:
    predictor = model.predicting()
    names = predictor.request_names(list(fields))
    _check_names(fields, names, [name for name in ("field", "steps") if name not in names])
    field = "field" in names or _flag(fields, "field", default=True)
    predictor.output(field)
    x = predictor.batch({name: fields[name] for name in names})
    first, own_axes = next(iter(x)), [n for port in predictor.inputs for n in port.shape]
    for name, array in x.items():
        if len(array) != len(x[first]):
            raise InputError(f"{name} has {len(array)} samples, but {first} has {len(x[first])}")
        _check_size(name, len(array), array.shape[1:], own_axes, limits)
    values, steps = predictor.values(x, field), None
    if "steps" in fields and "steps" not in names:
        steps = _steps(fields, "steps", limits)
        predictor.check_steps(steps)
        values *= steps
    _check_at_most(first, "values to predict", values, limits.predict_values)
    return Predict(x, field, values, steps)


def checked_solve(fields: Fields, model: Model, limits: Limits) -> Solve:
    """Validate a request to solve, and return it as a `Solve`. Its largest field sets the grid."""
    if not isinstance(model.problem, LinearProblem):
        raise InputError(
            "this model records no linear problem to solve; use /v1/predict, or serve a model "
            "that was trained with such a problem"
        )
    if isinstance(model.problem, Family):
        return _family_solve(fields, model.problem, limits)
    grid = grid_of(model.problem)
    own, spare = list(model.problem.fields), defaults_of(model.problem)
    if _flag(fields, "effective"):
        spare.add("f")
    known = [*own, *(DATA if grid else _OF_TIME)]
    parts = [flat for flat, (name, _) in PARTS.items() if grid and name in known]
    required = [name for name in own if name not in spare | whole_names(set(fields) & set(parts))]
    _check_names(
        fields, required, [name for name in [*known, *parts, *_OPTIONS] if name not in required]
    )
    given = {name: field for name, field in fields.items() if name not in _OPTIONS}
    question = _question(fields, limits)
    question.check_field(model.problem)
    frames, steps = _frames_and_steps(question)
    if grid is None:
        # Its size is unknown, so each time counts as a sample.
        most = _most_samples(given, 1, limits)
        _check_at_most("times", "samples to return", most * frames, limits.samples)
        return Solve((), given, question, most, 0)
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
    return _joinable(solve, model.problem) if _may_join(fields) else solve


def _family_solve(fields: Fields, family: Family, limits: Limits) -> Solve:
    """A parameter's name takes precedence over an option's."""
    names = family_inputs.request_names(family, list(fields))
    _check_names(fields, names, [name for name in (*_OF_TIME, *_OPTIONS) if name not in names])
    given = {name: fields[name] for name in names}
    options = {name: value for name, value in fields.items() if name not in names}
    start = {name: options[name] for name in _OF_TIME if name in options}
    question = _question(options, limits)
    question.check_field(family)
    frames, steps = _frames_and_steps(question)
    count = family_inputs.sample_count(family, given)
    _check_at_most(names[0], "samples", count, limits.samples)
    samples = _most_samples(start, count, limits)
    values = samples * question.kept_values(family)
    _check_at_most(names[0], "values to solve for", values, limits.solve_values)
    rows = family_inputs.as_table(family, given)
    axes_of_one = 1 if names[0] in family_inputs.TABLES else 0
    lone = count == 1 and all(value.ndim <= axes_of_one for value in given.values())
    table = {name: row[0] for name, row in rows.items()} if lone else rows
    solve = Solve((), table | start, question, samples, values // frames * steps)
    return solve._replace(rows=rows, lone=lone) if _may_join(options) else solve


def _frames_and_steps(question: Question) -> tuple[int, int]:
    """How many times are returned, and how many steps lead to them; both 1 if it is steady."""
    if not question.times:
        return 1, 1
    return len(question.times), Timetable.of(question.times, question.dt).steps


def _most_samples(fields: Fields, least: int, limits: Limits) -> int:
    """Check and count the samples of fields that lie on no grid."""
    counts = {name: len(np.atleast_2d(field)) for name, field in fields.items()}
    for name, count in counts.items():
        _check_at_most(name, "samples", count, limits.samples)
    return max([least, *counts.values()])


def _may_join(options: Fields) -> bool:
    # With `max_steps`, a status would depend on the method, which is chosen for a whole batch.
    return not ("times" in options or "max_steps" in options or _flag(options, "effective"))


def unknowns_of(problem: Any) -> int:
    """Return the number of values in one sample's `u`, or 0 if a user's problem does not say."""
    if grid := grid_of(problem):
        return math.prod(grid.shape)
    return problem.terms.size if isinstance(problem, Family) else 0


def sample_shape(problem: Any, name: str, points: tuple[int, ...] = ()) -> tuple[int, ...]:
    """Return the shape of one sample of a field, on the problem's grid or one of shape `points`."""
    points, side = points or problem.grid.shape, SIDES.get(name.partition("_")[2])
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


def _steps(fields: Fields, name: str, limits: Limits) -> int:
    steps = _positive(fields, name, limits.steps)
    if steps % 1 or steps > limits.steps:
        raise InputError(f"{name} must be a whole number up to {limits.steps}, not {steps:g}")
    return int(steps)


def _question(fields: Fields, limits: Limits) -> Question:
    steps = _steps(fields, "max_steps", limits)
    times, dt = fields.get("times"), _positive(fields, "dt", 1) if "dt" in fields else None
    if times is not None:
        _check_at_most("times", "entries", times.size, limits.steps)
        _check_at_most("times", "steps of dt", Timetable.of(times, dt).steps, limits.steps)
    elif unused := set(_OF_TIME) & set(fields):
        raise InputError(f"{' and '.join(unused)} would go unused without times and dt")
    wanted: dict[str, Any] = {name: _flag(fields, name) for name in ("flux", "error", "effective")}
    wanted["field"] = _flag(fields, "field", default=True)
    moments = None if times is None else times.ravel().tolist()
    return Question(
        _positive(fields, "rtol", 1e-8), max_steps=steps, times=moments, dt=dt, **wanted
    )


def _flag(fields: Fields, name: str, default: bool = False) -> bool:
    value = np.asarray(fields.get(name, default))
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
    _check_at_most(
        name, "points on an axis", max(shape, default=1), max([limits.axis_points, *own])
    )


def _check_at_most(name: str, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise TooLarge(f"{name} has {count} {what}; the limit is {limit}")


def _positive(fields: Fields, name: str, default: float) -> float:
    value = np.asarray(fields.get(name, default))
    if value.size != 1 or value.dtype.kind not in "iuf" or not 0 < value.item() < math.inf:
        raise InputError(f"{name} must be one positive number")
    return float(value.item())

"""Checking a request's fields against the model and the limits, before any work is spent on it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distmono.core.arrays import Fields
from distmono.core.errors import InputError
from distmono.files.bodies import TooLarge
from distmono.model.model import Model
from distmono.problems import LinearProblem, grid_of
from distmono.problems.fields import SIDES
from distmono.problems.question import DATA, PARTS, Question, defaults_of, whole_names
from distmono.runtime.serving.settings import Limits
from distmono.solvers.evolution import intervals

_OPTIONS = ("rtol", "max_steps", "flux", "error", "effective", "times", "dt")


def prediction_size(fields: Fields, model: Model, limits: Limits) -> int:
    """How many values the largest array on the way from `x` to `y` holds."""
    mono = model.mixture()
    names = mono.source.keys
    _check_names(fields, names, [])
    growth = 1.0
    for name, part in zip(names, mono.source.parts, strict=True):
        x = fields[name]
        if x.ndim < 1 + (part.plain is None) or x.size == 0:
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
    return values


def solve_arguments(
    fields: Fields, model: Model, limits: Limits
) -> tuple[tuple[int, ...], Fields, Question]:
    """The grid's shape, which is that of the largest field; the problem's fields; the question."""
    if not isinstance(model.problem, LinearProblem):
        raise InputError("this model records no equation to solve; one from `distmono run` does")
    grid = grid_of(model.problem)
    own, spare = (
        list(model.problem.fields),
        defaults_of(model.problem) | ({"f"} if _flag(fields, "effective") else set()),
    )
    known = [*own, *(DATA if grid else DATA[3:])]
    parts = [flat for flat, (name, _) in PARTS.items() if grid and name in known]
    required = [name for name in own if name not in spare | whole_names(set(fields) & set(parts))]
    _check_names(
        fields, required, [name for name in [*known, *parts, *_OPTIONS] if name not in required]
    )
    given = {name: field for name, field in fields.items() if name not in _OPTIONS}
    question = _question(fields, limits)
    frames = len(question.times or [0])
    if grid is None:
        for name, field in given.items():
            _check_at_most(name, "samples", len(np.atleast_2d(field)), limits.samples)
        most = max(len(np.atleast_2d(field)) for field in given.values())
        _check_at_most("times", "samples to return", most * frames, limits.samples)
        return (), given, question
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
    samples = max(
        (len(field) for key, field in given.items() if field.ndim + (key in sides) > ndim),
        default=1,
    )
    _check_size(name, samples, shape, grid.shape, limits)
    _check_at_most(
        name, "values to solve for", frames * samples * math.prod(shape), limits.solve_values
    )
    return shape, given, question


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

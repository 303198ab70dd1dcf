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
from distmono.runtime.serving.settings import Limits


def prediction_size(fields: Fields, model: Model, limits: Limits) -> int:
    """How many values the largest array on the way from `x` to `y` holds."""
    _check_names(fields, ["x"], [])
    x, mono = fields["x"], model.mixture()
    if x.ndim < 2 or x.size == 0:
        wanted = ", ".join(map(str, ["samples", *mono.source.shape()]))
        raise InputError(f"x has shape {x.shape}, but the model takes ({wanted})")
    source, target = mono.source.space, mono.target.space
    # An output that shares the input's axes grows with it.
    per_sample = max(source.size, target.size) * max(1, x[0].size / source.size)
    values = math.ceil(len(x) * per_sample)
    _check_size("x", len(x), x.shape[1:], source.grid.shape, limits)
    _check_at_most("x", "values to predict", values, limits.predict_values)
    return values


def solve_arguments(
    fields: Fields, model: Model, limits: Limits
) -> tuple[tuple[int, ...], Fields, dict[str, Any]]:
    """The grid's shape, which is that of the largest field; the problem's fields; the options."""
    if not isinstance(model.problem, LinearProblem):
        raise InputError("this model records no equation to solve; one from `distmono run` does")
    grid = grid_of(model.problem)
    sides = ["boundary", "robin"] if grid else []
    _check_names(fields, model.problem.fields, [*sides, "rtol", "max_steps"])
    given = {name: field for name, field in fields.items() if name not in ("rtol", "max_steps")}
    steps = _positive(fields, "max_steps", limits.steps)
    if steps % 1 or steps > limits.steps:
        raise InputError(f"max_steps must be a whole number up to {limits.steps}, not {steps:g}")
    options = {"rtol": _positive(fields, "rtol", 1e-8), "max_steps": int(steps)}
    if grid is None:
        for name, field in given.items():
            _check_at_most(name, "samples", len(np.atleast_2d(field)), limits.samples)
        return (), given, options
    ndim = grid.ndim
    shapes = {
        name: field.shape[-ndim:]
        for name, field in given.items()
        if field.ndim >= ndim and math.prod(field.shape[-ndim:]) > 1
    }
    name = max(shapes, key=lambda name: math.prod(shapes[name]), default="f")
    shape = shapes.get(name, grid.shape)
    if min(shape) < 3:
        raise InputError(f"{name} has shape {given[name].shape}; an axis needs 3 or more points")
    samples = max((len(field) for field in given.values() if field.ndim > ndim), default=1)
    _check_size(name, samples, shape, grid.shape, limits)
    _check_at_most(name, "values to solve for", samples * math.prod(shape), limits.solve_values)
    return shape, given, options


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

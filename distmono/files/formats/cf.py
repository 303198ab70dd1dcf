"""The CF conventions of NetCDF and xarray for named dimensions: samples, time and space."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from distmono.files.formats import SPACE, Axis, Column, log, packing
from distmono.files.formats.packing import text
from distmono.files.storage import shown

ATTRIBUTES = (*packing.ATTRIBUTES, "axis", "standard_name", "positive", "units")

_SAMPLES = re.compile(
    r"(n_?)?(sample|reali[sz]ation|member|ensemble|batch|draw|run|case)s?(_\w+)?", re.IGNORECASE
)
_LETTER = r"(n_?|dim_?|grid_?|projection_)?{}(_?(c|dim|grid|coord(inate)?s?))?"
_ROLES = {
    "x": _LETTER.format("x") + r"|[nr]?lon|(grid_)?longitude|easting|west_east|degrees?_?e(ast)?",
    "y": _LETTER.format("y")
    + r"|[nr]?lat|(grid_)?latitude|northing|south_north|degrees?_?n(orth)?",
    "z": _LETTER.format("z") + r"|depth|height|altitude|lev(el)?|bottom_top|up|down",
    "time": r"n?t|times?",
    "channels": r"(channel|component|variable|parameter|feature)s?",
}
"""For each role of a dimension, the words that mark it, as its name or in its attributes."""


class Variable(NamedTuple):
    """An array as it is stored. `read(index)` indexes it, and an unnamed dimension is ""."""

    shape: tuple[int, ...]
    dimensions: tuple[str, ...]
    attributes: Mapping[str, Any]
    read: Callable[[Any], np.ndarray]


def columns(variables: Mapping[str, Variable], path: str, netcdf: bool) -> dict[str, Column]:
    """Unpack the variables, put their samples first, and give their other axes one order.

    That order is the largest variable's own, so that results line up with the user's arrays. The
    coordinates of its grid become `x-coordinate` and so on, by position, and each column's `axes`
    say which of them is the file's own x. `netcdf` says whether the file is NetCDF or plain HDF5.
    """
    coordinates = {k: v for k, v in variables.items() if v.dimensions == (k.rpartition("/")[2],)}
    data = {key: v for key, v in variables.items() if key not in coordinates}
    described = {v.dimensions[0]: v.attributes for v in coordinates.values()}
    dimensions = {d for variable in variables.values() for d in variable.dimensions}
    roles = {d: _role(d, described.get(d, {})) for d in dimensions}
    axes = {d: Axis(roles[d], unit=_unit(described.get(d, {}))) for d in dimensions}

    def column(key: str, order: list[str]) -> Column:
        return _column(variables[key], order, axes, f"{shown(path)}: {key}", netcdf)

    named = [v for v in data.values() if len(set(v.dimensions) - {""}) == len(v.shape) > 1]
    if not named:
        return {key: column(key, []) for key in variables}
    largest = max(named, key=lambda variable: (len(variable.shape), math.prod(variable.shape)))
    order = _samples_first(largest.dimensions, roles)
    grid = [d for d in order[1:] if roles[d] not in ("time", "channels")]
    log.info(f"{shown(path)}: the axes are {order[0] or 'one sample'}, {', '.join(order[1:])}")
    found = {key: column(key, order) for key in data}
    for key, variable in coordinates.items():
        group, _, name = key.rpartition("/")
        kind = variable.read(slice(0)).dtype.kind
        if name in grid[:3] and kind in "iuf":
            line = f"{group}/{'xyz'[grid.index(name)]}-coordinate".lstrip("/")
            found.setdefault(line, column(key, []))
        elif kind == "f":  # such as a frequency for each sample; other kinds are only labels
            found[key] = column(key, [])
    return found


def _role(dimension: str, attributes: Mapping[str, Any]) -> str:
    """Return a dimension's `Axis.role`, from its name and the attributes of its coordinates."""
    if _SAMPLES.fullmatch(dimension):
        return ""
    axis, standard_name, positive, units = (
        text(attributes.get(key, "")) for key in ("axis", "standard_name", "positive", "units")
    )
    degrees = units if units.startswith("degree") else ""  # A unit of "t" is no axis of time.
    for word in (axis, standard_name, positive, degrees, dimension):
        for role, pattern in _ROLES.items():
            if re.fullmatch(pattern, word, re.IGNORECASE):
                return role
    return ""


def _unit(attributes: Mapping[str, Any]) -> str:
    """Return the unit of some coordinates, with one spelling for metres and one for degrees."""
    unit = text(attributes.get("units", "")).strip()
    if unit.startswith("degree"):
        return "degrees"
    return "m" if re.fullmatch(r"met(er|re)s?", unit, re.IGNORECASE) else unit


def _samples_first(dimensions: tuple[str, ...], roles: Mapping[str, str]) -> list[str]:
    """Return the dimensions in reading order: samples, then one named as time, then the rest.

    The first is "" if the variable is a single sample with no axis of samples.
    """

    def is_time(dimension: str) -> bool:
        return _role(dimension, {}) == "time"

    others = [d for d in dimensions if roles[d] not in (*SPACE, "channels")]
    first = min(others, key=lambda d: (not _SAMPLES.fullmatch(d), is_time(d)), default="")
    if is_time(dimensions[0]) and not _SAMPLES.fullmatch(first):
        first = dimensions[0]
    rest = [d for d in dimensions if d != first]
    return [first, *sorted(rest, key=lambda d: not is_time(d))]


def _column(
    variable: Variable, order: list[str], known: Mapping[str, Axis], name: str, netcdf: bool
) -> Column:
    """Return the unpacked variable as a column, with its dimensions in `order` if it has them."""
    dimensions = variable.dimensions
    places = list(range(len(variable.shape)))
    if len(set(dimensions)) == len(places) and set(dimensions) <= set(order) - {""}:
        places.sort(key=lambda place: order.index(dimensions[place]))
    shape = tuple(variable.shape[place] for place in places)
    axes = tuple(known[dimensions[place]] for place in places)

    def rows(start: int, stop: int) -> np.ndarray:
        index = tuple(
            slice(start, stop) if place == places[0] else slice(None) for place in sorted(places)
        )
        values = packing.unpacked(variable.read(index), variable.attributes, name, netcdf)
        return values.transpose(places)

    def as_one_sample(start: int, stop: int) -> np.ndarray:
        return rows(0, shape[0])[None][start:stop]

    if order[:1] == [""] and set(dimensions) == set(order[1:]):
        return Column((1, *shape), as_one_sample, axes=axes)
    return Column(shape, rows, axes=axes)

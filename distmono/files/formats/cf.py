"""The CF conventions of NetCDF and xarray: packed and missing values, and named dimensions."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from distmono.core.errors import InputError
from distmono.files.formats import Column, log
from distmono.files.storage import shown

ATTRIBUTES = (
    "scale_factor",
    "add_offset",
    "_FillValue",
    "missing_value",
    "_Unsigned",
    "dtype",
    "valid_range",
    "valid_min",
    "valid_max",
)

_UNWRITTEN = 9.969209968386869e36  # NetCDF's fill value for floats, where none is declared
_UNWRITTEN_INTEGERS = {"i2": 1 - 2**15, "u2": 2**16 - 1, "i4": 1 - 2**31, "u4": 2**32 - 1}
_SAMPLES = re.compile(
    r"(n_?)?(sample|reali[sz]ation|member|ensemble|batch|draw|run|case)s?(_\w+)?", re.IGNORECASE
)
_SPACE = re.compile(
    r"(n_?|dim_?|grid_?)?[xyz](_?(c|dim|grid|coord(inate)?s?))?|[nr]?(lat|lon)|latitude|longitude"
    r"|depth|height|lev(el)?|(east|north)ing|south_north|west_east|bottom_top",
    re.IGNORECASE,
)
_TIME = re.compile(r"n?t|times?", re.IGNORECASE)
_CHANNELS = re.compile(r"(channel|component|variable|parameter|feature)s?", re.IGNORECASE)
_BY_AXIS = re.compile(r"(.*/)?(k[xyz]|\w+_[xyz][01]?)", re.IGNORECASE)


class Variable(NamedTuple):
    """An array as it is stored. `read(index)` indexes it, and an unnamed dimension is ""."""

    shape: tuple[int, ...]
    dimensions: tuple[str, ...]
    attributes: Mapping[str, Any]
    read: Callable[[Any], np.ndarray]


def text(attribute: Any) -> str:
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)


def columns(variables: Mapping[str, Variable], path: str) -> dict[str, Column]:
    """Unpack the variables, put their samples first, and give their other axes one order.

    That order is the largest variable's own, so that results line up with the user's arrays. The
    coordinates of its grid become `x-coordinate` and so on, by position.
    """

    def column(key: str, order: list[str]) -> Column:
        return _column(variables[key], order, f"{shown(path)}: {key}")

    coordinates = {k: v for k, v in variables.items() if v.dimensions == (k.rpartition("/")[2],)}
    data = {key: v for key, v in variables.items() if key not in coordinates}
    named = [v for v in data.values() if len(set(v.dimensions) - {""}) == len(v.shape) > 1]
    if not named:
        return {key: column(key, []) for key in variables}
    largest = max(named, key=lambda variable: (len(variable.shape), math.prod(variable.shape)))
    order = _samples_first(largest.dimensions)
    grid = [d for d in order[1:] if not _TIME.fullmatch(d) and not _CHANNELS.fullmatch(d)]
    log.info(f"{shown(path)}: the axes are {order[0] or 'one sample'}, {', '.join(order[1:])}")
    _check_axis_names(grid, list(data), path)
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


def _samples_first(dimensions: tuple[str, ...]) -> list[str]:
    """Return the dimensions in reading order: samples, then any time, then the rest.

    The first is "" if the variable is a single sample with no axis of samples.
    """
    others = [d for d in dimensions if not _SPACE.fullmatch(d) and not _CHANNELS.fullmatch(d)]
    first = min(
        others, key=lambda d: (not _SAMPLES.fullmatch(d), bool(_TIME.fullmatch(d))), default=""
    )
    if _TIME.fullmatch(dimensions[0]) and not _SAMPLES.fullmatch(first):
        first = dimensions[0]
    rest = [d for d in dimensions if d != first]
    return [first, *sorted(rest, key=lambda d: not _TIME.fullmatch(d))]


def _check_axis_names(grid: list[str], keys: list[str], path: str) -> None:
    """Warn if the file's dimensions x, y and z are not in that order.

    distmono calls the first axis x, whatever the file calls it. So a mismatch is an error if an
    array is named after an axis, as `kx` is.
    """
    if all(
        d.lower() not in ("x", "y", "z") or d.lower() == own
        for d, own in zip(grid, "xyz", strict=False)
    ):
        return
    clash = (
        f"{shown(path)}: its axes {', '.join(grid)} are {', '.join('xyz'[: len(grid)])} to distmono"
    )
    if by_axis := list(filter(_BY_AXIS.fullmatch, keys)):
        raise InputError(
            f"{clash}, so {by_axis[0]} could mean either; save the file again with its axes in "
            "the order x, y, z, as xarray's transpose does"
        )
    log.warning(f"{clash}, in options and in results such as flux_x0")


def _column(variable: Variable, order: list[str], name: str) -> Column:
    """Return the unpacked variable as a column, which warns once of each `_doubt` as it is read."""
    warn = cache(lambda doubt: log.warning(f"{name} {doubt}; they are read as data"))
    dimensions = variable.dimensions
    axes = list(range(len(variable.shape)))
    if len(set(dimensions)) == len(axes) and set(dimensions) <= set(order) - {""}:
        axes.sort(key=lambda axis: order.index(dimensions[axis]))
    shape = tuple(variable.shape[axis] for axis in axes)

    def rows(start: int, stop: int) -> np.ndarray:
        index = (*[slice(None)] * axes[0], slice(start, stop)) if axes else ()
        stored = variable.read(index)
        values = _unpacked(stored, variable.attributes)
        if doubt := _doubt(stored, values, variable.attributes):
            warn(doubt)
        return values.transpose(axes)

    if order[:1] == [""] and set(dimensions) == set(order[1:]):
        return Column((1, *shape), lambda start, stop: rows(0, shape[0])[None][start:stop])
    return Column(shape, rows)


def _doubt(stored: np.ndarray, values: np.ndarray, attributes: Mapping[str, Any]) -> str | None:
    """Return a warning's text if `stored` has values that may stand for missing ones, or None.

    These are NetCDF's default fill value in packed integers, and values outside the valid range.
    netCDF4 masks them and xarray keeps them, so a file's author may have meant either.
    `values` is `stored`, unpacked.
    """
    if stored.dtype.kind not in "iuf":
        return None
    packed = attributes.keys() & {"scale_factor", "add_offset"}
    unwritten = _UNWRITTEN_INTEGERS.get(stored.dtype.str[1:])
    if packed and unwritten and "_FillValue" not in attributes and (stored == unwritten).any():
        return f"has values of {unwritten}, which NetCDF gives to those that were never written"
    if not attributes.keys() & {"valid_range", "valid_min", "valid_max"}:
        return None
    ends = attributes.get("valid_min", -np.inf), attributes.get("valid_max", np.inf)
    limits = np.ravel(attributes.get("valid_range", np.hstack(ends)))
    if limits.dtype.kind not in "iuf" or len(limits) != 2:
        return None
    # The limits should be in the stored units, but are often in the unpacked ones.
    beyond = [((x < limits[0]) | (x > limits[1])) & ~np.isnan(values) for x in (stored, values)]
    if beyond[0].any() and beyond[1].any():
        return f"has values outside its valid range, {limits[0]:g} to {limits[1]:g}"
    return None


def _unpacked(stored: np.ndarray, attributes: Mapping[str, Any]) -> np.ndarray:
    """`stored * scale_factor + add_offset`, with NaN for a missing value."""
    if stored.dtype.kind not in "iuf":
        return stored
    if text(attributes.get("dtype")) == "bool":
        return stored.astype(bool)
    marks = []
    for key in attributes.keys() & {"_FillValue", "missing_value"}:
        mark = np.ravel(attributes[key])
        with suppress(ValueError):  # A mark may be text: "-999", or "none".
            marks.append(mark if mark.dtype.kind in "iuf" else mark.astype(float))
    if stored.dtype.kind == "f":
        # A mark may be declared in double precision for values in single.
        marks = [mark.astype(stored.dtype) for mark in marks]
        if "_FillValue" not in attributes and stored.dtype.itemsize >= 4:
            marks.append(np.array([_UNWRITTEN]))
    missing = np.isin(stored, np.concatenate(marks)) if marks else np.False_
    values = stored
    if stored.dtype.kind == "i" and text(attributes.get("_Unsigned")).lower() == "true":
        values = stored.view(stored.dtype.str.replace("i", "u"))
    if "scale_factor" in attributes or "add_offset" in attributes:
        scale, offset = attributes.get("scale_factor", 1), attributes.get("add_offset", 0)
        values = values * np.asarray(scale, float).item() + np.asarray(offset, float).item()
    if missing.any() or (marks and stored.dtype.kind != "f"):  # Every block gets the same type.
        values = np.where(missing, np.nan, values)
    return np.asarray(values)

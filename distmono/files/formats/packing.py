"""The CF conventions of NetCDF and xarray for packed and missing values."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from distmono.core.errors import InputError
from distmono.files.formats import log

_PACKING = {"scale_factor", "add_offset"}
_MARKS = {"_FillValue", "missing_value"}
_RANGE = {"valid_range", "valid_min", "valid_max"}
ATTRIBUTES = (*_PACKING, *_MARKS, *_RANGE, "_Unsigned", "dtype")

# What NetCDF stores where nothing was written, unless a variable declares its own fill value.
_UNWRITTEN_FLOAT = 9.969209968386869e36
_UNWRITTEN_INTEGERS = {
    "i2": 1 - 2**15,
    "u2": 2**16 - 1,
    "i4": 1 - 2**31,
    "u4": 2**32 - 1,
    "i8": 2 - 2**63,
    "u8": 2**64 - 2,
}


def text(attribute: Any) -> str:
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)


def unpacked(
    stored: np.ndarray, attributes: Mapping[str, Any], name: str, netcdf: bool
) -> np.ndarray:
    """Return `stored * scale_factor + add_offset`, with NaN for a missing value.

    Each value is judged by itself and the type follows from the attributes, so the result does not
    depend on how a variable is cut into blocks.
    """
    if stored.dtype.kind not in "iuf":
        return stored
    if text(attributes.get("dtype")) == "bool":
        return stored.astype(bool)
    marks = _marks(stored.dtype, attributes)
    missing = np.isin(stored, np.concatenate(marks)) if marks else np.False_
    unsigned = text(attributes.get("_Unsigned")).lower() == "true"
    values = numbers = _as_unsigned(stored) if unsigned else stored
    packed = bool(attributes.keys() & _PACKING)
    scale = np.asarray(attributes.get("scale_factor", 1), float).item()
    if packed:
        values = numbers * scale + np.asarray(attributes.get("add_offset", 0), float).item()

    limits = _valid_range(attributes)
    if limits is not None:
        low, high = (_as_unsigned(end) if unsigned else end for end in limits)
        if packed and _in_unpacked_units(attributes, stored.dtype):
            rounding = abs(scale) / 2
            invalid = (values < low - rounding) | (values > high + rounding)
        else:
            if stored.dtype.kind == "f":  # The limits may be in another precision.
                low, high = low.astype(stored.dtype), high.astype(stored.dtype)
            invalid = (numbers < low) | (numbers > high)
        if (invalid & ~missing).any():
            log.info(
                f"{name}: values outside its valid range, {low:g} to {high:g}, are read as NaN"
            )
        missing = missing | invalid
    if (netcdf or packed) and not unsigned and "_FillValue" not in attributes:
        _refuse_unwritten_integers(stored, missing, name)
    can_be_missing = bool(marks) or limits is not None
    if missing.any() or (can_be_missing and stored.dtype.kind != "f"):
        values = np.where(missing, np.nan, values)
    return np.asarray(values)


def _marks(dtype: np.dtype, attributes: Mapping[str, Any]) -> list[np.ndarray]:
    """Return the stored values that stand for missing ones."""
    marks = []
    for key in attributes.keys() & _MARKS:
        mark = np.ravel(attributes[key])
        with suppress(ValueError):  # A mark may be text: "-999", or "none".
            marks.append(mark if mark.dtype.kind in "iuf" else mark.astype(float))
    if dtype.kind == "f":
        # A mark may be declared in double precision for values in single.
        marks = [mark.astype(dtype) for mark in marks]
        if "_FillValue" not in attributes and dtype.itemsize >= 4:
            marks.append(np.array([_UNWRITTEN_FLOAT]))
    return marks


def _valid_range(attributes: Mapping[str, Any]) -> list[np.ndarray] | None:
    """Return the least and the greatest valid value, or None if they are not given as numbers."""
    if not attributes.keys() & _RANGE:
        return None
    if "valid_range" in attributes:
        ends = list(np.ravel(attributes["valid_range"]))
    else:
        ends = [attributes.get("valid_min", -np.inf), attributes.get("valid_max", np.inf)]
    limits = [np.squeeze(end) for end in ends]
    if len(limits) != 2 or any(end.ndim or end.dtype.kind not in "iuf" for end in limits):
        return None
    return limits


def _in_unpacked_units(attributes: Mapping[str, Any], dtype: np.dtype) -> bool:
    """Whether the valid range of packed values is in the units of the unpacked ones.

    CF asks for the stored units and type. Files that depart from it give floats for integers.
    """
    kinds = {np.asarray(attributes[key]).dtype.kind for key in attributes.keys() & _RANGE}
    return dtype.kind != "f" and "f" in kinds


def _as_unsigned(array: np.ndarray) -> np.ndarray:
    return array.view(array.dtype.str.replace("i", "u"))


def _refuse_unwritten_integers(stored: np.ndarray, missing: Any, name: str) -> None:
    """Refuse NetCDF's default fill value, which netCDF4 takes as missing and xarray as data."""
    unwritten = _UNWRITTEN_INTEGERS.get(stored.dtype.str[1:])
    if unwritten is not None and ((stored == unwritten) & ~missing).any():
        raise InputError(
            f"{name} holds {unwritten}, which NetCDF stores where nothing was written. If those "
            f"values are missing, give it the attribute missing_value = {unwritten}; if they are "
            "data, save it as floats"
        )

"""Arithmetic that reads the same for one sample as for eight in lanes, so one kernel serves both.

An array holds a number in each row, (n,), or eight lanes, (n, 8). `get` gives a row as a number or
as `Lanes`, which take `+`, `-` and `*`, and may be multiplied by a number from the left.
"""

# numba wants an overload's signature to equal that of its lambda, which can have no annotations.
# mypy: allow-untyped-defs

import operator
from typing import Any

import numpy as np
from numba.extending import overload

from distmono.backends.numba import lanes
from distmono.backends.numba.lanes import Lanes


def get(array: np.ndarray, row: Any) -> Any:
    raise NotImplementedError("only a kernel can call this")


def put(array: np.ndarray, row: Any, value: Any) -> None:
    raise NotImplementedError("only a kernel can call this")


def nothing(like: np.ndarray) -> Any:
    """Zero, as a row of `like`."""
    raise NotImplementedError("only a kernel can call this")


def plus_square(total: Any, value: Any) -> Any:
    """`total + |value|^2`, for a real `total`."""
    raise NotImplementedError("only a kernel can call this")


@overload(get)
def _get(array, row):
    if array.ndim == 1:
        return lambda array, row: array[np.uint64(row)]
    return lambda array, row: lanes.load(array, row)


@overload(put)
def _put(array, row, value):
    def put_number(array, row, value):
        array[np.uint64(row)] = value

    if array.ndim == 1:
        return put_number
    return lambda array, row, value: lanes.store(array, row, value)


@overload(nothing)
def _nothing(like):
    if like.ndim == 1:
        return lambda like: like.dtype.type(0)
    return lambda like: lanes.zero(like)


@overload(plus_square)
def _plus_square(total, value):
    if isinstance(value, Lanes):
        return lambda total, value: lanes.plus_square(total, value)
    return lambda total, value: total + (value * np.conj(value)).real


@overload(operator.add)
def _add(a, b):
    return (lambda a, b: lanes.plus(a, b)) if isinstance(a, Lanes) else None


@overload(operator.sub)
def _subtract(a, b):
    return (lambda a, b: lanes.plus(a, lanes.negative(b))) if isinstance(a, Lanes) else None


@overload(operator.mul)
def _multiply(a, b):
    if isinstance(a, Lanes):
        return lambda a, b: lanes.times(a, b)
    return (lambda a, b: lanes.times(lanes.spread(a), b)) if isinstance(b, Lanes) else None

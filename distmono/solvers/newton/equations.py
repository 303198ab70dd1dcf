"""The user's residual, Jacobian and start, called so that a fault is one sample's alone."""

import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse


class Fault(Exception):
    """One of the user's functions raised, or returned something unusable. The message says what."""


@dataclass(frozen=True, eq=False)
class Equations:
    """The equations `residual(u, p) = 0` for `size` unknowns of the type `dtype`.

    Attributes:
        names: Those of the parameters, in the order of a table's columns.
        ranges: The lowest and the highest value of each, (parameters, 2).
    """

    residual: Callable[..., Any]
    jacobian: Callable[..., Any]
    start: np.ndarray | Callable[..., Any]
    names: tuple[str, ...]
    ranges: np.ndarray
    size: int
    dtype: np.dtype

    def at(self, values: np.ndarray) -> "SampleEquation":
        return SampleEquation(self, values)


@dataclass(frozen=True, eq=False)
class SampleEquation:
    """The equations at one row of parameters. Each method returns checked numbers, or a `Fault`.

    The functions get copies and their results are copied, so they may overwrite and reuse arrays.
    """

    equations: Equations
    values: np.ndarray

    def start(self) -> np.ndarray:
        start = self.equations.start
        return self._vector("start", start) if callable(start) else start

    def residual(self, u: np.ndarray) -> np.ndarray:
        return self._vector("residual", self.equations.residual, u.copy())

    def jacobian(self, u: np.ndarray) -> scipy.sparse.csr_array:
        n = self.equations.size
        given = called("jacobian", self.equations.jacobian, u.copy(), self._named())
        if not scipy.sparse.issparse(given):
            given = numbers("jacobian", given)
        if given.shape != (n, n):
            raise Fault(f"jacobian returned the shape {given.shape}, not ({n}, {n})")
        matrix = scipy.sparse.csr_array(given, copy=True)
        matrix.data = self._checked("jacobian", matrix.data)
        matrix.sum_duplicates()
        return matrix

    def _named(self) -> dict[str, float]:
        return dict(zip(self.equations.names, self.values.tolist(), strict=True))

    def _vector(self, name: str, function: Callable[..., Any], *first: np.ndarray) -> np.ndarray:
        vector = numbers(name, called(name, function, *first, self._named()))
        if vector.shape != (self.equations.size,):
            raise Fault(f"{name} returned the shape {vector.shape}, not ({self.equations.size},)")
        return self._checked(name, vector)

    def _checked(self, name: str, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "c" and self.equations.dtype.kind != "c":
            raise Fault(f"{name} returned complex numbers; for a complex u, give a complex start")
        if not np.isfinite(values).all():
            raise Fault(f"{name} returned NaN or infinity")
        return values.astype(self.equations.dtype)


def called(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function, and turn its exception into a `Fault` that gives the line."""
    try:
        # A trial step may leave the function's domain. Its NaN is seen, and the step shortened.
        with np.errstate(all="ignore"):
            return function(*arguments)
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{os.path.basename(last.filename)}, line {last.lineno}"
        raise Fault(f"{name} raised {type(error).__name__}: {error} ({place})") from error


def numbers(name: str, given: Any) -> np.ndarray:
    """Return what the function `name` gave as an array of numbers, or raise a `Fault`."""
    unusable = Fault(f"{name} returned a {type(given).__name__}, not an array of numbers")
    if np.ma.is_masked(given):
        raise Fault(f"{name} returned masked entries")
    try:
        array = np.asarray(given.numpy(force=True) if hasattr(given, "detach") else given)
    except (TypeError, ValueError):
        raise unusable from None
    if array.dtype.kind not in "biufc":
        raise unusable
    return array

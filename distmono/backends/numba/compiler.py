"""How kernels are compiled, and what several of them share.

numba optimises a function again inside every function that calls it, and wraps each for Python.
`routine` and `inlined` spare the first solve most of that work.
"""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache
from torch import Tensor

from distmono.core.arrays import as_numpy

# Sums may be reordered so that loops vectorise, but NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}

index: Any = numba.uint64
"""The unsigned type of kernels' indices. numba's check for negative ones stops vectorisation."""


class _Cache(FunctionCache):
    """numba's cache on disk, whose failures cost only the time to compile again."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # A file that is cut short can raise nearly anything.
            self._forget()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except OSError as error:
            # numba writes the index first, so it may name a file with an older version's code.
            self._forget()
            _report_unsaved(error.strerror or str(error))

    def _forget(self) -> None:
        """Delete the kernel's index, which takes no room on the disk."""
        with suppress(OSError):
            os.remove(self._cache_file._index_path)


@cache
def _report_unsaved(cause: str) -> None:
    logging.getLogger(__name__).warning(
        f"The compiled kernels cannot be kept ({cause}), so the next run compiles them again. "
        "Make room, or name another folder with NUMBA_CACHE_DIR."
    )


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function with numba on first use, to run without the GIL; cache it on disk."""
    compiled = numba.njit(nogil=True, **_OPTIONS, **options)(function)
    with suppress(RuntimeError):  # Neither the installation nor the user's home can be written to.
        compiled._cache = _Cache(function)
    return compiled


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a kernel that is inlined into its callers. Use it where each calls it only once."""
    return kernel(function, inline="always")


def routine(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that only kernels call, with no Python wrapper or reference counting.

    It must allocate nothing, and return no array.
    """
    options |= {"no_cpython_wrapper": True, "_nrt": False}
    return numba.njit(**_OPTIONS | options)(function)


def small(function: Callable[..., Any]) -> Any:
    """Compile a `routine` that LLVM always inlines, so that the loops around it can vectorise."""
    return routine(function, forceinline=True)


def in_order(function: Callable[..., Any]) -> Any:
    """Compile a `routine` whose arithmetic is done exactly as it is written."""
    return routine(function, fastmath=False)


class _Announcer(event.Listener):
    """Logs a notice when kernels start to compile, to explain the pause.

    numba raises the event only when its cache lacks the code.
    """

    def on_start(self, started: Any) -> None:
        dispatcher = started.data["dispatcher"]
        options = dispatcher.targetoptions
        if dispatcher.py_func.__module__.startswith("distmono.") and options.get("nogil"):
            _announce(kept=dispatcher.stats.cache_path is not None)

    def on_end(self, ended: Any) -> None:
        pass


@cache
def _announce(kept: bool) -> None:
    later = (
        "Later runs reuse them."
        if kept
        else "No folder can be written to keep them in; name one with NUMBA_CACHE_DIR."
    )
    logging.getLogger(__name__).warning(
        f"Compiling distmono's kernels for this processor, which may take half a minute. {later}"
    )


event.register("numba:compile", _Announcer())


def as_boxes(batch: Tensor) -> np.ndarray:
    """Convert a batch to a contiguous array, (samples, n0, n1, n2), so one kernel serves 1D to 3D.

    Missing grid axes come first, with length 1.
    """
    shape = (len(batch), *[1] * (4 - batch.ndim), *batch.shape[1:])
    return as_numpy(batch.contiguous()).reshape(shape)


def unsigned(*indices: np.ndarray) -> tuple[np.ndarray, ...]:
    """View arrays of indices as unsigned 32-bit numbers, which numba does not test for a sign."""
    return tuple(one.astype(np.int32, copy=False).view(np.uint32) for one in indices)


@small
def square(number: complex) -> float:
    """Return the squared modulus of a real or complex number."""
    return number.real * number.real + number.imag * number.imag


@kernel
def gives_up(steps: int, excess: float, earlier: float, patience: float) -> bool:
    """Apply the test of `solvers.method.gives_up` to one sample; `steps` is a power of two."""
    left = steps / 2 * np.log(excess) / np.log(earlier / excess)
    return steps >= max(4, patience / 2) and not 0 <= left <= patience

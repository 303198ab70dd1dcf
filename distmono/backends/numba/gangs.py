"""Several threads that run one kernel on one large system, and meet between its loops.

A loop is cut into pieces that do not depend on the number of threads, and sums are added piece by
piece. So any number of threads gives the same bits.
"""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils

from distmono.backends.numba.compiler import index, inlined, routine, small
from distmono.backends.numba.lanes import intrinsic
from distmono.core.threads import together

Result = TypeVar("Result")

_WORTH_SHARING = 2**18  # unknowns
_PIECES = 48  # which most numbers of threads divide
_WORTH_A_MEETING = 2**15  # points of a level
# Vectorised loops round otherwise in their last few turns, so a piece is a whole number of blocks.
_BLOCK = 128
_SPINS = 2000  # before a thread that waits offers its core to others
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


class Gang(NamedTuple):
    """One thread's view of the `size` threads that work together.

    Attributes:
        arrivals: How often any of them has come to a meeting, (1,).
        sums: Two partial sums for each of the `pieces`.
    """

    member: int
    size: int
    pieces: int
    arrivals: np.ndarray
    sums: np.ndarray


def alone() -> Gang:
    return Gang(0, 1, 1, np.zeros(1, np.int64), np.zeros((1, 2)))


def in_a_gang(work: Callable[[Gang], Result], shape: tuple[int, ...]) -> list[Result]:
    """Run `work` for a system on a grid, on as many threads as torch uses if that pays."""
    if len(shape) == 1 or math.prod(shape) < _WORTH_SHARING:
        return [work(alone())]
    size = min(_PIECES, torch.get_num_threads())
    shared = size, _PIECES, np.zeros(1, np.int64), np.zeros((_PIECES, 2))
    return together(lambda member: work(Gang(member, *shared)), size)


@inlined
def for_level(gang: Gang, points: int) -> tuple[Gang, bool]:
    """Return the gang for a level, and whether this thread is in it. A small one has only one."""
    if points >= _WORTH_A_MEETING:
        return gang, True
    return Gang(0, 1, 1, gang.arrivals, gang.sums), gang.member == 0


@small
def portion(count: int, gang: Gang) -> tuple[int, int]:
    """Return this thread's part of `range(count)`, where each turn is a whole inner loop."""
    if gang.size == 1:
        return 0, count
    return count * gang.member // gang.size, count * (gang.member + 1) // gang.size


@small
def cut(start: int, stop: int, piece: int, gang: Gang) -> int:
    """Return where a piece of the points from `start` to `stop` begins."""
    if piece == 0:
        return index(start)
    if piece == gang.pieces:
        return index(stop)
    blocks = np.int64(stop - start) // _BLOCK
    return index(start) + index(blocks * piece // gang.pieces * _BLOCK)


@small
def share(start: int, stop: int, gang: Gang) -> tuple[int, int]:
    """Return this thread's part of the points from `start` to `stop`."""
    first, last = portion(gang.pieces, gang)
    return cut(start, stop, first, gang), cut(start, stop, last, gang)


@routine
def totals(gang: Gang) -> tuple[float, float]:
    """Wait for every piece's `sums`, and add them up."""
    meet(gang)
    first = second = 0.0
    for piece in range(gang.pieces):
        first, second = first + gang.sums[piece, 0], second + gang.sums[piece, 1]
    meet(gang)
    return first, second


@routine
def meet(gang: Gang) -> None:
    """Wait until all the threads have come this far, and see what they have written."""
    if gang.size > 1:
        everyone, spins = (_add(gang.arrivals, 1) // gang.size + 1) * gang.size, 0
        while _read(gang.arrivals) < everyone:
            spins += 1
            if spins > _SPINS:
                _give_way()


def _first(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return context.make_array(signature.args[0])(context, builder, values[0]).data


@intrinsic
def _add(_: Any, counter: Any, amount: Any) -> Any:
    """Add to `counter[0]` atomically, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = _first(context, builder, signature, values)
        return builder.atomic_rmw("add", place, values[1], "acq_rel")

    return numba.int64(counter, numba.int64), emit


@intrinsic
def _read(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = _first(context, builder, signature, values)
        return builder.load_atomic(place, "acquire", 8, typ=ir.IntType(64))

    return numba.int64(counter), emit


@intrinsic
def _give_way(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, _YIELD), [])

    return numba.int32(), emit

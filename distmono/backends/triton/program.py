"""Multigrid for one grid, written out as a list of instructions for the kernel in `machine`.

An instruction writes one array, and reads nothing that it writes except at the same point. So its
points may be shared out in any way, provided that all finish before the next instruction starts.
Operands are offsets into a system's single-precision memory. The set-up fills the *tables*, which
hold each level's matrix and weights, and a cycle uses the *vectors*.
"""

import math
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from distmono.backends.coarsening import plan
from distmono.core.grid import Grid

_ALIGNMENT = 32  # values in a line of the cache


class Op(IntEnum):
    """The operation codes of instructions.

    Each is carried out by the function of its name in `levels` or `conjugate`, except NARROW, which
    copies a scaled part of the matrix to single precision.
    """

    NARROW = auto()
    INVERT = auto()
    WEIGH = auto()
    BLEND = auto()
    PENALISE = auto()
    CLOSE = auto()
    START = auto()
    SWEEP = auto()
    RESIDUAL = auto()
    RESTRICT = auto()
    PROLONG = auto()
    LOAD = auto()
    HAND_OVER = auto()
    OVERLAP = auto()
    TURN = auto()
    APPLY = auto()
    ADVANCE = auto()
    BEGIN = auto()
    CHECK = auto()


class Instruction(NamedTuple):
    """One operation, which computes `size` points of `out` from `x`, `f` and `table`.

    A stencil's table has rows of length `pitch`: three axes' faces, the shift and the inverse
    diagonal. `shape` is the shape of its unknowns. `along` views an array as lines of one axis, as
    (fine unknowns on the axis, stride, whether it is periodic), and `across` is a second such view.
    """

    op: Op
    size: int
    out: int = 0
    x: int = 0
    f: int = 0
    table: int = 0
    pitch: int = 0
    flag: int = 0
    shape: tuple[int, ...] = (1, 1, 1)
    along: tuple[int, ...] = (1, 1, 0)
    across: tuple[int, ...] = (1, 1, 0)
    weights: tuple[float, ...] = (0.0, 0.0)

    def words(self) -> list[int]:
        bits = np.array(self.weights, np.float32).view(np.int32).tolist()
        return [*self[:8], *self.shape, *self.along, *self.across, *bits]


class Program:
    """The instructions of multigrid on one grid, and the layout of their memory.

    Those before the index `loop` do the set-up. The rest are one cycle or, with `conjugate`, one
    step of preconditioned CG.

    Attributes:
        words: The instructions, encoded as a row of integers each.
        tables: The number of values that the tables take.
        vectors: The length of the array that holds the vectors. With `conjugate` it starts with the
            tables; otherwise they have an array of their own.
        x: The offset at which a cycle leaves its correction. `f` is that of its residual.
    """

    def __init__(self, grid: Grid, shifted: bool, visits: int, conjugate: bool) -> None:
        self._levels, self._visits, self._shifted = plan(grid), visits, shifted
        self._missing = 3 - grid.ndim
        self._wraps = (False,) * self._missing + grid.periodic
        self._shapes = [(1,) * self._missing + level.shape for level in self._levels]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self._axes, self._used = range(self._missing, 3), 0
        self.instructions: list[Instruction] = []

        self._pitches = [_aligned(max(_faces(s, k) for k in self._axes)) for s in self._shapes]
        # The rows of missing axes are never read, so they lie over whatever comes before.
        self._tables = [
            self._take((5 - self._missing) * n) - self._missing * n for n in self._pitches
        ]
        self._weights = [self._take(pitch) for pitch in self._pitches[1:]]
        self._set_up()
        self.tables, self._used = self._used, self._used * conjugate

        self._x, self._f = ([self._take(size) for size in self._sizes] for _ in range(2))
        self._spare, self.x, self.f = self._take(self._sizes[0]), self._x[0], self._f[0]
        direction = self._take(self._sizes[0] * conjugate)
        if conjugate:
            self._on_level(Op.LOAD, 0, out=direction)
            self.instructions.append(Instruction(Op.BEGIN, 1))
            self._on_level(Op.HAND_OVER, 0, out=self.f)
        self.loop = len(self.instructions)
        self._cycle(0)
        if conjugate:
            self._on_level(Op.OVERLAP, 0, x=self.x)
            self._on_level(Op.TURN, 0, out=direction, x=self.x)
            self._on_level(Op.APPLY, 0, x=direction)
            self._on_level(Op.ADVANCE, 0, out=self.f, x=direction)
            self.instructions.append(Instruction(Op.CHECK, 1))
        self.vectors = self._used
        self.words = np.array([one.words() for one in self.instructions], np.int64)

    def _set_up(self) -> None:
        for row in [*self._axes, *[3] * self._shifted]:
            size = _faces(self._shapes[0], row) if row < 3 else self._sizes[0]
            self.instructions.append(Instruction(Op.NARROW, size, self._row(0, row), flag=row))
        # Two arrays as large as any that has a face more than a coarse level along two axes.
        largest = self._shapes[:2][-1][self._missing :]
        scratch = [self._take(math.prod(n + 1 for n in largest)) for _ in range(2)]
        for depth, level in enumerate(self._levels):
            if level.sweeps or level.axis < 0:
                self._on_level(Op.INVERT, depth, out=self._row(depth, 4))
            if level.axis >= 0:
                self._halve(depth, *scratch)

    def _halve(self, depth: int, means: int, penalties: int) -> None:
        """Emit the instructions that coarsen level `depth`, as the reference's `_halve` does."""
        axis, fine = self._levels[depth].axis + self._missing, self._shapes[depth]
        weights, series = self._weights[depth], self._row(depth + 1, axis)
        dropped, emit = _longer(self._shapes[depth + 1], axis), self.instructions.append
        size, along = math.prod(dropped), self._view(fine, axis)
        emit(Instruction(Op.WEIGH, size, series, self._row(depth, axis), 0, weights, along=along))
        for other in (other for other in self._axes if other != axis):
            between, faces = _longer(dropped, other), self._row(depth, other)
            lines, across = self._view(_longer(fine, other), axis), self._view(dropped, other)
            blend = Instruction(Op.BLEND, math.prod(between), means, faces, penalties, weights)
            emit(blend._replace(along=lines, across=across))
            emit(Instruction(Op.PENALISE, size, series, penalties, across=across))
            count, out = _faces(self._shapes[depth + 1], other), self._row(depth + 1, other)
            emit(Instruction(Op.RESTRICT, count, out, faces, table=means, along=lines))
        if self._wraps[axis]:
            emit(Instruction(Op.CLOSE, size, series, along=along))
        if self._shifted:
            self._transfer(Op.RESTRICT, depth, self._row(depth + 1, 3), self._row(depth, 3))

    def _cycle(self, depth: int) -> None:
        level, x, f, spare = self._levels[depth], self._x[depth], self._f[depth], self._spare
        if level.axis < 0:  # One sweep of weight one solves for a single unknown.
            return self._on_level(Op.START, depth, out=x, f=f, weights=(1.0, 0.0))

        def smooth() -> None:
            for source, out, weight in zip((x, spare), (spare, x), level.sweeps, strict=False):
                self._on_level(Op.SWEEP, depth, out=out, x=source, f=f, weights=(weight, 0.0))

        for visit in range(self._visits if depth and level.sweeps else 1):
            if visit:
                smooth()
            elif level.sweeps:
                self._on_level(Op.START, depth, out=x, f=f, weights=level.sweeps)
            if level.sweeps:
                self._on_level(Op.RESIDUAL, depth, out=spare, x=x, f=f)
            self._transfer(Op.RESTRICT, depth, self._f[depth + 1], spare if level.sweeps else f)
            self._cycle(depth + 1)
            self._transfer(Op.PROLONG, depth, x, self._x[depth + 1])
            smooth()

    def _on_level(self, op: Op, depth: int, **operands: object) -> None:
        matrix = self._tables[depth], self._pitches[depth], 0, self._shapes[depth]
        blank = Instruction(op, self._sizes[depth], 0, 0, 0, *matrix)
        self.instructions.append(blank._replace(**operands))  # type: ignore[arg-type]

    def _transfer(self, op: Op, depth: int, out: int, x: int) -> None:
        """Emit a restriction or a prolongation between level `depth` and the next coarser one."""
        level, size = self._levels[depth], self._sizes[depth + (op == Op.RESTRICT)]
        along = self._view(self._shapes[depth], level.axis + self._missing)
        adds = int(bool(level.sweeps))
        self.instructions.append(
            Instruction(op, size, out, x, table=self._weights[depth], flag=adds, along=along)
        )

    def _view(self, shape: tuple[int, ...], axis: int) -> tuple[int, int, int]:
        return shape[axis], math.prod(shape[axis + 1 :]), int(self._wraps[axis])

    def _row(self, depth: int, row: int) -> int:
        return self._tables[depth] + row * self._pitches[depth]

    def _take(self, size: int) -> int:
        start, self._used = self._used, self._used + _aligned(size)
        return start


program = lru_cache(maxsize=16)(Program)


def _longer(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return tuple(n + (other == axis) for other, n in enumerate(shape))


def _faces(shape: tuple[int, ...], axis: int) -> int:
    return math.prod(_longer(shape, axis))


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT

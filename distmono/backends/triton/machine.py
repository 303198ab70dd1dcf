"""The kernel that interprets a `Program`, on a launch grid of (systems, tiles).

With one tile per system, barriers separate the instructions and one launch runs them all. With
more, only the end of a launch synchronises the tiles, so each launch runs one instruction.
"""

import triton
import triton.language as tl

from distmono.backends.triton import conjugate, levels
from distmono.backends.triton.conjugate import GOING, SCALARS, SUMS
from distmono.backends.triton.program import Instruction, Op
from distmono.backends.triton.stencils import of_sample

(
    NARROW, INVERT, WEIGH, BLEND, PENALISE, CLOSE, START, SWEEP, RESIDUAL, RESTRICT, PROLONG,
    LOAD, HAND_OVER, OVERLAP, TURN, APPLY, ADVANCE, BEGIN, CHECK,
) = (tl.constexpr(op.value) for op in Op)  # fmt: skip
WORDS = tl.constexpr(len(Instruction(Op.CHECK, 1).words()))


@triton.jit(do_not_specialize=["first", "last", "loop", "end", "unknowns", "wraps", "tiles"])
def run(
    words, first, last, loop, end, tables, table_stride, owners, memory, memory_stride, parts,
    strides, gauges, batch, patience, unknowns, wraps, tiles,
    D: tl.constexpr, SHIFTED: tl.constexpr, BLOCK: tl.constexpr, TILES: tl.constexpr,
    ONLY: tl.constexpr,
):  # fmt: skip
    """Run the instructions from `first` to `last`.

    Those from `loop` on run only while a system is going, and start again when they reach `end`.
    System i has row i of `memory` and of the `batch`, and the matrix and tables of `owners[i]`.
    `ONLY` is zero, or the one operation to compile, which then needs far fewer registers.
    """
    sample = tl.program_id(0).to(tl.int64)
    owner = tl.load(owners + sample)
    f, u, r, q, states, goals, limits = batch
    state, at = states + sample * (SCALARS + SUMS * TILES), sample * unknowns
    matrix = of_sample(parts, strides, owner), tl.load(gauges + owner), wraps
    system = f + at, (u + at, r + at, q + at), state, goals + 2 * sample, limits + sample, patience
    places = tables + owner * table_stride, memory + sample * memory_stride
    now = first
    if now >= loop:
        now = tl.where(tl.load(state + GOING) != 0, now, last)
    while now < last:
        code = words + now * WORDS
        op = ONLY if ONLY else tl.load(code)
        _execute(op, code, places, matrix, system, tiles, D, SHIFTED, BLOCK, TILES)
        tl.debug_barrier()
        now += 1
        if (now == loop) | (now == end):
            now = tl.where(tl.load(state + GOING) != 0, loop, last)


@triton.jit
def _triple(words):
    return (
        tl.load(words).to(tl.int32),
        tl.load(words + 1).to(tl.int32),
        tl.load(words + 2).to(tl.int32),
    )


@triton.jit
def _view(words):
    n, inner, periodic = _triple(words)
    return n, inner, periodic != 0


@triton.jit
def _execute(
    op, words, places, matrix, system, tiles,
    D: tl.constexpr, SHIFTED: tl.constexpr, BLOCK: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Execute one `Instruction` on this tile's share of its points."""
    tables, memory = places
    exact, gauge, wraps = matrix
    load, vectors, state, goal, most, patience = system
    size = tl.load(words + 1).to(tl.int32)
    out, x, f = (
        memory + tl.load(words + 2),
        memory + tl.load(words + 3),
        memory + tl.load(words + 4),
    )
    table, pitch, flag = tables + tl.load(words + 5), tl.load(words + 6), tl.load(words + 7)
    parts, inverse = (table, table + pitch, table + 2 * pitch, table + 3 * pitch), table + 4 * pitch
    shape, along = _triple(words + 8), _view(words + 11)
    one = tl.load(words + 17).to(tl.int32).to(tl.float32, bitcast=True)
    first, stride, lane = tl.program_id(1) * BLOCK, tl.num_programs(1) * BLOCK, tl.arange(0, BLOCK)
    span = first, size, stride

    if op == SWEEP:
        for base in range(first, size, stride):
            j = base + lane
            levels.sweep(out, x, f, parts, inverse, one, j, j < size, shape, wraps, D, SHIFTED)
    elif op == RESTRICT:
        for base in range(first, size, stride):
            levels.restrict(out, x, table, base + lane, base + lane < size, along)
    elif op == PROLONG:
        for base in range(first, size, stride):
            levels.prolong(out, x, table, flag != 0, base + lane, base + lane < size, along)
    elif op == START:
        two = tl.load(words + 18).to(tl.int32).to(tl.float32, bitcast=True)
        for base in range(first, size, stride):
            j = base + lane
            levels.start(out, f, parts, inverse, one, two, j, j < size, shape, wraps, D, SHIFTED)
    elif op == RESIDUAL:
        for base in range(first, size, stride):
            j = base + lane
            levels.residual(out, x, f, parts, j, j < size, shape, wraps, D, SHIFTED)
    elif op == OVERLAP:
        conjugate.overlap(x, vectors, state, span, BLOCK, TILES)
    elif op == TURN:
        conjugate.turn(out, x, state, span, tiles, BLOCK, TILES)
    elif op == APPLY:
        conjugate.apply(x, exact, vectors, state, span, shape, wraps, D, SHIFTED, BLOCK, TILES)
    elif op == ADVANCE:
        conjugate.advance(out, x, inverse, vectors, state, span, tiles, BLOCK, TILES)
    elif op == CHECK:
        conjugate.check(state, goal, most, patience, gauge, tiles, TILES)
    elif op == LOAD:
        conjugate.load(out, load, vectors, state, span, BLOCK, TILES)
    elif op == BEGIN:
        conjugate.begin(state, goal, most, tiles, TILES)
    else:  # These run once a solve, so they share a loop.
        across = _view(words + 14)
        for base in range(first, size, stride):
            j = base + lane
            live = j < size
            if op == NARROW:  # A part of the matrix, scaled to suit single precision.
                for row in tl.static_range(4):
                    if flag == row:
                        tl.store(
                            out + j, (gauge * tl.load(exact[row] + j, live)).to(tl.float32), live
                        )
            elif op == INVERT:
                levels.invert(out, parts, j, live, shape, wraps, D, SHIFTED)
            elif op == WEIGH:
                levels.weigh(out, table, x, j, live, along)
            elif op == BLEND:
                levels.blend(out, f, table, x, j, live, along, across)
            elif op == PENALISE:
                levels.penalise(out, x, j, live, across)
            elif op == CLOSE:
                levels.close(out, j, live, along)
            else:
                conjugate.hand_over(out, vectors, state, j, live)

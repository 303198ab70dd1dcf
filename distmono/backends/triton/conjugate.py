"""The instructions of flexible CG in double precision, preconditioned by a cycle in single.

They are the numba backend's steps, with directions p in single precision. `vectors` points to a
system's iterate u, its residual r and q = A p. `state` holds its scalars, and after them each inner
product as a partial sum for every tile, so that no addition's order depends on the hardware.
"""

import triton
import triton.language as tl

from distmono.backends.triton.stencils import image

STEPS, GOING, GIVEN_UP, LENGTH, EARLIER, SCALARS = map(tl.constexpr, range(6))
OVERLAP, CURVATURE, SLOPE, PLAIN, SCALED, SUMS = map(tl.constexpr, range(6))
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _keep(state, which: tl.constexpr, terms, TILES: tl.constexpr):
    tl.store(state + SCALARS + which * TILES + tl.program_id(1), tl.sum(terms))


@triton.jit
def _total(state, which: tl.constexpr, tiles, TILES: tl.constexpr):
    tile = tl.arange(0, TILES)
    return tl.sum(tl.load(state + SCALARS + which * TILES + tile, tile < tiles, 0))


@triton.jit
def load(p, f, vectors, state, span, BLOCK: tl.constexpr, TILES: tl.constexpr):
    """Start CG from zero: set `u = p = 0` and `r = f`, and store this tile's part of `r.r`."""
    u, r, _ = vectors
    first, size, stride = span
    squares = tl.full([BLOCK], 0, tl.float64)
    for base in range(first, size, stride):
        j = base + tl.arange(0, BLOCK)
        value = tl.load(f + j, j < size, 0)
        tl.store(r + j, value, j < size)
        tl.store(u + j, 0, j < size)
        tl.store(p + j, 0, j < size)
        squares += value * value
    _keep(state, PLAIN, squares, TILES)


@triton.jit
def begin(state, goal, most, tiles, TILES: tl.constexpr):
    """Initialise a system's scalars, and decide whether it needs any step."""
    length = tl.sqrt(_total(state, PLAIN, tiles, TILES))
    going = (length > 0) & (tl.load(goal) < INFINITY) & (tl.load(most) > 0)
    tl.store(state + STEPS, 0)
    tl.store(state + GOING, going.to(tl.float64))
    tl.store(state + GIVEN_UP, 0)
    tl.store(state + LENGTH, length)
    tl.store(state + EARLIER, INFINITY)


@triton.jit
def hand_over(out, vectors, state, j, live):
    """Write `r / |r|` to `out` in single precision, as the first cycle's right-hand side."""
    unit = tl.load(vectors[1] + j, live, 0) / tl.load(state + LENGTH)
    tl.store(out + j, unit.to(tl.float32), live)


@triton.jit
def overlap(z, vectors, state, span, BLOCK: tl.constexpr, TILES: tl.constexpr):
    """Store this tile's part of `z.q`, for the correction `z`. It is zero on the first step."""
    first, size, stride = span
    later = tl.load(state + STEPS).to(tl.int32) > 0
    terms = tl.full([BLOCK], 0, tl.float64)
    for base in range(first, size, stride):
        j = base + tl.arange(0, BLOCK)
        terms += tl.load(z + j, j < size, 0) * tl.load(vectors[2] + j, (j < size) & later, 0)
    _keep(state, OVERLAP, terms, TILES)


@triton.jit
def turn(p, z, state, span, tiles, BLOCK: tl.constexpr, TILES: tl.constexpr):
    """Update the direction `p` to the correction `z`, made A-conjugate to the last direction."""
    first, size, stride = span
    share = _total(state, OVERLAP, tiles, TILES) / _total(state, CURVATURE, tiles, TILES)
    single = tl.where(tl.load(state + STEPS) > 0, share, 0).to(tl.float32)
    for base in range(first, size, stride):
        j = base + tl.arange(0, BLOCK)
        tl.store(p + j, tl.load(z + j, j < size) - single * tl.load(p + j, j < size), j < size)


@triton.jit
def apply(
    p, parts, vectors, state, span, shape, wraps,
    D: tl.constexpr, SHIFTED: tl.constexpr, BLOCK: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Set `q = A p` in double precision, and store this tile's parts of `p.q` and `p.r`."""
    _, r, q = vectors
    first, size, stride = span
    curvature, slope = tl.full([BLOCK], 0, tl.float64), tl.full([BLOCK], 0, tl.float64)
    for base in range(first, size, stride):
        j = base + tl.arange(0, BLOCK)
        here, total = image(parts, p, j, j < size, shape, wraps, D, SHIFTED)
        tl.store(q + j, total, j < size)
        curvature += here * total
        slope += here * tl.load(r + j, j < size, 0)
    _keep(state, CURVATURE, curvature, TILES)
    _keep(state, SLOPE, slope, TILES)


@triton.jit
def advance(out, p, inverse, vectors, state, span, tiles, BLOCK: tl.constexpr, TILES: tl.constexpr):
    """Update `u` and `r` unless CG has broken down, and store the residual's partial norms.

    `out` receives the scaled residual in single precision, for the next cycle.
    """
    u, r, q = vectors
    first, size, stride = span
    curvature, shrink = _total(state, CURVATURE, tiles, TILES), 1 / tl.load(state + LENGTH)
    size = tl.where((curvature > 0) & (curvature < INFINITY), size, 0)
    length = _total(state, SLOPE, tiles, TILES) / curvature
    plain, scaled = tl.full([BLOCK], 0, tl.float64), tl.full([BLOCK], 0, tl.float64)
    for base in range(first, size, stride):
        j = base + tl.arange(0, BLOCK)
        live = j < size
        left = tl.load(r + j, live, 0) - length * tl.load(q + j, live, 0)
        tl.store(u + j, tl.load(u + j, live, 0) + length * tl.load(p + j, live, 0), live)
        tl.store(r + j, left, live)
        tl.store(out + j, (shrink * left).to(tl.float32), live)
        unit = left * tl.load(inverse + j, live, 0)
        plain += left * left
        scaled += unit * unit
    _keep(state, PLAIN, plain, TILES)
    _keep(state, SCALED, scaled, TILES)


@triton.jit
def check(state, goal, most, patience, gauge, tiles, TILES: tl.constexpr):
    """Count the step and decide whether to go on, giving up as `solvers.method.gives_up` does."""
    curvature = _total(state, CURVATURE, tiles, TILES)
    sound = (curvature > 0) & (curvature < INFINITY)
    steps, earlier = tl.load(state + STEPS) + sound.to(tl.float64), tl.load(state + EARLIER)
    length = tl.sqrt(_total(state, PLAIN, tiles, TILES))
    scaled = tl.sqrt(_total(state, SCALED, tiles, TILES)) * gauge / 2
    excess, count = (
        tl.maximum(length / tl.load(goal), scaled / tl.load(goal + 1)),
        steps.to(tl.int32),
    )
    unfinished = sound & (excess > 1)
    judged = unfinished & (count & (count - 1) == 0)
    left = steps / 2 * tl.log(excess) / tl.log(earlier / excess)
    hopeful = ((left >= 0) & (left <= patience)) | (steps < 4) | (steps < patience / 2)
    given_up = judged & ~hopeful
    tl.debug_barrier()  # Every thread has read the scalars before one of them writes.
    tl.store(state + STEPS, steps)
    tl.store(state + GOING, (unfinished & ~given_up & (count < tl.load(most))).to(tl.float64))
    tl.store(state + GIVEN_UP, given_up.to(tl.float64))
    tl.store(state + LENGTH, length)
    tl.store(state + EARLIER, tl.where(judged, excess, earlier))

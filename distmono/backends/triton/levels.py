"""The instructions that build the levels and run a cycle on them, in single precision.

Each works on one block `j` of its points. Along a halved axis of n unknowns, coarse unknown c is
fine unknown 2 c + 1. Weight d, of n // 2 + 1, is the share that fine unknown 2 d takes from the
coarse one before it.
"""

import triton
import triton.language as tl

from distmono.backends.triton.stencils import around, image, split


@triton.jit
def _series(first, second):
    return 1 / (1 / first + 1 / second)


@triton.jit
def invert(out, parts, j, live, shape, wraps, D: tl.constexpr, SHIFTED: tl.constexpr):
    """Write the inverse of the diagonal to `out`, with zero for an empty row."""
    diagonal = tl.load(parts[3] + j, live, 0) if SHIFTED else tl.full(j.shape, 0, tl.float32)
    for axis in tl.static_range(3 - D, 3):
        low, high, _, _, _, _ = around(j, live, shape, wraps, axis, D)
        diagonal += tl.load(parts[axis] + low, live, 0) + tl.load(parts[axis] + high, live, 0)
    tl.store(out + j, tl.where(diagonal > 0, 1 / diagonal, 0), live)


@triton.jit
def weigh(out, weights, faces, j, live, along):
    """Compute the interpolation `weights` of the fine unknowns that coarsening drops.

    `out` receives the series conductance of each one's two faces, which is a coarse face.
    """
    n, inner, periodic = along
    line, d = split(j, n // 2 + 1, inner)
    face = faces + j + (line * (n - n // 2) + d) * inner
    before = tl.load(face, live, 1)
    # An even count ends on a kept unknown, as if one beyond it were tied to the boundary.
    after = tl.load(face + inner, live & (2 * d < n), float("inf"))
    if periodic & (n % 2 == 1):  # The last unknown has no partner, so it joins its neighbour.
        last = tl.load(face + (n - 1) * inner, live & (d == 0), 1)
        before = tl.where(d == 0, _series(before, last), before)
        after = tl.where(d == n // 2, 0, after)
    tl.store(weights + j, tl.where(before > 0, before / (before + after), 0), live)
    tl.store(out + j, _series(before, after), live)


@triton.jit
def blend(out, penalties, weights, faces, j, live, along, across):
    """Average the interpolation weights of the two lines beside each face of another axis.

    `out` receives the mean. `penalties` receives the face's conductance times the squared
    difference of the weights, which is the energy that their mismatch costs.
    """
    lines, step, periodic = across
    layer, place = split(j, lines + 1, step)
    first = weights + j - (layer + place) * step
    low = tl.where(place > 0, place - 1, tl.where(periodic, lines - 1, 0))
    high = tl.where(place < lines, place, tl.where(periodic, 0, lines - 1))
    near, far = tl.load(first + low * step, live, 0), tl.load(first + high * step, live, 0)
    n, inner, _ = along
    line, d = split(j, n // 2 + 1, inner)
    face = tl.load(faces + j + (line * (n - n // 2 - 1) + d) * inner, live & (2 * d < n), 0)
    tl.store(out + j, (near + far) / 2, live)
    tl.store(penalties + j, face * (far - near) * (far - near), live)


@triton.jit
def penalise(out, penalties, j, live, across):
    """Add to each coarse face in `out` the mean of the `penalties` on its two sides."""
    lines, step, _ = across
    low = penalties + j + j // (lines * step) * step
    both = tl.load(low, live, 0) + tl.load(low + step, live, 0)
    tl.store(out + j, tl.load(out + j, live, 0) + both / 2, live)


@triton.jit
def close(out, j, live, along):
    """Copy the first coarse face of a periodic axis to the last, which is the same face.

    Both become zero if only one unknown is left, since it has nothing to wrap round to.
    """
    n, inner, _ = along
    half = n // 2
    last = split(j, half + 1, inner)[1] == half
    first = tl.load(out + j - half * inner, live & last & (half > 1), 0)
    tl.store(out + j, first, live & (last | (half == 1)))


@triton.jit
def start(
    out, f, parts, inverse, one, two, j, live, shape, wraps, D: tl.constexpr, SHIFTED: tl.constexpr
):
    """Two Jacobi sweeps from zero, of weights `one` and `two`. The first is never stored."""
    load, scale = tl.load(f + j, live, 0), tl.load(inverse + j, live, 0)
    here = scale * load
    total = tl.load(parts[3] + j, live, 0) * here if SHIFTED else tl.full(j.shape, 0, tl.float32)
    for axis in tl.static_range(3 - D, 3):
        low, high, before, after, has_before, has_after = around(j, live, shape, wraps, axis, D)
        near = tl.load(inverse + before, has_before, 0) * tl.load(f + before, has_before, 0)
        far = tl.load(inverse + after, has_after, 0) * tl.load(f + after, has_after, 0)
        total += tl.load(parts[axis] + low, live, 0) * (here - near)
        total += tl.load(parts[axis] + high, live, 0) * (here - far)
    tl.store(out + j, one * here + two * scale * (load - one * total), live)


@triton.jit
def sweep(
    out, x, f, parts, inverse, weight, j, live, shape, wraps, D: tl.constexpr, SHIFTED: tl.constexpr
):
    """A weighted Jacobi sweep."""
    here, total = image(parts, x, j, live, shape, wraps, D, SHIFTED)
    change = weight * tl.load(inverse + j, live, 0) * (tl.load(f + j, live, 0) - total)
    tl.store(out + j, here + change, live)


@triton.jit
def residual(out, x, f, parts, j, live, shape, wraps, D: tl.constexpr, SHIFTED: tl.constexpr):
    total = image(parts, x, j, live, shape, wraps, D, SHIFTED)[1]
    tl.store(out + j, tl.load(f + j, live, 0) - total, live)


@triton.jit
def restrict(out, x, weights, j, live, along):
    """Restrict `x` to the next coarser level, into `out`. This is the transpose of `prolong`."""
    n, inner, periodic = along
    half = n // 2
    line, c = split(j, half, inner)
    fine, weight = x + j + (line * (n - half) + c) * inner, weights + j + line * inner
    total = (1 - tl.load(weight, live, 0)) * tl.load(fine, live, 0) + tl.load(fine + inner, live, 0)
    total += tl.load(weight + inner, live, 0) * tl.load(fine + 2 * inner, live & (2 * c + 2 < n), 0)
    if periodic:
        last = live & (c == half - 1)
        total += tl.load(weight - c * inner, last, 0) * tl.load(fine - 2 * c * inner, last, 0)
    tl.store(out + j, total, live)


@triton.jit
def prolong(out, x, weights, adds, j, live, along):
    """Interpolate `x` from the next coarser level into `out`, or add it to `out` if `adds`."""
    n, inner, periodic = along
    half = n // 2
    line, place = split(j, n, inner)
    d, between = place // 2, live & (place % 2 == 0)
    at = j + (line * (half - n) + d - place) * inner
    after = tl.load(x + at, live & (d < half), 0)
    back = tl.where(d > 0, at - inner, at + (half - 1) * inner)
    before = tl.load(x + back, between & ((d > 0) | periodic), 0)
    weight = tl.load(weights + at + line * inner, between, 0)
    tl.store(out + j, tl.load(out + j, live & adds, 0) + after + weight * (before - after), live)

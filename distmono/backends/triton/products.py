"""A stencil's product, and the norms of its residuals, each in one pass over memory."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from distmono.backends.torch import products as reference
from distmono.backends.triton.stencils import (
    around,
    handed,
    image,
    launching_on,
    of_sample,
    suits,
    three,
    wrap_bits,
)
from distmono.core.arrays import needs_gradient
from distmono.linalg import Stencil

BLOCK, WARPS = 1024, 8


def stencil_product(stencil: Stencil, u: Tensor) -> Tensor:
    if not suits(stencil, u) or needs_gradient(u, *stencil.parts) or len(u) < stencil.samples:
        return reference.stencil_product(stencil, u)
    u, tiles = u.detach().contiguous(), triton.cdiv(stencil.size, BLOCK)
    out, drift = u.new_empty(u.shape), handed(stencil.drift or stencil.faces, None)
    with launching_on(u.device):
        multiply[(len(u) * tiles,)](
            out, u, *drift, *_described(stencil), bool(stencil.drift), BLOCK, num_warps=WARPS
        )
    return out


def stencil_measure(stencil: Stencil, f: Tensor, u: Tensor | None) -> Tensor | None:
    if stencil.drift or not suits(stencil, f, u):
        return None
    f, tiles = f.detach().contiguous(), triton.cdiv(stencil.size, BLOCK)
    # Each tile has sums of its own: atomic additions would round differently from run to run.
    sums, x = f.new_empty(len(f), 4, tiles), f if u is None else u.detach().contiguous()
    with launching_on(f.device):
        measure[(len(f) * tiles,)](
            sums, f, x, *_described(stencil), u is None, BLOCK, num_warps=WARPS
        )
    return sums.sum(2)


def _described(stencil: Stencil) -> tuple[Any, ...]:
    geometry = *three(stencil.shape, 1), wrap_bits(stencil.periodic), len(stencil.shape)
    return *handed(stencil.faces, stencil.shift), *geometry, stencil.shift is not None


@triton.jit
def _tile(size, BLOCK: tl.constexpr):
    """Return this program's sample, its tile, the tiles per sample, and the tile's flat indices."""
    tiles = (size + BLOCK - 1) // BLOCK
    sample, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    return sample.to(tl.int64), tile, tiles, tile * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=["n0", "n1", "n2", "wraps"])
def multiply(
    out, u, drifts, drift_strides, parts, strides, n0, n1, n2, wraps,
    D: tl.constexpr, SHIFTED: tl.constexpr, DRIFTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    shape, size = (n0, n1, n2), n0 * n1 * n2
    sample, _, _, j = _tile(size, BLOCK)
    x, live = u + sample * size, j < size
    here, total = image(of_sample(parts, strides, sample), x, j, live, shape, wraps, D, SHIFTED)
    if DRIFTS:
        drift = of_sample(drifts, drift_strides, sample)
        for axis in tl.static_range(3 - D, 3):
            low, high, before, after, has_before, has_after = around(j, live, shape, wraps, axis, D)
            leaves = tl.load(drift[axis] + high, live, 0) * (
                here + tl.load(x + after, has_after, 0)
            )
            comes = tl.load(drift[axis] + low, live, 0) * (
                here + tl.load(x + before, has_before, 0)
            )
            total += (leaves - comes) / 2
    tl.store(out + sample * size + j, total, live)


@triton.jit(do_not_specialize=["n0", "n1", "n2", "wraps"])
def measure(
    sums, f, u, parts, strides, n0, n1, n2, wraps,
    D: tl.constexpr, SHIFTED: tl.constexpr, FROM_ZERO: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    shape, size = (n0, n1, n2), n0 * n1 * n2
    sample, tile, tiles, j = _tile(size, BLOCK)
    own, live = of_sample(parts, strides, sample), j < size
    residual = tl.load(f + sample * size + j, live, 0)
    if not FROM_ZERO:
        residual -= image(own, u + sample * size, j, live, shape, wraps, D, SHIFTED)[1]
    row_sum = tl.load(own[3] + j, live, 0) if SHIFTED else tl.full([BLOCK], 0, tl.float64)
    diagonal = tl.abs(row_sum)
    for axis in tl.static_range(3 - D, 3):
        low, high, _, _, has_before, has_after = around(j, live, shape, wraps, axis, D)
        near, far = tl.load(own[axis] + low, live, 0), tl.load(own[axis] + high, live, 0)
        diagonal += near + far
        row_sum += tl.where(has_before, 0, near) + tl.where(has_after, 0, far)
    scale = tl.where(diagonal > 0, 0.5 / diagonal, 0)
    scaled, constant, mine = scale * residual, scale * row_sum, sums + sample * 4 * tiles + tile
    tl.store(mine, tl.sum(residual * residual))
    tl.store(mine + tiles, tl.sum(scaled * scaled))
    tl.store(mine + 2 * tiles, tl.sum(scaled * constant))
    tl.store(mine + 3 * tiles, tl.sum(constant * constant))

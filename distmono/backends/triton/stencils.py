"""What the kernels share: finding a point's faces and neighbours, and passing a stencil in.

Arrays have no ghost points, so kernels read a `Stencil`'s own tensors. Every shape has three axes,
of which the last `D` are real. Bit k of `wraps` says that axis k is periodic. A block of flat
indices `j` comes with a mask `live` of those that exist.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from distmono.linalg import Stencil

MOST_UNKNOWNS = 2**30
"""The most unknowns that one system may have, since indices within an array are 32-bit."""


@triton.jit
def split(j, n, inner):
    """Return the first two indices of flat index `j` in an array of shape (lines, n, inner)."""
    layer = j // inner
    line = layer // n
    return line, layer - line * n


@triton.jit
def around(j, live, shape, wraps, axis: tl.constexpr, D: tl.constexpr):
    """Locate the faces and the neighbours of the points `j` along an axis.

    Returns the flat indices of the low and the high face, those of the neighbours before and after,
    and masks of where each neighbour exists.
    """
    n = shape[axis]
    inner = 1 if axis == 2 else shape[2] if axis == 1 else shape[1] * shape[2]
    layer = j // inner
    line = 0 if axis == 3 - D else layer // n
    place, low, periodic = layer - line * n, j + line * inner, (wraps >> axis) & 1 == 1
    before = tl.where(place > 0, j - inner, j + (n - 1) * inner)
    after = tl.where(place < n - 1, j + inner, j - (n - 1) * inner)
    has_before, has_after = live & ((place > 0) | periodic), live & ((place < n - 1) | periodic)
    return low, low + inner, before, after, has_before, has_after


@triton.jit
def image(parts, x, j, live, shape, wraps, D: tl.constexpr, SHIFTED: tl.constexpr):
    """Return `x` and `A x` at `j`, in the precision of `parts`: three axes' faces and the shift."""
    here = tl.load(x + j, live, 0).to(parts[2].dtype.element_ty)
    total = tl.load(parts[3] + j, live, 0) * here if SHIFTED else tl.full(j.shape, 0, here.dtype)
    for axis in tl.static_range(3 - D, 3):
        low, high, before, after, has_before, has_after = around(j, live, shape, wraps, axis, D)
        total += tl.load(parts[axis] + low, live, 0) * (here - tl.load(x + before, has_before, 0))
        total += tl.load(parts[axis] + high, live, 0) * (here - tl.load(x + after, has_after, 0))
    return here, total


@triton.jit
def of_sample(parts, strides, sample):
    """Return pointers to one sample's four `parts`, from the batch's pointers and `strides`."""
    return (
        parts[0] + sample * strides[0],
        parts[1] + sample * strides[1],
        parts[2] + sample * strides[2],
        parts[3] + sample * strides[3],
    )


def three(values: Sequence[Any], filler: Any) -> tuple[Any, ...]:
    return (*[filler] * (3 - len(values)), *values)


def wrap_bits(periodic: Sequence[bool]) -> int:
    return sum(wraps << axis for axis, wraps in enumerate(three(periodic, False)))


def handed(faces: Sequence[Tensor], shift: Tensor | None) -> tuple[tuple[Tensor, ...], Any]:
    """Return a stencil's four `parts` and their strides between samples, for `of_sample`.

    A missing axis or shift gets a placeholder, which is never read.
    """
    parts = (*three(faces, faces[0]), faces[0] if shift is None else shift)
    parts = tuple(part.detach().contiguous() for part in parts)
    return parts, tuple(part[0].numel() * (len(part) > 1) for part in parts)


def suits(stencil: Stencil, *vectors: Tensor | None) -> bool:
    """Whether the kernels support these operands: all float64, and at most `MOST_UNKNOWNS`."""
    tensors = [*stencil.parts, *(one for one in vectors if one is not None)]
    return stencil.size <= MOST_UNKNOWNS and all(one.dtype == torch.float64 for one in tensors)


def launching_on(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that makes `device` the current GPU, or does nothing for the CPU.

    Triton launches on the current GPU, wherever the tensors are. Its interpreter needs no GPU.
    """
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()

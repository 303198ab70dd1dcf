"""Shifts along a bounded axis, for a front or a jump with constant states on both sides of it.

Such a function slides by whole points, and its end value fills the gap that it leaves. Nothing is
interpolated, so a discontinuity stays as sharp as it was.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

Slides = Sequence[Sequence[int]]
"""For each axis that slides: its number from the last, and the least and the most offset."""

# Root mean squares of what a slide cuts off: one that matters, and round-off. Inputs are scaled to
# unit spread.
NOTICEABLE_CUT, NEGLIGIBLE_CUT = 3e-3, 1e-6

_HALF = 0.49  # A front midway between two offsets takes the nearer, whatever the round-off.


def front_offsets(x: Tensor, axis: int) -> Tensor:
    """How many points each sample's front lies beyond the middle of `axis`, (samples,).

    The front is the centre of mass of the fourth power of the differences, which noise hardly
    moves. `x` is (samples, channels, *grid).
    """
    gaps, along = int(x.shape[axis]) - 1, x.detach().movedim(x.ndim + axis, 1).flatten(2)
    mass = (along[:, 1:] - along[:, :-1]).square().sum(2).square()
    places = torch.arange(gaps, device=x.device) - (gaps - 1) / 2
    centre = (mass * places).sum(1) / mass.sum(1).clamp_min(1e-30)
    return (centre.sign() * (centre.abs() + _HALF).floor()).nan_to_num(0).long()


def offsets_of(x: Tensor, slides: Slides) -> Tensor:
    """The offsets that centre the inputs, (samples, axes), as far as training has seen such."""
    return torch.stack([front_offsets(x, axis).clamp(low, high) for axis, low, high in slides], 1)


def are_beyond(x: Tensor, slides: Slides) -> Tensor:
    """Which inputs have a front where training saw none, so that no slide centres it."""
    fronts = torch.stack([front_offsets(x, axis) for axis, *_ in slides], 1)
    return (fronts != offsets_of(x, slides)).any(1)


def widened(slides: Slides, x: Tensor) -> Slides:
    """Slides that go far enough to centre the inputs `x` as well."""
    wider = []
    for axis, low, high in slides:
        offsets = front_offsets(x, axis)
        wider.append((axis, min(low, int(offsets.min())), max(high, int(offsets.max()))))
    return wider


def slid(fields: Tensor, offsets: Tensor, slides: Slides) -> Tensor:
    """Bring the point that lies `offsets` beyond the middle of each axis to the middle."""
    for number, (axis, *_) in enumerate(slides):
        n, shape = int(fields.shape[axis]), [-1, *[1] * (fields.ndim - 1)]
        shape[axis] = n
        sources = torch.arange(n, device=fields.device) + offsets[:, number, None]
        index = sources.clamp(0, n - 1).view(shape).expand_as(fields)
        fields = fields.gather(fields.ndim + axis, index)
    return fields


def cut_off(fields: Tensor, offsets: Tensor, slides: Slides) -> Tensor:
    """The root mean square of what each sample loses beyond the ends when it slides, (samples,)."""
    restored = slid(slid(fields, offsets, slides), -offsets, slides)
    return (fields - restored).square().flatten(1).mean(1).sqrt()

"""What a mirror or a swap of axes does to the channels of a field."""

from collections.abc import Sequence

import torch
from torch import Tensor

ChannelMap = int | Sequence[int]
"""One sign for all the channels, or a signed permutation of them, numbered from 1.

A velocity (u, v) has (-1, 2) under a mirror of the first axis, and (2, 1) under a swap.
"""


def sources_and_signs(change: ChannelMap, channels: int) -> tuple[Tensor, Tensor]:
    """For each new channel, the old one from which it comes, and its sign."""
    if isinstance(change, int):
        return torch.arange(channels), torch.full((channels,), float(change))
    numbers = torch.tensor(change)
    return numbers.abs() - 1, numbers.sign().float()


def changed(fields: Tensor, change: ChannelMap) -> Tensor:
    """Apply a channel map to `fields`, (samples, channels, *grid)."""
    sources, signs = sources_and_signs(change, fields.shape[1])
    return fields[:, sources] * signs.view(-1, *[1] * (fields.ndim - 2))


def in_words(change: ChannelMap, side: str) -> list[str]:
    """What a channel map does to the input or the output, as phrases. Channels count from 0."""
    if isinstance(change, int):
        return [f"changes the sign of the {side}"] if change < 0 else []
    phrases = []
    for new, old in enumerate(change):
        if abs(old) - 1 > new:
            phrases.append(f"exchanges the {side}'s channels {new} and {abs(old) - 1}")
        elif old < 0:
            phrases.append(f"changes the sign of the {side}'s channel {new}")
    return phrases

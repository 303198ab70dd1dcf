"""One or several named inputs, joined into the one function that the tree and the experts see."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import as_fields
from distmono.core.errors import InputError
from distmono.mixture.domain import COORDINATES, check_extent
from distmono.mixture.encoding import Encoding, vector_space
from distmono.networks import Space

_MOST_CONSTANTS = 16


@dataclass(frozen=True, eq=False)
class Inputs:
    """The encodings of a model's inputs, which it joins into one function.

    Fields on one grid become its channels, and a few parameters constant channels after them.
    Anything else is laid end to end as one plain vector, in which a parameter weighs as much as a
    whole channel of a field.
    """

    parts: Sequence[Encoding]

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(part.key for part in self.parts)

    @cached_property
    def field(self) -> Encoding | None:
        """The first input that has a grid, if the joined function lies on that grid."""
        fields = [part for part in self.parts if part.plain is None]
        constants = sum(_entries(part) for part in self.parts if part.plain is not None)
        alike = all(part.space.grid == fields[0].space.grid for part in fields)
        return fields[0] if fields and alike and constants <= _MOST_CONSTANTS else None

    @cached_property
    def space(self) -> Space:
        if len(self.parts) == 1:
            return self.parts[0].space
        if self.field is None:
            return vector_space(sum(map(_entries, self.parts)))
        counts = (p.space.channels if p.plain is None else _entries(p) for p in self.parts)
        return Space(self.field.space.grid, sum(counts))

    def named(self, x: Any) -> list[Any]:
        """Each part's array, from a mapping, or from the array itself if there is one part."""
        if not hasattr(x, "keys"):
            if len(self.parts) > 1:
                raise InputError(f"the model has the inputs {', '.join(self.keys)}; give a mapping")
            return [x]
        if missing := [key for key in self.keys if key not in x]:
            raise InputError(f"{missing[0]} is missing; the inputs are {', '.join(self.keys)}")
        return [x[key] for key in self.keys]

    def arrange(self, x: Any) -> list[Tensor]:
        """Each part, checked, as (samples, channels, *points) in its own units."""
        arranged = [part.arrange(one) for part, one in zip(self.parts, self.named(x), strict=True)]
        if len({len(one) for one in arranged}) > 1:
            counts = (f"{key} has {len(one)}" for key, one in zip(self.keys, arranged, strict=True))
            raise InputError(f"the inputs differ in their numbers of samples: {', '.join(counts)}")
        if hasattr(x, "keys") and any(line in x for line in COORDINATES):
            lines = as_fields({line: x[line] for line in COORDINATES if line in x})
            shapes = {line: values.shape for line, values in lines.items()}
            for part in self.parts:
                check_extent(part, np.shape(x[part.key]), shapes, lines.__getitem__)
        return arranged

    def encode(self, arranged: Sequence[Tensor]) -> Tensor:
        """Take arranged parts to the inside form, (samples, *space.shape)."""
        return self.joined(self.encode_each(arranged))

    def encode_each(self, arranged: Sequence[Tensor]) -> list[Tensor]:
        return [part.encode(one) for part, one in zip(self.parts, arranged, strict=True)]

    def lost(self, arranged: Sequence[Tensor], encoded: Sequence[Tensor]) -> Tensor | None:
        """Each sample's largest `Encoding.lost`, or None if all parts lie on their own grids."""
        losses = [
            part.lost(given.detach(), kept.detach())
            for part, given, kept in zip(self.parts, arranged, encoded, strict=True)
            if given.shape[2:] != part.grid.shape
        ]
        return torch.stack(losses).amax(0) if losses else None

    def joined(self, encoded: Sequence[Tensor]) -> Tensor:
        """Join the parts' batches, each in its inside form, as (samples, *space.shape)."""
        if len(encoded) == 1:
            return encoded[0]
        fields, constants = [], []
        for part, one in zip(self.parts, encoded, strict=True):
            if part.plain is not None:
                one = one[..., : math.prod(part.plain)]
            if self.field is None:
                fields.append(one.flatten(1)[:, None] * self._weight(part))
            elif part.plain is None:
                fields.append(one)
            else:
                points = self.space.grid.shape
                channels = one.reshape(-1, _entries(part), *[1] * len(points))
                constants.append(channels.expand(-1, -1, *points))
        return torch.cat(fields + constants, dim=2 if self.field is None else 1)

    def _weight(self, part: Encoding) -> float:
        """The factor on a part's entries in a plain vector, which keeps the whole of unit size."""

        def quantities(one: Encoding) -> int:
            return _entries(one) if one.is_parameters else one.space.channels

        share = quantities(part) / sum(map(quantities, self.parts))
        return math.sqrt(share * self.space.size / _entries(part))


def _entries(part: Encoding) -> int:
    return part.space.size if part.plain is None else part.space.channels * math.prod(part.plain)

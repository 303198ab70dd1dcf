"""How a file's axes lie against x, y and z."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from distmono.files.formats import SPACE

Item = TypeVar("Item")


class Orientation(NamedTuple):
    """The way from stored axes to upright ones, which are in the order x, y, z and ascend.

    A field stored as (y, x) with y running from north to south has `order=(1, 0)` and
    `descending=(False, True)`.

    Attributes:
        order: For each upright axis, the stored axis that it is.
        descending: For each upright axis, whether it is stored backwards.
    """

    order: tuple[int, ...]
    descending: tuple[bool, ...]

    @classmethod
    def of(cls, roles: Sequence[str], descending: Sequence[bool]) -> "Orientation":
        """Orient stored axes by their roles. Those without one take the letters left, in turn."""
        spare = (letter for letter in SPACE if letter not in roles)
        letters = [role or next(spare) for role in roles]
        order = tuple(sorted(range(len(roles)), key=letters.__getitem__))
        return cls(order, tuple(descending[axis] for axis in order))

    def ordered(self, stored: Sequence[Item]) -> tuple[Item, ...]:
        """Put an item for each stored axis, such as its length, in the upright order."""
        return tuple(stored[axis] for axis in self.order)

    def upright(self, stored: np.ndarray) -> np.ndarray:
        """Turn the last axes of a stored array upright."""
        count = len(self.order)
        turned = np.moveaxis(stored, [axis - count for axis in self.order], range(-count, 0))
        return np.ascontiguousarray(np.flip(turned, self._flipped))

    def as_stored(self, upright: np.ndarray) -> np.ndarray:
        """Undo `upright`."""
        count, flipped = len(self.order), np.flip(upright, self._flipped)
        turned = np.moveaxis(flipped, range(-count, 0), [axis - count for axis in self.order])
        return np.ascontiguousarray(turned)

    def of_side(self, normal: int) -> "Orientation":
        """Return the orientation of a side, which lacks the upright axis `normal`."""
        lacking = self.order[normal]
        order = [axis - 1 if axis > lacking else axis for axis in self.order if axis != lacking]
        return Orientation(tuple(order), self.descending[:normal] + self.descending[normal + 1 :])

    @property
    def _flipped(self) -> tuple[int, ...]:
        return tuple(axis - len(self.order) for axis, down in enumerate(self.descending) if down)

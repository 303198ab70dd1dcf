"""A tree of reduced models as flat arrays, which is how a compiled kernel takes it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ROWS = 4
"""How many rows of a triangle are multiplied at a time."""

SAFE_NORMS = 1e-130, 1e150
"""The range of the norms of `f` within which a residual can be squared down to its round-off."""


class Descent(NamedTuple):
    """The way from a sample's weights to its leaf.

    `signs`, `middle` and `metric` give its point, as `reduced.Chart` describes. `directions`,
    `sizes` and `onward` are the tree, as the kernel `descend` takes it.
    """

    signs: np.ndarray
    middle: np.ndarray
    metric: np.ndarray
    directions: np.ndarray
    sizes: np.ndarray
    onward: np.ndarray

    @classmethod
    def of_one_node(cls) -> "Descent":
        vector, matrix = np.zeros(0), np.zeros((0, 0))
        return cls(vector, vector, matrix, matrix, vector, np.zeros((1, 0), np.int64))


class Norms(NamedTuple):
    """The arrays of a `Yardstick`."""

    triangles: np.ndarray
    typical: np.ndarray
    largest_shares: np.ndarray


class Flat(NamedTuple):
    """An array for each node of a tree. Node i has `values[starts[i] : starts[i + 1]]`."""

    values: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray]) -> "Flat":
        starts = np.cumsum([0, *(one.size for one in arrays)])
        return cls(np.concatenate([one.ravel() for one in arrays]), starts)


class Models(NamedTuple):
    """The `ReducedModel` of each node. `triangles` are laid out by `in_strips`."""

    ranks: np.ndarray
    matrices: Flat
    loads: Flat
    triangles: Flat
    least_squares: bool


def in_strips(triangles: np.ndarray) -> np.ndarray:
    """Lay upper triangles, (count, m, m), out in the order in which a product reads them.

    They are padded with zeros to a multiple of `ROWS`. Each strip of that many rows is then stored
    column by column, from its diagonal on. The result is (count, columns of all strips, `ROWS`).
    """
    padding = -triangles.shape[1] % ROWS
    padded = np.pad(triangles, [(0, 0), (0, padding), (0, padding)])
    count, m, _ = padded.shape
    strips = padded.reshape(count, m // ROWS, ROWS, m).swapaxes(2, 3)
    return strips[:, np.arange(m) >= np.arange(0, m, ROWS)[:, None]]

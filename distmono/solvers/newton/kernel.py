"""The kernel by which vectors are interpolated over the parameters, and its fit to them."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import scipy.linalg
from scipy.spatial.distance import cdist

MOST_FITTED = 256
"""A fit reads only this many points, since its cost grows as their cube."""

_SKETCH = 64  # entries of the vectors, by which a fit judges a kernel
_MOST_AXES = 16  # With more, the axes are not fitted one by one.
_PASSES = 3
_GAIN = 0.03  # the least fall of the error's logarithm for which a change is kept
_NUGGET, _NUGGETS = 1e-13, (1e-14, 1e-2)
_MOST_BEND = 8


class MaternKernel(NamedTuple):
    """Matern's kernel of order 9/2, on points whose axes are bent and scaled.

    Attributes:
        lengths: The scale of each axis.
        bends: How much each axis is stretched at zero or, if negative, at one. It is the logarithm
            of the ratio of the slopes at the two ends. Solutions often change fastest at one end of
            a range, such as where a coefficient vanishes.
        nugget: What is added to the diagonal. A large one smooths the vectors.
    """

    lengths: np.ndarray
    bends: np.ndarray
    nugget: float

    @classmethod
    def spanning(cls, points: np.ndarray) -> Self:
        """A kernel to begin with, for interpolation among `points`, (count, axes)."""
        extents = np.ptp(points, axis=0)
        lengths = np.where(extents > 0, extents, 1) * np.sqrt(1 + len(extents))
        return cls(lengths, np.zeros(len(extents)), _NUGGET)

    def places(self, points: np.ndarray) -> np.ndarray:
        """Map points to where the kernel is a function of the plain distance."""
        strength = np.maximum(abs(self.bends), 1e-9)
        x = np.where(self.bends < 0, 1 - points, points)
        return np.sign(x) * np.log1p(np.expm1(strength) * abs(x)) / (strength * self.lengths)

    def fitted(self, points: np.ndarray, vectors: np.ndarray) -> "MaternKernel":
        """Improve the kernel by a compass search on its leave-one-out error for these vectors."""
        points, size = points[:MOST_FITTED], vectors.shape[1]
        picked = np.random.default_rng(0).choice(size, min(_SKETCH, size), replace=False)
        sketch = vectors[:MOST_FITTED, picked] - vectors[0, picked]
        if not sketch.any():
            return self
        sketch /= abs(sketch).max()
        best, least = self, self._left_out_error(points, sketch)
        for _ in range(_PASSES):
            before = best
            for move in _moves(*points.shape):
                while (error := best._moved(move)._left_out_error(points, sketch)) < least - _GAIN:
                    best, least = best._moved(move), error
            if best is before:
                break
        return best

    def _moved(self, move: np.ndarray) -> "MaternKernel":
        stretches, bends = np.split(move[:-1], 2)
        return MaternKernel(
            self.lengths * 1.4**stretches, self.bends + bends, self.nugget * 100.0 ** move[-1]
        )

    def _left_out_error(self, points: np.ndarray, vectors: np.ndarray) -> float:
        """The mean logarithm of the error at a point that is left out, by Rippa's formula."""
        if not _NUGGETS[0] <= self.nugget <= _NUGGETS[1] or abs(self.bends).max() > _MOST_BEND:
            return np.inf
        places, identity = self.places(points), np.eye(len(points))
        distances = cdist(places, places)
        try:
            factors = scipy.linalg.cho_factor(matern(distances) + self.nugget * identity)
        except np.linalg.LinAlgError:
            return np.inf
        inverse = scipy.linalg.cho_solve(factors, identity)
        np.fill_diagonal(distances, np.inf)
        errors = inverse @ vectors - inverse.sum(1, keepdims=True) * vectors[distances.argmin(1)]
        return float(np.log(np.linalg.norm(errors, axis=1) / inverse.diagonal() + 1e-14).mean())


def matern(distances: np.ndarray) -> np.ndarray:
    r = 3 * distances
    return (1 + r * (1 + r * (3 / 7 + r * (2 / 21 + r / 105)))) * np.exp(-r)


def _moves(count: int, axes: int) -> Iterator[np.ndarray]:
    """The search's steps in the lengths, bends and nugget, as far as `count` points can judge."""
    single = np.eye(2 * axes + 1)
    moves = [single[:axes].sum(0), single[-1]]
    if axes <= min(_MOST_AXES, count // 4):
        moves += list(single[:-1])
    for move in moves:
        yield from (move, -move)

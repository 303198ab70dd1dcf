"""Interpolation of vectors over the parameters, to which points are added one at a time."""

import numpy as np
from scipy.linalg.blas import dtpsv

from distmono.solvers.newton.kernel import MOST_FITTED, MaternKernel, matern

_FIRST_FIT = 8  # points; the kernel is fitted again whenever their number has doubled


class Kriging:
    """Kernel interpolation, as a correction to the nearest vector.

    The kernel is fitted to the vectors. It comes out nearly flat where they are smooth functions of
    the points, which gives the accuracy of a high order. Where they are rough it comes out short,
    which leaves the nearest vector.

    Attributes:
        vectors: Room for `capacity` rows, of which the first `len(self)` are in use.
    """

    def __init__(self, kernel: MaternKernel, capacity: int, size: int, dtype: np.dtype) -> None:
        self.kernel, self._count, self._next_fit = kernel, 0, _FIRST_FIT
        self.vectors = np.empty((capacity, size), dtype)
        self._points, self._places = np.empty((2, capacity, len(kernel.lengths)))
        # The rows of the kernel matrix's Cholesky factor, one after another, as BLAS packs them.
        self._triangle = np.empty(capacity * (capacity + 1) // 2)

    def __len__(self) -> int:
        return self._count

    @property
    def is_full(self) -> bool:
        return self._count == len(self._points)

    def __call__(self, point: np.ndarray) -> np.ndarray:
        count, distances = self._count, self.distances(point)
        halfway = dtpsv(count, self._triangle, matern(distances), trans=1)
        weights = dtpsv(count, self._triangle, halfway)
        weights[distances.argmin()] += 1 - weights.sum()
        return weights @ self.vectors[:count]

    def distances(self, point: np.ndarray) -> np.ndarray:
        """The distance to each point in use, as the kernel sees it."""
        return np.linalg.norm(self._places[: self._count] - self.kernel.places(point), axis=1)

    def add(self, point: np.ndarray, vector: np.ndarray) -> None:
        self.vectors[self._count] = vector
        self._append(point)
        if self._count == self._next_fit and self._count <= MOST_FITTED:
            points = self._points[: self._count].copy()
            self.kernel, self._count = self.kernel.fitted(points, self.vectors[: len(points)]), 0
            self.extend(points, self.vectors[: len(points)])

    def extend(self, points: np.ndarray, vectors: np.ndarray) -> None:
        """Add many points at once, and keep the kernel until their number has doubled."""
        self.vectors[self._count : self._count + len(points)] = vectors
        for point in points:
            self._append(point)
        self._next_fit = max(_FIRST_FIT, 2 * self._count)

    def _append(self, point: np.ndarray) -> None:
        count = self._count
        row = self._triangle[count * (count + 1) // 2 :][: count + 1]
        if count:
            row[:-1] = dtpsv(count, self._triangle, matern(self.distances(point)), trans=1)
        row[-1] = np.sqrt(self.kernel.nugget + max(1 - float(row[:-1] @ row[:-1]), 0))
        self._points[count], self._places[count] = point, self.kernel.places(point)
        self._count += 1

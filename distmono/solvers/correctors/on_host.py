"""Correctors that SciPy or pyamg sets up, one matrix at a time, on the CPU."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy
from distmono.linalg import Matrix, Rows
from distmono.solvers.state import Correct, by_parts
from distmono.solvers.system import System

Inverse = Callable[[np.ndarray], np.ndarray]
"""An approximate inverse of a matrix, applied to the columns of an (n, k) array."""

Made = TypeVar("Made")


def regular(matrix: Matrix, sample: int) -> scipy.sparse.csr_array:
    """Return a sample's matrix, made nonsingular by pinning its known null space.

    The diagonal is raised at the `Nullspace.pins`, which picks one solution of many.
    """
    one = matrix.to_scipy(sample).astype(complex if matrix.dtype.is_complex else float, copy=False)
    if matrix.nullspace is not None:
        pins = matrix.nullspace.pins(sample)
        own = one.diagonal()[pins]
        springs = np.where(own == 0, one.diagonal().mean() or 1, own)
        one = one + scipy.sparse.csr_array((springs, (pins, pins)), one.shape)
        one.indices, one.indptr = one.indices.astype("i4"), one.indptr.astype("i4")
    return one


def once_each(make: Callable[[int], Made], count: int) -> Callable[[int], Made]:
    """Return `make` with its results kept, for numbers below `count`. Threads may share it."""
    made: dict[int, Made] = {}
    locks = [threading.Lock() for _ in range(count)]

    def kept(number: int) -> Made:
        with locks[number]:
            if number not in made:
                made[number] = make(number)
            return made[number]

    return kept


def by_columns(matrix: Matrix, inverse: Callable[[int], Inverse]) -> Correct:
    """Return the corrections that `inverse(sample)` gives for each of the matrices."""

    def correct(residual: Tensor, rows: Rows) -> Tensor:
        columns = as_numpy(residual.flatten(1)).T
        if matrix.samples == 1:
            solved = inverse(0)(columns)
        else:
            samples = torch.arange(matrix.samples, device=residual.device)[rows].tolist()
            solved = np.hstack([inverse(s)(columns[:, [i]]) for i, s in enumerate(samples)])
        return torch.from_numpy(solved.T).reshape(residual.shape).to(residual.device)

    return correct if matrix.dtype.is_complex else by_parts(correct)


class OnHost(ABC):
    """The base of SciPy's and pyamg's correctors. A matrix is set up when it is first needed."""

    @abstractmethod
    def invert(self, matrix: scipy.sparse.csr_array) -> Inverse: ...

    def check(self, matrix: Matrix) -> None:  # noqa: B027 (most need little memory)
        """Raise `OutOfMemory` unless the set-up of one more matrix fits."""

    def prepare(self, system: System) -> Correct:
        matrix = system.matrix

        def inverse(sample: int) -> Inverse:
            self.check(matrix)
            return self.invert(regular(matrix, sample))

        return by_columns(matrix, once_each(inverse, matrix.samples))

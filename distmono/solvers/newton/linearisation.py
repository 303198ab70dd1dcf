"""A Jacobian, or an approximation to one, with the factors by which its systems are solved."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import scipy.linalg
import scipy.sparse

from distmono.backends import for_device
from distmono.core.arrays import as_numpy
from distmono.core.devices import CPU
from distmono.linalg import Sparse
from distmono.solvers.correctors.direct import Direct, superlu
from distmono.solvers.newton.coupling import CoupledBlocks

_MOST_ITERATIONS = 20

norm = partial(scipy.linalg.norm, check_finite=False)
"""A vector's 2-norm. Unlike NumPy's, it neither overflows nor underflows in its squares."""


@dataclass(frozen=True, eq=False)
class Linearisation:
    """The matrix of a Newton step.

    Attributes:
        factors: SuperLU's, or None if there are none or if `nearby` has them.
        columns: The unit of each unknown, so that `u / columns` has none.
        blocks: Those of the factorised matrix, or finer ones.
        nearby: A factorised matrix that preconditions this one.
        accuracy: With `nearby`, the relative residual beyond which a solve is wasted, since the
            matrix only approximates the Jacobian.
    """

    matrix: scipy.sparse.csr_array
    factors: Any
    columns: np.ndarray
    blocks: CoupledBlocks
    nearby: "Linearisation | None" = None
    accuracy: float = 0.0

    @classmethod
    def of(cls, matrix: scipy.sparse.csr_array) -> Self:
        """Factorise `matrix`."""
        one = Sparse([matrix], CPU, for_device(CPU))
        Direct().check(one)
        columns = np.ones(one.size) if one.balance is None else as_numpy(one.balance.columns[0])
        return cls(matrix, superlu(matrix), columns, CoupledBlocks.of(matrix))

    def in_units(self, columns: np.ndarray, blocks: CoupledBlocks) -> Self:
        """The same matrix and factors, with other units for the unknowns of these `blocks`."""
        nearby = None if self.nearby is None else self.nearby.in_units(columns, blocks)
        return replace(self, columns=columns, blocks=blocks, nearby=nearby)

    @cached_property
    def magnitudes(self) -> scipy.sparse.csr_array:
        return abs(self.matrix)

    @cached_property
    def rows(self) -> np.ndarray:
        """The factors that bring the equations to one scale. An empty row counts as a large one."""
        sums = self.magnitudes @ self.columns
        return 1 / np.where(sums > 0, sums, sums.max() or 1)

    @cached_property
    def image_of_a_constant(self) -> np.ndarray:
        """The unit vector along the equilibrated rows' sums, or zero if they vanish."""
        sums = self.rows * (self.matrix @ np.ones(len(self.columns)))
        return sums / (norm(sums) or 1)

    def size(self, u: np.ndarray) -> float:
        """The norm of unknowns, free of their units."""
        return norm(u / self.columns)

    def solve(self, f: np.ndarray, rtol: float = 0.0) -> np.ndarray:
        """Solve for `f`. Without factors of its own it runs GCR, which may stop at `rtol`."""
        if self.factors is not None:
            return self.factors.solve(f[:, None])[:, 0]
        if self.nearby is None:
            return np.zeros_like(f)
        size = norm(self.rows * f)
        x, r = np.zeros_like(f), self.rows * f / size
        directions: list[tuple[np.ndarray, np.ndarray]] = []
        while norm(r) > max(rtol, self.accuracy) and len(directions) < _MOST_ITERATIONS:
            # With their rows equilibrated, the two matrices are closer than they were.
            z = self.nearby.solve(r / self.nearby.rows)
            image = self.rows * (self.matrix @ z)
            for earlier, its_image in directions:
                overlap = np.vdot(its_image, image)
                z, image = z - overlap * earlier, image - overlap * its_image
            length = norm(image)
            if not length > 0:
                break
            z, image = z / length, image / length
            directions.append((z, image))
            share = np.vdot(image, r)
            x, r = x + share * z, r - share * image
        return size * x

"""The matrix M of `M du/dt + A u = f`: a diagonal, or a sparse mass matrix."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono import backends, files
from distmono.core.arrays import as_double, as_numpy
from distmono.core.devices import CPU
from distmono.core.errors import InputError
from distmono.linalg import Affine, Matrix, Rows, Sparse, Terms, take
from distmono.solvers.system import System


@dataclass(frozen=True, eq=False)
class Capacity:
    """A capacity for each sample of a batch, or one for all.

    Attributes:
        diagonal: (samples or 1, *matrix.shape).
        matrix: The whole of M, if it has entries off the diagonal. All samples share it.
    """

    diagonal: Tensor
    matrix: Sparse | None = None

    @classmethod
    def of(cls, system: System, given: Any) -> "Capacity":
        """Check a caller's capacity: a number, an array shaped like `u`, a matrix or its file."""
        if not (scipy.sparse.issparse(given) or isinstance(given, str | os.PathLike)):
            _refuse_a_dense_matrix(system, given)
            diagonal = system.weighted(given, "capacity")
            _check_signs(as_numpy(diagonal), as_numpy(diagonal))
            return cls(diagonal)
        if system.grid is not None:
            raise InputError("on a grid, capacity must be a number or a field, not a matrix")
        matrix = mass_matrix(given, system.unknowns)
        diagonal = torch.from_numpy(matrix.diagonal())[None].to(system.device)
        if matrix.nnz == diagonal.count_nonzero():
            return cls(diagonal)
        return cls(diagonal, Sparse([matrix], system.device, system.backend))

    def select(self, rows: Rows) -> "Capacity":
        return Capacity(take(self.diagonal, rows), self.matrix)

    @property
    def magnitudes(self) -> Tensor:
        """The sum of each row's absolute values, which is zero for a row without mass."""
        return self.diagonal.detach() if self.matrix is None else self.matrix.magnitudes

    def apply(self, u: Tensor) -> Tensor:
        return self.diagonal * u if self.matrix is None else self.matrix.apply(u)

    def added_to(self, matrix: Matrix, rate: float) -> Matrix:
        """Return `matrix + rate M`."""
        if self.matrix is None:
            return matrix.plus_diagonal(rate * self.diagonal)
        mass = self.matrix.to_scipy()
        if isinstance(matrix, Affine):
            weights = torch.nn.functional.pad(matrix.weights, (0, 1), value=rate)
            return Affine(Terms([*matrix.terms.matrices, mass]), weights, matrix.products)
        if any(part.requires_grad for part in matrix.parts):
            raise InputError("with a mass matrix, only a Family's weights get gradients")
        sums = [matrix.to_scipy(sample) + rate * mass for sample in range(matrix.samples)]
        return Sparse.of(sums, matrix.device, self.matrix.products)


def mass_matrix(given: Any, n: int) -> scipy.sparse.csr_array:
    """Return a checked copy of a mass matrix, or of the one in a file, with no stored zeros.

    A number or a vector gives its diagonal.
    """
    if isinstance(given, str | os.PathLike):
        given = files.read_matrix(os.fspath(given))
    if not scipy.sparse.issparse(given):
        given = as_numpy(as_double(given, "capacity"))
        if given.shape in [(), (n,), (n, 1), (1, n)]:
            given = scipy.sparse.diags_array(np.broadcast_to(given.ravel(), n))
    if given.shape != (n, n):
        raise InputError(f"capacity has shape {given.shape}, but must be ({n}, {n}) or ({n},)")
    with files.about("capacity"):
        matrix = Sparse.of(given, CPU, backends.for_device(CPU)).to_scipy()
    matrix.eliminate_zeros()
    _check_signs(matrix.diagonal(), matrix.data)
    return matrix


def _check_signs(diagonal: np.ndarray, entries: np.ndarray) -> None:
    if np.iscomplexobj(diagonal) or (diagonal < 0).any() or not entries.any():
        raise InputError("capacity must be real and positive, except for rows of zeros")


def _refuse_a_dense_matrix(system: System, given: Any) -> None:
    """An (n, n) array would be read as a diagonal for each of n samples."""
    n = system.unknowns
    values = as_double(given, "capacity")
    is_square = system.grid is None and n > 1 and values.shape == (n, n)
    if is_square and (len(system) != n or (values == 0).any()):
        raise InputError("give a mass matrix as a sparse one: capacity=scipy.sparse.csr_array(M)")

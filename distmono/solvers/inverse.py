"""A solver as one of SciPy's linear operators."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from distmono.core.arrays import as_double, as_numpy
from distmono.core.errors import InputError
from distmono.linalg import Matrix

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

_Solve = Callable[[Tensor, float], Tensor]


def inverse_operator(
    matrix: Matrix, solve: _Solve, solve_adjoint: _Solve, rtol: float
) -> "LinearOperator":
    """Return the inverse of one `matrix`, whose products are `solve(f, rtol)`."""
    from scipy.sparse.linalg import LinearOperator

    if matrix.samples > 1:
        raise InputError(f"an operator needs one matrix, but the system has {matrix.samples}")

    def product(invert: _Solve, columns: np.ndarray) -> np.ndarray:
        f = as_double(columns, "the vector").reshape(matrix.size, -1).T
        u = invert(f.reshape(-1, *matrix.shape).to(matrix.device), rtol)
        return as_numpy(u.flatten(1).T)

    return LinearOperator(
        (matrix.size, matrix.size),
        matvec=partial(product, solve),
        matmat=partial(product, solve),
        rmatvec=partial(product, solve_adjoint),
        dtype=complex if matrix.dtype.is_complex else float,
    )

"""What the kernel for time steps is given. Every array has a row for each of up to 8 samples."""

from typing import NamedTuple

import numpy as np
import scipy.sparse


class StepMatrices(NamedTuple):
    """The matrices of `M du/dt + A u = f`, each as CSR row starts, columns and values.

    Attributes:
        pattern: The union of their patterns and of the diagonal.
        view: The real matrix that gives what is kept of `u`.
        symmetric: Whether both matrices are.
    """

    matrix: tuple[np.ndarray, np.ndarray, np.ndarray]
    mass: tuple[np.ndarray, np.ndarray, np.ndarray]
    pattern: scipy.sparse.csr_array
    view: scipy.sparse.csr_array
    symmetric: bool


class PrincipleRows(NamedTuple):
    """The attributes of `solvers.stepping.extremes.Extremes`, for the maximum principle."""

    applies: np.ndarray
    sums: np.ndarray
    slowness: np.ndarray
    present: np.ndarray


class Rule(NamedTuple):
    """The constant of the SDIRK method, and the tolerance of a stage's residual.

    A step may leave its bounds by `of_change` times the largest change, plus `of_value` times the
    largest value.
    """

    gamma: float
    rtol: float
    of_change: float
    of_value: float

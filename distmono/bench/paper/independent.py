"""Jacobi and Gauss-Seidel on the periodic Poisson problem, from the textbook and in SciPy alone.

It shares no code with distmono's solvers, so the suite checks its classical rows against it.
"""

from functools import reduce

import numpy as np
import scipy.linalg
import scipy.sparse

FAMILIES = ("jacobi", "gauss-seidel")


def poisson_errors(f: np.ndarray, family: str, steps: int) -> np.ndarray:
    """The Euclidean error after each step from zero, (samples, steps), on the unit torus.

    `f` is (samples, *points). The mean of an error is left out, since it is undetermined.
    """
    lines = [n**2 * scipy.linalg.circulant([2.0, -1, *[0] * (n - 3), -1]) for n in f.shape[:0:-1]]
    matrix = scipy.sparse.csr_array(reduce(scipy.sparse.kronsum, lines)).toarray()
    b = f.reshape(len(f), -1).T
    b = b - b.mean(0)
    error = np.linalg.solve(matrix + 1, b)  # Adding a constant pins the mean at zero.
    splitting = np.diag(np.diag(matrix)) if family == "jacobi" else np.tril(matrix)
    iteration = np.eye(len(matrix)) - scipy.linalg.solve_triangular(splitting, matrix, lower=True)
    norms = []
    for _ in range(steps):
        error = iteration @ error
        norms.append(np.linalg.norm(error - error.mean(0), axis=0))
    return np.array(norms).T

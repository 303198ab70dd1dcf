"""Substitution in strips of four rows, against dense solves."""

import numpy as np
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from distmono.backends import Host
from distmono.solvers.correctors.direct import superlu


@given(st.integers(1, 45), st.integers(0, 99), st.booleans(), st.booleans(), st.booleans())
def test_any_factors_solve_their_matrix(n, seed, symmetric, complex_, pivoted):
    rng = np.random.default_rng(seed)

    def numbers(*shape):
        return rng.normal(size=shape) + (1j * rng.normal(size=shape) if complex_ else 0)

    a = numbers(n, n) * (rng.random((n, n)) < 3 / n)
    a = (a + a.T if symmetric else a) + 12 * np.eye(n)
    if pivoted:  # The large entries leave the diagonal.
        a = a + 30 * np.eye(n)[::-1] - (12 - 1e-6) * np.eye(n)
    f = numbers(11, n)
    found = Host.triangles(superlu(scipy.sparse.csr_array(a)), symmetric).solve(torch.tensor(f))
    np.testing.assert_allclose(found, np.linalg.solve(a, f.T).T, atol=1e-9)

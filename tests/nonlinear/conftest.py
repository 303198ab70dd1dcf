from collections import Counter

import numpy as np
import pytest
import scipy.sparse as sp

import distmono as dm


class Rod:
    """`-u'' + c u^3 = load * a bump at place` on (0, 1). It counts the calls of its functions."""

    ranges = {"c": (1, 100), "load": (20, 80), "place": (-0.2, 0.2)}

    def __init__(self, n=60):
        self.x = np.arange(1, n + 1) / (n + 1)
        self.matrix = (n + 1) ** 2 * sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n))
        self.matrix, self.calls = self.matrix.tocsr(), Counter()

    def residual(self, u, p):
        self.calls["residual"] += 1
        bump = np.exp(-10 * (self.x - 0.5 - p["place"]) ** 2)
        return self.matrix @ u + p["c"] * u**3 - p["load"] * bump

    def jacobian(self, u, p):
        self.calls["jacobian"] += 1
        return self.matrix + sp.diags_array(3 * p["c"] * u**2)

    def problem(self, **changes):
        parts = {"residual": self.residual, "jacobian": self.jacobian}
        parts |= {"start": np.zeros(len(self.x)), "parameters": self.ranges}
        return dm.Nonlinear(**parts | changes)

    def drawn(self, count, seed=0):
        return {name: x.numpy() for name, x in self.problem().draw(count, seed).items()}

    def exact(self, parameters):
        """(n, samples), by fifteen plain Newton steps with dense matrices."""
        dense, columns = self.matrix.toarray(), []
        for values in zip(*parameters.values(), strict=True):
            p, u = dict(zip(parameters, values, strict=True)), np.zeros(len(self.x))
            for _ in range(15):
                u -= np.linalg.solve(dense + np.diag(3 * p["c"] * u**2), self.residual(u, p))
            columns.append(u)
        return np.transpose(columns)


@pytest.fixture
def rod():
    return Rod()


@pytest.fixture(scope="module")
def shared_rod():
    return Rod()

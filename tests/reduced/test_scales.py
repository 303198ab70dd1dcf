"""Bases for families that Galerkin's method and the plain residual get wrong, and their bounds."""

import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import spsolve

import distmono as dm
from distmono.core import memory

N = 14
DIFFERENCES = scipy.sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(N - 1, N))
LINE = scipy.sparse.eye_array(N)
EDGES = scipy.sparse.vstack(
    [scipy.sparse.kron(DIFFERENCES, LINE), scipy.sparse.kron(LINE, DIFFERENCES)], "csr"
)
X, Y = np.indices((N, N)).reshape(2, -1)
HELD = (X == 0) | (X == N - 1)
ZONES = [
    EDGES[side].T @ EDGES[side]
    for side in np.eye(2, dtype=bool)[:, 1 * (EDGES.indices[::2] % 5 < 2)]
]


def reservoir(size, datum):
    """Unit rows hold the ends at `datum` and one more, beside coefficients of about `size`."""
    held, free = (scipy.sparse.diags_array(1.0 * rows) for rows in (HELD, ~HELD))
    ranges = [(1, 1), (size, 30 * size), (size, 30 * size)]
    return dm.Family(
        [held, *(free @ zone for zone in ZONES)], datum * HELD + (X == 0), ranges=ranges
    )


def saddle_point():
    """Darcy's law in mixed form: fluxes on the edges, and pressures that keep them conservative."""
    gradient, edges = EDGES[:, ~HELD], EDGES.shape[0]
    empty = np.zeros(gradient.shape[1])
    halves = [np.r_[np.arange(edges) % 3 == k, empty] for k in range(2)]
    rest = scipy.sparse.diags_array(1.0 * (np.arange(edges) % 3 == 2))
    coupling = scipy.sparse.block_array([[rest, gradient], [gradient.T, None]])
    terms = [coupling, *map(scipy.sparse.diags_array, halves)]
    return dm.Family(terms, np.r_[EDGES @ (X == 0), empty + 0.1], ranges=[(1, 1), (1, 5), (1, 5)])


def exact(family, weights):
    matrices = (sum(w * a for w, a in zip(row, family.matrices, strict=True)) for row in weights)
    return np.array([spsolve(matrix.tocsc(), family.f) for matrix in matrices])


@pytest.fixture(scope="module")
def model():
    return dm.fit_coarse(reservoir(1e-15, 3e4), rtol=1e-6, samples=1024, leaves=4)


def test_the_drop_beside_a_datum_is_predicted(model):
    weights = model.problem.draw(20, 1)["weights"].numpy()
    drop = exact(reservoir(1e-15, 0), weights)
    assert abs(model.predict(weights) - 3e4 - drop).max() < 1e-4
    solution = dm.solve(model.problem.system(weights), rtol=1e-6, model=model, method="learned")
    assert np.mean(solution.method == "coarse") > 0.8


@pytest.mark.parametrize("family", [reservoir(1e9, 0), saddle_point()], ids=["steel", "saddle"])
def test_unit_rows_and_saddle_points_are_predicted(family):
    weights = family.draw(20, 1)["weights"].numpy()
    found = dm.fit_coarse(family, rtol=1e-6, samples=256, leaves=1).predict(weights)
    wanted = exact(family, weights)
    assert abs(found - wanted).max() < 1e-4 * abs(wanted).max()


def test_a_strange_input_or_answer_has_no_finite_bound(model):
    answer = model.answer([[1, 3e-15, 9e-15], [1, 3e-15, 1e-9], [0, 0, 0]])
    assert answer.unfamiliar.tolist() == [False, True, True]
    assert np.isfinite(answer.error).tolist() == [True, False, False]


def test_fields_that_cannot_fit_in_memory_are_refused(model, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 10**8)
    with pytest.raises(dm.InputError, match="fields of 100,000 samples"):
        model.predict(np.ones((100_000, 3)))

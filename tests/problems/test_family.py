import pickle

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.linalg import spsolve

import distmono as dm
from distmono.backends import BACKENDS, Backend
from distmono.problems.membrane import Membrane

MEMBRANE = Membrane(12, frequencies=(1, 12)).family()
TERMS, LOAD = MEMBRANE.matrices, MEMBRANE.f
STEADY = dm.Family(TERMS, LOAD, ranges=[(1, 10)] * 3)


def summed(matrices, weights):
    return sum(w * matrix for w, matrix in zip(weights, matrices, strict=False)).tocsc()


def random_family(seed, n, kind, symmetric):
    rng = np.random.default_rng(seed)
    terms = [scipy.sparse.random_array((n, n), density=0.3, rng=rng, dtype=kind) for _ in range(3)]
    terms = [term + term.T if symmetric else term for term in terms]
    return dm.Family([*terms, 4 * n * scipy.sparse.eye_array(n)], rng.normal(size=(n, 2))), rng


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.integers(0, 99),
    st.integers(1, 12),
    st.sampled_from([float, complex]),
    st.booleans(),
    st.sampled_from([1, 1j]),
    st.integers(1, 19),
    st.sampled_from(["auto", "mean", "factors", "direct"]),
)
def test_solutions_are_scipys(seed, n, kind, symmetric, turn, count, method):
    family, rng = random_family(seed, n, kind, symmetric)
    w = rng.uniform(0.5, 1, (count, 6)) * [turn, -1, 1, 1, 1, -1]
    solution = dm.solve(family.system(weights=w), rtol=1e-11, method=method)
    wanted = [np.linalg.solve(summed(family.matrices, v).toarray(), family.f @ v[4:]) for v in w]
    np.testing.assert_allclose(solution.u, np.transpose(wanted), atol=1e-9)


@pytest.mark.parametrize("kind", [float, complex])
def test_the_kernels_match_the_reference(kind, monkeypatch):
    family, rng = random_family(0, 9, kind, False)
    w, u = rng.normal(size=(11, 6)), torch.from_numpy(rng.normal(size=(11, 9)).astype(kind))
    w[3, :4] = 0
    terms = torch.from_numpy(rng.normal(size=(2, 9, 9)).astype(kind))
    terms[0] += 30 * torch.eye(9)

    def results():
        system = family.system(w)
        matrix, solve = system.matrix, system.backend.dense_solve
        small = [
            solve(terms + symmetric * terms.mT, u[:, :2].abs().to(u) + 0.5, u, symmetric)
            for symmetric in (False, True)
        ]
        return matrix.apply(u), matrix.measure(system.f, u), *matrix.best_constant(system.f), *small

    compiled = results()
    monkeypatch.setitem(BACKENDS, "cpu", Backend())
    for ours, reference in zip(compiled, results(), strict=True):
        np.testing.assert_allclose(ours, reference, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("family", [STEADY, MEMBRANE], ids=["real", "complex"])
def test_steps_around_the_mean_are_one_kernel_and_no_sample_moves_another(family):
    w = family.weights_for(family.draw(20, 0)).numpy()
    fused = dm.solve(family.system(w), method="mean")
    stepwise = dm.solve(family.system(w), method="mean", history=True)
    assert 2 < stepwise.steps.mean() <= fused.steps.mean() < 1.5 * stepwise.steps.mean()
    np.testing.assert_allclose(
        fused.u[:, 7], spsolve(summed(family.matrices, w[7]), LOAD), atol=1e-9
    )
    swapped = dm.solve(family.system(w[[1, 0, *range(2, 20)]]), method="mean")
    assert np.array_equal(swapped.u[:, 0], fused.u[:, 1])


def test_one_row_of_weights_has_no_axis_of_samples():
    assert dm.solve(STEADY.system([1, 2, 3])).u.shape == (121,)
    assert dm.solve(STEADY.system([[1, 2, 3]])).u.shape == (121, 1)
    assert isinstance(dm.solve(STEADY.system(torch.ones(2, 3))).u, torch.Tensor)


@pytest.mark.parametrize("kind", [float, complex])
def test_gradients_reach_the_weights(kind):
    family, rng = random_family(1, 4, kind, False)
    w = torch.from_numpy(rng.uniform(0.5, 1, (2, 6)).astype(kind)).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda w: dm.solve(family.system(w), rtol=1e-13).u, w, fast_mode=True
    )


def test_a_singular_family_and_a_run_in_time():
    ring = scipy.sparse.diags_array([-1, -1, 2, -1, -1.0], offsets=[-7, -1, 0, 1, 7], shape=(8, 8))
    f, w = np.cos(np.arange(8) * np.pi / 4), np.array([[1.0], [2], [4]])
    system, rate = dm.Family([ring], f).system(w), w[:, 0] * (2 - 2**0.5)
    np.testing.assert_allclose(dm.solve(system).u, f[:, None] / rate, atol=1e-7)
    later = dm.evolve(system, 0.0, [1.0], dt=0.01).u
    np.testing.assert_allclose(later[0].ravel(), (1 - np.exp(-rate)) / rate, rtol=1e-3)


def test_terms_are_found_from_samples():
    w = STEADY.draw(9, 0)["weights"].numpy()
    found = dm.Family.from_samples([summed(TERMS, v) for v in w], LOAD)
    new = summed(TERMS, [20, 0.1, 3])
    assert (found.count, len(found.weights)) == (3, 9)
    u = dm.solve(found.system(found.weights_of([new])[0])).u
    np.testing.assert_allclose(u, spsolve(new, LOAD), atol=1e-10)
    with pytest.raises(dm.InputError, match="not a weighted sum"):
        found.weights_of([new + 1e-6 * scipy.sparse.eye_array(121, k=40)])
    with pytest.raises(dm.InputError, match="not sums of fewer terms"):
        dm.Family.from_samples([summed(TERMS, v) for v in w[:3]], LOAD)


def test_a_family_comes_from_files_and_survives_storage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scipy.io.mmwrite("a.mtx", TERMS[0], precision=17)
    scipy.sparse.save_npz("b.npz", TERMS[1])
    scipy.io.savemat("c.mat", {"K": TERMS[2], "M": TERMS[0], "f": LOAD})
    (tmp_path / "w.csv").write_text("E1;nu;E2\n1,5;2;3\n4;5;6\n")
    family = dm.Family(["a.mtx", tmp_path / "b.npz", "c.mat:K"], "c.mat", weights="w.csv")
    for again in (family, dm.Family.decoded(family.encoded()), pickle.loads(pickle.dumps(family))):
        assert again.terms.digest == STEADY.terms.digest
        assert again.weights.tolist() == [[1.5, 2, 3], [4, 5, 6]]
        assert np.array_equal(again.f, LOAD)


def test_the_parts_of_typical_weights_share_none():
    twice = dm.Family(TERMS, LOAD, weights=np.tile(STEADY.draw(50, 0)["weights"], (2, 1)))
    parts = [{tuple(row) for row in part.weights} for part in twice.parts()]
    assert list(map(len, parts)) == [40, 5, 5]
    assert len(set.union(*parts)) == 50


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dm.Family([], LOAD), "1 to 1024"),
        (lambda: dm.Family([TERMS[0], np.eye(3)], LOAD), "one size"),
        (lambda: dm.Family([TERMS[0], np.nan * TERMS[1]], LOAD), "matrix 1.*NaN"),
        (lambda: dm.Family(TERMS, LOAD[1:]), r"need \(121,\)"),
        (lambda: dm.Family(TERMS, LOAD, ranges=[(1, 2)]), "each of the 3"),
        (lambda: dm.Family(TERMS, LOAD, ranges=[(2, 1)] * 3), "ends before"),
        (lambda: dm.Family(TERMS, LOAD).draw(1, 0), "ranges or typical"),
        (lambda: STEADY.system(np.ones((3, 5))), r"must be \(samples, 3\)"),
        (lambda: STEADY.system([1, np.inf, 1]), "finite"),
        (lambda: dm.solve(dm.System(TERMS[0], LOAD), method="mean"), "a Family"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(dm.InputError, match=message):
        make()


def test_a_load_of_one_column_may_have_a_weight_or_none():
    matrix, f = scipy.sparse.diags_array([1.0, 2, 4]).tocsr(), np.ones((3, 1))
    family = dm.Family([matrix], f)
    assert dm.solve(family.system([[2, 8]])).u[:, 0] == pytest.approx([4, 2, 1])
    assert dm.solve(family.system([[2]])).u[:, 0] == pytest.approx([1 / 2, 1 / 4, 1 / 8])
    with pytest.raises(dm.InputError, match=r"must be \(samples, 2\)"):
        dm.Family([matrix], f, ranges=[(1, 2), (1, 2)]).system([[2]])


@pytest.mark.parametrize("seed", range(3))
def test_terms_from_samples_give_every_sample_back_in_small_rows_too(seed):
    """The entries depend smoothly on two parameters, so the singular values fall without a gap."""
    rng, n = np.random.default_rng(seed), 300
    x, sizes = np.linspace(0, 1, n), np.where(np.arange(n) < 10, 1, 1e-15)
    diagonals = [sizes / (2 + a * x + b * x**2) for a, b in rng.uniform(-0.5, 0.5, (60, 2))]
    diagonals = np.array(diagonals) * 10 ** rng.uniform(-3, 3, (60, 1))
    family = dm.Family.from_samples([scipy.sparse.diags_array(d) for d in diagonals], np.ones(n))
    terms = np.array([term.diagonal() for term in family.matrices])
    np.testing.assert_allclose(family.weights @ terms, diagonals, rtol=1e-9)

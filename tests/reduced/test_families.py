"""Models of a `Family`, from the job that trains one to its solves and predictions."""

import json
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.sparse.linalg import spsolve

import distmono as dm
from distmono import files, job
from distmono.cli import main
from distmono.job.contest import threads
from distmono.problems.membrane import Membrane
from distmono.reduced.chart import Chart
from distmono.reduced.router import RollOuts, fit_cost_aware, untrained_cost
from distmono.work.local_runner import LocalRunner

NAMED = Membrane(40, frequencies=(1, 16), stiffness=(1, 2)).family()
TYPICAL = NAMED.weights_for(NAMED.draw(16384, 0))
MEMBRANE = dm.Family(NAMED.matrices, NAMED.f, weights=TYPICAL, points=NAMED.points)
TERMS = Membrane(10).family().matrices
JOB = """
problem:
  name: family
  options: {matrices: [0.npz, 1.npz, 2.npz], f: f.npy, weights: w.npy, points: xy.npy}
coarse: {leaves: 4, rank: 53, samples: 2048, rtol: 1e-4}
benchmark: {systems: 128, tolerances: [1e-4]}
"""


def exact(family, weights):
    terms = len(family.matrices)
    sums = [sum(w * a for w, a in zip(v, family.matrices, strict=False)) for v in weights]
    loads = [family.f if family.f.ndim == 1 else family.f @ v[terms:] for v in weights]
    return np.array([spsolve(a.tocsc(), f) for a, f in zip(sums, loads, strict=True)])


def errors(found, wanted):
    return np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    for number, matrix in enumerate(MEMBRANE.matrices):
        scipy.sparse.save_npz(folder / f"{number}.npz", matrix)
    for name, array in {"f": MEMBRANE.f, "w": MEMBRANE.weights, "xy": MEMBRANE.points}.items():
        np.save(folder / name, array)
    (folder / "job.yaml").write_text(JOB)
    summary = job.run(job.read_config(str(folder / "job.yaml")), str(folder / "out"), LocalRunner())
    for used in folder.glob("*.np[yz]"):
        used.unlink()  # The model must not need them.
    return folder / "out", "\n".join(summary)


@pytest.fixture(scope="module")
def model(run):
    return dm.load(run[0] / "model")


@pytest.fixture(scope="module")
def unseen(model):
    weights = model.problem.parts()[2].weights[:300]
    return weights, exact(MEMBRANE, weights)


def test_the_job_reports_a_tree_that_beats_one_leaf(run, model, unseen):
    """With the mean rank of the leaves, the best single basis verifies far fewer unseen systems."""
    weights, ranks = unseen[0], np.array(model.reduced.leaf_ranks)
    rank = round(ranks[model.assign(weights)[0]].mean())
    alone = dm.fit_coarse(model.problem, leaves=1, rank=rank, samples=2048, rtol=1e-4)

    def verified(one):
        system = MEMBRANE.system(weights)
        residual = system.residual(torch.from_numpy(one.predict(weights)))
        return float((residual.norm(dim=1) <= 1e-4 * system.f.norm(dim=1)).double().mean())

    assert verified(model) > verified(alone) + 0.2
    assert f"with {len(ranks)} leaves" in run[1]
    assert (run[0] / "report.html").read_text().count("<img") >= 3


def test_the_guess_and_the_centres_factors_do_the_work(model, unseen):
    weights, wanted = unseen
    # Another object of the same matrices is the same family.
    solution = dm.solve(MEMBRANE.system(weights), rtol=1e-4, model=model, method="learned")
    assert np.mean(solution.method == "coarse") > 0.5
    tight = dm.solve(MEMBRANE.system(weights), rtol=1e-9, model=model, method="learned")
    assert np.mean(tight.method == "coarse+centre") > 0.3
    assert errors(tight.u.T, wanted).max() < 1e-7
    other = dm.Family([2 * a for a in MEMBRANE.matrices], MEMBRANE.f).system(weights)
    with pytest.raises(dm.InputError, match="trained for such systems"):
        dm.solve(other, model=model, method="learned")


def test_weights_far_outside_training_are_solved_and_flagged(model):
    weights = MEMBRANE.weights[:4] * [[1, 50, 1], [1, -1, 1], [1, 1, 1e3], [1, 1, 1]]
    solution = dm.solve(MEMBRANE.system(weights), rtol=1e-10, model=model, method="learned")
    assert errors(solution.u.T, exact(MEMBRANE, weights)).max() < 1e-7
    assert model.answer(weights).unfamiliar.tolist() == [True, True, True, False]


def test_a_learned_solve_has_the_same_bits_on_any_threads_and_in_any_memory(run, model, unseen):
    small, found = dm.load(run[0] / "model", memory_mb=1e-3), []
    for count, own in [(1, model), (2, model), (3, small)]:
        with threads(count):
            found.append(dm.solve(MEMBRANE.system(unseen[0]), model=own, method="learned").u)
    assert all(np.array_equal(u, found[0]) for u in found)


def test_where_no_basis_serves_all_each_leaf_has_its_own_and_may_be_dropped(unseen, tmp_path):
    whole = dm.fit_coarse(MEMBRANE, leaves=4, rank=24, samples=1024, rtol=1e-6)
    whole.save(tmp_path / "model")
    small, weights = dm.load(tmp_path / "model", memory_mb=1e-3), unseen[0]
    assert np.array_equal(small.predict(weights), whole.predict(weights))
    assert np.median(errors(small.predict(weights), unseen[1])) < 1e-2
    assert len(small.reduced.bases.held()) == 1 < len(whole.reduced.bases.held())


def test_a_trained_router_is_obeyed_and_stored(model, unseen, tmp_path):
    names, digits = ["direct", "factors", "basis", "centre"], torch.linspace(0, 8, 200).double()
    system = MEMBRANE.system(unseen[0][:200])
    points = model.reduced.chart.points(system.matrix.weights)
    seen = model.reduced.seen(points, model.reduced.tree.assign(points), digits.numpy())
    promised = torch.tensor([9.0, 2, 50, 1]).double().expand(200, -1)
    met = promised.clone()
    met[:, 2] = 0.1
    router = fit_cost_aware(names, RollOuts(seen, promised, met), 0)
    replace(model, accelerators=[replace(model.reduced, router=router)]).save(tmp_path / "model")
    solution = dm.solve(system, rtol=1e-10, model=dm.load(tmp_path / "model"), method="learned")
    assert solution.converged.all()
    assert np.mean(["coarse+basis+" in method for method in solution.method]) > 0.5


def test_the_surrogate_learns_what_the_promises_miss():
    rng = np.random.default_rng(0)
    seen = torch.from_numpy(rng.uniform(-1, 1, (800, 3)))
    promised = torch.tensor([1.0, 2, 50]).double().expand(800, -1)
    met = promised.clone()
    met[:, 0] = 2 + 1.8 * seen[:, 1]
    training, held = (RollOuts(*(x[half::2] for x in (seen, promised, met))) for half in (0, 1))
    router = fit_cost_aware(["a", "b", "c"], training, 0)
    assert router.mean_cost(held) < 1.01 * held.met.amin(1).mean() < 0.85 * untrained_cost(held)


def test_predictions_have_honest_bounds_and_gradients(model, unseen):
    (weights, wanted), answer = unseen, model.answer(unseen[0])
    error = errors(answer.y, wanted)
    assert np.median(error) < 1e-5
    assert 0.82 < np.mean(error <= answer.error) < 0.97
    assert np.median(answer.error / error) < 5
    assert np.array_equal(model.assign({"weights": weights})[0], answer.leaf)
    w = torch.from_numpy(weights[:3]).requires_grad_()
    (ours,) = torch.autograd.grad(model.predict(w).abs().square().sum(), w)
    (true,) = torch.autograd.grad(dm.solve(MEMBRANE.system(w)).u.abs().square().sum(), w)
    assert (ours - true).norm() < 1e-2 * true.norm()


def test_the_commands_take_a_file_of_weights(run, unseen, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("w.npy", unseen[0][:9])
    np.savez("pairs.npz", weights=unseen[0][:9], u=unseen[1][:9])
    for line in (
        "solve w.npy --model {} --out u.npz",
        "predict {} w.npy --out y.npz",
        "info {}",
        "evaluate {} pairs.npz --json",
    ):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            main(line.format(run[0] / "model").split())
    assert json.loads(capsys.readouterr().out)["median_error"] < 1e-4
    assert errors(files.read_arrays("u.npz")["u"], unseen[1][:9]).max() < 1e-6
    assert errors(files.read_arrays("y.npz")["y"], unseen[1][:9]).max() < 1e-2


def test_a_right_hand_side_with_terms_of_its_own():
    loads = np.random.default_rng(0).random((81, 2))
    family = dm.Family(TERMS, loads, ranges=[(1, 2)] * 3 + [(-1, 1)] * 2)
    model = dm.fit_coarse(family, leaves=1, samples=256, rtol=1e-4)
    weights = family.draw(8, 1)["weights"].numpy()
    assert errors(model.predict(weights), exact(family, weights)).max() < 1e-3


def test_a_plain_list_of_matrices_trains_and_is_recognised():
    def listed(count, seed):
        weights = np.random.default_rng(seed).uniform(1, 3, (count, 3))
        return [sum(w * a for w, a in zip(v, TERMS, strict=True)) for v in weights]

    model = dm.fit_coarse(dm.System(listed(64, 0), np.ones(81)), rtol=1e-3)
    matrices = listed(6, 1)
    matrices[2].data *= np.random.default_rng(0).uniform(1, 1.01, matrices[2].nnz)
    solution = dm.solve(dm.System(matrices, np.ones(81)), rtol=1e-2, model=model, method="learned")
    assert [name == "coarse" for name in solution.method] == [True, True, False, True, True, True]


def test_the_chart_takes_a_logarithm_only_where_that_evens_the_slopes():
    weights = torch.from_numpy(np.random.default_rng(0).uniform(1, 100, (200, 3)))
    slopes = torch.stack([1 / weights[:24, 0], torch.ones(24), torch.zeros(24)], 1)
    chart = Chart.fit(weights, weights[:24], torch.diag_embed(slopes**2))
    assert chart.signs[[0, 2]].tolist() == [1, 0]
    moved = weights * torch.tensor([1, 1, 0.5])
    assert torch.allclose(chart.points(moved), chart.points(weights))


def test_an_answer_comes_from_the_leaf_that_is_asked(model, unseen):
    weights, wanted = unseen
    own = model.answer(weights)
    other = model.answer(weights, leaf=(own.leaf + 1) % (own.leaf.max() + 1))
    assert (other.leaf != own.leaf).all()
    assert np.median(errors(other.y, wanted) / errors(own.y, wanted)) > 3
    assert np.array_equal(model.answer(weights, leaf=own.leaf).y, own.y)
    with pytest.raises(dm.InputError, match="leaf must hold a number from 0"):
        model.answer(weights, leaf=own.leaf + 1000)

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch

import distmono as dm
from distmono import files
from distmono.hybrid.examples import Examples
from distmono.hybrid.settings import HybridSettings
from distmono.hybrid.training import Plan, train_hybrid, train_hybrids
from distmono.job.curves import contenders, record_curves
from distmono.problems import sources
from distmono.work.local_runner import LocalRunner

DARCY = dm.Darcy(dm.Grid((9, 9)))
SMALL = {
    "corrector": {"samples": 48, "validation": 8, "steps": 90, "batch_size": 16},
    "router": {"samples": 32, "validation": 8, "horizon": 16, "epochs": 4, "passes": 12},
}
TINY = {
    "corrector": {"samples": 8, "validation": 2, "steps": 4, "rollouts": 1},
    "router": {"samples": 4, "validation": 2, "horizon": 3, "epochs": 1, "passes": 1},
}


def train(source, folder, size=SMALL, **settings):
    return train_hybrid(source, HybridSettings(**size | settings), LocalRunner(), str(folder))


def unseen(problem=DARCY):
    return problem.system(**problem.draw(8, 1))


def solve(system, hybrid, **options):
    return dm.solve(system, model=dm.Model(accelerators=[hybrid]), method="learned", **options)


def areas(hybrid, system):
    examples = Examples.of(system)
    curves = record_curves(contenders(hybrid, examples), examples, 30)
    return {name: float(one.auc.mean()) for name, one in curves.items()}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return train(DARCY, tmp_path_factory.mktemp("work"))


def test_the_router_beats_every_schedule_and_nears_the_oracle(hybrid):
    auc = areas(hybrid, unseen())
    assert auc["learned"] < min(
        auc[n] for n in ("jacobi", "gauss-seidel", "network", "hints", "once")
    )
    assert auc["learned"] < 1.25 * auc["oracle"]


@pytest.mark.parametrize(("datum", "unit"), [(3e4, 1), (0, 1e-15), (-2e3, 1e9)])
def test_a_datum_and_units_change_no_learned_answer(hybrid, datum, unit):
    a = DARCY.draw(8, 1)["a"]
    wanted = dm.solve(DARCY.system(a, 1), method="direct").u
    found = solve(DARCY.system(unit * a, unit, boundary=datum), hybrid)
    assert all(method.startswith("learned") for method in found.method)
    assert (found.u - datum - wanted).norm() < 1e-6 * wanted.norm()


def test_solve_uses_it_and_agrees_with_scipy(hybrid):
    system = unseen()
    solution = solve(system, pickle.loads(pickle.dumps(hybrid)), rtol=1e-10)
    assert set(solution.method) == {"learned"}
    expected = scipy.sparse.linalg.spsolve(system.matrix.to_scipy(3), system.f[3].flatten().numpy())
    np.testing.assert_allclose(solution.u[3, 1:-1, 1:-1].flatten(), expected, rtol=1e-8)


@pytest.mark.parametrize("harm", [lambda x: -1e6 * x[:, 0], lambda x: x[:, 0] * torch.nan])
def test_a_broken_network_cannot_spoil_a_solve(hybrid, harm):
    broken = replace(hybrid, corrector=replace(hybrid.corrector, network=harm))
    solution = solve(unseen(), broken)
    assert solution.converged.all()
    assert all(name.startswith("learned") for name in solution.method)
    assert solution.steps.sum() > solve(unseen(), hybrid).steps.sum()


def test_it_declines_other_systems(hybrid):
    others = [
        unseen(dm.Darcy(dm.Grid((9, 11)))),
        unseen(dm.Darcy(dm.Grid((9, 9), "periodic"))),
        unseen(dm.Poisson(DARCY.grid)),
        DARCY.system(a=2.0, f=1j),
        dm.System(np.eye(81), np.ones(81)),
    ]
    assert not any(map(hybrid.suits, others))
    assert hybrid.suits(DARCY.system(a=2.0, f=1.0))


def test_saved_and_loaded_it_gives_the_same_bits(hybrid, tmp_path):
    dm.Model(accelerators=[hybrid]).save(tmp_path / "model")
    loaded = dm.load(tmp_path / "model").accelerators[0]
    assert loaded.info() == hybrid.info()
    assert torch.equal(*(solve(unseen(), one).u for one in (hybrid, loaded)))
    manifest = json.loads((path := tmp_path / "model" / "manifest.json").read_text())
    for damage in ({"router": {}}, {"classical": ["jacobi"]}, {"corrector": None}):
        path.write_text(
            json.dumps(manifest | {"accelerators": [manifest["accelerators"][0] | damage]})
        )
        with pytest.raises(dm.InputError, match="damaged"):
            dm.load(tmp_path / "model")


def test_a_fitted_solver_is_a_model_that_can_be_saved(tmp_path):
    model = dm.fit_solver(DARCY, **TINY, classical=["v-cycle"])
    model.save(tmp_path / "model")
    loaded = dm.load(tmp_path / "model")
    assert loaded.problem == DARCY
    assert loaded.info()["accelerators"]["hybrid"]["correctors"] == ["v-cycle", "network"]
    assert torch.equal(*(solve(unseen(), one.accelerators[0]).u for one in (model, loaded)))
    with pytest.raises(dm.InputError, match=r"unknown key router\.epoch"):
        dm.fit_solver(DARCY, router={"epoch": 1})


def springs(count, seed):
    """Weighted Laplacians of one irregular graph, lightly grounded, with random loads."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed)
    nodes = fixed.permutation(60)
    ends = np.concatenate([np.stack([nodes[:-gap], nodes[gap:]]) for gap in (1, 3)], axis=1)
    identity = scipy.sparse.eye_array(60, format="csr")
    edges = identity[ends[0]] - identity[ends[1]]
    matrices = [
        edges.T @ scipy.sparse.diags_array(rng.uniform(1, 2, ends.shape[1])) @ edges
        + identity / 100
        for _ in range(count)
    ]
    return matrices, rng.normal(size=(60, count))


@pytest.mark.parametrize("count", [1, 30], ids=["one matrix", "a family"])
def test_it_is_trained_for_a_users_own_matrices(count, tmp_path):
    matrices, f = springs(count, 0)
    hybrid = train(dm.System(matrices, f), tmp_path, classical=["gauss-seidel"])
    others, f = springs(8, 1)
    system = dm.System(others if count > 1 else matrices, f)
    auc = areas(hybrid, system)
    assert auc["learned"] < 0.05 * auc["gauss-seidel"]
    assert set(solve(system, hybrid).method) == {"learned"}


def test_it_solves_an_ill_conditioned_real_matrix(real_data, tmp_path):
    matrix = files.read_matrix(str(real_data / "matrices" / "494_bus.mtx"))
    f = np.random.default_rng(0).normal(size=(494, 5))
    corrector = SMALL["corrector"] | {"samples": 256}
    hybrid = train(dm.System(matrix, f[:, 0]), tmp_path, corrector=corrector)
    assert set(solve(dm.System(matrix, f[:, 1:]), hybrid, rtol=1e-5).method) == {"learned"}


def test_a_users_validation_systems_are_not_trained_on():
    system = dm.System(*springs(10, 0))
    training, validation = (sources.draw(system, 20, (0,), held) for held in (False, True))
    assert not set(training.numbers.tolist()) & set(validation.numbers.tolist())
    assert torch.equal(training.f[:8], system.f[training.numbers[:8]])


@pytest.mark.parametrize(
    "problem",
    [
        dm.Helmholtz(dm.Grid(17, "absorbing"), wavenumber=8),
        dm.Helmholtz(dm.Grid(17, "periodic"), wavenumber=8),
        dm.Poisson(dm.Grid((5, 5, 5), "neumann")),
    ],
    ids=["complex", "indefinite", "singular 3D"],
)
def test_other_kinds_of_problem_train_and_solve(problem, tmp_path):
    hybrid, system = train(problem, tmp_path), unseen(problem)
    solution = solve(system, hybrid, history=True)
    assert all(name.startswith("learned") for name in solution.method)
    assert (solution.choices == hybrid.names.index("network")).any(1).all()
    auc = areas(hybrid, system)
    assert auc["learned"] < 0.7 * min(auc["jacobi"], auc["gauss-seidel"])


def test_routers_share_a_network_and_only_unfinished_fits_run(tmp_path):
    plans = [
        Plan(DARCY, HybridSettings(**TINY, classical=[name]), ("jacobi",))
        for name in ("jacobi", "sor:1.2")
    ]

    def run(plans):
        totals = {}
        runner = LocalRunner(lambda label, done, total: totals.setdefault(label, total - done))
        hybrids = train_hybrids(plans, runner, str(tmp_path))
        return list(totals.values()), [one.router.scorer.head[0].weight for one in hybrids]

    counts, weights = run(plans)
    assert counts == [1, 2]
    files.remove(str(next(tmp_path.glob("router-*.json"))))
    counts, resumed = run(plans)
    assert counts == [0, 1]
    assert all(map(torch.equal, weights, resumed))
    assert run([replace(plans[0], source=replace(DARCY, values=(1, 2)))])[0] == [1, 1]


def test_what_cannot_be_trained_is_refused_before_any_work(tmp_path):
    refused = [
        ("for a linear problem", np.eye(3), {}),
        ("not zero", dm.System(np.eye(3), np.zeros(3)), {}),
        ("needs a grid", dm.System(np.eye(3), np.ones(3)), {"classical": ["two-grid"]}),
        ("unknown expert kind", DARCY, {"corrector": {"network": "unet"}}),
        ("modes", DARCY, {"corrector": {"options": {"modes": 0}}}),
    ]
    for message, source, settings in refused:
        with pytest.raises(dm.InputError, match=message):
            train(source, tmp_path, **settings)
    assert not list(tmp_path.iterdir())

"""The model of a nonlinear problem: how it helps a solve, and how it predicts without the code."""

import json
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

import distmono as dm
from distmono.cli import main
from distmono.nonlinear.training import train_nonlinear
from distmono.reduced.training import CoarseSettings
from distmono.solvers.newton.router import NewtonRouter
from distmono.work.local_runner import LocalRunner

OUTPUTS = np.eye(60)[[15, 30]]


def relative(found, exact):
    return np.linalg.norm(found - exact, axis=1) / np.linalg.norm(exact, axis=1)


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


@pytest.fixture(scope="module")
def folder(shared_rod, tmp_path_factory):
    path = tmp_path_factory.mktemp("nonlinear") / "model"
    dm.fit_coarse(shared_rod.problem(outputs=OUTPUTS), samples=160).save(path)
    return path


@pytest.fixture(scope="module")
def model(folder):
    return dm.load(folder)


@pytest.fixture(scope="module")
def unseen(shared_rod):
    p = shared_rod.drawn(100, 1)
    return p, shared_rod.exact(p).T


def routed(model, **router):
    """The model with a router that does not depend on this machine's timings."""
    return replace(
        model, accelerators=[replace(model.accelerators[0], router=NewtonRouter(**router))]
    )


def test_a_model_saves_calls_and_its_leaves_save_more(rod, model, unseen):
    calls = {}
    for name, own in {"none": None, "one": routed(model, leaves=1), "tree": routed(model)}.items():
        rod.calls.clear()
        solution = dm.solve(rod.problem().system(unseen[0]), model=own)
        assert relative(solution.u.T, unseen[1]).max() < 1e-8
        calls[name] = rod.calls["residual"], rod.calls["residual"] + 8 * rod.calls["jacobian"]
    assert np.mean(solution.method == "model+leaf") > 0.9
    assert calls["tree"][1] < 0.8 * calls["none"][1]
    assert calls["tree"][0] < 0.8 * calls["one"][0]
    assert calls["tree"][1] < calls["one"][1]


def test_the_router_takes_fewer_jacobians_where_they_are_dearer(rod, model, unseen):
    taken = []
    for cost in (0.5, 8, 300):
        rod.calls.clear()
        dm.solve(rod.problem().system(unseen[0]), model=routed(model, jacobian=cost))
        taken.append(rod.calls["jacobian"])
    assert taken[0] > taken[1] > taken[2] > 0


def test_training_measures_the_users_functions(rod):
    def slow(u, p):
        time.sleep(0.02)
        return rod.jacobian(u, p)

    snapshots = dm.fit_coarse(rod.problem(jacobian=slow), samples=32, leaves=7).accelerators[0]
    seconds = snapshots.facts["seconds"]
    assert seconds["jacobian"] >= 0.02 > seconds["residual"]
    assert snapshots.router.jacobian >= 0.02 / (seconds["residual"] + seconds["solve"])
    assert snapshots.router.leaves == 7
    assert snapshots.router.gain > 0.1


def test_parameters_are_matched_by_name(rod, model, unseen):
    backwards = rod.problem(parameters=dict(reversed(rod.ranges.items())))
    p = {name: x[:5] for name, x in unseen[0].items()}
    solution = dm.solve(backwards.system(p), model=model, method="learned", history=True)
    assert solution.history[:, 0].max() < 0.02
    assert relative(solution.u.T, unseen[1][:5]).max() < 1e-8


@pytest.mark.parametrize("change", ["residual", "name", "size"])
def test_a_model_of_another_problem_changes_no_answer(rod, model, change):
    problem = {
        "residual": lambda: rod.problem(residual=lambda u, p: rod.residual(u, p) + 0.01),
        "name": lambda: rod.problem(parameters=rod.ranges | {"idle": (0, 1)}),
        "size": lambda: type(rod)(50).problem(),
    }[change]()
    system = problem.system(problem.inputs.draw(6, 0))
    assert np.array_equal(dm.solve(system, model=model).u, dm.solve(system).u)
    with pytest.raises(dm.InputError, match="needs a model trained for this problem"):
        dm.solve(system, model=model, method="learned")


def test_damaged_snapshots_cost_time_and_no_answer(rod, model, unseen):
    snapshots, problem = model.accelerators[0], rod.problem()
    primer = snapshots.primer(problem.equations)
    changes = primer.changes.copy()
    changes[1:] = 50 * np.random.default_rng(0).normal(size=changes[1:].shape)
    damaged = snapshots.of(problem, primer._replace(changes=changes), snapshots.facts)
    system = problem.system({name: x[:6] for name, x in unseen[0].items()})
    solution = dm.solve(system, model=replace(model, accelerators=[damaged]), method="learned")
    assert relative(solution.u.T, unseen[1][:6]).max() < 1e-8


def test_a_linear_solve_ignores_the_model(rod, model):
    assert dm.solve(dm.System(rod.matrix, rod.x), model=model).converged.all()
    with pytest.raises(dm.InputError, match="trained by fit_coarse"):
        dm.fit_solver(rod.problem())


def test_predictions_are_close_bounded_and_need_no_code(shared_rod, model, folder, unseen):
    shared_rod.calls.clear()
    for field, exact in ((True, unseen[1]), (False, unseen[1] @ OUTPUTS.T)):
        answer = model.answer(unseen[0], field=field)
        errors = relative(answer.y, exact)
        assert np.median(errors) < 1e-3
        assert np.mean(errors <= answer.error) > 0.8
        assert np.median(answer.error) < 0.05
    assert not shared_rod.calls
    assert model.problem is None
    assert "conftest" not in "".join(path.read_text() for path in folder.glob("*.json"))
    assert model.answer({"c": 10, "load": 1000, "place": 0}).unfamiliar.all()

    load = torch.tensor([40.0, 41.0], requires_grad=True)
    y = model.predict({"c": 10, "load": load, "place": 0}, field=False)[:, 1]
    slopes = torch.autograd.grad(y.sum(), load)[0]
    assert slopes.mean().item() == pytest.approx((y[1] - y[0]).item(), rel=0.01)


def test_the_commands_take_the_model(model, folder, unseen, tmp_path, capsys):
    p, u = unseen
    table = np.column_stack([p["place"], p["c"], p["load"]])
    np.savetxt(tmp_path / "p.csv", table, delimiter=",", header="place,c,load", comments="")
    assert (
        command("predict", folder, tmp_path / "p.csv", "--no-field", "--out", tmp_path / "y.npz")
        == 0
    )
    assert np.load(tmp_path / "y.npz")["outputs"] == pytest.approx(model.predict(p, field=False))

    np.savez(tmp_path / "pairs.npz", **p, u=u)
    capsys.readouterr()
    assert command("evaluate", folder, tmp_path / "pairs.npz", "--json") == 0
    found = json.loads(capsys.readouterr().out)["mean_error"]
    assert found == pytest.approx(relative(model.predict(p), u).mean(), rel=0.05)
    assert command("info", folder) == 0
    assert "c 1 to 100" in capsys.readouterr().out


def test_the_exported_outputs_are_the_models(model, unseen, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model.export(tmp_path / "rod.onnx")
    given = {name: x.astype(np.float32) for name, x in unseen[0].items()}
    (y,) = onnxruntime.InferenceSession(tmp_path / "rod.onnx").run(["y"], given)
    assert y == pytest.approx(model.predict(unseen[0], field=False), rel=1e-4)


def test_training_resumes_unless_the_code_has_changed(rod, tmp_path):
    def calls(problem):
        rod.calls.clear()
        train_nonlinear(problem, CoarseSettings(samples=32), LocalRunner(), str(tmp_path))
        return rod.calls["residual"]

    assert calls(rod.problem()) > 100
    assert calls(rod.problem()) < 10
    assert calls(rod.problem(residual=lambda u, p: rod.residual(u, p) - 1)) > 100


def test_training_leaves_out_a_few_failures_and_refuses_many():
    def roots(low):
        ranges = {"a": (low, 9), "idle": (1, 1)}
        return dm.Nonlinear(lambda u, p: u**2 - p["a"], lambda u, p: [2 * u], [1.0], ranges)

    with pytest.warns(dm.ConvergenceWarning, match="of 40 training systems have no solution"):
        model = dm.fit_coarse(roots(-2), samples=40)
    assert model.predict({"a": 4, "idle": 1}) == pytest.approx(2, rel=1e-2)
    with pytest.raises(dm.InputError, match="narrow its ranges"):
        dm.fit_coarse(roots(-100), samples=32)
    with pytest.raises(dm.InputError, match="each sample of a nonlinear problem is a solve"):
        dm.fit_coarse(roots(1), samples=65536)

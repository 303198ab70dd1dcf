"""A model of each format version still opens, and gives the answers that it gave at first."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import distmono as dm
from distmono.model.migrations import migrated
from distmono.model.paths import Forced
from distmono.model.paths import Path as LearnedPath
from distmono.model.verdict import Verdict
from distmono.networks import Entries
from distmono.solvers.accelerator import Signature

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_released_model_opens_whole(version, saved_again, tmp_path):
    folder = FIXTURES / f"version-{version}"
    model, then = dm.load(folder / "model"), np.load(folder / "answers.npz")
    if saved_again:
        model.save(tmp_path / "model")
        assert dm.load(tmp_path / "model").info() == model.info()
        model = dm.load(tmp_path / "model")
    hybrid = next(one for one in model.accelerators if one.name == "hybrid")
    y, leaf, unfamiliar = model.answer(then["a"])
    np.testing.assert_allclose(y, then["y"], atol=1e-4 * abs(then["y"]).max())
    assert np.array_equal(leaf, then["leaf"])
    assert np.array_equal(unfamiliar, then["unfamiliar"])

    if "error" in then:
        np.testing.assert_allclose(model.answer(then["a"]).error, then["error"], rtol=1e-3)

    system = model.problem.system(a=then["a"], f=1)
    solution = dm.solve(system, rtol=1e-3, model=model, history=True)
    assert solution.method.tolist() == then["method"].tolist()
    np.testing.assert_allclose(solution.history[:, 0], then["guessed"], rtol=1e-3)
    assert all(one.suits(system) for one in model.every_accelerator())
    corrected = hybrid.corrector.prepare(system)(system.f, slice(None))
    np.testing.assert_allclose(
        corrected, then["corrected"], atol=1e-4 * abs(then["corrected"]).max()
    )
    routed = dm.solve(system, method=hybrid.method(system), history=True)
    assert np.array_equal(routed.choices[:, :3], then["choices"])


def test_info_keeps_what_version_1_said():
    folder = FIXTURES / "version-1" / "model"
    then, info = json.loads((folder / "manifest.json").read_text()), dm.load(folder).info()
    bases, hybrid = info["accelerators"]["coarse"], info["accelerators"]["hybrid"]
    assert (bases["kind"], bases["leaves"]) == (then["coarse"]["kind"], then["coarse"]["leaves"])
    assert hybrid["correctors"] == [*then["hybrid"]["classical"], "network"]
    assert info["verdicts"] == {"cpu": then["verdict"]}


@pytest.mark.parametrize("version", [1, 2])
def test_migrated_bases_are_the_stored_ones_and_still_correct(version):
    folder = FIXTURES / f"version-{version}"
    model, a = dm.load(folder / "model"), np.load(folder / "answers.npz")["a"]
    bases = next(one for one in model.accelerators if one.name == "coarse")
    for leaf, facts in enumerate(bases.facts):
        stored = load_file(folder / "model" / "coarse" / f"{leaf}.safetensors")["vectors"]
        assert torch.equal(bases.bases.get(leaf, stored.device).vectors, stored)
        assert facts.rank == len(stored)
    routed = Forced([bases], LearnedPath("coarse", "coarse"))
    solution = dm.solve(model.problem.system(a=a, f=1), model=routed)
    assert solution.converged.all()
    assert any(method.startswith("coarse") for method in solution.method)


@pytest.mark.parametrize("numbers", ["real", "complex"])
def test_a_version_1_solver_for_a_users_own_matrix_keeps_its_verdict(numbers):
    system = dm.System(np.eye(50), np.full(50, 1j if numbers == "complex" else 1))
    target = {"grid": {"shape": [50]}, "channels": 1 + (numbers == "complex")}
    old = {
        "version": 1,
        "problem": None,
        "hybrid": {"problem": None, "network": {"target": target}},
        "verdict": {"kind": f"{numbers} sparse 50", "winners": [{"rtol": 1e-6, "path": "hybrid"}]},
    }
    new, _ = migrated(old, None)
    assert Signature.restore(new["accelerators"][0]["signature"]) == Signature.of(system)
    assert Verdict.restore(new["verdicts"]["cpu"]).path(system, 1e-6).name == "hybrid"


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_released_model_of_a_family_opens_whole(saved_again, tmp_path):
    folder = FIXTURES / "version-3"
    model, then = dm.load(folder / "model"), np.load(folder / "answers.npz")
    if saved_again:
        model.save(tmp_path / "model")
        model = dm.load(tmp_path / "model")
    answer = model.answer(then["weights"])
    np.testing.assert_allclose(answer.y, then["y"], atol=1e-9 * abs(then["y"]).max())
    np.testing.assert_allclose(answer.error, then["error"], rtol=1e-3)
    assert answer.leaf.tolist() == then["leaf"].tolist()
    assert model.accelerators[0].router is not None

    system = model.problem.system(weights=then["weights"])
    solution = dm.solve(system, rtol=1e-6, model=model, method="learned", history=True)
    np.testing.assert_allclose(solution.history[:, 0], then["guessed"], rtol=1e-3)
    assert solution.converged.all()
    assert all(method.startswith("coarse") for method in solution.method)


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_released_model_of_plain_vectors_opens_whole(saved_again, tmp_path):
    folder = FIXTURES / "version-3-vectors"
    model, then = dm.load(folder / "model"), np.load(folder / "answers.npz")
    if saved_again:
        model.save(tmp_path / "model")
        model = dm.load(tmp_path / "model")
    assert model.mono.target.space.points == Entries((3,))
    for name, values in model.answer({"p": then["p"], "s": then["s"]}).arrays().items():
        np.testing.assert_allclose(values, then[name], rtol=1e-4)


def test_a_model_with_outputs_leaves_inside_a_basis_and_time_opens_whole():
    folder = FIXTURES / "version-4"
    model, then = dm.load(folder / "model"), dict(np.load(folder / "answers.npz"))
    answer = model.answer(then, field=False)
    np.testing.assert_allclose(answer.y, then["y"], rtol=1e-9)
    np.testing.assert_allclose(answer.error, then["error"], rtol=1e-3)
    assert answer.leaf.tolist() == then["leaf"].tolist()

    system, options = model.problem.system(then), {"rtol": 1e-4, "model": model, "field": False}
    solution = dm.solve(system, **options)
    np.testing.assert_allclose(solution.outputs, then["outputs"], rtol=1e-9)
    assert solution.method.tolist() == then["method"].tolist()
    runs = dm.evolve(system, 0, [0.05, 0.1], dt=0.01, **options)
    np.testing.assert_allclose(runs.outputs, then["runs"], rtol=1e-9)
    assert runs.method.tolist() == then["run_method"].tolist()

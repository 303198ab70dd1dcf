import pickle
import tempfile
from dataclasses import replace

import numpy as np
import pytest
import torch

import distmono as dm
from distmono.model import verdict
from distmono.model.paths import Forced, Path
from distmono.model.verdict import Verdict
from distmono.reduced import weights
from distmono.reduced.training import CoarseSettings, train_coarse
from distmono.work.local_runner import LocalRunner
from distmono.work.timing import Timing

WAVES = dm.Helmholtz(dm.Grid((17, 15), "absorbing"), wavenumber=6, parameters=2)
ZONES = dm.Darcy(dm.Grid((17, 17)), (1, 10), zones=3)


PATHS = {"coarse": Path("coarse", None), "routed": Path("coarse", "coarse")}


def guesses(spaces, system):
    found = spaces.leaves(system, False)
    return torch.cat(
        [
            found.guess(leaf, system.select(slice(i, i + 1)), 1e-8)
            for i, leaf in enumerate(found.of_samples)
        ]
    )


def forced(model, path):
    return Forced(model.accelerators, PATHS[path])


def trained(source, **settings):
    with tempfile.TemporaryDirectory() as work:
        return train_coarse(source, CoarseSettings(**settings), LocalRunner(), work)


def unseen(problem, count=12):
    return problem.system(**problem.draw(count, 99))


@pytest.fixture(scope="module", params=[WAVES, ZONES], ids=["waves", "zones"])
def model(request):
    spaces = trained(request.param, leaves=4, rank=32, samples=512, rtol=1e-5)
    return dm.Model(problem=request.param, accelerators=[spaces])


def test_a_polynomial_family_has_exact_terms():
    """Two parameters in k give 1, s, t, s^2, s t and t^2 in k^2."""
    terms, _, reader = weights.decompose(WAVES.system(**WAVES.draw(30, 0)))
    system = unseen(WAVES, 1)
    found, familiar = reader.read(system)
    rebuilt = sum(complex(w) * term for term, w in zip(terms.matrices, found[0], strict=True))
    assert (len(terms), bool(familiar)) == (6, True)
    np.testing.assert_allclose(rebuilt.toarray(), system.matrix.to_scipy().toarray(), atol=1e-8)


@pytest.mark.parametrize("path", ["coarse", "routed"])
def test_a_datum_units_or_other_parts_spoil_no_learned_solve(path):
    learned = Forced([trained(ZONES, leaves=1, rank=16, samples=64)], PATHS[path])
    a = ZONES.draw(3, 5)["a"]
    wanted = dm.solve(ZONES.system(a, 1), method="direct").u
    for given, f, datum in [(a, 1, 3e4), (1e-15 * a, 1e-15, 0), ({"x": a, "y": a}, 1, 0)]:
        found = dm.solve(ZONES.system(given, f, boundary=datum), model=learned)
        assert (found.u - datum - wanted).norm() < 1e-6 * wanted.norm()
    assert set(found.method) <= {"coarse", "coarse+centre", "coarse+multigrid", "coarse+factors"}


def test_the_guess_alone_meets_a_tolerance(model):
    solution = dm.solve(unseen(model.problem), rtol=1e-3, model=forced(model, "coarse"))
    assert set(solution.method) == {"coarse"}
    assert not solution.steps.any()


@pytest.mark.parametrize("path", ["coarse", "routed"])
def test_classical_steps_finish_what_the_guess_leaves(model, path):
    system = unseen(model.problem)
    helped = dm.solve(system, rtol=1e-12, model=forced(model, path))
    plain = dm.solve(system, rtol=1e-12, method="transform" if model.problem is WAVES else "auto")
    assert helped.steps.sum() < 0.7 * plain.steps.sum()
    assert (helped.u - plain.u).abs().max() < 1e-10 * plain.u.abs().max()


def test_the_corrector_is_linear_and_agrees_with_the_guess(model):
    (bases,), system = model.accelerators, unseen(model.problem)
    leaves = bases.leaves(system, True)
    leaf = leaves.of_samples[0]
    rows = torch.from_numpy(np.flatnonzero(leaves.of_samples == leaf)[::-1].copy())
    (projection,) = leaves.offers(leaf, 1)[0].method.correctors
    corrected = projection.prepare(system)(-3 * system.f[rows], rows)
    assert torch.allclose(corrected, -3 * guesses(bases, system)[rows], atol=1e-10)


def test_strangers_get_the_classical_answer_beside_members(model):
    problem, fields = model.problem, model.problem.draw(4, 99)
    coefficient = problem.fields[0]
    fields[coefficient][1] *= 1 + torch.rand(problem.grid.shape, generator=torch.Generator())
    fields["f"] = fields["f"].clone()
    fields["f"][2] = problem.grid.coordinates()[..., 0]
    solution = dm.solve(problem.system(**fields), model=forced(model, "coarse"))
    assert [name.startswith("coarse") for name in solution.method] == [True, False, False, True]
    other_grid = dm.Poisson(dm.Grid((9, 9))).system(1)
    assert forced(model, "coarse").assist(other_grid) is None


@pytest.mark.parametrize("value", [np.nan, 0, 1e200, 1])
def test_a_ruined_basis_cannot_spoil_a_solve(model, value):
    ruined, system = pickle.loads(pickle.dumps(model)), unseen(model.problem, 24)
    (spaces,) = ruined.accelerators
    for leaf in range(len(spaces.facts)):
        spaces.bases.get(leaf, system.f.device).equations.matrices.fill_(value)
    solution = dm.solve(system, rtol=1e-3, model=ruined, method="learned")
    assert solution.converged.all()
    assert solution.steps.all()
    assert not dm.solve(system, rtol=1e-3, model=model, method="learned").steps.any()


def test_a_verdict_decides_on_its_own_device_after_saving_and_loading(model, tmp_path):
    (spaces,), system = model.accelerators, unseen(model.problem)
    judged = Verdict(spaces.signature, {1e-3: None, 1e-6: PATHS["coarse"]})
    replace(model, verdicts={"cpu": judged}).save(tmp_path / "model")
    loaded = pickle.loads(pickle.dumps(dm.load(tmp_path / "model")))
    used = [dm.solve(system, rtol=r, model=loaded).method[0] for r in (0.1, 1e-3, 1e-4, 1e-6, 1e-7)]
    assert [name.startswith("coarse") for name in used] == [False, False, True, True, False]
    assert torch.equal(guesses(loaded.accelerators[0], system), guesses(spaces, system))
    assert replace(model, verdicts={"cuda": judged}).assist(system, 1e-6) is None


@pytest.mark.parametrize(("seconds", "winner"), [(0.5, "coarse"), (0.95, None), (9, None)])
def test_only_a_clear_winner_is_used_and_a_loser_is_kept(model, seconds, winner, monkeypatch):
    def take_turns(works, turns, hopeless):
        return {
            name: Timing(1 if name == "classical" else seconds, run())
            for name, run in works.items()
        }

    monkeypatch.setattr(verdict, "take_turns", take_turns)
    judged = model.judged(unseen(model.problem), [1e-6])
    assert judged.info()["verdicts"]["cpu"]["winners"] == [{"rtol": 1e-6, "path": winner}]
    assert judged.accelerators == model.accelerators


def test_fitting_to_ones_own_systems_gives_a_verdict():
    model = dm.fit_coarse(ZONES.system(**ZONES.draw(64, 0)), leaves=1, rank=16)
    assert [entry["rtol"] for entry in model.info()["verdicts"]["cpu"]["winners"]] == [
        1e-3,
        1e-6,
        1e-8,
    ]
    helped = dm.solve(unseen(ZONES), model=model, method="learned")
    assert all(name.startswith("coarse") for name in helped.method)
    assert helped.steps.sum() < 0.8 * dm.solve(unseen(ZONES)).steps.sum()
    with pytest.raises(dm.InputError, match="on a grid or of one pattern"):
        dm.fit_coarse(dm.System(np.eye(3), np.ones((3, 20))))

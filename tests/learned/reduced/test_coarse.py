import pickle

import numpy as np
import pytest
import torch

import distmono as dm
from distmono.files.local_runner import LocalRunner
from distmono.learned import judging
from distmono.learned.examples import Examples
from distmono.learned.paths import Forced, follow
from distmono.learned.reduced import affine
from distmono.learned.reduced.cost_router import fit_cost_router
from distmono.learned.reduced.training import CoarseSettings, train_coarse
from distmono.learned.verdict import Verdict

WAVES = dm.Helmholtz(dm.Grid((17, 15), "absorbing"), wavenumber=6, parameters=2)
ZONES = dm.Darcy(dm.Grid((17, 17)), (1, 10), zones=3)


def unseen(problem, count=12):
    return problem.system(**problem.draw(count, 99))


@pytest.fixture(scope="module", params=[WAVES, ZONES], ids=["waves", "zones"])
def model(request):
    settings = CoarseSettings(leaves=4, rank=48, samples=256)
    return dm.Model(
        problem=request.param, coarse=train_coarse(request.param, settings, LocalRunner())
    )


def test_a_polynomial_family_has_exact_terms():
    """Two parameters in k give 1, s, t, s^2, s t and t^2 in k^2."""
    terms, reader = affine.decompose(WAVES.system(**WAVES.draw(30, 0)))
    system = unseen(WAVES, 1)
    weights, familiar = reader.read(system)
    rebuilt = sum(complex(w) * terms.matrix.to_scipy(j) for j, w in enumerate(weights[0]))
    assert (len(terms), bool(familiar)) == (6, True)
    np.testing.assert_allclose(rebuilt.toarray(), system.matrix.to_scipy().toarray(), atol=1e-8)


def test_the_guess_alone_meets_a_tolerance(model):
    solution = dm.solve(unseen(model.problem), rtol=1e-3, model=Forced(model, "coarse"))
    assert set(solution.method) == {"coarse"}
    assert not solution.steps.any()


@pytest.mark.parametrize("path", ["coarse", "routed"])
def test_classical_steps_finish_what_the_guess_leaves(model, path):
    system = unseen(model.problem)
    helped = dm.solve(system, rtol=1e-12, model=Forced(model, path))
    plain = dm.solve(system, rtol=1e-12, method="transform" if model.problem is WAVES else "auto")
    assert helped.steps.sum() < 0.7 * plain.steps.sum()
    assert (helped.u - plain.u).abs().max() < 1e-10 * plain.u.abs().max()


def test_the_corrector_is_linear_and_agrees_with_the_guess(model):
    system, rows = unseen(model.problem), torch.tensor([7, 2, 3])
    corrected = model.coarse.prepare(system)(-3 * system.f[rows], rows)
    assert torch.allclose(corrected, -3 * model.coarse.guess(system)[rows], atol=1e-10)


def test_strangers_get_the_classical_answer_beside_members(model):
    problem, fields = model.problem, model.problem.draw(4, 99)
    coefficient = problem.fields[0]
    fields[coefficient][1] *= 1 + torch.rand(problem.grid.shape, generator=torch.Generator())
    fields["f"] = fields["f"].clone()
    fields["f"][2] = problem.grid.coordinates()[..., 0]
    solution = dm.solve(problem.system(**fields), model=Forced(model, "coarse"))
    assert [name.startswith("coarse") for name in solution.method] == [True, False, False, True]
    other_grid = dm.Poisson(dm.Grid((9, 9))).system(1)
    assert follow(model, "coarse", other_grid) is None


def test_a_ruined_basis_cannot_spoil_a_solve(model):
    ruined = pickle.loads(pickle.dumps(model))
    for leaf, value in enumerate([np.nan, 0, 1e200, 1]):
        ruined.coarse._load(leaf).matrices.fill_(value)
    assert dm.solve(unseen(model.problem, 24), model=ruined, method="learned").converged.all()


def test_a_verdict_decides_after_saving_and_loading(model, tmp_path):
    verdict = Verdict(model.coarse.kind, {1e-3: None, 1e-6: "coarse"})
    dm.Model(coarse=model.coarse, verdict=verdict).save(tmp_path / "model")
    loaded, system = pickle.loads(pickle.dumps(dm.load(tmp_path / "model"))), unseen(model.problem)
    used = [dm.solve(system, rtol=r, model=loaded).method[0] for r in (0.1, 1e-3, 1e-4, 1e-6, 1e-7)]
    assert [name.startswith("coarse") for name in used] == [False, False, True, True, False]
    assert torch.equal(loaded.coarse.guess(system), model.coarse.guess(system))


@pytest.mark.parametrize(("seconds", "winner"), [(0.5, "coarse"), (0.95, None), (9, None)])
def test_only_a_clear_winner_is_kept(model, seconds, winner, monkeypatch):
    def race(contenders):
        laps = {name: 1 if name == "classical" else seconds for name in contenders}
        return {name: judging.Timing(laps[name], run()) for name, run in contenders.items()}

    monkeypatch.setattr(judging, "race", race)
    judged = judging.judge(model, unseen(model.problem), [1e-6])
    assert judged.verdict.winners == {1e-6: winner}
    assert (judged.coarse is None) == (winner is None)


class Priced:
    """A corrector that moves a clock of its own on by its price."""

    now = 0.0

    def __init__(self, corrector, price):
        self.corrector, self.price = corrector, price

    def prepare(self, system):
        correct = self.corrector.prepare(system)

        def priced(residual, rows):
            Priced.now += self.price
            return correct(residual, rows)

        return priced


@pytest.mark.parametrize(("price", "choice"), [(2, 1), (1e4, 0)])
def test_the_router_buys_the_better_corrector_only_at_the_right_price(price, choice):
    correctors = [Priced(dm.Multigrid(), 1), Priced(dm.Direct(), price)]
    router = fit_cost_router(correctors, Examples.of(unseen(ZONES)), None, lambda: Priced.now)
    solution = dm.solve(unseen(ZONES), method=dm.Method(correctors, router), history=True)
    assert set(solution.choices.unique().tolist()) - {-1} == {choice}


def test_fitting_to_ones_own_systems_gives_a_verdict():
    model = dm.fit_coarse(ZONES.system(**ZONES.draw(64, 0)), leaves=1, rank=16)
    assert [entry["rtol"] for entry in model.info()["verdict"]["winners"]] == [1e-3, 1e-6, 1e-8]
    assert dm.solve(unseen(ZONES), model=model).converged.all()
    with pytest.raises(dm.InputError, match="on a grid"):
        dm.fit_coarse(dm.System(np.eye(3), np.ones((3, 20))))

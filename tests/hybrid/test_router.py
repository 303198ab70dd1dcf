from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from pydantic import ValidationError

import distmono as dm
from distmono.hybrid.examples import Examples
from distmono.hybrid.features import Features, feature_count
from distmono.hybrid.fit_router import Environment, fit_router, windowed_scores
from distmono.hybrid.router import LearnedRouter, Scorer
from distmono.hybrid.settings import HybridSettings, RouterSettings
from distmono.job.curves import record_curves
from distmono.solvers import State

POISSON = dm.Poisson(dm.Grid(33, "periodic"))


@dataclass(frozen=True)
class LowModes:
    """A user's corrector: nine tenths of the solve on the three lowest wavenumbers."""

    asked: list = field(default_factory=list)

    def prepare(self, system):
        k = torch.arange(17, dtype=torch.float64)
        inverse = torch.where((k > 0) & (k < 4), 0.9 / (66 * (np.pi * k / 33).sin()) ** 2, 0)

        def correct(residual, rows):
            self.asked.append(len(residual))
            return torch.fft.irfft(inverse * torch.fft.rfft(residual), 33)

        return correct


def examples(count, seed):
    return Examples.of(POISSON.system(**POISSON.draw(count, seed)))


def fitted(**settings):
    settings = RouterSettings(**{"horizon": 16, "epochs": 4, "passes": 15} | settings)
    return fit_router([dm.Jacobi(0.8), LowModes()], examples(32, 0), examples(8, 1), settings)[0]


@pytest.fixture(scope="module")
def router():
    return fitted()


def areas(router, steps=16):
    test, ensemble = examples(32, 2), [dm.Jacobi(0.8), LowModes()]
    routers = {"learned": router, "once": dm.Once(), "oracle": dm.Oracle(test.solution)}
    methods = {name: dm.Method(ensemble, one, "plain") for name, one in routers.items()}
    return {name: curves.auc.mean() for name, curves in record_curves(methods, test, steps).items()}


def test_it_learns_to_route_like_the_oracle_past_its_horizon(router):
    auc = areas(router, steps=40)
    assert auc["learned"] < 1.1 * auc["oracle"]
    assert auc["learned"] < 0.2 * auc["once"]


def test_the_papers_loss_teaches_the_first_steps():
    auc = areas(fitted(loss="paper"))
    assert auc["learned"] < auc["once"]


def test_it_runs_only_the_corrector_that_it_chose_for_each_sample(router):
    network = LowModes()
    method = dm.Method([dm.Jacobi(0.8), network], router, "plain")
    choices = dm.solve(examples(8, 3).system, method=method, history=True).choices
    assert ((choices == 0).any(0) & (choices == 1).any(0)).any()
    assert sum(network.asked) == (choices == 1).sum()


def test_the_same_seed_gives_the_same_router():
    first, second = (fitted(epochs=3, passes=1).scorer.state_dict() for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_teacher_forcing_follows_the_oracle_as_often_as_asked():
    scorer = Scorer.seeded(0, 2, True, 8, 1)
    with torch.no_grad():
        scorer.head[-1].bias.copy_(torch.tensor([100, 0]))
    environment = Environment(examples(200, 0), [dm.Jacobi(0.8), LowModes()])
    torch.manual_seed(0)
    forced, mixed, free = (environment.roll_out(scorer, 5, teacher) for teacher in (1, 0.3, 0))
    assert torch.equal(forced.choices, forced.costs.argmin(2))
    assert not free.choices.any()
    assert mixed.choices[:, 0].double().mean() == pytest.approx(0.3, abs=0.1)
    after = mixed.costs.gather(2, mixed.choices[..., None])[..., 0]
    torch.testing.assert_close(after[:, :-1], mixed.before[:, 1:], rtol=1e-9, atol=0)


def test_memory_crosses_a_window_but_gradients_do_not():
    scorer = Scorer.seeded(0, 2, True, 8, 2)
    features = torch.rand(1, 9, feature_count(2, True), requires_grad=True)
    scores = windowed_scores(scorer, features, 3)
    torch.testing.assert_close(scores, scorer(features)[0])
    (slope,) = torch.autograd.grad(scores[0, 5, 0], features)
    assert slope[0].any(1).nonzero().flatten().tolist() == [3, 4, 5]


def test_features_ignore_the_scale_of_the_system():
    problem, seen = dm.Darcy(dm.Grid((9, 9))), []
    a = problem.draw(2, 0)["a"]
    for system in (problem.system(a=a, f=1.0), problem.system(a=1e6 * a, f=1e-40)):
        state, features = State(system, [dm.GaussSeidel().prepare(system)]), Features(system, 1)
        features(state)
        state.step(0)
        seen.append(features(state))
    torch.testing.assert_close(*seen)
    assert seen[0].shape == (2, feature_count(1, True))


def test_a_router_refuses_another_ensemble_or_kind_of_system():
    router = LearnedRouter(Scorer(3, True, 8, 1))
    with pytest.raises(dm.InputError, match="among 3 correctors, not 2"):
        dm.solve(examples(1, 0).system, method=dm.Method([dm.Jacobi(), dm.SOR()], router))
    with pytest.raises(dm.InputError, match="with a grid"):
        router.start(dm.System(np.eye(2), np.ones(2)))


def test_the_paper_preset_has_its_schedules_and_yields_to_what_is_given():
    settings = HybridSettings(preset="paper", router={"samples": 1024})
    router = settings.router
    assert (settings.corrector.network, router.depth, router.samples) == ("deeponet", 3, 1024)
    assert [router.teacher(e) for e in (1, 10, 12)] == pytest.approx([1, 1, 0.95**2])
    assert [router.window(e) for e in (1, 13, 14, 18, 100)] == [30, 30, 38, 47, 300]
    assert RouterSettings(teacher_end=0.2).teacher(50) == 0.2


@pytest.mark.parametrize(
    "bad",
    [
        {"router": {"epoch": 3}},
        {"classical": ["jacobi:3"]},
        {"classical": ["gs"]},
        {"classical": []},
    ],
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValidationError):
        HybridSettings(**bad)

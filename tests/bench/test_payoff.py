import csv
import importlib.util
import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import distmono as dm
from distmono.bench.payoff import families, hindsight, one_leaf, outputs, studies, subject, suite
from distmono.bench.payoff.case import Workbench, cpu_time, target
from distmono.cli import main
from distmono.reduced.training import CoarseSettings, train_coarse
from distmono.work.local_runner import LocalRunner
from distmono.work.timing import take_turns

pytest.importorskip("skfem")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A workbench on which the three materials are on a coarse mesh, and samples are few."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(subject.ASSEMBLED, "three-materials", partial(families.sectors, 3, 2))
        patch.setattr(subject, "_load_kernels", lambda family: None)
        patch.setattr(outputs, "SAMPLES", 2000)
        patch.setattr(outputs, "MANY", 2000)
        patch.setattr(studies, "batch_size", lambda family: 32)
        patch.setattr(one_leaf, "_RANKS", 4)
        patch.setattr(hindsight, "_SECONDS", 0.1)
        patch.setattr(cpu_time, "__defaults__", (0.01,))
        yield Workbench(str(tmp_path_factory.mktemp("work")), LocalRunner())


def test_every_case_of_a_family_measures_one_model(small):
    cases = suite.chosen(["three-materials"])
    if not importlib.util.find_spec("pymor"):
        cases = [case for case in cases if "pymor" not in case.selectors]
    rows = {case.name.partition("/")[2]: case.run(small)["targets"][0] for case in cases}
    assert {"training", "outputs", "tree", "memory", "fields", "untrained"} <= set(rows)
    assert all(row["figure"] > 0 for row in rows.values())
    assert rows["outputs"]["target"] == "at least 15,000"
    assert "by coarse" in rows["outputs"]["note"]
    if "pymor" in rows:
        assert "100% of its answers meet" in rows["pymor"]["note"]


def test_outputs_that_differ_from_superlus_have_no_speed(small, monkeypatch):
    disc = subject.Subject.named("three-materials", small)
    monkeypatch.setattr(disc, "superlu", disc.superlu._replace(u=1.001 * disc.superlu.u))
    (row,) = outputs.over_superlu(disc, 0, small)
    assert (row["figure"], row["met"]) == (None, "no")


def test_the_trees_rivals_have_one_leaf_and_give_its_outputs(small):
    disc = subject.Subject.named("three-materials", small)
    exact, rivals = disc.superlu.u @ disc.family.outputs.T, one_leaf.finalists(disc)
    assert len(rivals) == 3
    for model in rivals.values():
        solution = disc.solve(disc.weights(len(exact)), model, field=False)
        assert len(model.accelerators[0].leaf_ranks) == 1
        assert set(solution.method) <= {"coarse", "coarse+ancestor"}
        np.testing.assert_allclose(solution.outputs, exact, rtol=1e-5)


def test_a_target_is_a_floor_or_a_ceiling():
    assert [target("", x, 2)["met"] for x in (1, 3, None)] == ["no", "yes", "no"]
    assert [target("", x, 2, at_most=True)["met"] for x in (1, 3, None)] == ["yes", "no", "no"]


def test_cases_are_chosen_by_family_measure_or_both():
    def names(*asked):
        return [case.name for case in suite.chosen(asked)]

    assert names("tree") == ["three-materials/tree", "anemometer/tree"]
    assert names("sweep/fields", "darcy") == ["sweep/fields", "darcy"]
    with pytest.raises(dm.InputError, match=r"unknown case 'thrust'.*thruster"):
        names("thrust")


def test_a_real_family_is_skipped_without_its_data(tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["bench", "payoff", "--case", "thruster/outputs", "--out", str(tmp_path)])
    assert stop.value.code == 0
    assert "--data, a folder with families/thruster.mat" in capsys.readouterr().out
    with open(tmp_path / "results.csv") as table:
        assert [row["section"] for row in csv.DictReader(table)] == ["skipped"]


@pytest.mark.skipif("DISTMONO_TEST_DATA" not in os.environ, reason="needs the public data")
def test_the_real_families_are_read_whole():
    bench = Workbench("", LocalRunner(), os.environ["DISTMONO_TEST_DATA"])
    shapes = {k: subject.Subject.named(k, bench).family.outputs.shape for k in subject.STORED}
    assert shapes == {"thruster": (7, 4257), "anemometer": (1, 29008)}


def test_the_stokes_flow_is_inversely_proportional_to_a_uniform_viscosity():
    channel = families.stokes(3)
    power = dm.solve(channel.system([[1, 1, 1, 1], [4, 4, 4, 1], [1, 4, 1, 1]])).outputs[:, 0]
    assert power[0] == pytest.approx(4 * power[1])
    assert 0 < power[1] < power[2] < power[0]


def test_the_beam_bends_as_beam_theory_says():
    """Timoshenko's tip deflection under its own weight is q L^4 / 8 E I + q L^2 / 2 k G A."""
    u = dm.solve(families.elasticity((18, 4, 4)).system([1, 1, 1])).u
    assert -u.min() == pytest.approx(81 * 12 / 8 + 9 * 2.6 / 2 * 1.2, rel=0.06)


def test_a_router_is_timed_on_small_bases_if_the_model_has_none(small, monkeypatch):
    """The router that is put in always projects again first, which the untrained one never does."""
    disc = subject.Subject.named("three-materials", small)

    def scores(seen, names, promised):
        return torch.tensor([float(name == "basis") for name in names]).expand_as(promised)

    def with_a_router(family, settings, *place):
        bases = train_coarse(family, CoarseSettings(leaves=1, rank=3, samples=64), *place)
        return replace(bases, router=SimpleNamespace(scores=scores))

    monkeypatch.setattr(studies, "train_coarse", with_a_router)
    monkeypatch.setattr(studies, "take_turns", partial(take_turns, turns=1))
    for row in studies.router(disc, None, small):
        trained, untrained = row["note"].split(" against ")
        assert row["figure"] > 0
        assert "coarse+basis" in trained
        assert "coarse+basis" not in untrained

import csv
from functools import partial

import pytest
from scipy.sparse.linalg import spsolve

import distmono as dm
from distmono.bench import speed
from distmono.bench.payoff.families import sectors
from distmono.bench.speed import calls, scaling
from distmono.job import peers
from distmono.job.contest import Contest
from distmono.work.runner import silent
from distmono.work.timing import take_turns


def test_every_contender_solves_the_same_systems(tmp_path, monkeypatch):
    race = Contest(dm.Darcy(dm.Grid((17, 17))), {"pyamg": 1e9, "SuperLU": None}, systems=5)
    monkeypatch.setitem(speed._CONTESTS, "tiny", race)
    speed.run("tiny", str(tmp_path), silent)
    with open(tmp_path / "results.csv") as table:
        ours, pyamg, superlu = rows = list(csv.DictReader(table))
    assert all(float(row["residual"]) <= 1e-8 and row["systems"] == "5" for row in rows)
    for row in (pyamg, superlu):
        ratio = float(row["milliseconds"]) / float(ours["milliseconds"])
        assert float(row["lowest"]) <= min(ratio, float(row["ratio"]))
        assert float(row["highest"]) >= max(ratio, float(row["ratio"]))
    strongest = min(pyamg, superlu, key=lambda row: float(row["milliseconds"]))
    assert [row for row in rows if row["strongest"]] == [strongest]
    assert (pyamg["met"], superlu["met"]) == ("no", "")


def test_a_peer_that_does_not_converge_is_no_rival(monkeypatch):
    def settings(name, shape, rtol):
        quick = {"gives up": lambda matrix, f: 0 * f}
        return quick | ({"solves": lambda matrix, f: spsolve(matrix, f)} if name == "able" else {})

    monkeypatch.setattr(peers, "settings", settings)
    race = Contest(dm.Darcy(dm.Grid((17, 17))), {"able": None, "unable": 1}, systems=2)
    _, able, unable = race.run()
    assert (able["settings"], able["strongest"]) == ("solves", "yes")
    assert unable == {"solver": "unable", "settings": "none converges"}


def test_the_main_kernel_can_be_timed():
    rates = {row["measure"]: row["value"] for row in scaling.main_kernel(sides=(33,))}
    assert rates["GB/s of a sweep at 33"] > 0


def test_the_cases_of_single_calls_and_of_learning_run(monkeypatch):
    pytest.importorskip("skfem")
    for name, count in {"_SYSTEMS": 16, "_CALLS": 8, "_LOADS": 3}.items():
        monkeypatch.setattr(calls, name, count)
    monkeypatch.setattr(calls, "take_turns", lambda works, turns: take_turns(works, 1))
    family = partial(sectors, 2, 2)
    rows = [*calls.one_matrix(2, 1), *calls.new_load(2), *calls.whole_fields(family, 1)]
    for row in [*rows, *calls.sequence(family, 1)]:
        assert row["value"] == pytest.approx(row["ms of the rival"] / row["ms"])
    (row,) = calls.little_to_learn(family, 1)
    assert row["value"] == pytest.approx(row["ms"] / row["ms of the rival"])

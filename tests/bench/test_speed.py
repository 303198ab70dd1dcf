import csv

from scipy.sparse.linalg import spsolve

import distmono as dm
from distmono.bench import speed
from distmono.bench.speed import scaling
from distmono.job import peers
from distmono.job.contest import Contest
from distmono.work.runner import silent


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

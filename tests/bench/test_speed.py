import csv

import pytest

import distmono as dm
from distmono.bench import speed
from distmono.bench.speed.contest import Contest
from distmono.core.runner import silent


def test_every_contender_solves_the_same_systems(tmp_path, monkeypatch):
    race = Contest(dm.Darcy(dm.Grid((17, 17))), {"pyamg": 1e9, "SuperLU": None}, systems=5)
    monkeypatch.setitem(speed.CASES, "tiny", race.run)
    speed.run("tiny", str(tmp_path), silent)
    with open(tmp_path / "results.csv") as table:
        ours, pyamg, superlu = rows = list(csv.DictReader(table))
    assert all(float(row["residual"]) <= 1e-8 and row["systems"] == "5" for row in rows)
    assert float(pyamg["ratio"]) * float(ours["milliseconds"]) == pytest.approx(
        float(pyamg["milliseconds"])
    )
    assert (pyamg["met"], superlu["met"]) == ("no", "")

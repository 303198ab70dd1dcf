import csv
from dataclasses import replace

import pytest

from distmono import Corrosion, Grid, InputError
from distmono.bench import mono
from distmono.bench.mono import page
from distmono.work.runner import silent


def test_a_small_study_is_fair_in_size_and_resumes(tmp_path, monkeypatch):
    changes = {"samples": 200, "settings": {"steps": 5, "leaves": 2}, "fno_widths": ()}
    study = replace(mono.STUDIES["corrosion"], problem=Corrosion(Grid(16, "periodic")), **changes)
    monkeypatch.setitem(mono.STUDIES, "corrosion", study)
    targets = mono.run("corrosion", str(tmp_path), None, 1, silent)
    with open(tmp_path / "results.csv") as table:
        sizes = {row["contender"]: int(row["active parameters"]) for row in csv.DictReader(table)}
    active = sizes["mixture"]
    assert sizes["one expert, equal active size"] == active
    assert sizes["one expert, equal total size"] == pytest.approx(2 * active, rel=0.02)
    assert "data:image/png" in (tmp_path / "report.html").read_text()

    monkeypatch.setattr(mono.accuracy, "compare", None)
    monkeypatch.setattr(mono, "partial", lambda *_: None)
    assert mono.run("corrosion", str(tmp_path), None, 1, silent) == targets

    monkeypatch.setattr(mono, "own_code", lambda: "another version")
    with pytest.raises(InputError, match="code has changed"):
        mono.run("corrosion", str(tmp_path), None, 1, silent)
    (mine := tmp_path / mono.WORK / "notes.json").write_text("[]")
    mono.clear(str(tmp_path))
    assert list(mine.parent.iterdir()) == [mine]


def test_throughput_is_held_against_the_most_accurate_fno(tmp_path):
    figures = {"ours": (0.02, 1000), "poor": (0.2, 500), "near": (0.03, 100), "good": (0.01, 10)}
    rows = [
        {"case": "throughput", "contender": name, "mean error": error, "samples/s": rate}
        for name, (error, rate) in figures.items()
    ]
    (target,) = page.write(str(tmp_path), rows)
    assert (target["measured"], target["met"]) == (100, "yes")

import importlib.util
from functools import partial

import pytest

import distmono as dm
from distmono.bench.payoff import families, hindsight, reduced_peer, studies

pytest.importorskip("skfem")


def test_a_study_times_every_rival(tmp_path, monkeypatch):
    monkeypatch.setattr(studies, "batch_size", lambda family: 32)
    monkeypatch.setattr(studies, "_SECONDS_FOR_A_PEER", 0.1)
    monkeypatch.setattr(reduced_peer, "_SNAPSHOTS", 64)
    monkeypatch.setattr(hindsight, "_SECONDS", 0.1)
    tables = studies.FamilyStudy(partial(families.sectors, 2, 2), 1e9, 0).run(str(tmp_path))
    times, (summary,) = {row["method"]: row for row in tables["times"]}, tables["study"]
    assert {"auto", "model", "one leaf", "mean", "SuperLU", "guess, then centre"} <= set(times)
    assert summary["over SuperLU"] == times["SuperLU"]["ms"] / times["model"]["ms"]
    assert summary["met"] == "no, yes"
    if importlib.util.find_spec("pymor"):
        assert "100% meet rtol" in times["pyMOR"]["note"]


def test_the_beam_bends_as_beam_theory_says():
    """Timoshenko's tip deflection under its own weight is q L^4 / 8 E I + q L^2 / 2 k G A."""
    u = dm.solve(families.elasticity((18, 4, 4)).system([1, 1, 1])).u
    assert -u.min() == pytest.approx(81 * 12 / 8 + 9 * 2.6 / 2 * 1.2, rel=0.06)

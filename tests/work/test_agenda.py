"""Fits that release other fits, and the timeline of a run."""

import json
import time
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distmono import files
from distmono.core.devices import CPU
from distmono.job import schedule
from distmono.job.report import Report
from distmono.networks.curves import Recording
from distmono.problems.membrane import Membrane
from distmono.reduced.training import CoarseSettings, train_coarse
from distmono.work import timeline
from distmono.work.agenda import Agenda
from distmono.work.local_runner import LocalRunner
from distmono.work.runner import Stacking, StagedFit, silent
from distmono.work.timeline import Span, StageRecord, Timeline

NODES = {"r", "r0", "r1", "r00", "r01", "r10", "r11"}


def node(folder, name, ran, stop=None):
    """The fit of a node in a binary tree of height two. Leaves can be stacked."""

    def run(names, device):
        for one in names:
            if len(ran) == stop:
                raise KeyboardInterrupt
            assert one == "r" or files.exists(f"{folder}/{one[:-1]}")
            ran.append(one)
            files.write_bytes(f"{folder}/{one}", b"")

    def children():
        return [node(folder, name + digit, ran, stop) for digit in "01"]

    own = f"{folder}/{name}", partial(run, [name])
    if len(name) == 3:
        return StagedFit(*own, stacking=Stacking(run, name, 2))
    return StagedFit(*own, then=children)


@pytest.mark.parametrize("stop", range(8))
def test_a_stopped_stage_resumes_and_runs_each_fit_once(tmp_path, stop):
    ran, shown = [], []
    with suppress(KeyboardInterrupt):
        LocalRunner().train("", [node(tmp_path, "r", ran, stop)])
    LocalRunner(lambda _, *counts: shown.append(counts)).train("", [node(tmp_path, "r", ran)])
    assert sorted(ran) == sorted(NODES)
    assert [counts for counts in shown if counts[0] == counts[1]] == [(7, 7)] == shown[-1:]


@given(random=st.randoms(use_true_random=False))
def test_any_order_of_ends_and_losses_reaches_the_same_fits(tmp_path_factory, random):
    ran, running = [], []
    agenda = Agenda("", [node(tmp_path_factory.mktemp("fits"), "r", ran)], silent)
    while running := running + agenda.take(2, gpu=False):
        piece = running.pop(random.randrange(len(running)))
        piece.run(None)
        if random.randrange(3):
            agenda.finish(piece, "worker", 0.0, 1.0)
        else:
            agenda.give_back([piece, *running])
            running = []
    assert sorted(ran) == sorted(NODES)
    assert agenda.done == agenda.total == 7


def test_the_critical_path_follows_what_each_fit_waited_for():
    spans = [Span("a", 3, 5, ["root"]), Span("b", 3, 6, ["other"])]
    spans += [Span("a", 5, 9, ["left"], ["root"]), Span("b", 6, 7, ["right"], ["root"])]
    tasks = StageRecord("tasks", [Span("a", 10, 12, ["0"]), Span("a", 12, 13, ["1"])], [(10, 13)])
    totals = Timeline(0, [StageRecord("fits", spans, [(1, 9)]), tasks]).totals(14)
    assert (totals.elapsed, totals.driver, totals.starting) == (14, 3, 2)
    assert totals.work == 3 + (2 + 3 + 4 + 1) + (2 + 1)
    assert totals.critical_path == 3 + 2 + (2 + 4) + 2


def test_a_run_is_recorded_and_drawn(tmp_path):
    runner, rows = Recording(LocalRunner(), str(tmp_path / "curves")), []
    with timeline.recording():
        list(runner.map("Sleeping", time.sleep, [0.05] * 4))
        runner.train("Fitting experts", [node(tmp_path, "r", [])])
        schedule.section(Report(""), rows, str(tmp_path))
    seconds = {row["time"]: row["seconds"] for row in rows}
    assert seconds["total work"] == pytest.approx(seconds["elapsed"])
    assert seconds["critical path"] < seconds["total work"] - 0.15
    record = json.loads((tmp_path / schedule.RECORD).read_text())
    fits = [span for span in record if span["stage"] == "Fitting experts"]
    assert {name for span in fits for name in span["makes"]} == NODES
    assert all(span["after"] == [name[:-1] for name in span["makes"]] for span in fits[1:])
    assert set(files.listdir(str(tmp_path / "curves/experts"))) == NODES


class LastFirst(LocalRunner):
    """Ends a stage's fits in the opposite order to the usual one."""

    def train(self, label, fits):
        agenda, waiting = Agenda(label, fits, silent), []
        while waiting := waiting + agenda.take(1, gpu=False):
            piece = waiting.pop()
            piece.run(CPU)
            agenda.finish(piece, "worker", 0.0, 0.0)


def test_reduced_bases_do_not_depend_on_the_order_of_their_fits(tmp_path):
    family = Membrane(12, frequencies=(1, 20)).family()
    settings = CoarseSettings(leaves=4, rank=4, samples=400, rtol=1e-3)

    def written(runner, name):
        train_coarse(family, settings, runner, str(tmp_path / name))
        return {path.name: path.read_bytes() for path in tmp_path.glob(f"{name}/*/*.json")}

    usual = written(LocalRunner(), "usual")
    assert len(usual) > 1, "no child was released"
    assert written(LastFirst(), "reversed") == usual

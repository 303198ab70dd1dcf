"""The benchmark's problems are what they claim, and its cases measure them."""

import numpy as np
import pytest

from distmono.bench.payoff import nonlinear_problems, suite
from distmono.bench.payoff.case import Workbench
from distmono.reduced.training import CoarseSettings
from distmono.work.local_runner import LocalRunner

pytest.importorskip("skfem")


@pytest.mark.parametrize("name", ["heat", "cavity", "solid"])
def test_each_jacobian_is_its_residuals_derivative(name):
    problem = getattr(nonlinear_problems, name)(0.1)
    equation = problem.equations.at(problem.inputs.draw(1, 0)[0])
    u, along = 0.02 * np.random.default_rng(0).normal(size=(2, problem.equations.size))
    slope = (equation.residual(u + 1e-4 * along) - equation.residual(u - 1e-4 * along)) / 2e-4
    assert equation.jacobian(u) @ along == pytest.approx(slope, abs=1e-7 * abs(slope).max())


def test_the_cases_count_the_calls_of_every_method(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "distmono.bench.payoff.nonlinear.CoarseSettings",
        lambda **settings: CoarseSettings(samples=32, **settings),
    )
    bench = Workbench(str(tmp_path), LocalRunner(), systems=12, fineness=0.1)
    tables = [case.run(bench)["targets"] for case in suite.chosen(["heat"])]
    rows = {row["measure"]: row for table in tables for row in table}
    assert all(row["figure"] > 0 for row in rows.values())
    assert rows["over Newton from the start"]["target"] == "at least 10"
    assert rows["residuals a system"]["figure"] > 3
    assert {"over one leaf", "with no model, over Newton"} < set(rows)

"""A job that names a nonlinear problem in the user's own module."""

import csv
import pickle
import sys

import numpy as np
import pytest

import distmono as dm
from distmono import job
from distmono.problems import importing
from distmono.work.local_runner import LocalRunner

MODULE = """
import threading
import numpy as np
import distmono as dm

lock = threading.Lock()  # It does not pickle, as many a mesh does not.


def cubes(size=3, factor=1):
    def residual(u, p, lock=lock):
        return u**3 - factor * p["a"] * np.arange(1, size + 1)

    return dm.Nonlinear(
        residual, lambda u, p: np.diag(3 * u**2), lambda p: np.ones(size), {"a": (2, 9)}
    )


ready, number = cubes(), 3
"""


@pytest.fixture
def configured(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_cubes.py").write_text(MODULE)

    def read(problem, rest="coarse: {samples: 32}\nbenchmark: {systems: 8}"):
        (tmp_path / "job.yaml").write_text(f"problem: {problem}\n{rest}")
        return job.read_config(str(tmp_path / "job.yaml"))

    yield read
    sys.modules.pop("own_cubes", None)
    importing._problem.cache_clear()


def test_a_job_trains_tests_and_leaves_a_model_that_names_no_code(configured, tmp_path):
    config, out = configured("{name: 'own_cubes:cubes', options: {size: 2}}"), tmp_path / "out"
    assert "own_cubes" not in sys.modules
    job.claim(config, str(out), False)
    summary = job.run(config, str(out), LocalRunner())
    assert [line.partition(":")[0] for line in summary] == ["train", "predict", "solve"]
    with (out / "results.csv").open() as file:
        rows = {row["method"]: row for row in csv.DictReader(file)}
    assert rows["with the model"]["converged"] == "8"
    assert float(rows["with the model"]["residuals"]) < float(rows["with no model"]["residuals"])
    stored = (path.read_bytes() for path in (out / "model").rglob("*") if path.is_file())
    assert not any(b"own_cubes" in content for content in stored)
    assert dm.load(out / "model").predict({"a": 4})[0] == pytest.approx([4 ** (1 / 3), 2], rel=1e-3)


def test_the_problem_pickles_as_its_name(configured):
    problem = pickle.loads(pickle.dumps(configured("{name: 'own_cubes:ready'}").problem.build()))
    assert dm.solve(problem.system(a=8)).u == pytest.approx(np.cbrt([8, 16, 24]))


def test_a_stopped_job_does_not_carry_on_with_other_code(configured, tmp_path):
    class Stopping(LocalRunner):
        def train(self, label, fits):
            raise KeyboardInterrupt

    config, out = configured("{name: 'own_cubes:cubes'}"), str(tmp_path / "out")
    with pytest.raises(KeyboardInterrupt):
        job.run(config, out, Stopping())
    job.claim(config, out, False)
    sys.modules["own_cubes"].cubes.__defaults__ = 3, 2
    importing._problem.cache_clear()
    with pytest.raises(dm.InputError, match=r"gives another .*residual"):
        job.claim(config, out, False)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ("{name: 'own_cubes.py:cubes'}", "write the problem as module:name"),
        ("{name: 'absent_cubes:cubes'}", "cannot import the problem absent_cubes:cubes"),
        ("{name: 'own_cubes:number'}", "not a distmono.Nonlinear"),
        ("{name: 'own_cubes:ready', options: {size: 2}}", "takes no options"),
        ("{name: 'own_cubes:cubes', options: {sise: 2}}", "TypeError.*sise"),
        ("{name: 'own_cubes:cubes', grid: 9}", "has no grid"),
    ],
)
def test_a_bad_problem_is_refused_before_any_work(configured, tmp_path, problem, message):
    with pytest.raises(dm.InputError, match=message):
        job.claim(configured(problem), str(tmp_path / "out"), False)
    assert not (tmp_path / "out").exists()


def test_a_section_that_does_not_apply_is_refused(configured):
    with pytest.raises(dm.InputError, match="only coarse and benchmark"):
        configured("{name: 'own_cubes:cubes'}", "mixture: {}")

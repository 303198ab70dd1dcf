import csv
import subprocess
import sys

import numpy as np
import pytest
import yaml

import distmono as dm
from distmono import files, job
from distmono.cli import main
from distmono.job.config import Config
from distmono.work.local_runner import LocalRunner

SMALL = {
    "problem": {"name": "darcy", "grid": [9, 9]},
    "data": {"samples": 200},
    "mixture": {"leaves": 2, "expert": "coefficient", "steps": 100},
    "hybrid": {
        "corrector": {"samples": 16, "validation": 4, "steps": 30, "rollouts": 1},
        "router": {"samples": 8, "validation": 4, "horizon": 6, "epochs": 2, "passes": 2},
    },
    "benchmark": {"systems": 4, "steps": 12, "tolerances": [1e-6]},
}


@pytest.mark.ray
def test_the_command_runs_on_an_embedded_ray(tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(SMALL))
    command = [sys.executable, "-m", "distmono", "run", "job.yaml", "--out", "out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "distmono predict out/model" in done.stdout.partition("Next:")[2]
    assert "pid=" not in done.stdout + done.stderr

    page = (tmp_path / "out/report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 4
    assert "Verdict" in page.split("<h2>")[-2]
    spans = files.read_json(f"{tmp_path}/out/timeline.json")
    stages = {"Fitting experts", "Timing the paths", "Testing for the report", "Timing the verdict"}
    assert stages <= {span["stage"] for span in spans}
    assert all("process" in span["worker"] for span in spans)
    with open(tmp_path / "out/results.csv") as table:
        methods = {row["method"] for row in csv.DictReader(table)}
    assert {"jacobi", "gauss-seidel", "hints", "learned", "oracle", "multigrid + CG"} <= methods

    model, data = dm.load(tmp_path / "out/model"), files.read_arrays(f"{tmp_path}/out/data.parquet")
    assert np.linalg.norm(model.predict(data["a"]) - data["u"]) < 0.3 * np.linalg.norm(data["u"])
    solution = dm.solve(model.problem.system(data["a"][:3], 1), model=model, method="learned")
    assert solution.method[0].startswith("mixture+learned")
    np.testing.assert_allclose(solution.u, data["u"][:3], atol=1e-8)


class Interrupted(LocalRunner):
    def train(self, label, fits):
        super().train(label, fits)
        raise KeyboardInterrupt


def test_a_stopped_job_carries_on_and_a_finished_one_is_kept(tmp_path):
    config, out = job.Config(**{k: v for k, v in SMALL.items() if k != "hybrid"}), str(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        job.run(config, out, Interrupted())
    assert not (tmp_path / "model").exists()
    with pytest.raises(dm.InputError, match="--overwrite"):
        job.claim(job.Config(**SMALL), out, overwrite=False)

    left = {}
    job.claim(config, out, overwrite=False)
    job.run(
        config, out, LocalRunner(lambda label, done, total: left.setdefault(label, total - done))
    )
    assert left["Fitting experts"] == 0
    assert dm.load(tmp_path / "model").info()["leaves"] >= 1
    with pytest.raises(dm.InputError, match="--overwrite"):
        job.claim(config, out, overwrite=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coarse": None}, "coarse: the section is empty"),
        ({"mixture": {"expert": "Coefficient"}}, "unknown expert kind"),
        ({"hybrid": {"corrector": {"options": {"mode": 4}}}}, "its options are: modes"),
        ({"mixture": {"leafs": 2}}, "leaves"),
        ({"benchmarks": {}}, "benchmark"),
        ({"problem": {"name": "darcy", "grid": [9, 9], "options": {"value": 1}}}, "no option"),
        ({"problem": {"name": "burgers", "grid": 32}}, "no linear system"),
        ({"mixture": ..., "hybrid": ...}, "nothing to train"),
        ({"data": {"samples": -1}}, "samples"),
    ],
)
def test_a_bad_configuration_is_refused_before_any_work(change, message, tmp_path, capsys):
    config = {key: section for key, section in (SMALL | change).items() if section is not ...}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(SystemExit) as stop:
        main(["run", str(tmp_path / "job.yaml"), "--out", str(tmp_path / "out")])
    assert stop.value.code == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["darcy", "helmholtz", "burgers", "corrosion"])
def test_the_examples_are_valid(name):
    assert job.read_config(name).problem.name == name


def test_a_job_learns_complex_solutions_from_several_inputs(tmp_path):
    problem = {
        "name": "helmholtz",
        "grid": [9, 9],
        "boundary": "absorbing",
        "options": {"wavenumber": 3},
    }
    mixture = {"x": ["k", "f"], "y": "u", "leaves": 1, "expert": "coefficient", "steps": 10}
    sizes = {"data": {"samples": 40}, "benchmark": {"systems": 4, "tolerances": [1e-3]}}
    job.run(Config.of(problem=problem, mixture=mixture, **sizes), str(tmp_path), LocalRunner())
    model = dm.load(tmp_path / "model")
    assert [side["key"] for side in model.info()["inputs"]] == ["k", "f"]
    assert model.predict(model.problem.draw(2, 0)).is_complex()

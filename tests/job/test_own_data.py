"""Jobs on the user's own files and simulator."""

import csv
import json

import numpy as np
import psutil
import pytest
import yaml

import distmono as dm
from distmono import files, job
from distmono.cli import main
from distmono.work.local_runner import LocalRunner

MIXTURE = {"leaves": 1, "expert": "coefficient", "steps": 600}
SIMULATOR = """
import os, pathlib, subprocess, time
import numpy as np

def rod(rng, points, faults=False):
    number = rng.bit_generator.seed_seq.entropy[1]
    with open(pathlib.Path(__file__).with_name("calls"), "a") as calls:
        print(number, file=calls)
    x = rng.normal(size=3) @ np.sin(np.outer([1, 2, 3], np.linspace(0, 3, points)))
    if faults and number == 0:
        raise ArithmeticError("the mesh is tangled")
    if faults and number == 3:
        os.kill(os.getpid(), 11)
    if faults and number == 5:
        print(subprocess.Popen(["sleep", "60"]).pid, file=open(__file__ + ".pid", "w"), flush=True)
        time.sleep(60)
    if faults and number == 7:
        x[2] = np.nan
    if faults and number == 8:
        x = x[1:]
    return {"x": x, "y": x.cumsum()}

def broken(rng):
    return rng.no_such_method()
"""


def configured(folder, data, **others):
    (folder / "physics.py").write_text(SIMULATOR)
    (folder / "job.yaml").write_text(yaml.safe_dump({"data": data, "mixture": MIXTURE} | others))
    return job.read_config(str(folder / "job.yaml"))


def run(config, out, runner=None):
    job.claim(config, str(out), overwrite=False)
    return job.run(config, str(out), runner or LocalRunner())


def test_failed_samples_are_recorded_and_a_stopped_simulation_resumes(tmp_path):
    options = {"points": 12, "faults": True}
    data = {"simulator": "physics:rod", "samples": 80, "seed": 4, "options": options, "timeout": 3}
    config, out = configured(tmp_path, data), tmp_path / "out"

    def stop(label, done, total):
        if done == 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(config, out, LocalRunner(stop))
    summary = run(config, out)
    # The first and last stored samples are checked, and the failures are tried again.
    calls = [*range(30), 1, 29, 0, 3, 5, 7, *range(30, 80)]
    assert (tmp_path / "calls").read_text().split() == [str(n) for n in calls]
    failed = {f["sample"]: f["reason"] for f in json.loads((out / "failures.json").read_text())}
    causes = {0: "mesh is tangled (physics.py", 3: "Segmentation", 5: "than 3 s", 7: "NaN", 8: "11"}
    assert failed.keys() == causes.keys()
    assert all(cause in failed[number] for number, cause in causes.items())
    assert "failed on 5" in summary[0]
    assert "on 7 unseen" in summary[1]
    started = int((tmp_path / "physics.py.pid").read_text())
    assert not psutil.pid_exists(started) or psutil.Process(started).status() == "zombie"

    waves = np.sin(np.outer([1, 2, 3], np.linspace(0, 3, 12)))
    x = [np.random.default_rng([4, n]).normal(size=3) @ waves for n in range(80) if n not in failed]
    np.testing.assert_allclose(files.read_arrays(str(out / "data.parquet"))["x"], x)
    y = np.cumsum(x, 1)
    assert np.linalg.norm(dm.load(out / "model").predict(np.array(x)) - y) < 0.2 * np.linalg.norm(y)
    stored = [path.read_bytes() for path in (out / "model").rglob("*") if path.is_file()]
    assert not any(b"physics" in content for content in stored)


def test_a_simulator_that_always_fails_stops_the_job_and_is_asked_again_once_mended(tmp_path):
    config = configured(tmp_path, {"simulator": "physics:broken", "samples": 40})
    with pytest.raises(dm.InputError, match=r"first 32 samples: AttributeError.*physics.py, line"):
        run(config, tmp_path / "out")
    mended = SIMULATOR.replace("rng.no_such_method()", "rod(rng, 8)")
    (tmp_path / "physics.py").write_text(mended)
    assert "failed" not in run(config, tmp_path / "out")[0]


@pytest.mark.parametrize("names", [["all.npz"], ["first.npz", "second.h5"]])
def test_a_job_trains_on_files_and_tests_on_samples_that_it_kept_back(names, tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 3)) @ np.sin(np.outer([1, 2, 3], range(17)) / 6)
    y = x.cumsum(1)
    y[90:] *= -1  # A model that never saw these is wrong on them by twice their size.
    for name, rows in zip(names, np.array_split(range(100), len(names)), strict=True):
        files.write_arrays(str(tmp_path / name), {"a": x[rows], "u": y[rows]})
    summary = run(configured(tmp_path, {"files": names, "stride": 2}), tmp_path / "out")
    assert "on 10 unseen" in summary[0]
    assert 190 < float(summary[0].split()[1].rstrip("%")) < 210
    assert dm.load(tmp_path / "out/model").predict(x[:2, ::2]).shape == (2, 9)


def test_a_job_tests_on_whole_groups(tmp_path):
    x = np.random.default_rng(0).normal(size=(105, 3))
    arrays = {"x": x, "y": x.cumsum(1), "run": np.arange(105) // 7}
    for name, rows in (("first.npz", slice(50)), ("second.npz", slice(50, None))):
        files.write_arrays(str(tmp_path / name), {key: a[rows] for key, a in arrays.items()})
    mixture = MIXTURE | {"steps": 5, "x": "x", "y": "y", "groups": "run"}
    config = configured(tmp_path, {"files": ["first.npz", "second.npz"]}, mixture=mixture)
    assert "on 7 unseen" in run(config, tmp_path / "out")[0]

    files.write_arrays(str(tmp_path / "mixed.npz"), arrays | {"run": np.arange(105) % 7})
    with pytest.raises(dm.InputError, match="store each group's samples together"):
        run(configured(tmp_path, {"files": "mixed.npz"}, mixture=mixture), tmp_path / "mixed")


def test_a_job_that_an_earlier_version_began_carries_on(tmp_path):
    config = job.Config.of(problem={"name": "darcy", "grid": [9, 9]}, mixture=MIXTURE)
    record = config.model_dump(mode="json") | {"data": {"samples": 4000, "seed": 0}}
    files.write_json(str(tmp_path / "job.json"), record)
    job.claim(config, str(tmp_path), overwrite=False)
    assert (tmp_path / "job.json").exists()


@pytest.mark.parametrize(
    ("data", "others", "message"),
    [
        ({"simulator": "physics.py:rod"}, {}, "module:function"),
        ({"simulator": "physic:rod"}, {}, "No module named 'physic'"),
        ({"simulator": "physics:np"}, {}, "not a function"),
        ({"files": "absent.npz"}, {}, "does not exist"),
        ({"files": "a.npz", "samples": 10}, {}, "samples does not go with files"),
        ({"files": "out/data.parquet"}, {}, "its own data"),
        ({"timeout": 3}, {}, "only with simulator"),
        ({}, {}, "add a problem"),
        ({"simulator": "physics:rod"}, {"coarse": {}}, "add a problem"),
    ],
)
def test_a_bad_source_is_refused_before_any_work(data, others, message, tmp_path, capsys):
    (tmp_path / "physics.py").write_text(SIMULATOR)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"data": data, "mixture": {}} | others))
    with pytest.raises(SystemExit):
        main(["run", str(tmp_path / "job.yaml"), "--out", str(tmp_path / "out")])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_job_on_trajectories_reports_the_error_of_roll_outs(tmp_path):
    for seed in (0, 1):
        start, rate = np.random.default_rng(seed).uniform(1, 2, (2, 20))
        u = start[:, None] * np.exp(-0.1 * rate[:, None] * np.arange(5))
        np.savez(tmp_path / f"{seed}.npz", u=u, rate=rate)
    mixture = {"trajectories": "u", "x": "rate", "expert": "interpolant"}
    run(configured(tmp_path, {"files": ["0.npz", "1.npz"]}, mixture=mixture), tmp_path / "out")
    assert "roll-outs against their length" in (tmp_path / "out/report.html").read_text()
    with open(tmp_path / "out/results.csv") as table:
        rows = [row for row in csv.DictReader(table) if row["section"] == "roll-out"]
    assert [row["step"] for row in rows] == ["1", "2", "3", "4"]
    assert float(rows[-1]["mean_error"]) < 1e-3

"""A job removes only its own files, and carries on only with the inputs that it began with."""

from dataclasses import dataclass

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import distmono as dm
from distmono import files, job, problems
from distmono.problems import sources
from distmono.work.local_runner import LocalRunner

MIXTURE = {"leaves": 1, "expert": "coefficient", "steps": 5}
DARCY = {"name": "darcy", "grid": [5, 5]}
SIMULATOR = """
import material

def rod(rng):
    x = rng.normal(size=4)
    return {"x": x, "y": material.respond(x, rng.bit_generator.seed_seq.entropy[1])}
"""


class StopsAtTraining(LocalRunner):
    def train(self, label, fits):
        raise KeyboardInterrupt


def run(config, out, overwrite=False, runner=None):
    job.claim(config, str(out), overwrite)
    return job.run(config, str(out), runner or LocalRunner())


def begin(config, out, runner=None):
    with pytest.raises(KeyboardInterrupt):
        run(config, out, runner=runner or StopsAtTraining())


def refused(config, out, cause):
    with pytest.raises(dm.InputError, match=f"cannot carry on: .*{cause}.*--overwrite"):
        job.claim(config, str(out), overwrite=False)


def paths_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def on_a_file(folder, factor=2.0):
    x = np.random.default_rng(0).normal(size=(40, 4))
    files.write_arrays(str(folder / "pairs.npz"), {"x": x, "y": factor * x})
    return job.Config.of(data={"files": str(folder / "pairs.npz")}, mixture=MIXTURE)


def on_a_simulator(folder, response):
    (folder / "physics.py").write_text(SIMULATOR)
    (folder / "material.py").write_text(f"def respond(x, number):\n    return {response}\n")
    data = {"simulator": "physics:rod", "samples": 20, "folder": str(folder)}
    return job.Config.of(data=data, mixture=MIXTURE)


@pytest.mark.parametrize(
    "name", ["work/mesh.msh", "tensorboard/run", "results.csv", "data.parquet", "job.json"]
)
def test_a_folder_that_held_no_job_loses_nothing(name, tmp_path):
    files.write_bytes(str(tmp_path / name), b'{"mine": 1}')
    with pytest.raises(dm.InputError, match=f"holds {name.partition('/')[0]}"):
        job.claim(job.Config.of(problem=DARCY, mixture=MIXTURE), str(tmp_path), overwrite=True)
    assert paths_in(tmp_path) == {name}


def test_files_that_a_user_put_among_a_jobs_outlast_it(tmp_path):
    config, out = on_a_file(tmp_path), tmp_path / "out"
    run(config, out)
    assert not (out / "work").exists()
    assert any(path.startswith("tensorboard/") for path in paths_in(out))
    model = {path for path in paths_in(out) if path.startswith("model/")}
    mine = {"work/mesh.msh", "tensorboard/a/b/events.out.tfevents.1", "data.parquet", "model/.env"}
    for name in mine:
        files.write_bytes(str(out / name), b"mine")
    job.claim(config, str(out), overwrite=True)
    assert paths_in(out) == {"job.json", *model, *mine}
    run(config, out)
    assert paths_in(out) >= mine


def test_a_job_does_not_replace_its_data_through_a_link(tmp_path):
    files.write_arrays(f"{tmp_path}/out/data.parquet", {"x": np.eye(20), "y": np.eye(20)})
    (tmp_path / "link").symlink_to(tmp_path / "out")
    config = job.Config.of(data={"files": f"{tmp_path}/link/data.parquet"}, mixture=MIXTURE)
    with pytest.raises(dm.InputError, match="its own data"):
        job.claim(config, str(tmp_path / "out"), overwrite=True)


def test_a_file_is_known_by_its_content(tmp_path):
    config, out = on_a_file(tmp_path), tmp_path / "out"
    begin(config, out)
    job.claim(on_a_file(tmp_path), str(out), overwrite=False)
    refused(on_a_file(tmp_path, factor=-3.0), out, r"pairs\.npz has changed")
    run(config, out, overwrite=True)
    run(config, tmp_path / "fresh")
    resumed, fresh = (dm.load(one / "model").predict(np.eye(4)) for one in (out, out / "../fresh"))
    np.testing.assert_array_equal(resumed, fresh)


@pytest.mark.parametrize("finished_simulating", [False, True])
def test_a_simulator_is_known_by_what_it_makes(finished_simulating, tmp_path):
    def stop(label, done, total):
        if done == 10:
            raise KeyboardInterrupt

    out = tmp_path / "out"
    config = on_a_simulator(tmp_path, "x")
    begin(config, out, None if finished_simulating else LocalRunner(stop))
    (out / "work/inputs.json").unlink()  # as in a job that the first release began
    refused(on_a_simulator(tmp_path, "2.5 * x"), out, "another y for sample 0")
    with pytest.raises(KeyboardInterrupt):
        run(config, out, overwrite=True, runner=StopsAtTraining())
    stored = files.read_arrays(str(out / "data.parquet"))
    np.testing.assert_array_equal(stored["y"], 2.5 * stored["x"])


def test_a_failure_that_was_mended_is_a_change(tmp_path):
    out = tmp_path / "out"
    begin(config := on_a_simulator(tmp_path, "x if number != 6 else 1 / 0"), out)
    job.claim(config, str(out), overwrite=False)
    refused(on_a_simulator(tmp_path, "x"), out, "makes sample 6")


@pytest.fixture
def mend(monkeypatch):
    """Register the problem `mended`, and return a function that changes its code's results."""
    factor = [1.0]

    @dataclass(frozen=True)
    class Mended(dm.Darcy):
        name = "mended"

        def draw(self, count, seed):
            fields = super().draw(count, seed)
            return fields | {"a": factor[0] * fields["a"]}

    find = problems.find
    monkeypatch.setattr(problems, "find", lambda name: Mended if name == "mended" else find(name))
    return lambda: factor.insert(0, 1.01)


@pytest.mark.parametrize("part", [{"mixture": MIXTURE, "data": {"samples": 20}}, {"hybrid": {}}])
def test_a_problem_is_known_by_what_it_makes(part, mend, tmp_path):
    config = job.Config.of(problem=DARCY | {"name": "mended"}, **part)
    begin(config, tmp_path)
    job.claim(config, str(tmp_path), overwrite=False)
    identity = sources.identity(config.problem.build())
    mend()
    refused(config, tmp_path, "mended gives another")
    assert sources.identity(config.problem.build()) != identity
    job.claim(config, str(tmp_path), overwrite=True)
    assert paths_in(tmp_path) == {"job.json"}


def test_a_family_is_known_by_its_matrices(tmp_path):
    def family(last):
        scipy.io.mmwrite(tmp_path / "k.mtx", scipy.sparse.diags_array([1.0, 2.0, 3.0, last]))
        options = {"matrices": [f"{tmp_path}/k.mtx"], "f": [1.0] * 4, "ranges": [[1, 2]]}
        return job.Config.of(problem={"name": "family", "options": options}, coarse={"samples": 64})

    begin(family(4.0), tmp_path / "out")
    job.claim(family(4.0), str(tmp_path / "out"), overwrite=False)
    refused(family(5.0), tmp_path / "out", "of the family has changed")

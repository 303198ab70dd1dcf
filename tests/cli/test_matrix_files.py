"""Finite-element programs' files, and tables of weights, through commands, families and jobs."""

from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import distmono as dm
from distmono import files
from distmono.cli import main
from distmono.job.config import read_config

# A bar whose first node is held by Abaqus's penalty, and a spring on its last node alone.
FILES = {
    "bar.mtx": "1,1, 1,1, 1.0e+36\n5,1, 1,1, -1.0\n5,1, 5,1, 2.0\n9,1, 5,1, -1.0\n9,1, 9,1, 1.0\n",
    "spring.mtx": "9,1, 9,1, 1.0\n",
    "load.mtx": "** Assembled nodal loads\n*CLOAD, REAL\n9,1, 6.0\n",
    "w.csv": "id,S355,S235,notes\n1,9.0,9.0,\n2,2.0,1.0,soft spring\n",
}


@pytest.fixture(autouse=True)
def among_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    stiffness = scipy.sparse.csc_array(np.diag([1.0, 2, 4]))
    arrays = {"Q": [[0.0], [12], [48]], "R": [[1.0, 2], [3, 4]]}
    scipy.io.savemat("m.mat", {"K": stiffness, "M": 2 * stiffness} | arrays)


def result_of(line):
    with pytest.raises(SystemExit) as stop:
        main([*line.split(), "--out", "out.npz", "--overwrite"])
    assert stop.value.code == 0
    return files.read_arrays("out.npz")


@pytest.mark.parametrize("line", ["bar.mtx --rhs load.mtx", "m.mat:M --rhs m.mat:Q"])
def test_a_matrix_and_its_load(line):
    wanted = [0, 6, 12] if line.startswith("bar") else [0, 3, 6]
    np.testing.assert_allclose(result_of(f"solve {line}")["u"].ravel(), wanted, atol=1e-7)


def test_a_family_from_abaqus_is_solved_for_a_table_of_weights():
    family = dm.Family(["bar.mtx", "spring.mtx"], "load.mtx", ranges=[(1, 10)] * 2)
    dm.fit_coarse(family, rtol=1e-8, leaves=1, samples=32).save("model")
    solved = result_of("solve w.csv --model model --samples 1:2")["u"]
    predicted = result_of("predict model w.csv --samples 1:2")["y"]
    for u in (solved, predicted):
        np.testing.assert_allclose(u.ravel(), [0, 1.5, 3], atol=1e-6)


def test_a_job_names_arrays_in_the_files_beside_it(tmp_path, monkeypatch):
    options = '{matrices: ["m.mat:K", "m.mat:M"], f: "m.mat:Q", ranges: "m.mat:R"}'
    Path("job.yaml").write_text(f"problem: {{name: family, options: {options}}}\ncoarse: {{}}\n")
    monkeypatch.chdir(tmp_path.parent)
    family = dm.Family(**read_config(str(tmp_path / "job.yaml")).problem.options)
    assert family.f.tolist() == [0, 12, 48]
    assert family.ranges.tolist() == [[1, 2], [3, 4]]

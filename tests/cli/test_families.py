"""A family's named parameters and outputs, through the commands and a job's file."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import spsolve

import distmono as dm
from distmono import files
from distmono.cli import main
from distmono.job import folder, inputs
from distmono.job.config import read_config
from distmono.pipelines import file_solves
from distmono.problems.membrane import Membrane

OUTSIDE, INSIDE, MASS = Membrane(12).family().matrices
N = MASS.shape[0]
LOAD = MASS @ np.linspace(1, 2, N)
OUTPUTS = np.stack([MASS @ np.ones(N), np.eye(N)[60]])
NAMED = {"parameters": {"E": (1, 10), "c": (0, 9)}, "formulas": [1, "E", "c**2"]}
E, C = np.linspace(1, 10, 150), np.linspace(9, 0, 150)
U = np.array([spsolve(OUTSIDE + e * INSIDE + c**2 * MASS, LOAD) for e, c in zip(E, C, strict=True)])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    family = dm.Family([OUTSIDE, INSIDE, MASS], LOAD, outputs=OUTPUTS, **NAMED)
    path = tmp_path_factory.mktemp("family") / "model"
    dm.fit_coarse(family, rtol=1e-6, leaves=4, samples=1024).save(path)
    return path


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    """Run a command beside a table of parameters, and return what it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distmono.cli.options.connect", None)  # None of them may start Ray.
    pd.DataFrame({"run": range(150), "c": C, "note": "a, b", "E [GPa]": E}).to_csv("p.csv")

    def command(line, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(line.replace("MODEL", str(model)).split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed.err if status else printed.out

    return command


def test_a_table_of_parameters_gives_a_table_of_verified_outputs(run, monkeypatch):
    monkeypatch.setattr(file_solves, "_KEPT_VALUES", 1)  # It takes three blocks.
    run("solve p.csv --model MODEL --rtol 1e-5 --no-field --error --out o.csv")
    table = pd.read_csv("o.csv")
    assert " ".join(table) == "outputs_0 outputs_1 status residual steps method error"
    np.testing.assert_allclose(table.iloc[:, :2], U @ OUTPUTS.T, rtol=1e-5)
    assert table["method"].str.startswith("coarse").all()
    assert (table["steps"] == 0).all()
    run("solve p.csv --model MODEL --out u.h5")
    found = files.read_arrays("u.h5")
    assert "error" not in found
    np.testing.assert_allclose(found["u"], U, rtol=1e-6)
    np.testing.assert_allclose(found["outputs"], U @ OUTPUTS.T, rtol=1e-6)


def test_outputs_in_time_use_the_familys_own_capacity(run):
    """In the eigenvectors of the pencil, a constant load has a closed form."""
    terms = [OUTSIDE, INSIDE, MASS]
    family = dm.Family(terms, LOAD, outputs=OUTPUTS, capacity=MASS, **NAMED)
    dm.Model(problem=family).save("heat")
    run("solve p.csv --samples 0:2 --model heat --times 0.01,0.02 --dt 1e-4 --no-field --out o.npz")
    found = files.read_arrays("o.npz")
    assert "u" not in found
    matrix = (OUTSIDE + E[1] * INSIDE + C[1] ** 2 * MASS).toarray()
    rates, modes = scipy.linalg.eigh(matrix, MASS.toarray())
    growth = (1 - np.exp(-np.outer([0.01, 0.02], rates))) / rates
    exact = (growth * (LOAD @ modes)) @ (OUTPUTS @ modes).T
    np.testing.assert_allclose(found["outputs"][1], exact, rtol=1e-4)


def test_every_layout_of_the_inputs_gives_the_same_predictions(run):
    np.savez("named.npz", c=C, other=np.ones((3, 3)), E=E)
    np.savez("weights.npz", weights=np.c_[E**0, E, C**2])
    np.savez("table.npz", parameters=np.c_[E, C], u=U)
    np.save("plain.npy", np.c_[E, C])
    np.savetxt("plain.csv", np.c_[E, C], delimiter=",")
    scipy.io.savemat("own.mat", {"young": E, "decay": C, "P": np.c_[E, C]})
    pd.DataFrame({"c": C, "E": E}).to_parquet("p.parquet")
    sources = ["p.csv", "p.parquet", "named.npz", "weights.npz", "table.npz", "plain.npy"]
    for source in [*sources, "plain.csv", "own.mat --x young --x decay", "own.mat:P"]:
        run(f"predict MODEL {source} --no-field --out o.npz --overwrite")
        found = files.read_arrays("o.npz")
        assert list(found) == ["outputs", "leaf", "unfamiliar", "error"]
        np.testing.assert_allclose(found["outputs"], U @ OUTPUTS.T, rtol=1e-4)


def test_a_mixture_of_named_numbers_reads_its_columns_by_name(run):
    family = dm.Family([OUTSIDE, INSIDE], LOAD, parameters={"E1": (1, 10), "E2": (1, 10)})
    x, y = family.pair
    mixture = dm.fit(family.sample(64, 0), x=x, y=y, leaves=1, steps=5)
    mixture.save("mixture")
    Path("two.csv").write_text("id,E2 [GPa],E1\n1,2,3\n2,9,1.5\n")
    run("predict mixture two.csv --out y.npz")
    wanted = mixture.predict({"E1": np.array([3, 1.5]), "E2": np.array([2.0, 9])})
    np.testing.assert_allclose(files.read_arrays("y.npz")["y"], wanted, rtol=1e-5)


def test_a_misspelt_column_is_never_taken_by_its_place(run):
    Path("bad.csv").write_text("E,k\n1,2\n3,4\n")
    for line in ("predict MODEL bad.csv", "solve bad.csv --model MODEL"):
        assert "no values for c; found E, k" in run(f"{line} --no-field --out o.csv", 2)
    assert "has outputs" in run("solve p.csv --problem darcy --no-field --out o.csv", 2)
    assert not Path("o.csv").exists()


@pytest.mark.parametrize("out", ["pairs.csv --no-field", "pairs.npz"])
def test_generated_pairs_are_evaluated(run, out):
    run(f"generate MODEL --samples 100 --out {out}")
    errors = json.loads(run(f"evaluate MODEL {out} --json"))
    assert errors["samples"] == 100
    assert 0 < errors["worst_error"] < 1e-4
    assert ("u" in files.read_arrays(out.split()[0])) == (out == "pairs.npz")


def test_a_result_that_will_not_fit_is_refused_at_its_first_block(run, monkeypatch):
    np.savez("many.npz", E=np.full(200_000, 2.0), c=1)
    monkeypatch.setattr("distmono.core.memory.available", lambda: 200 * 2**20)
    assert "written whole" in run("predict MODEL many.npz --out y.npz", 2)


def test_info_names_the_parameters_and_counts_the_leaves(run):
    shown = " ".join(run("info MODEL").split())
    for line in ("parameters E 1 to 10, c 0 to 9", "formulas 1, E, c**2", "outputs 2", "bases 1,"):
        assert line in shown
    assert json.loads(run("info MODEL --json"))["inputs"][0]["labels"] == ["E", "c"]


@pytest.mark.parametrize(
    "name", ["m.mat:C", "m.mat:S", "m.mat:T", "s.mtx", "d.mtx", "s.npz", "d.npz", "r.csv", "t.csv"]
)
@pytest.mark.parametrize("dense_values", [1 << 22, 50])
def test_outputs_come_from_any_file(name, dense_values, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distmono.files.matrices._DENSE_VALUES", dense_values)
    sparse = scipy.sparse.csc_array(OUTPUTS)
    scipy.io.savemat("m.mat", {"C": OUTPUTS, "S": sparse, "T": sparse.T})
    scipy.io.mmwrite("s.mtx", sparse)
    scipy.io.mmwrite("d.mtx", OUTPUTS)
    scipy.sparse.save_npz("s.npz", sparse)
    np.savez("d.npz", outputs=OUTPUTS, f=LOAD)
    np.savetxt("r.csv", OUTPUTS, delimiter=",")
    pd.DataFrame({"mean": OUTPUTS[0], "tip": OUTPUTS[1]}).to_csv("t.csv")
    np.testing.assert_allclose(dm.Family([MASS], LOAD, outputs=name).outputs.toarray(), OUTPUTS)


def test_a_job_finds_its_outputs_beside_it_and_notices_a_change(tmp_path):
    scipy.io.savemat(tmp_path / "m.mat", {"K": OUTSIDE + INSIDE, "M": MASS, "f": LOAD})
    np.save(tmp_path / "c.npy", OUTPUTS)
    (tmp_path / "job.yaml").write_text(
        "problem:\n  name: family\n  options:\n    matrices: [m.mat:K, m.mat:M]\n    f: m.mat:f\n"
        "    outputs: c.npy\n    parameters: {w: [1, 2e0], E: [1e-1, 10]}\n"
        "    formulas: [E, (0.1j - 1) * w**2]\ncoarse: {}\n"
    )
    config, out = read_config(str(tmp_path / "job.yaml")), str(tmp_path / "out")
    family = config.problem.build()
    assert family.parameters == {"w": [1, 2], "E": [0.1, 10]}
    assert family.formulas == ["E", "(0.1j - 1) * w**2"]
    folder.begin(config, out)
    inputs.record(config, files.join(out, folder.WORK))
    folder.claim(config, out, overwrite=False)
    np.save(tmp_path / "c.npy", 2 * OUTPUTS)
    with pytest.raises(dm.InputError, match="of the family has changed"):
        folder.claim(config, out, overwrite=False)


def test_complex_numbers_and_flags_are_written_as_plain_columns(tmp_path):
    path, z = str(tmp_path / "t.csv"), np.array([[1 / 3 + 2j], [np.inf - 1e-300j]])
    files.write_arrays(path, {"z": z, "flag": np.array([True, False])})
    table = pd.read_csv(path).to_dict("list")
    assert table == {"z_real_0": [1 / 3, np.inf], "z_imag_0": [2, -1e-300], "flag": [1, 0]}
    for arrays, message in [({"u": np.ones((1, 20_000))}, "limit is 16,384"), ({"a": 1}, "row")]:
        with pytest.raises(dm.InputError, match=message):
            files.write_arrays(path, arrays)

import numpy as np
import pytest
import scipy.io
import torch

import distmono as dm
from distmono import files
from distmono.cli import main


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def status_of(line, *more):
    with pytest.raises(SystemExit) as stop:
        main([*line.split(), *map(str, more)])
    return stop.value.code


@pytest.mark.parametrize("suffix", ["npz", "h5", "parquet"])
def test_generated_data_is_solved_in_blocks(suffix, monkeypatch):
    monkeypatch.setattr("distmono.problems.field_file.POINTS_IN_A_BLOCK", 500)
    assert (
        status_of(f"generate darcy --grid 17x12 --samples 5 --set values=1,50 --out d.{suffix}")
        == 0
    )
    assert status_of(f"solve d.{suffix} --problem darcy --out u.{suffix}") == 0
    data, solved = files.read_arrays(f"d.{suffix}"), files.read_arrays(f"u.{suffix}")
    assert set(np.unique(data["a"])) == {1, 50}
    assert solved["status"].tolist() == ["converged"] * 5
    assert np.array_equal(solved["u"], dm.solve(dm.Darcy(dm.Grid((17, 12))).system(data["a"], 1)).u)


def test_sides_extent_and_boundary_data():
    np.savez("in.npz", F=np.zeros((2, 1, 9, 4)), boundary=np.ones((9, 4)))
    line = "solve in.npz --problem poisson --boundary dirichlet:neumann,periodic --extent 2x1"
    assert status_of(line, "--out", "u.npz") == 0
    np.testing.assert_allclose(np.load("u.npz")["u"][1, :, 0], np.linspace(1, 3, 9))


def test_real_masks_reproduce_their_pressures(real_data):
    path = real_data / "darcy" / "darcy_test_32.pt"
    line = "solve --problem darcy --values 1 19 --f 50 --placement near-end --out u.npz"
    assert status_of(line, path) == 0
    u, y = np.load("u.npz")["u"], torch.load(path)["y"].numpy()
    assert np.linalg.norm(u - y) < 0.15 * np.linalg.norm(y)


@pytest.mark.parametrize("shape", [(67,), (67, 1), (67, 300)])
def test_a_matrix_file(real_data, shape):
    path, f = real_data / "matrices" / "west0067.mtx", np.random.default_rng(0).normal(size=shape)
    np.save("b.npy", f)
    assert status_of("solve --rhs b.npy --out u.npz", path) == 0
    np.testing.assert_allclose(scipy.io.mmread(path) @ np.load("u.npz")["u"], f, atol=1e-8)


def test_a_miss_writes_results_and_exits_with_3(capsys):
    np.save("f.npy", np.ones((2, 8, 8)))
    assert status_of("solve f.npy --problem poisson --boundary periodic --out u.npz") == 3
    assert np.load("u.npz")["status"].tolist() == ["inconsistent"] * 2
    assert "outside its range" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arrays", "flags", "message"),
    [
        ({"a": -np.ones((2, 5, 5))}, "--problem darcy --f 1", "in.npz: a must be positive"),
        ({"a": np.ones((2, 5, 5))}, "--problem darcy", "has no field f"),
        ({"x": np.ones((2, 5, 5), bool)}, "--problem darcy --f 1", "--values FALSE TRUE"),
        ({"a": np.ones((2, 5, 5)), "f": np.ones((3, 5, 5))}, "--problem darcy", "must match"),
        ({"f": np.ones(5)}, "--problem poisson", "an axis of samples"),
        ({"f": np.ones((2, 5))}, "--problem poison", "did you mean poisson"),
        ({"f": np.ones((2, 5))}, "--problem poisson --rtol -1", "rtol"),
        ({"f": np.ones((2, 5))}, "", "either --problem"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(arrays, flags, message, capsys):
    np.savez("in.npz", **arrays)
    assert status_of(f"solve in.npz --out u.npz {flags}") == 2
    assert message in capsys.readouterr().err
    assert files.listdir(".") == ["in.npz"]


@pytest.mark.parametrize(("f", "flags"), [(None, "--shape 7x9 --f 1"), (7, "--samples 0:1")])
def test_one_field_is_not_taken_for_a_batch_of_lines(f, flags):
    darcy = dm.Darcy(dm.Grid((7, 9)))
    a = darcy.draw(1, 0)["a"][0].numpy()
    np.savez("one.npz", a=a, **({"f": np.ones((f, 7, 9))} if f else {}))
    assert status_of(f"solve one.npz --problem darcy --out u.npz {flags}") == 0
    np.testing.assert_allclose(np.load("u.npz")["u"], dm.solve(darcy.system(a[None], 1)).u)

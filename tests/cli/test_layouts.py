"""Files as people hold them."""

import h5py
import numpy as np
import pytest
import scipy.io
import torch

import distmono as dm
from distmono import files
from distmono.cli import main

DARCY = dm.Darcy(dm.Grid((9, 9)))
A, U = (DARCY.sample(40, 0)[key].float().numpy() for key in "au")


def run(line):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    return stop.value.code


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_csv(path):
    header = ";".join(f"{key}{i}" for key in "au" for i in range(81))
    np.savetxt(
        path, np.c_[A.reshape(40, -1), U.reshape(40, -1)], "%.17g", ";", "\r\n", header, "", ""
    )


SAVED = {
    "upper.npz": lambda path: np.savez(path, A=A.astype(">i2"), U=np.asfortranarray(U, ">f8")),
    "fno.mat": lambda path: scipy.io.savemat(path, {"coeff": A, "sol": U}),
    "channel.pt": lambda path: torch.save(
        {"x": torch.tensor(A)[:, None], "y": torch.tensor(U)[:, None]}, path
    ),
    "bench.h5": lambda path: files.write_arrays(path, {"nu": A, "tensor": U[:, None]}),
    "table.parquet": lambda path: files.write_arrays(path, {"a": A.astype("u1"), "u": U}),
    "flat.csv": as_csv,
}


@pytest.fixture(scope="module")
def clean():
    return dm.fit({"a": A, "u": U}, expert="coefficient", steps=20)


@pytest.mark.parametrize("name", SAVED)
def test_the_same_data_gives_the_same_results(name, clean):
    SAVED[name](name)
    shape, flag = ((9, 9), "--shape 9x9") if name.endswith("csv") else (None, "")
    model = dm.fit(files.Excerpt(name, shape=shape), expert="coefficient", steps=20)
    assert np.array_equal(model.predict(A).reshape(U.shape), clean.predict(A))
    clean.save("model")
    assert run(f"predict model {name} {flag} --out y.npz") == 0
    np.testing.assert_allclose(np.load("y.npz")["y"], clean.predict(A), atol=1e-8)
    assert run(f"solve {name} {flag} --problem darcy --f 1 --out u.npz") == 0
    assert np.array_equal(np.load("u.npz")["u"], dm.solve(DARCY.system(A, 1)).u)


def test_a_stride_and_a_range_of_samples(capsys):
    np.savez("in.npz", a=A, f=np.ones((9, 9)))
    assert run("solve in.npz --problem darcy --stride 2 --samples -5:-2 --out u.npz") == 0
    expected = dm.solve(dm.Darcy(dm.Grid((5, 5))).system(A[-5:-2, ::2, ::2], 1)).u
    assert np.array_equal(np.load("u.npz")["u"], expected)
    for flag, message in [("--stride 3", "move the boundary"), ("--samples 0:41", "within the 40")]:
        assert run(f"solve in.npz --problem darcy {flag} --out v.npz") == 2
        assert message in capsys.readouterr().err


def test_a_time_slice():
    paths = np.random.default_rng(0).normal(size=(6, 7, 16))
    files.write_arrays("whole.h5", {"tensor": paths})
    files.write_arrays("pair.h5", {"x": paths[:, 0], "y": paths})
    for name in ("whole.h5", "pair.h5"):
        found = files.read_arrays(files.Excerpt(name, (1, 4), stride=2, time=-2))
        assert np.array_equal(found["x"], paths[1:4, 0, ::2])
        assert np.array_equal(found["y"], paths[1:4, -2, ::2])
    with pytest.raises(dm.InputError, match=r"whole\.h5.*has 7 times"):
        files.read_arrays(files.Excerpt("whole.h5", time=7))
    with pytest.raises(dm.InputError, match=r"tensor \(6, 7, 16\).*--time"):
        dm.fit("whole.h5")


def test_coordinates_at_cell_centres_set_the_domain():
    errors = []
    for n in (16, 32):
        x, y = (np.arange(n) + 0.5) * 2 / n - 1, (np.arange(n) + 0.5) * 3 / n
        u = np.cos(np.pi * x / 2)[:, None] * np.sin(np.pi * y / 3)
        with h5py.File(f"{n}.h5", "w") as file:
            file["f"], file["x-coordinate"], file["y-coordinate"] = [np.pi**2 * 13 / 36 * u], x, y
        assert run(f"solve {n}.h5 --problem poisson --out u{n}.npz") == 0
        assert np.load(f"u{n}.npz")["steps"] == [1]
        errors.append(abs(np.load(f"u{n}.npz")["u"] - u).max())
    assert run("solve 32.h5 --problem poisson --stride 2 --out v.npz") == 2
    with h5py.File("32.h5", "a") as file:
        del file["y-coordinate"]
    assert run("solve 32.h5 --problem poisson --out v.npz") == 2
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.02)


def test_boundary_data_at_cell_centres_is_exact_for_a_line():
    grid = dm.Grid((6, 4), [("dirichlet", "neumann"), "neumann"], placement="centres")
    system = dm.Darcy(grid).system(2, 0, boundary={"x0": 1, "x1": 6})
    u = dm.solve(system, method="multigrid", rtol=1e-12).u
    np.testing.assert_allclose(u[:, 2], 1 + 3 * grid.points(0))

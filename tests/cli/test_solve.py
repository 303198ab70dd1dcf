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
    monkeypatch.setattr("distmono.pipelines.field_file.POINTS_IN_A_BLOCK", 500)
    assert (
        status_of(f"generate darcy --grid 17x12 --samples 5 --set values=1,50 --out d.{suffix}")
        == 0
    )
    assert status_of(f"solve d.{suffix} --problem darcy --out u.{suffix}") == 0
    data, solved = files.read_arrays(f"d.{suffix}"), files.read_arrays(f"u.{suffix}")
    assert set(np.unique(data["a"])) == {1, 50}
    assert solved["status"].tolist() == ["converged"] * 5
    assert np.array_equal(solved["u"], dm.solve(dm.Darcy(dm.Grid((17, 12))).system(data["a"], 1)).u)


def test_a_file_named_by_a_number_is_no_constant():
    np.save("16.npy", a := 1 + np.random.default_rng(0).random((2, 9, 9)))
    assert status_of("solve 16.npy --problem darcy --f 1 --out u.npz") == 0
    assert np.array_equal(np.load("u.npz")["u"], dm.solve(dm.Darcy(dm.Grid((9, 9))).system(a, 1)).u)


def test_sides_extent_and_boundary_data():
    np.savez("in.npz", F=np.zeros((2, 1, 9, 4)), boundary=np.ones((9, 4)))
    line = "solve in.npz --problem poisson --boundary dirichlet:neumann,periodic --extent 2x1"
    assert status_of(line, "--out", "u.npz") == 0
    np.testing.assert_allclose(np.load("u.npz")["u"][1, :, 0], np.linspace(1, 3, 9))


def test_a_real_reservoir_keeps_its_flow_under_a_datum_in_si_units(real_data):
    data = np.load(real_data / "media" / "spe10.npz")
    kx, kz = (np.moveaxis(data[name], 2, 0)[:16] * 9.869e-16 for name in ("kx_md", "kz_md"))
    np.savez("rock.npz", kx=kx, kz=kz)
    line = "solve rock.npz --problem darcy --coefficient kz,kx --f 0 --mean harmonic --flux"
    line += " --boundary neumann,dirichlet --placement centres --extent 51.816x670.56"
    for datum in (0, 3e7):
        sides = f"--field boundary_y0={datum + 1e3} --field boundary_y1={datum}"
        assert status_of(f"{line} {sides} --out {datum:.0f}.npz") == 0
    low, high = (np.load(name)["flux_y1"] for name in ("0.npz", "30000000.npz"))
    np.testing.assert_allclose(high, low, rtol=1e-6)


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
        ({"a": -np.ones((2, 5, 5))}, "--problem darcy --f 1", "in.npz: a must be zero or positive"),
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


ROCK = np.random.default_rng(0).lognormal(size=(2, 3, 9, 7))
WELLS = np.where(np.arange(63).reshape(9, 7) == 30, 2.0, np.nan)
CELLS = dm.Grid((9, 7), ["dirichlet", "neumann"], placement="centres")
ON_CELLS = "--boundary dirichlet,neumann --placement centres --out u.npz"


@pytest.mark.parametrize("suffix", ["npz", "h5"])
def test_axes_wells_sides_and_fluxes_from_a_file(suffix, monkeypatch):
    monkeypatch.setattr("distmono.pipelines.field_file.POINTS_IN_A_BLOCK", 130)
    side = np.arange(21.0).reshape(3, 7)
    files.write_arrays(
        f"in.{suffix}", {"kx": ROCK[0], "kz": ROCK[1], "Fixed": WELLS, "boundary_x1": side}
    )
    line = f"solve in.{suffix} --problem darcy --coefficient kx,kz --f 0 --field boundary_x0=5"
    assert status_of(f"{line} --flux --error {ON_CELLS}") == 0
    system = dm.Darcy(CELLS).system(
        {"x": ROCK[0], "y": ROCK[1]}, 0, boundary={"x0": 5, "x1": side}, fixed=WELLS
    )
    wanted, found = dm.solve(system), np.load("u.npz")
    np.testing.assert_allclose(found["u"], wanted.u, atol=1e-6)
    np.testing.assert_allclose(found["flux_fixed"], wanted.flux("fixed"), rtol=1e-6)
    assert found["error"].max() < 1e-7


def test_the_effective_tensor_and_transport_in_time_from_a_file():
    np.savez("in.npz", a=ROCK[0], v=ROCK[0], v_y=ROCK[1], u0=ROCK[1, 0])
    assert status_of(f"solve in.npz --problem darcy --effective {ON_CELLS}") == 0
    np.testing.assert_allclose(np.load("u.npz")["effective"], dm.Darcy(CELLS).effective(ROCK[0]))
    line = f"solve in.npz --problem transport --times 0.1,0.3 --dt 0.05 {ON_CELLS} --overwrite"
    assert status_of(line) == 0
    system = dm.Transport(CELLS).system(ROCK[0], {"x": ROCK[0], "y": ROCK[1]})
    np.testing.assert_allclose(
        np.load("u.npz")["u"], dm.evolve(system, ROCK[1, 0], [0.1, 0.3], dt=0.05).u
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--coefficient 1,5", "one number or two"),
        ("--field wells=a", "the names are"),
        ("--field u0=1", "without --times"),
        ("--times 1", "times and dt go together"),
        ("--field boundary_x0=a", "its side needs"),
    ],
)
def test_muddled_fields_are_named(options, cause, capsys):
    np.savez("in.npz", a=ROCK[0])
    assert status_of(f"solve in.npz --problem darcy --f 1 {options} --out u.npz") == 2
    assert cause in " ".join(capsys.readouterr().err.split())

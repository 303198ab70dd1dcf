"""Files as other tools write them, and commands that meet on one output."""

import os

import numpy as np
import pytest
import tifffile
import xarray as xr

import distmono as dm
from distmono import files
from distmono.cli import main

RNG = np.random.default_rng(0)
A, SIDE = RNG.uniform(1, 2, (9, 7)), RNG.uniform(1, 2, (4, 7))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def status_of(line):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    return stop.value.code


@pytest.mark.parametrize(
    ("stored", "options", "a", "rows"),
    [
        ({"a": A}, "--shape 9x7", A, slice(None)),
        ({"a": A[None]}, "", A, slice(None)),
        ({"a": A}, "--shape 9x7 --samples 1:3", A, slice(1, 3)),
        ({}, "--shape 9x7 --coefficient 2", 2, slice(None)),
    ],
)
def test_a_batch_held_only_in_one_sides_values(stored, options, a, rows, monkeypatch):
    monkeypatch.setattr("distmono.pipelines.field_file.POINTS_IN_A_BLOCK", 150)
    np.savez("in.npz", boundary_x0=SIDE, **stored)
    assert status_of(f"solve in.npz --problem darcy --f 0 {options} --out u.npz") == 0
    system = dm.Darcy(dm.Grid((9, 7))).system(a, 0, boundary={"x0": SIDE[rows]})
    np.testing.assert_allclose(np.load("u.npz")["u"], dm.solve(system).u, atol=1e-7)


def test_netcdf_coordinates_give_the_domain():
    x, y = np.linspace(0, 4, 9), np.linspace(0, 3, 7)
    xr.DataArray(A, {"x": x, "y": y}, name="permeability").to_netcdf("in.nc")
    assert status_of("solve in.nc --problem darcy --f 1 --out u.npz") == 0
    wanted = dm.solve(dm.Darcy(dm.Grid((9, 7), extent=(4, 3))).system(A[None], 1)).u
    np.testing.assert_allclose(np.load("u.npz")["u"], wanted)


def test_a_tiff_of_layers_has_their_mean_conductivities(capsys):
    layers = np.zeros((6, 5, 5), "u1")
    layers[::2] = 255
    tifffile.imwrite("rock.tif", layers, imagej=True, metadata={"axes": "ZYX"})
    line = "solve rock.tif --problem darcy --values 1 3 --mean harmonic --boundary periodic"
    assert status_of(f"{line} --effective --out k.npz") == 0
    np.testing.assert_allclose(np.load("k.npz")["effective"][0], np.diag([1.5, 2, 2]), atol=1e-7)
    assert capsys.readouterr().err.count("one volume of 6x5x5") == 1


def test_a_second_command_on_one_output_is_refused(capsys):
    line = "generate poisson --grid 9x7 --samples 1 --overwrite --out"
    with files.sole_writer("new/d.npz"):
        assert status_of(f"{line} new/../new/d.npz") == 2
        assert "another command is writing" in capsys.readouterr().err
        assert status_of(f"{line} new/other.npz") == 0
    assert status_of(f"{line} new/d.npz") == 0
    assert status_of(f"{line} never/d.txt") == 2
    assert (os.listdir(), sorted(os.listdir("new"))) == (["new"], ["d.npz", "other.npz"])

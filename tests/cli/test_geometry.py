"""`solve` takes the axes, the directions and the voxel size that a file declares."""

import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import distmono as dm
from distmono.cli import main

RNG = np.random.default_rng(0)
A = RNG.uniform(1, 2, (2, 5, 6, 7))
LINES = {"x": np.linspace(0, 4, 5), "y": np.linspace(0, 2, 6), "z": np.linspace(0, 3, 7)}
MASKS = RNG.random((5, 6, 7)) < 0.6


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def status_of(line):
    with pytest.raises(SystemExit) as stop:
        main(f"solve {line} --out u.npz --overwrite".split())
    return stop.value.code


def solved(line):
    assert status_of(line) == 0
    return dict(np.load("u.npz"))


@pytest.fixture
def refusal(capsys):
    def message_of(line):
        assert status_of(line) == 2
        return capsys.readouterr().err

    return message_of


def test_any_order_and_direction_of_axes_gives_the_same_solution():
    side, v = RNG.uniform(1, 2, (2, 6, 7)), RNG.uniform(0, 1, (5, 6, 7))
    grid = dm.Grid((5, 6, 7), ["dirichlet", ("dirichlet", "neumann"), "neumann"], (4, 2, 3))
    wanted = dm.solve(dm.Transport(grid).system(A, {"y": v}, boundary={"x0": side, "y0": 3}))
    upright = ("sample", "x", "y", "z")
    arrays = {"a": (upright, A), "v_y": (upright[1:], v), "u": (upright, wanted.u)}
    data = xr.Dataset(arrays | {"boundary_x0": (("sample", "y", "z"), side)}, LINES)
    line = "in.nc --problem transport --boundary dirichlet,dirichlet:neumann,neumann --flux"

    @settings(max_examples=12)
    @given(st.permutations("xyz"), st.sets(st.sampled_from("xyz")), st.booleans(), st.booleans())
    def check(order, backwards, by_attribute, classic):
        stored = data.transpose("sample", *order).isel(
            {d: slice(None, None, -1) for d in backwards}
        )
        if by_attribute:
            stored = stored.assign_coords(
                {d: stored[d].assign_attrs(axis=d.upper()) for d in "xyz"}
            )
            stored = stored.rename(x="column", y="row", z="layer")
        stored.to_netcdf("in.nc", engine="scipy" if classic else "netcdf4")
        found = solved(f"{line} --field boundary_y0=3")
        np.testing.assert_allclose(found["u"], stored["u"], atol=1e-6)
        for name in ("x0", "x1", "y0"):
            np.testing.assert_allclose(found[f"flux_{name}"], wanted.flux(name), rtol=1e-5)

    check()


def test_options_go_in_the_order_x_y_for_a_map_of_latitude_and_longitude():
    xr.Dataset({"a": (("lat", "lon"), np.ones((5, 9)))}).to_netcdf("in.nc")
    flow = "--f 0 --boundary dirichlet,neumann --field boundary_x0=1 --extent 4x2 --flux"
    found = solved(f"in.nc --problem darcy {flow}")
    np.testing.assert_allclose(found["u"][0], np.tile(np.linspace(1, 0, 9), (5, 1)), atol=1e-7)
    np.testing.assert_allclose(found["flux_x1"], 2 / 4)


def test_coordinates_in_two_units_need_an_extent(refusal):
    for name, unit in [("same.nc", "metres"), ("mixed.nc", "km")]:
        lines = {"y": ("y", LINES["y"], {"units": "m"}), "x": ("x", LINES["z"], {"units": unit})}
        xr.Dataset({"f": (("y", "x"), A[0, 0])}, lines).to_netcdf(name)
    assert "in km and m; give --extent" in refusal("mixed.nc --problem poisson")
    found = solved("mixed.nc --problem poisson --extent 3x2")["u"]
    np.testing.assert_allclose(found, solved("same.nc --problem poisson")["u"])


def test_a_volume_and_its_slices():
    coordinates = {"height_asl": ("height_asl", LINES["x"], {"positive": "up"})}
    coordinates |= {"y": LINES["y"], "x": LINES["z"]}
    xr.Dataset({"a": (list(coordinates), A[0])}, coordinates).to_netcdf("in.nc")
    for option, a, extent in [("", A[:1], (4, 2, 3)), ("--shape 6x7", A[0], (2, 3))]:
        wanted = dm.solve(dm.Darcy(dm.Grid(a.shape[1:], extent=extent)).system(a, 1)).u
        found = solved(f"in.nc --problem darcy --f 1 {option}")
        np.testing.assert_allclose(found["u"], wanted, atol=1e-7)


def test_time_is_not_solved_as_space(refusal):
    data = xr.Dataset({"f": (("run", "step", "x", "y"), A)})
    data = data.assign_coords(step=("step", range(5), {"axis": "T"}))
    wanted = dm.solve(dm.Poisson(dm.Grid((6, 7))).system(A[:, 3])).u
    data.to_netcdf("in.nc")
    assert "pick one time with --time" in refusal("in.nc --problem poisson")
    np.testing.assert_allclose(solved("in.nc --problem poisson --time 3")["u"], wanted)
    data.transpose(..., "step").to_netcdf("in.nc")
    assert "a dimension named time" in refusal("in.nc --problem poisson --time 3")
    data.transpose(..., "step").rename(step="time").to_netcdf("in.nc")
    np.testing.assert_allclose(solved("in.nc --problem poisson --time 3")["u"], wanted)


def test_a_time_is_picked_from_every_field_that_has_one():
    dimensions = ("run", "time", "x", "y")
    xr.Dataset({"a": (dimensions, A), "f": (dimensions, -A)}).to_netcdf("in.nc")
    wanted = dm.solve(dm.Darcy(dm.Grid((6, 7))).system(A[:, -1], -A[:, -1])).u
    np.testing.assert_allclose(solved("in.nc --problem darcy --time -1")["u"], wanted)


def test_letters_that_could_mean_another_axis_are_refused(refusal):
    section = xr.Dataset({"a": (("y", "z"), A[0, 0])})
    section.to_netcdf("yz.nc")
    section.rename(y="x", z="y").to_netcdf("xy.nc")
    for option in ("--flux", "--field boundary_y0=1"):
        assert "rename its dimensions" in refusal(f"yz.nc --problem darcy --f 1 {option}")
        assert status_of(f"xy.nc --problem darcy --f 1 {option}") == 0
    section.rename(y="x").assign(v_y=lambda data: data["a"]).to_netcdf("xz.nc")
    assert "add --field v_y=v_y" in refusal("xz.nc --problem transport")
    assert status_of("xz.nc --problem transport --field v_y=v_y") == 0
    square = {"a": (("sample", "y", "x"), A[:, 0, :, :6]), "boundary_x0": ("x", np.ones(6))}
    xr.Dataset(square).to_netcdf("side.nc")
    assert "must run along y" in refusal("side.nc --problem darcy --f 1")


def ome(**sizes):
    return {"ome": True, "metadata": {"axes": "ZYX", **sizes}}


def imagej(resolution, **metadata):
    return {"imagej": True, "resolution": resolution, "metadata": {"axes": "ZYX", **metadata}}


@pytest.mark.parametrize(
    ("saved", "extent"),
    [
        (imagej((2, 4), spacing=5, unit="um"), (20, 1.25, 3)),
        (imagej((2, 2), unit="um"), (4, 2.5, 3)),
        (ome(PhysicalSizeX=0.5, PhysicalSizeY=0.25, PhysicalSizeZ=5), (20, 1.25, 3)),
        (imagej((1, 1)), 1),
        (imagej((1, 1), axes="CYX"), 1),
        ({"resolution": (72, 72)}, 1),
        (imagej((2, 2), spacing=5, unit="nm", zunit="um"), None),
        (ome(PhysicalSizeX=0.5, PhysicalSizeY=0.5), None),
        ({"resolution": (100, 100), "resolutionunit": "centimeter"}, None),
    ],
)
def test_the_voxels_of_a_tiff_set_the_extent(saved, extent, refusal):
    tifffile.imwrite("rock.tif", np.uint8(255 * MASKS), **saved)
    line = "rock.tif --shape 5x6x7 --problem darcy --values 1 3 --f 1"
    if extent is None:
        assert "give --extent" in refusal(line)
        line, extent = f"{line} --extent 1x2x3", (1, 2, 3)
    wanted = dm.solve(dm.Darcy(dm.Grid((5, 6, 7), extent=extent)).system(1 + 2.0 * MASKS, 1)).u
    np.testing.assert_allclose(solved(line)["u"][0], wanted, atol=1e-7)


def test_values_are_applied_or_refused(refusal):
    line = "a.csv --shape 6x7 --problem darcy --f 1"
    wanted = dm.solve(dm.Darcy(dm.Grid((6, 7))).system(1 + 2.0 * MASKS, 1)).u
    for white in (1, 255, 65535):
        np.savetxt("a.csv", white * MASKS.reshape(5, -1), "%d", "\t")
        np.testing.assert_allclose(solved(f"{line} --values 1 3")["u"], wanted, atol=1e-7)
    np.savetxt("a.csv", 1 + 2 * MASKS.reshape(5, -1), "%d", "\t")
    assert "runs from 1 to 3 in sample 0" in refusal(f"{line} --values 5 7")
    np.testing.assert_allclose(solved(line)["u"], wanted, atol=1e-7)
    np.savez("f.npz", f=A[0])
    assert "would go unused" in refusal("f.npz --problem darcy --coefficient 1 --values 5 7")


@pytest.mark.parametrize(
    "arrays",
    [
        {"a": A[0, :, :5, 0], "f": A[1, 0, :5, 0]},
        {"a": A[0, :, :, :5], "f": A[1, 0, :, :5], "boundary_x0": A[1, 1, 0, :5]},
    ],
)
def test_a_sample_of_a_file_is_the_same_in_any_range_or_block(arrays, monkeypatch):
    """What the samples share has as many values as there are samples."""
    np.savez("in.npz", **arrays)
    whole = solved("in.npz --problem darcy")["u"]
    monkeypatch.setattr("distmono.pipelines.field_file.POINTS_IN_A_BLOCK", 2 * whole[0].size)
    for start, stop in [(0, 5), (0, 1), (1, 4)]:
        part = solved(f"in.npz --problem darcy --samples {start}:{stop}")["u"]
        np.testing.assert_allclose(part, whole[start:stop], atol=1e-8)


def test_a_field_behind_a_broken_link_is_not_left_out(refusal):
    with h5py.File("in.h5", "w") as file:
        file["a"], file["notes"] = A[0], h5py.ExternalLink("other.h5", "/notes")
        file["fixed"] = h5py.ExternalLink("other.h5", "/wells")
    assert "fixed links to nothing" in refusal("in.h5 --problem darcy --f 1")
    with h5py.File("in.h5", "a") as file:
        del file["fixed"]
    assert status_of("in.h5 --problem darcy --f 1") == 0

"""NetCDF as xarray writes it, HDF5's links and filters, MATLAB's structs, and TIFF."""

import os

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import tifffile
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from distmono import InputError, files
from distmono.files.coordinates import coordinate_spacing

X = np.random.default_rng(0).uniform(250, 300, (5, 6, 7))
PHASES = (X > 275).astype("u1") * 255


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("engine", ["netcdf4", "scipy"])
@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"dtype": "f4", "_FillValue": -9999.9},
        {"dtype": "f4", "_FillValue": None, "missing_value": 1e20},
        {"dtype": "i2", "scale_factor": 1e-3, "add_offset": 275.0, "_FillValue": -32767},
        {"dtype": "i1", "scale_factor": 1.25, "_Unsigned": "true", "_FillValue": -1},
    ],
)
def test_packed_and_missing_values_equal_xarrays(engine, encoding):
    holed = np.where(X > 295, np.nan, X)
    data = xr.Dataset({"f": (("sample", "x", "y"), holed), "mask": (("x", "y"), X[0] > 270)})
    data.to_netcdf("f.nc", engine=engine, encoding={"f": encoding})
    found = files.read_arrays("f.nc")
    assert set(found) == {"f", "mask"}
    assert found["mask"].dtype == bool
    np.testing.assert_allclose(found["f"], xr.load_dataset("f.nc")["f"], rtol=1e-7)
    np.testing.assert_allclose(found["f"], holed, rtol=3e-3)


def test_axes_are_matched_by_name():
    @given(
        st.permutations(["member", "x", "y"]), st.permutations(["member", "x", "y"]), st.slices(5)
    )
    def check(one, other, rows):
        a = xr.DataArray(X, {"member": range(5), "x": 0.5 * np.arange(6), "y": 2.0 * np.arange(7)})
        xr.Dataset({"a": a.transpose(*one), "f": -a.transpose(*other)}).to_netcdf("d.nc")
        grid = [name for name in one if name != "member"]
        with files.open_arrays("d.nc") as data:
            assert set(data.shapes) == {"a", "f", "x-coordinate", "y-coordinate"}
            np.testing.assert_array_equal(data.read("a", rows), a.transpose("member", *grid)[rows])
            np.testing.assert_array_equal(data.read("f"), -data.read("a"))
            np.testing.assert_array_equal(data.read("x-coordinate"), a[grid[0]])

    check()


@pytest.mark.parametrize("axes", ["lat lon", "x yc", "x_dim y_dim", "south_north west_east"])
def test_a_field_without_samples_is_one_sample(axes):
    xr.Dataset({"a": (axes.split(), X[0])}).to_netcdf("a.nc")
    np.testing.assert_array_equal(files.read_arrays("a.nc")["a"], X[:1])


def test_arrays_keep_the_files_order_and_direction():
    """Stored models were trained on arrays as they are stored, and take them so."""
    y, x = np.linspace(1, 0, 6), np.linspace(0, 3, 7)
    xr.DataArray(X, {"sample": range(5), "y": y, "x": x}, name="a").to_netcdf("a.nc")
    with files.open_arrays("a.nc") as data:
        np.testing.assert_array_equal(data.read("a"), X)
        assert [axis.role for axis in data.axes("a")] == ["", "y", "x"]
        assert coordinate_spacing("x-coordinate", data.read("x-coordinate")) == (0.2, None)


@pytest.mark.parametrize(
    ("attributes", "samples"),
    [
        ({"axis": "Z"}, 1),
        ({"positive": "down"}, 1),
        ({"standard_name": "altitude"}, 1),
        ({"axis": "T"}, 5),
        ({"units": "Hz"}, 5),
    ],
)
def test_attributes_say_whether_a_dimension_is_of_space(attributes, samples):
    xr.Dataset({"a": (("k", "y", "x"), X)}, {"k": ("k", range(5), attributes)}).to_netcdf("a.nc")
    assert len(files.read_arrays("a.nc")["a"]) == samples


@pytest.mark.parametrize(
    ("stored", "mark", "wanted"),
    [
        (np.int16([1, -999]), "-999", [1, np.nan]),
        (np.float32([1, -999]), np.bytes_("none"), [1, -999]),
        (np.float32([-1, 9.969209968386869e36]), -1, [np.nan, np.nan]),
    ],
)
def test_marks_as_text_and_values_never_written(stored, mark, wanted):
    with h5py.File("d.h5", "w") as file:
        file.create_dataset("a", data=stored).attrs["missing_value"] = mark
    np.testing.assert_array_equal(files.read_arrays("d.h5")["a"], wanted)


def test_links():
    with h5py.File("d.h5", "w") as file:
        file["raw/v1"] = X
        file["a"], file["latest"] = h5py.SoftLink("/raw/v1"), h5py.SoftLink("/raw")
        file["raw/loop"], file["broken"] = h5py.SoftLink("/"), h5py.SoftLink("/nothing")
        file["far"] = h5py.ExternalLink("other.h5", "/x")
    found = files.read_arrays("d.h5")
    assert set(found) == {"a", "raw/v1", "latest/v1"}
    np.testing.assert_array_equal(found["a"], X)
    with files.open_arrays("d.h5") as data:
        for key in ("broken", "far"):
            with pytest.raises(InputError, match=f"{key} links to nothing"):
                data.read(key)


def test_groups_nested_too_deep_are_refused():
    for depth in (100, 3000):
        with h5py.File(f"{depth}.h5", "w") as file:
            file["g/" * depth + "a"] = X
    np.testing.assert_array_equal(files.read_arrays("100.h5")["a"], X)
    with pytest.raises(InputError, match="101 levels of groups; the limit is 100"):
        files.read_arrays("3000.h5")


def test_a_missing_filter_is_not_called_damage():
    with h5py.File("d.h5", "w") as file:
        options = {"chunks": (1, 4), "compression": 511, "allow_unknown_filter": True}
        file.create_dataset("x", (1, 4), "f8", **options).id.write_direct_chunk((0, 0), b"packed")
    with pytest.raises(InputError, match=r"x is compressed with filter 511.*hdf5plugin"):
        files.read_arrays("d.h5")


def save_matlab(version, values):
    def fill(group, values):
        for key, value in values.items():
            if isinstance(value, dict):
                fill(group.create_group(key), value)
            elif scipy.sparse.issparse(value):
                parts = {"data": value.data, "ir": value.indices, "jc": value.indptr}
                fill(group.create_group(key), parts)
                group[key].attrs["MATLAB_sparse"] = value.shape[0]
            elif isinstance(value, str):
                group[key] = np.array([ord(letter) for letter in value], "u2")
                group[key].attrs["MATLAB_class"] = np.bytes_("char")
            elif value.size:
                group[key] = value.T
            else:
                group[key] = np.array(value.shape, "u8")
                group[key].attrs["MATLAB_empty"] = 1

    if version == 5:
        return scipy.io.savemat("d.mat", values)
    with h5py.File("d.mat", "w", userblock_size=512) as file:
        fill(file, values)
    with open("d.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.mark.parametrize("version", [5, 7.3])
def test_matlab_structs_and_empty_arrays(version):
    save_matlab(version, {"data": {"a": X, "fixed": np.zeros((0, 0)), "in": {"f": -X}, "by": "me"}})
    with files.open_arrays("d.mat") as data:
        assert data.shapes == {"a": X.shape, "in/f": X.shape}
        for name in ("a", "data/a", "data.a"):
            np.testing.assert_array_equal(data.read(name), X)


@pytest.mark.parametrize("version", [5, 7.3])
def test_a_matlab_system_with_a_sparse_right_hand_side(version):
    a, b = scipy.sparse.csc_array(X[0, :, :6]), scipy.sparse.csc_array(np.eye(6, 2))
    save_matlab(version, {"system": {"K": a, "b": b}})
    np.testing.assert_array_equal(files.read_matrix("d.mat").toarray(), a.toarray())
    np.testing.assert_array_equal(files.read_array("d.mat", "f"), np.eye(6, 2))
    save_matlab(version, {"K": a, "M": 2 * a})
    np.testing.assert_array_equal(files.read_matrix("d.mat:M").toarray(), 2 * a.toarray())
    with pytest.raises(InputError, match=r"not 2 \(K, M\)"):
        files.read_matrix("d.mat")


@pytest.mark.parametrize("text", ["# Created by Octave 8.4.0\n# name: a\n", "  1.5e+00  -2\n" * 20])
def test_matlab_text_is_not_called_damage(tmp_path, text):
    (tmp_path / "d.mat").write_text(text)
    with pytest.raises(InputError, match="saved as text"):
        files.read_arrays("d.mat")


def appended(path):
    for page in PHASES:
        tifffile.imwrite(path, page, append=True)


@pytest.mark.parametrize(
    ("save", "wanted"),
    [
        (lambda path: tifffile.imwrite(path, PHASES, compression="zlib"), PHASES),
        (lambda path: tifffile.imwrite(path, PHASES, metadata=None), PHASES),
        (lambda path: tifffile.imwrite(path, PHASES[0]), PHASES[:1]),
        (lambda path: tifffile.imwrite(path, PHASES[0, ..., None].repeat(3, 2)), PHASES[:1]),
        (lambda p: tifffile.imwrite(p, PHASES, imagej=True, metadata={"axes": "ZYX"}), [PHASES]),
        (appended, PHASES),
    ],
)
def test_tiff(save, wanted):
    save("rock.tif")
    np.testing.assert_array_equal(files.read_arrays("rock.tif")["rock"], wanted, strict=True)
    if np.size(wanted) == PHASES.size:
        for shape, count in ((PHASES.shape, 1), (PHASES.shape[1:], 5)):
            if count == 1 or np.ndim(wanted) == 4:
                found = files.read_arrays(files.Excerpt("rock.tif", shape=shape))["rock"]
                np.testing.assert_array_equal(found, PHASES.reshape(count, *shape))


def test_a_tiff_in_colour_or_cut_short_is_refused():
    tifffile.imwrite("colour.tif", PHASES[..., :3], photometric="rgb")
    with pytest.raises(InputError, match="in colour"):
        files.read_arrays("colour.tif")
    for metadata in (None, {}):
        tifffile.imwrite("cut.tif", PHASES, metadata=metadata)
        os.truncate("cut.tif", os.path.getsize("cut.tif") * 2 // 3)
        with pytest.raises(InputError, match="damaged"):
            files.read_arrays("cut.tif")


@pytest.mark.parametrize(
    "options",
    [
        {"photometric": "miniswhite"},
        {"photometric": "palette", "colormap": np.zeros((3, 256), "u2")},
    ],
)
def test_a_tiff_that_looks_unlike_its_numbers_is_refused_with_a_remedy(options):
    tifffile.imwrite("old.tif", PHASES, **options)
    with pytest.raises(InputError, match="0 need not be black"):
        files.read_arrays("old.tif")
    tifffile.imwrite("new.tif", tifffile.imread("old.tif"), photometric="minisblack")
    np.testing.assert_array_equal(files.read_arrays("new.tif")["new"], PHASES)


def test_a_tiff_that_is_grey_after_all():
    ramp = np.tile(257 * np.arange(256, dtype="u2"), (3, 1))
    tifffile.imwrite("ramp.tif", PHASES, photometric="palette", colormap=ramp)
    np.testing.assert_array_equal(files.read_arrays("ramp.tif")["ramp"], PHASES)
    tifffile.imwrite("mask.tif", PHASES > 0)
    np.testing.assert_array_equal(files.read_arrays("mask.tif")["mask"], PHASES > 0)


def test_planes_of_colour_are_not_samples():
    planar = {"photometric": "rgb", "planarconfig": "separate", "metadata": None}
    tifffile.imwrite("grey.tif", PHASES[[0, 0, 0]], **planar)
    np.testing.assert_array_equal(files.read_arrays("grey.tif")["grey"], PHASES[:1], strict=True)
    tifffile.imwrite("colour.tif", PHASES[:3], **planar)
    with pytest.raises(InputError, match="in colour"):
        files.read_arrays("colour.tif")


def save_netcdf(format, kind, attributes, values):
    """Write the first `values` of three, as they are to be stored."""
    with netCDF4.Dataset("f.nc", "w", format=format) as data:
        data.createDimension("sample", 3)
        (f := data.createVariable("f", kind, ["sample"])).setncatts(attributes)
        f.set_auto_maskandscale(False)
        f[: len(values)] = values


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize(
    ("kind", "attributes", "last"),
    [
        ("f4", {"valid_range": np.float32([0, 9])}, -5),
        ("f8", {"valid_max": 9.0}, 99),
        ("f8", {"valid_min": 0.0, "missing_value": -5.0}, -5),
        ("i2", {"valid_min": np.int16(1)}, 0),
        ("i2", {"scale_factor": 0.5, "valid_range": np.int16([0, 9])}, 12),
        ("i2", {"scale_factor": 4.0, "valid_range": np.int16([0, 9])}, 4),
        ("i2", {"valid_range": np.int16([0, 9])}, -32767),
    ],
)
def test_missing_values_equal_netcdf4s_in_any_block(format, kind, attributes, last):
    save_netcdf(format, kind, attributes, [1, 2, last])
    with netCDF4.Dataset("f.nc") as data:
        wanted = data["f"][:].astype(float).filled(np.nan)
    with files.open_arrays("f.nc") as arrays:
        blocks = [arrays.read("f", slice(i, i + 1)) for i in range(3)]
    np.testing.assert_array_equal(np.concatenate(blocks), wanted)
    assert len({block.dtype for block in blocks}) == 1


def test_a_valid_range_in_floats_is_that_of_the_unpacked_values():
    attributes = {"scale_factor": 0.5, "add_offset": 200.0, "valid_range": np.float32([150, 350])}
    save_netcdf("NETCDF4", "i2", attributes, [1, 300, 302])
    np.testing.assert_array_equal(files.read_arrays("f.nc")["f"], [200.5, 350, np.nan])


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_integers_that_may_never_have_been_written_are_refused_with_remedies(format):
    save_netcdf(format, "i2", {}, [1, 2])
    with pytest.raises(InputError, match="missing_value = -32767"):
        files.read_arrays("f.nc")
    with netCDF4.Dataset("f.nc", "a") as data:
        data["f"].missing_value = np.int16(-32767)
    np.testing.assert_array_equal(files.read_arrays("f.nc")["f"], [1, 2, np.nan])
    save_netcdf(format, "f4", {}, [1, 2, -32767])
    np.testing.assert_array_equal(files.read_arrays("f.nc")["f"], [1, 2, -32767])


def test_plain_hdf5_has_no_fill_value():
    files.write_arrays("d.h5", {"a": np.uint16([0, 65535])})
    np.testing.assert_array_equal(files.read_arrays("d.h5")["a"], [0, 65535])

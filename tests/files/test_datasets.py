import os
import pickle
import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from distmono import files
from distmono.core.errors import InputError

WRITABLE = ["npz", "h5", "mat", "parquet"]
X = np.arange(84.0).reshape(7, 3, 4)


def save_matlab_73(path, fill):
    with h5py.File(path, "w", userblock_size=512) as file:
        fill(file)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def save_hdf5(path):
    with h5py.File(path, "w") as file:
        file["x"] = X.astype(">f4")


def save_parts(path):
    os.mkdir(path)
    for number, rows in ((2, X[:3]), (10, X[3:])):
        pq.write_table(pa.table({"x": rows.tolist()}), f"{path}/part-{number}.parquet", 2)


OTHER_TOOLS = {
    "x.npy": lambda path: np.save(path, X.astype(">i4")),
    "fortran.npz": lambda path: np.savez_compressed(path, x=np.asfortranarray(X)),
    "data.npz": lambda path: np.savez(path, x=X),
    "x.pt": lambda path: torch.save(torch.tensor(X).bfloat16(), path),
    "data.pt": lambda path: torch.save({"x": torch.tensor(X), "note": "text"}, path),
    "five.mat": lambda path: scipy.io.savemat(path, {"x": X}),
    "seven.mat": lambda path: save_matlab_73(path, lambda f: f.create_dataset("x", data=X.T)),
    "data.hdf5": save_hdf5,
    "parts": save_parts,
}


@pytest.mark.parametrize("name", OTHER_TOOLS)
def test_slices_of_other_tools_files_equal_numpys(tmp_path, name):
    path = str(tmp_path / name)
    OTHER_TOOLS[name](path)

    @given(st.slices(len(X)))
    def check(rows):
        block = data.read("x", rows=rows)
        np.testing.assert_array_equal(block, X[rows])
        assert block.dtype.isnative
        assert block.flags.c_contiguous

    with files.open_arrays(path) as data:
        assert data.shapes == {"x": X.shape}
        check()
        with pytest.raises(InputError, match=r"no array 'y'; it has x \(7, 3, 4\)"):
            data.read("y")


@pytest.mark.parametrize("suffix", WRITABLE)
@given(
    hnp.arrays(
        st.sampled_from(["f4", "f8", "c8", "c16", "i8", "?"]),
        hnp.array_shapes(min_dims=2, max_dims=4),
    )
)
def test_blocks_come_back_joined(tmp_path_factory, suffix, u):
    path = str(tmp_path_factory.mktemp("out") / f"result.{suffix}")
    with files.array_writer(path) as out:
        out.append({"u": u, "status": ["nan"] * len(u)})
        out.append({"u": u[::-1], "status": np.array(["convergé"] * len(u), dtype=object)})
    back = files.read_arrays(path)
    assert back["u"].dtype == u.dtype
    if np.isfinite(u).all():
        np.testing.assert_array_equal(back["u"], np.concatenate([u, u[::-1]]))
    assert back["status"].tolist() == ["nan"] * len(u) + ["convergé"] * len(u)


def test_other_tools_read_our_files(tmp_path):
    for suffix in WRITABLE:
        files.write_arrays(f"{tmp_path}/x.{suffix}", {"x": torch.tensor(X)})
    with np.load(tmp_path / "x.npz") as archive, h5py.File(tmp_path / "x.h5") as hdf5:
        theirs = [archive["x"], hdf5["x"][()], scipy.io.loadmat(tmp_path / "x.mat")["x"]]
    theirs.append(pq.read_table(tmp_path / "x.parquet")["x"].combine_chunks().to_numpy_ndarray())
    for array in theirs:
        np.testing.assert_array_equal(array, X)


@pytest.mark.parametrize("name", sorted(set(OTHER_TOOLS) - {"parts"}))
@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
def test_a_truncated_file_is_refused_by_name(tmp_path, name, kept):
    path = str(tmp_path / name)
    OTHER_TOOLS[name](path)
    os.truncate(path, int(kept * os.path.getsize(path)))
    with pytest.raises(InputError, match=name):
        files.read_arrays(path)


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_a_flipped_bit_is_noticed(tmp_path, suffix):
    path = tmp_path / f"x.{suffix}"
    files.write_arrays(str(path), {"x": np.random.default_rng(0).random((100, 100))})
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        files.read_arrays(str(path))


def test_pickles_are_never_loaded(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(tmp_path / "a.npz", X=np.array([MakesFolder()]))
    np.save(tmp_path / "b.npy", np.array([MakesFolder()]))
    torch.save({"x": MakesFolder()}, tmp_path / "c.pt")
    (tmp_path / "d.pt").write_bytes(pickle.dumps(MakesFolder()))
    for name in ["a.npz", "b.npy", "c.pt", "d.pt"]:
        with pytest.raises(InputError, match="pickle"):
            files.read_arrays(str(tmp_path / name))
    assert not (tmp_path / "ran").exists()


def test_an_absurd_size_is_refused_before_it_is_allocated(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (10**9, 10**6), "f8", chunks=(1, 10))
    with pytest.raises(InputError, match=r"would take .* GB are free"):
        files.read_arrays(f"{tmp_path}/x.h5")


def test_csv(tmp_path):
    path = tmp_path / "b.csv"
    path.write_bytes(b"\xef\xbb\xbf1.0, 2e-1\r\n\r\n3,4\r\n")
    assert files.read_arrays(str(path))["b"].tolist() == [[1, 0.2], [3, 4]]
    for content in ("1,2\n3\n", "1,2\n3,x\n"):
        path.write_text(content)
        with pytest.raises(InputError, match="line 2"):
            files.read_arrays(str(path))


@pytest.mark.parametrize("suffix", WRITABLE)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, suffix):
    path = f"{tmp_path}/x.{suffix}"
    files.write_arrays(path, {"x": X})

    def write_mismatched_blocks():
        with files.array_writer(path) as out:
            out.append({"x": -X})
            out.append({"x": X[:, :2]})

    with pytest.raises(InputError, match="cannot append"):
        write_mismatched_blocks()
    with pytest.raises(InputError, match="no arrays"), files.array_writer(path):
        pass
    assert os.listdir(tmp_path) == [f"x.{suffix}"]
    np.testing.assert_array_equal(files.read_arrays(path)["x"], X)


def test_matrices(tmp_path):
    matrix = scipy.sparse.csc_array(np.array([[1, 2j, 0], [0, 3, 0], [4, 0, 5]]))

    def fill(file):
        group = file.create_group("A")
        group.attrs["MATLAB_sparse"] = 3
        group["data"] = matrix.data.view([("real", "f8"), ("imag", "f8")])
        group["ir"], group["jc"] = matrix.indices.astype("u8"), matrix.indptr.astype("u8")

    scipy.io.mmwrite(tmp_path / "a.mtx", matrix)
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
    scipy.io.savemat(tmp_path / "a.mat", {"A": matrix, "b": np.ones(3)})
    scipy.io.savemat(tmp_path / "suite.mat", {"Problem": {"A": matrix, "name": "a"}})
    save_matlab_73(tmp_path / "seven.mat", fill)
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(files.read_matrix(str(path)).toarray(), matrix.toarray())
        os.truncate(path, path.stat().st_size * 3 // 4)
        with pytest.raises(InputError, match=path.name):
            files.read_matrix(str(path))


def test_real_files(real_data):
    darcy = files.read_arrays(f"{real_data}/darcy/darcy_test_16.pt")
    assert (darcy["x"].dtype, darcy["y"].shape) == (bool, (50, 16, 16))
    bus = files.read_matrix(f"{real_data}/matrices/494_bus.mtx")
    assert bus.nnz == 1666
    assert (bus != bus.T).nnz == 0


@pytest.mark.parametrize("suffix", WRITABLE)
def test_a_full_disk_leaves_nothing(tmp_path, suffix):
    """A limit on the size of files fails a write part of the way through, as a full disk does."""
    program = (
        "import resource, sys, numpy; from distmono import InputError, files\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n"
        "try: files.write_arrays(sys.argv[1], {'x': numpy.random.rand(100, 1000)})\n"
        "except InputError as error: print(error)"
    )
    command = [sys.executable, "-B", "-c", program, tmp_path / f"x.{suffix}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout[:12]) == (0, "cannot write"), done.stderr
    assert list(tmp_path.iterdir()) == []

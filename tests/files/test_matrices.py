"""Abaqus's and Harwell-Boeing's files, and the names that pick one matrix or array of several."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from distmono import InputError, files
from distmono.files.matrices import read_array, read_system, split_name

K = np.array([[4.0, -1, 0, 0.5], [-1, 5, -2, 0], [0, -2, 6, -3], [0.5, 0, -3, 1e36]])
UNKNOWNS = [(-1, 1), (2, 1), (2, 6), (10, 1)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, text):
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return name


def by_nodes(matrix):
    lines = []
    for i, j in np.argwhere(matrix)[::-1]:
        lines.append("{},{}, {},{}, {: .15e}\n".format(*UNKNOWNS[i], *UNKNOWNS[j], matrix[i, j]))
    return "".join(lines)


def by_equations(matrix):
    return "".join(f"{i + 1} {j + 1} {matrix[i, j]: .15e}\n" for i, j in np.argwhere(matrix))


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (by_nodes(np.tril(K)), K),
        ("** Stiffness\r\n" + by_nodes(np.triu(K)).replace("\n", "\r\n") + "\r\n", K),
        (by_nodes(K + np.triu(K)), K + np.triu(K)),
        (by_equations(K + np.triu(K)), K + np.triu(K)),
    ],
)
def test_an_abaqus_matrix(text, wanted):
    np.testing.assert_array_equal(files.read_matrix(saved("job_STIF1.mtx", text)).toarray(), wanted)


@pytest.mark.parametrize(
    ("written", "load"), [(by_nodes, "2,6,  5.0e+04"), (by_equations, "3  5.0e+04")]
)
def test_abaqus_files_that_mention_different_unknowns_are_numbered_alike(written, load):
    first, second = K.copy(), K.copy()
    first[3], first[:, 3], second[0], second[:, 0] = 0, 0, 0, 0
    names = [saved("a.mtx", written(first)), saved("b.mtx", written(second))]
    loads = f"** Assembled nodal loads\n*CLOAD, REAL\n{load}\n"
    matrices, f = read_system(names, saved("f.mtx", loads))
    np.testing.assert_array_equal([one.toarray() for one in matrices], [first, second])
    assert f.tolist() == [0, 0, 5e4, 0]
    _, f = read_system(names, saved("f.mtx", f"{loads}*CLOAD, IMAGINARY\n{load}\n"))
    assert f.tolist() == [0, 0, 5e4 + 5e4j, 0]


@pytest.mark.parametrize(
    ("matrix", "load", "message"),
    [
        ("** c\n1,1, 1,1, 2.0\n\n2,1, 2,1, 2,5\n", None, "k.mtx: line 4.*a node, a freedom"),
        ("1,1, 1,1, 2.0e+00\n2,1, 2,1, 2.5", None, "k.mtx: it is cut short"),
        ("7,1,1,1,1, 2.0\n", None, "line 1.*not a Matrix Market banner, nor"),
        ("*USER ELEMENT, NODES=2\n", None, "line 1.*MATRIX GENERATE"),
        ("2 2 1\n1 1 5.0\n", None, "entry or a matrix's sizes"),
        ("1 1 1.0\n0 1 5.0\n", None, "line 2"),
        ("2000000000 1 5.0\n", None, "the limit is 500,000,000"),
        (by_equations(np.tril(K)), None, "one triangle"),
        ("*CLOAD, REAL\n2,1, 1.0\n", None, "a load, not a matrix"),
        (by_nodes(K), "*CLOAD, REAL\n2,2, 1.0\n", "f.mtx: node 2, freedom 2 has a load"),
        (by_nodes(K), "*CLOAD, REAL\n2 1.0\n", "one FORMAT"),
        (by_nodes(K), "*CLOAD, REAL\n2,1, 1.0\n" * 2, "line 3 starts a second load case"),
    ],
)
def test_a_fault_in_an_abaqus_file_is_named(matrix, load, message):
    with pytest.raises(InputError, match=message):
        read_system([saved("k.mtx", matrix)], load and saved("f.mtx", load))


def harwell_boeing(kind, matrix, loads=(), whole=(1, 14), real=(1, 25, 15)):
    """A file as Fortran writes it, with ANSYS's formats by default."""
    stored = scipy.sparse.csc_array(matrix if kind[1] in "UR" else np.tril(matrix))

    def lines(values, per_line, width, decimals=None):
        form = f"{width}d" if decimals is None else f"{width}.{decimals}E"
        fields = [format(value, form).replace("E", "D") for value in values]
        return ["".join(fields[at : at + per_line]) for at in range(0, len(fields), per_line)]

    parts = [lines(stored.indptr + 1, *whole), lines(stored.indices + 1, *whole)]
    parts.append(lines(stored.data.view(float), *real))
    parts.append([line for load in loads for line in lines(load.view(float), *real)])
    counts = [sum(map(len, parts)), *map(len, parts)]
    header = [
        "A matrix".ljust(80),
        "".join(f"{count:14}" for count in counts),
        kind.ljust(14) + "".join(f"{size:14}" for size in (*stored.shape, stored.nnz, 0)),
        "({}I{})".format(*whole).ljust(16) * 2 + "({}d{}.{})".format(*real).ljust(20) * 2,
    ]
    if len(loads):
        header.append(f"F{len(loads):27}{len(matrix):14}")
    return "\n".join(header + [line for part in parts for line in part]) + "\n"


@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    kind=st.sampled_from(["RSA", "RUA", "RZA", "CSA", "CHA", "CUA"]),
    count=st.integers(0, 2),
    whole=st.sampled_from([(1, 14), (26, 2), (3, 5)]),
    real=st.sampled_from([(1, 25, 15), (3, 22, 15), (4, 23, 15)]),
    name=st.sampled_from(["k.hb", "k.rsa.gz", "file.matrix", "k.txt"]),
)
def test_every_kind_of_harwell_boeing_file(tmp_path_factory, seed, kind, count, whole, real, name):
    rng = np.random.default_rng(seed)
    a = rng.integers(-99, 99, (7 + count, 7)) / 8 * (rng.random((7 + count, 7)) < 0.6)
    a, loads = np.split(a * (1 + 2j) if kind[0] == "C" else a, [7])
    a = {"S": a + a.T, "Z": a - a.T, "H": a + a.conj().T, "U": a}[kind[1]]
    path = str(tmp_path_factory.getbasetemp() / name)
    saved(path, harwell_boeing(kind, a, loads, whole, real))
    np.testing.assert_array_equal(files.read_matrix(path).toarray(), a)
    if count:
        np.testing.assert_array_equal(read_array(path, "f"), loads.T.squeeze())
    else:
        with pytest.raises(InputError, match="holds no right-hand side"):
            read_array(path, "f")


def test_what_scipy_writes_as_harwell_boeing_comes_back():
    matrix = scipy.sparse.csc_array(np.random.default_rng(0).normal(size=(30, 30)).clip(None, 0))
    scipy.io.hb_write("k.hb", matrix)
    np.testing.assert_array_equal(files.read_matrix("k.hb").toarray(), matrix.toarray())


def test_an_exponent_of_three_digits_has_no_letter():
    text = harwell_boeing("RSA", K).replace("D+36", "+136")
    assert files.read_matrix(saved("k.hb", text))[3, 3] == 1e136


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("RSA", "PSA", "only a pattern"),
        ("RSA", "RSE", "matrices of elements"),
        ("(1I14)", "(A14)", "line 4"),
        ("6.000000000000000D+00", "6,000000000000000D+00", "line 23"),
        ("6.000000000000000D+00", "6", "line 23"),
        ("             4\n", "             7\n", "pointers do not rise"),
        ("             2\n", "             5\n", "indices do not all lie between 1 and 4"),
        ("D+36\n", "", "cut short in line 25"),
        ("    1.000000000000000D+36\n", "", "cut short after line 24"),
    ],
)
def test_a_fault_in_a_harwell_boeing_file_is_named(old, new, message):
    with pytest.raises(InputError, match=f"k.hb: .*{message}"):
        files.read_matrix(saved("k.hb", harwell_boeing("RSA", K).replace(old, new)))


def test_a_name_picks_any_matrix_or_array():
    content = {"K": scipy.sparse.csc_array(K), "M": 2 * K, "k": 3 * K, "Q": K[:, :2]}
    scipy.io.savemat("m.mat", content | {"part": {"D": 4 * K}})
    np.savez("m.npz", M=2 * K, Q=K[:, :2])
    for name, factor in {"mat:K": 1, "mat:M": 2, "mat:k": 3, "mat:part.D": 4, "npz:M": 2}.items():
        np.testing.assert_array_equal(files.read_matrix(f"m.{name}").toarray(), factor * K)
    for name in ("m.mat:Q", "m.npz:Q"):
        np.testing.assert_array_equal(read_array(name, "f"), K[:, :2])
        with pytest.raises(InputError, match="no square matrix"):
            files.read_matrix(name)
    with pytest.raises(InputError, match=r"say which is f, as in m\.npz:Q"):
        read_array("m.npz", "f")
    with pytest.raises(InputError, match="no array 'R'"):
        read_array("m.mat:R", "f")


def test_a_colon_in_a_path_is_no_name(monkeypatch):
    assert split_name(saved("run.a:b.csv", "1.5")) == ("run.a:b.csv", None)
    monkeypatch.setattr("distmono.files.matrices.exists", lambda path: False)
    for uri in ("hdfs://name.node:9000/m.mat", "s3://b/m.mat?endpoint_override=my.store:8333"):
        assert split_name(uri) == (uri, None)
        assert split_name(uri.replace(".mat", ".mat:K")) == (uri, "K")


def test_a_real_family(real_data):
    path = f"{real_data}/families/thruster.mat"
    wanted = scipy.io.loadmat(path)
    (top,), load = read_system([f"{path}:top"], f"{path}:load")
    assert (top != wanted["top"]).nnz == 0
    np.testing.assert_array_equal(load, scipy.sparse.csr_array(wanted["load"]).toarray())

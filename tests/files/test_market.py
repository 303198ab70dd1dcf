import gzip
import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from distmono import InputError, files

BANNER = "%%MatrixMarket matrix coordinate real general\n"


def read(folder, text, name="a.mtx"):
    content = text.encode()
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return files.read_matrix(str(folder / name)).toarray()


@settings(max_examples=100)
@given(
    seed=st.integers(0, 999),
    symmetry=st.sampled_from(["general", "symmetric", "skew-symmetric", "hermitian"]),
    sparse=st.booleans(),
    exponent=st.sampled_from("eEdD"),
    ending=st.sampled_from(["\n", "\r\n", " \n\n"]),
    name=st.sampled_from(["a.mtx", "A.MTX", "a.mtx.gz"]),
)
def test_what_scipy_writes_comes_back(
    tmp_path_factory, seed, symmetry, sparse, exponent, ending, name
):
    rng = np.random.default_rng(seed)
    a = rng.standard_normal((5, 5)) * (rng.random((5, 5)) < 0.5) * 10.0 ** rng.integers(-30, 30)
    if seed % 2 or symmetry == "hermitian":
        a = a * (1 + 2j)
    a = {"symmetric": a + a.T, "skew-symmetric": a - a.T, "hermitian": a + a.conj().T}.get(
        symmetry, a
    )
    file = io.BytesIO()
    scipy.io.mmwrite(file, scipy.sparse.coo_array(a) if sparse else a, symmetry=symmetry)
    banner, body = file.getvalue().decode().split("\n", 1)
    text = "\N{BYTE ORDER MARK}" + banner + "\n" + body.lower().replace("e", exponent).strip()
    found = read(tmp_path_factory.mktemp("mtx"), text.replace("\n", ending), name)
    np.testing.assert_array_equal(found, a)


@settings(max_examples=200)
@given(st.text("0123456789.,+-eEdDx_ ", min_size=1, max_size=6))
def test_a_value_is_read_whole_or_refused(tmp_path_factory, value):
    try:
        found = read(tmp_path_factory.getbasetemp(), f"{BANNER}1 1 1\n1 1 {value}\n")
    except InputError as error:
        found = str(error)
    if isinstance(found, str):
        assert "line 3" in found
    else:
        assert found == float(value.lower().replace("d", "e"))


def test_a_symmetric_file_may_give_either_triangle_or_both(tmp_path):
    banner = BANNER.replace("general", "symmetric")
    for entries in (["2 1 7"], ["1 2 7"], ["1 2 7", "2 1 7"], ["2 1 3", "2 1 4"]):
        text = f"{banner}2 2 {len(entries) + 1}\n1 1 5\n" + "\n".join(entries)
        assert read(tmp_path, text).tolist() == [[5, 7], [7, 0]]
    with pytest.raises(InputError, match=r"\(2, 1\) and \(1, 2\) disagree"):
        read(tmp_path, f"{banner}2 2 2\n1 2 7\n2 1 8\n")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("2 2 1\n% note\n1 1 2,5", "line 4.*decimal points"),
        ("2 2 1\n0 1 2", "line 3.*row from 1 to 2"),
        ("2 2 1\n1.5 1 2", "line 3"),
        ("2 2 2\n1 1 2\n2 2 2 5", "line 4"),
        ("2 2 2\n1 1 2", "cut short"),
        ("2 2 1\n1 1 2\n2 2 2", "more entries"),
        ("2 2\n1 1 2", "line 2.*rows, columns and entries"),
        ("1000000000 1000000000 1\n1 1 2", "the limit is 500,000,000"),
    ],
)
def test_a_fault_is_named(tmp_path, body, message):
    with pytest.raises(InputError, match=f"a.mtx.*{message}"):
        read(tmp_path, BANNER + body)


def test_a_pattern_is_no_matrix(tmp_path):
    with pytest.raises(InputError, match="only a pattern"):
        read(tmp_path, BANNER.replace("real", "pattern") + "2 2 1\n1 1\n")


def test_lines_are_counted_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("distmono.files.formats.market._BLOCK_BYTES", 20)
    lines = [f"{i} {i} {i}.25" for i in range(1, 31)]
    text = BANNER + "30 30 30\n" + "\n".join(lines)
    np.testing.assert_array_equal(read(tmp_path, text), np.diag(np.arange(1.25, 31)))
    with pytest.raises(InputError, match="line 29:"):
        read(tmp_path, text.replace("27.25", "27,25"))


def test_real_matrices_equal_scipys(real_data):
    for path in (real_data / "matrices").glob("*.mtx"):
        assert (files.read_matrix(str(path)) != scipy.io.mmread(path).tocsr()).nnz == 0


def test_a_banner_in_another_encoding_is_shown_as_it_was_read(tmp_path):
    (tmp_path / "a.mtx").write_text(BANNER + "1 1 1\n1 1 2\n", "utf-16")
    with pytest.raises(InputError, match=r"in ASCII or UTF-8, but .*\\x00"):
        files.read_matrix(f"{tmp_path}/a.mtx")

"""A table's columns, read by name."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io

from distmono import InputError
from distmono.files import Excerpt, read_array, read_columns
from distmono.files.formats import csv_columns

NAMES = ["E", "omega"]
E, OMEGA = np.array([1.5, 2.5, 3.5]), np.array([5.0, 6.25, 7.0])
FRAME = pd.DataFrame({"id": ["a", "b", "c"], "Omega": OMEGA, "other": [1, None, 2], "E": E})


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def from_text(text, names=NAMES):
    with open("t.csv", "w", newline="") as file:
        file.write(text)
    return [column.tolist() for column in read_columns("t.csv", names).values()]


def to_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


RECORDS = np.rec.fromarrays([OMEGA, [b"a", b"b", b"c"], E], names="omega,id,E")
SAVERS = {
    "t.csv": FRAME.to_csv,
    "t.parquet": FRAME.to_parquet,
    "t.nc": lambda path: FRAME.to_xarray().to_netcdf(path),
    "t.npz": lambda path: np.savez(path, u=np.ones((7, 9)), omega=OMEGA, E=E[:, None]),
    "t.npy": lambda path: np.save(path, RECORDS),
    "t.mat": lambda path: scipy.io.savemat(path, {"E": E, "omega": OMEGA, "title": "plate"}),
    "t.h5": lambda path: to_hdf5(path, {"in/E": E, "in/omega [1/s]": OMEGA, "out/u": np.eye(3)}),
    "compound.h5": lambda path: to_hdf5(path, {"table": RECORDS}),
    "t.txt": lambda path: np.savetxt(path, np.c_[OMEGA, E], header="omega [Hz] E [GPa]"),
}


@pytest.mark.parametrize("path", SAVERS)
def test_every_format_gives_the_same_columns(path):
    SAVERS[path](path)
    np.testing.assert_equal(read_columns(path, NAMES), {"E": E, "omega": OMEGA})
    np.testing.assert_equal(read_columns(Excerpt(path, (1, 3)), ["E"]), {"E": E[1:]})
    with pytest.raises(InputError, match=rf"{path}: there are no values for nu; found .*E"):
        read_columns(path, ["E", "nu"])


def test_arrays_must_be_vectors_of_one_length_or_numbers():
    np.savez("t.npz", E=E, omega=5.0, short=[1, 2], field=np.eye(3), text=["a", "b", "c"])
    assert read_columns("t.npz", NAMES)["omega"].tolist() == [5, 5, 5]
    for name, cause in [("short", "one length"), ("field", "has shape"), ("text", "numbers")]:
        with pytest.raises(InputError, match=cause):
            read_columns("t.npz", ["E", name])


LAYOUTS = {
    "plain": ("omega,E\n", "6.25,1.5\n"),
    "units": ("Plate, second try\r\n\r\nOMEGA; E \r\n1/s;-\r\n", "6,25; 1,5\r\n"),
    "brackets": ("E(GPa)\t2024\tomega [1/s]\n", "1.5\tn/a\t6.25\n"),
    "notes": ("E1,notes,E,result,omega\n", 'x,"soft, wet",1.5,,6.25\n'),
    "title": ("Sweep of E and omega\nomega E\n", "6.25 1.5\n"),
    "savetxt": ("# E,omega\n", "1.5e+00,6.25e+00\n"),
    "padded": ("id,E,omega\n", "7,1.500,6.250\n"),
}


@pytest.mark.parametrize("rows", [2, 8000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_long_files_are_read_by_arrow_as_short_ones_are_by_lines(layout, rows, monkeypatch):
    sizes, line_by_line = [], csv_columns._line_by_line

    def counted(found):
        sizes.append(len(found.rows))
        return line_by_line(found)

    monkeypatch.setattr(csv_columns, "_line_by_line", counted)
    monkeypatch.setattr(csv_columns, "_START", 500)
    header, row = LAYOUTS[layout]
    assert from_text(header + row * rows) == [[1.5] * rows, [6.25] * rows]
    assert max(sizes) < 100


def test_a_table_may_keep_its_markdown_fence():
    assert from_text("```csv\nE,omega\n1.5,2.5\n```\n") == [[1.5], [2.5]]
    assert read_array("t.csv", "weights").tolist() == [[1.5, 2.5]]


@pytest.mark.parametrize(
    ("row", "outcome"),
    [
        ("a;1;2;;\n", 201),
        ("\n", 200),
        ("# a remark;1;2\n", 200),
        ("a;;2\n", "line 102, column 2: '' is a missing value"),
        ("a;1 GPa;2\n", "line 102, column 2: '1 GPa' is not a plain number"),
        ("a;1.200;2\n", "line 102: the point in '1.200' may mark decimals or thousands"),
        ("a;1,200;2\n", "line 102: the comma in '1,200' may mark decimals or thousands"),
        ("a;1.5;2,5\n", "line 102, column 2: '1.5' has a point"),
        ("a;1;2;3\n", "line 102: 4 values, under 3 names"),
        ('"a;1;2\nb";1;2\n', 201),
    ],
)
def test_an_odd_line_in_a_long_file_is_met_as_in_a_short_one(row, outcome, monkeypatch):
    text = "id;E;omega\n" + "a;1;2\n" * 100 + row + "a;1;2\n" * 100
    for start in (100, len(text)):
        monkeypatch.setattr(csv_columns, "_START", start)
        if isinstance(outcome, int):
            assert from_text(text) == [[1] * outcome, [2] * outcome]
        else:
            with pytest.raises(InputError, match=outcome):
                from_text(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("E,omega\n", "no rows"),
        ("1.5,2.5\n", "no values for E, omega; found 1.5, 2.5"),
        ("E [GPa],E [psi],omega\n1.5,2,3\n", r"E may be 'E \[GPa\]' or 'E \[psi\]'"),
        ('E,omega\n2.5,"1,250.5"\n', "'1,250.5'.*without grouping"),
        ("E,omega\nNA,NA\n1.5,2\n", "line 2.*missing value"),
        ("id,E,omega\n1,,\n2,1.5,2\n", "line 2.*missing value"),
        ("E,omega\n1,5,2,5\n", "decimal commas"),
        ("id,E,omega\n1,1.5,2\n2,1.5,2\nTotal,3,4\n", "may sum up"),
    ],
)
def test_a_doubtful_table_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        from_text(text)

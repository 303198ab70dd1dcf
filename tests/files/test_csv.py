import csv
import io

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from distmono import InputError, files


def read(folder, content):
    (folder / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return files.read_arrays(str(folder / "t.csv"))


@given(
    table=arrays(
        float, st.tuples(st.integers(1, 5), st.integers(2, 5)), elements=st.floats(-1e30, 1e30)
    ),
    marks=st.sampled_from([",.", " .", " ,", ";,", ";.", "\t.", "\t,"]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "Pressures in \N{DEGREE SIGN}C, run 7\n\n", "# made by a script\n"]),
    trailing=st.booleans(),
)
def test_any_way_of_saving_gives_the_same_table(
    tmp_path_factory, table, marks, ending, encoding, title, trailing
):
    cells = [[f"{value:.17e}".replace(".", marks[1]) for value in row] for row in table]
    text = title + ending.join(marks[0].join(row) + marks[0] * trailing for row in cells)
    found = read(tmp_path_factory.mktemp("csv"), text.encode(encoding))
    assert np.array_equal(np.column_stack(list(found.values())), table)


def test_a_header_groups_columns_into_arrays(tmp_path):
    found = read(tmp_path, "Title\n,x_0,x_1,Y[0],Y[1]\n0,1,2,3,4\n1,5,6,7,8\n")
    assert {k: v.tolist() for k, v in found.items()} == {
        "x": [[1, 2], [5, 6]],
        "Y": [[3, 4], [7, 8]],
    }


def test_columns_follow_their_numbers_past_a_line_of_units(tmp_path):
    assert read(tmp_path, "X10,x2,x1\nm,m,m\n3.0,2,1\n")["X"].tolist() == [[1, 2, 3]]


def test_pandas_labels_are_not_data(tmp_path):
    assert read(tmp_path, ",0,1\n500,1.5,2\n7,3,4\n")["t"].tolist() == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,5\n2,25\n", "line 1.*decimal comma"),
        ("1,234;5\n2,500;6\n", "decimals or thousands"),
        ("1.234,5;6\n", "line 1, column 1.*not a plain number"),
        ("1,5;2.5\n", "has a point"),
        ("0,1,2\n0.5,1,2\n", "columns' numbers"),
        ("1.0,abc,3\n4,5,6\n", "line 1, column 2"),
        ("1.0,,3\n", "column 2"),
        ("1.0,2\ntotal,2\n", "line 2"),
        ("1.5,2.5\n#N/A,1.5\n", "line 2, column 1"),
        ("0,1\n0.5,1\n", "columns' numbers"),
        ("f0,f1,f2\n1.5,2.5,\n", "under more names"),
        ("1,2,3\n0.5,1,2\n", "columns' numbers"),
        ("2001;2002;2003\n5;1;2\n", "columns' numbers"),
        ("nothing here\n", "holds no arrays"),
        ("1+2j,3-1j\n", "line 1: '3-1j' is not a plain real number"),
        ("1 234,5\n2 345,5\n", "line 1, column 1"),
        (",x0,x1\n0,1.5,2\nSum,1.5,2\n", "line 3, column 1"),
        (",x0,x1\n,1.5,2\nSum,1.5,2\n", "line 2, column 1"),
        ("x0,x1,x2\n1.5,abc,2\n", "line 2, column 2"),
        ("a,b,notes\n1.5,2,ok\n#N/A,2,ok\n", "line 3, column 1.*missing"),
        ("a,b,notes\n1.5,,ok\n1.5,2,ok\n", "line 2, column 2.*missing"),
        ("a,b\n1.5,2 m\n2.5,3 m\n", "line 2, column 2"),
        ("a,b\n1,5,2\n", "line 2: 3 values.*semicolons"),
        ("id,a\n1,1.5\nSum,1.5\n", "line 3, column 1"),
        ("1.5,2\nThe end\n", "line 2.*start it with #"),
    ],
)
def test_nothing_doubtful_is_guessed(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


MISSING = ["NA", "n/a", "NULL", "-", "?", "#WERT!", "#¡VALOR!", "#Н/Д", "#値!", "#####", "Err:502"]  # noqa: RUF001


@settings(max_examples=100)
@given(
    mark=st.sampled_from([*MISSING, "fehlt"]),
    line=st.integers(0, 3),
    header=st.booleans(),
    delimiter=st.sampled_from(",;\t "),
)
def test_a_row_of_missing_values_is_refused(tmp_path_factory, mark, line, header, delimiter):
    assume(mark not in ("fehlt", "-") or line or not header)  # That is where units stand.
    rows = [["1.5", "2.25", "7.0"]] * 3
    rows.insert(line, [mark] * 3)
    text = "\n".join(map(delimiter.join, [["x0", "x1", "x2"]] * header + rows))
    with pytest.raises(InputError, match=rf"line {line + 1 + header}\b"):
        read(tmp_path_factory.getbasetemp(), text)


def test_every_line_is_accounted_for(tmp_path, caplog):
    caplog.set_level("INFO")
    found = read(tmp_path, "Run 7\nx0,x1\nm,Pa\n1.5,2\n,\n#9.5,9\n\n3.5,4\n# 2 rows; done\n")
    assert found["x"].tolist() == [[1.5, 2], [3.5, 4]]
    assert "read 2 rows of 2, named by line 2; passed over lines 1, 3, 5, 6, 9" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["Température", "µ", "Größe", "€uro", "coding"])
def test_names_keep_their_letters(tmp_path, encoding, name):
    assert list(read(tmp_path, f"{name}\n1.5\n".encode(encoding))) == [name]


@settings(max_examples=200)
@given(st.text('012.,;-e#x" \n', max_size=30))
def test_any_text_is_read_or_refused_with_a_cause(tmp_path_factory, text):
    try:
        outcome = str(read(tmp_path_factory.getbasetemp(), text))
    except InputError as error:
        outcome = str(error)
    assert "damaged" not in outcome


def test_one_typographic_minus_does_not_change_the_encoding(tmp_path):
    assert read(tmp_path, "1.5,\N{MINUS SIGN}2.25,7.5\n")["t"].tolist() == [[1.5, -2.25, 7.5]]


@pytest.mark.parametrize(
    "header",
    ["x_0.25;x_0.5;x_1", "x 0,25;x 0,5;x 1", "x(-2);x(-1);x(0)", "x0 [m];x1 (1/s);x2[-]"],
)
def test_coordinates_and_units_in_names_leave_the_columns_in_place(tmp_path, header):
    assert read(tmp_path, f"{header}\n1.5;2.5;3.5\n")["x"].tolist() == [[1.5, 2.5, 3.5]]


def test_it_is_said_when_columns_move(tmp_path, caplog):
    caplog.set_level("INFO")
    assert read(tmp_path, "x-2,y,x-1\n1.5,2.5,3.5\n")["x"].tolist() == [[3.5, 1.5]]
    assert "the array x is the columns x-1, x-2" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "Pressures, second run\n\nx0,x1\n1.5,2\n3,4\n",
        "x0,x1\r\r\nm,Pa\r\r\n1.5,2\r\r\n3,4\r\r\n",
        ",x0,x1\nrun1,1.5,2\n2024-01-02,3,4\n",
        "x0,x1\n\nm,Pa\n1.5,2\n3,4\n",
        ";;\n;x0;x1\n;1,5;2\n;3;4\n",
    ],
)
def test_titles_labels_and_margins_are_not_the_table(tmp_path, content):
    assert {k: v.tolist() for k, v in read(tmp_path, content).items()} == {"x": [[1.5, 2], [3, 4]]}


@pytest.mark.parametrize(
    ("doubtful", "message", "mended", "wanted"),
    [
        ("(1.5)\n2.5", "line 1.*mistyped", "#(1.5)\n2.5", [2.5]),
        ("about 1.5\n2.5", "line 1.*mistyped", "1.5\n2.5", [1.5, 2.5]),
        ("1.5 m,2 m\n1.5,2.5", "line 1.*mistyped", "t_1.5,t_2\n1.5,2.5", [[1.5, 2.5]]),
        ("t0,t1\n5%,7%\n1.5,2", "line 2.*mistyped", "t0,t1\n#5%,7%\n1.5,2", [[1.5, 2]]),
        ("1.200;950", "'1.200' may mark.*1.2000", "1.2000;950", [[1.2, 950]]),
        ("1.200;2.500", "decimals or thousands", "1200;2500", [[1200, 2500]]),
        ("1.125\t950", "decimals or thousands", "1.1250\t950", [[1.125, 950]]),
        ("1.200,950", "decimals or thousands", "1.2000,950", [[1.2, 950]]),
        ("t\n1.250\n950", "line 2.*thousands", "t\n1250\n950", [1250, 950]),
        ("0\n1.5\n2.5", "as in 0.0", "0.0\n1.5\n2.5", [0, 1.5, 2.5]),
        ("355,235\n1.5,2.5", "as in 355.0", "355.0,235\n1.5,2.5", [[355, 235], [1.5, 2.5]]),
        ("1.5\n\n2.5\n3.5", "line 2 is empty", "1.5\n2.5\n3.5", [1.5, 2.5, 3.5]),
        ("name,t\n#1,2.5\nb,3.5", "line 2.*comment", "name,t\n1,2.5\nb,3.5", [2.5, 3.5]),
        ("part,t\na,2.5\nTotal,2.5", "line 3.*sum up", "part,t\na,2.5\n#Total,2.5", [2.5]),
        ("t,part\n2.5,316L", "column 2.*`notes`", "t,notes\n2.5,316L", [2.5]),
        ("t0 t1\n1 .5 .5\n2 .5 .5", "put `id`", "id t0 t1\n1 .5 .5\n2 .5 .5", [[0.5] * 2] * 2),
        (
            "0,.25,.5,.75\n1,4,2,.5",
            "coordinates.*t0, t1",
            "t0,t1,t2,t3\n0,.25,.5,.75\n1,4,2,.5",
            [[0, 0.25, 0.5, 0.75], [1, 4, 2, 0.5]],
        ),
    ],
)
def test_a_doubtful_reading_is_refused_and_the_remedy_works(
    tmp_path, caplog, doubtful, message, mended, wanted
):
    with pytest.raises(InputError, match=message):
        read(tmp_path, doubtful)
    assert read(tmp_path, mended)["t"].tolist() == wanted
    assert all(record.levelname == "INFO" for record in caplog.records)


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("1.200;0.950", [[1.2, 0.95]]),
        ("1.200;9500", [[1.2, 9500]]),
        ("1.125,950", [[1.125, 950]]),
        ("1.200 2.500", [[1.2, 2.5]]),
        ("id\tt\n1\t1.200", [1.2]),
        ("1,1,1\n1.5,2,3", [[1, 1, 1], [1.5, 2, 3]]),
    ],
)
def test_what_programs_write_is_not_doubted(tmp_path, content, wanted):
    assert read(tmp_path, content)["t"].tolist() == wanted


@pytest.mark.parametrize("units", ["-;-", "GPa;-", "[-];[%]", "-;", "(1/s);(1/m)"])
def test_a_row_of_units_may_have_dashes(tmp_path, units):
    assert read(tmp_path, f"Steels\nx0;x1\n{units}\n1,5;2\n")["x"].tolist() == [[1.5, 2]]


NOTES = ["", "ok", "see run 3 4", "a; b | c", "one, two", "2024-01-02 10:30", "1.5 mm", "7", "NA"]


@settings(max_examples=100)
@given(
    notes=st.lists(st.sampled_from(NOTES), min_size=3, max_size=3),
    place=st.integers(0, 2),
    marks=st.sampled_from([",.", ";,", ";.", "\t.", "\t,"]),
    units=st.booleans(),
)
def test_a_column_of_notes_changes_no_number(tmp_path_factory, notes, place, marks, units):
    wanted = [[1.5, 2.25], [3.5, -4], [5, 6.5]]
    rows = [["x0", "x1"], ["m", "-"]] + [
        [f"{v:g}".replace(".", marks[1]) for v in w] for w in wanted
    ]
    for row, note in zip(rows, ["Notes", "", *notes], strict=True):
        row.insert(place, note)
    text = io.StringIO()
    csv.writer(text, delimiter=marks[0]).writerows(rows if units else rows[:1] + rows[2:])
    assert read(tmp_path_factory.getbasetemp(), text.getvalue())["x"].tolist() == wanted


@pytest.mark.parametrize(
    "content",
    [
        "x0,x1,Bemerkung\n1.5,2\n3,4,gut",
        "x0,x1\n1.5,2,check this\n3,4",
        "steel,x0,date,x1\nS355,1.5,02.01.2024,2\nS235,3,03.01.2024,4",
        "steel x0 x1\nS355 1.5 2\nS235 3 4",
    ],
)
def test_text_is_passed_over_under_any_heading(tmp_path, content):
    assert {k: v.tolist() for k, v in read(tmp_path, content).items()} == {"x": [[1.5, 2], [3, 4]]}


@pytest.mark.parametrize("name", ["t.tsv", "t.TXT"])
def test_other_names_of_a_table(tmp_path, name):
    (tmp_path / name).write_text("1.5\t2.5\n")
    assert files.read_arrays(f"{tmp_path}/{name}")["t"].tolist() == [[1.5, 2.5]]


def test_a_title_may_have_as_many_words_as_there_are_columns(tmp_path):
    assert read(tmp_path, "Second run 7\n\n1.5 2.5 4.5\n")["t"].tolist() == [[1.5, 2.5, 4.5]]

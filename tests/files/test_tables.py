"""Tables of weights and loads, whose columns are matched to things by position or by name."""

import decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distmono import InputError
from distmono.files import Excerpt
from distmono.files.matrices import read_array


@pytest.fixture(params=["csv", "parquet"])
def save(request, tmp_path):
    def save(header, *rows):
        path = tmp_path / f"w.{request.param}"
        if request.param == "csv":
            path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
        else:
            columns = [pa.array(column) for column in zip(*rows, strict=True)]
            pq.write_table(pa.table(columns, header.split(",")), path)
        return str(path)

    return save


@pytest.mark.parametrize(
    "header", ["S355,S235,S275", "E1,nu,E2", "k,m,K", "k11,k22,k12", "x_1,x_0.5,x_0", "w1,w5,w9"]
)
def test_weights_keep_the_files_order(save, header):
    assert read_array(save(header, [2.5, 4.5, 7.5]), "weights").tolist() == [[2.5, 4.5, 7.5]]


@pytest.mark.parametrize(
    "header", ["k2,k3,id,k1", "w_1,w_2,id,w_0", "weights1,weights2,z,weights0"]
)
def test_columns_that_are_numbered_throughout_go_by_their_numbers(save, header):
    assert read_array(save(header, [4.5, 7.5, 1, 2.5]), "weights").tolist() == [[2.5, 4.5, 7.5]]


@pytest.mark.parametrize("label", ["id", "ID", "Case No.", "sample_id", "run", "Unnamed: 0"])
def test_labels_and_text_are_no_weights(save, label):
    path = save(f"steel,k1,{label},k2,notes", ["S355", 1.5, 7, 2, ""], ["S235", 3, 4, 4.5, "ok"])
    assert read_array(path, "weights").tolist() == [[1.5, 2], [3, 4.5]]
    assert read_array(Excerpt(path, samples=(1, 2)), "weights").tolist() == [[3, 4.5]]


def test_each_column_is_readable_by_its_heading(save):
    path = save("S355,notes,S235,E [GPa],e,id", [1.5, "ok", 2.5, 3.5, 4.5, 5])
    wanted = {"S355": 1.5, "s235": 2.5, "E": 3.5, "E [GPa]": 3.5, "e": 4.5, "id": 5}
    assert {name: read_array(f"{path}:{name}", "weights").item() for name in wanted} == wanted
    with pytest.raises(InputError, match="no numbers under 'notes', only S355, notes"):
        read_array(f"{path}:notes", "weights")


def test_a_load_is_found_beside_its_labels(save):
    assert read_array(save("node,force", [1, 1.5], [2, 2.5]), "f").tolist() == [1.5, 2.5]
    assert read_array(save("x,rhs", [0.1, 1.5], [0.2, 2.5]), "f").tolist() == [1.5, 2.5]


@pytest.mark.parametrize(
    ("header", "role", "message"),
    [
        ("m,k2,k1", "weights", "k2, k1 may go by their places or by their numbers"),
        ("w1,w5,w3", "weights", "by their places or by their numbers"),
        ("a,ID,b", "weights", "ID is headed as labels, but has fractions"),
        ("node,f1,f2", "f", "not in the order of node"),
        ("id,x,q", "f", r"holds x, q; say which is f, as in .*:q"),
    ],
)
def test_what_could_be_matched_in_two_ways_is_refused(save, header, role, message):
    with pytest.raises(InputError, match=rf"w\.(csv|parquet).*{message}"):
        read_array(save(header, [2, 0.5, 1.5], [1, 2.5, 3.5]), role)


def test_parquets_own_types(tmp_path):
    def read(**columns):
        pq.write_table(pa.table(columns), tmp_path / "w.parquet")
        return read_array(f"{tmp_path}/w.parquet", "weights").tolist()

    assert read(a=[decimal.Decimal("1.5")], remarks=[None], b=[2]) == [[1.5, 2]]
    assert read(id=[1], weights=[[1.5, 2.5]]) == [[1.5, 2.5]]
    with pytest.raises(InputError, match="b holds numbers as text"):
        read(a=[1.5], b=["2.5"])
    with pytest.raises(InputError, match="b has missing values"):
        read(a=[1.5, 2.5], b=[1.5, None])

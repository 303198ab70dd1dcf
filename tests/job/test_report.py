import csv
import math

import pytest

from distmono import InputError
from distmono.cli import main
from distmono.cli.options import check_report_folder
from distmono.job.report import Report


def test_users_text_stays_text(tmp_path):
    rows = [{"name": "=1+<b>", "value": -1.5}]
    report = Report("<script>")
    report.table(rows)
    report.write(str(tmp_path), rows)
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page
    assert "=1+&lt;b&gt;" in page
    with open(tmp_path / "results.csv") as table:
        assert list(csv.DictReader(table)) == [{"name": "'=1+<b>", "value": "-1.5"}]


def test_an_infinite_error_is_shown_as_one(tmp_path):
    rows = [{"worst error": math.inf, "bound ratio": None}]
    report = Report("Bounds")
    report.table(rows)
    report.write(str(tmp_path), rows)
    assert ">inf</td><td></td>" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "results.csv").read_text().splitlines()[1] == "inf,"


@pytest.mark.parametrize("suite", ["mono", "paper", "payoff", "scale", "serve", "speed"])
@pytest.mark.parametrize("name", ["results.csv", "report.html"])
def test_a_benchmark_replaces_no_file_of_the_users(suite, name, tmp_path, capsys):
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit):
        main(["bench", suite, "--out", str(tmp_path), "--overwrite"])
    assert f"holds {name}" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"


def test_a_benchmark_may_replace_an_earlier_report(tmp_path):
    Report("Earlier").write(str(tmp_path), [{"seconds": 1}])
    check_report_folder(str(tmp_path), overwrite=True)
    with pytest.raises(InputError, match="--overwrite"):
        check_report_folder(str(tmp_path), overwrite=False)

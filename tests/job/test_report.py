import csv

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

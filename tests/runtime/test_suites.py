import csv
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from distmono.bench import scale, serve
from distmono.bench.load import load
from distmono.work.local_runner import LocalRunner
from distmono.work.runner import silent


def test_refused_requests_are_counted_apart():
    statuses = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            statuses.append(status := int(self.rfile.read(3)))
            self.send_response_only(status)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        found = load(server.server_port, "/", [b"200", b"503", b"200"], "text/plain", 2, 0.3)
        server.shutdown()
    assert found.failed == statuses.count(503) > 0
    assert 0 < found.per_second <= statuses.count(200) / 0.3


def test_the_critical_path_of_a_large_tree_is_set_beside_its_target(tmp_path, monkeypatch):
    monkeypatch.setattr(scale.runtime, "connect", lambda **_: nullcontext(LocalRunner()))
    monkeypatch.setattr(scale, "_MANY_LEAVES", 4)
    monkeypatch.setattr(scale, "_MANY_SAMPLES", 400)
    whole, apart = scale.run(str(tmp_path), 20, silent, ["path"])
    assert whole["total work"] == pytest.approx(whole["seconds"])
    assert whole["in the driver"] < apart["critical path"]
    assert (apart["target"], apart["met"]) == (30, "no")


@pytest.mark.ray
def test_the_serve_suite_drives_the_real_command(tmp_path, afresh):
    serve.run(str(tmp_path), 0.2, silent, ["leaves-2", "solves", "crowded"])
    with open(tmp_path / "results.csv") as table:
        rows = list(csv.DictReader(table))
    assert [row["failed"] for row in rows if row["failed"]] == ["0"] * 8
    assert all(float(row["value"]) > 0 for row in rows)

import csv
import sys
from pathlib import Path

import psutil
import pytest
import torch

from distmono.bench import hardware, speed
from distmono.cli import main
from distmono.work.runner import silent


def part(name, program):
    return hardware.Part(name, [sys.executable, "-S", "-c", program])


def rows(folder):
    with open(folder / "results.csv") as table:
        return list(csv.DictReader(table))


def test_a_part_that_crashes_or_hangs_hides_no_other(tmp_path):
    deaf = "import os, signal, time; signal.signal(15, signal.SIG_IGN); os.fork(); "
    together = [
        part("crashes", "import os; os.abort()"),
        part("hangs", deaf + "print(os.getpid()); time.sleep(600)"),
        part("fails", "raise SystemExit('no such device')"),
    ]
    # The last part finds the others' outcomes in the report already, and leaves a figure.
    reads = f"""
import os
assert "out of time" in open("{tmp_path}/results.csv").read()
os.mkdir("{tmp_path}/parts/timed")
open("{tmp_path}/parts/timed/results.csv", "w").write("case,value\\ntimed,2.5\\n")
"""
    alone = [part("crashes too", "import os; os.abort()"), part("timed", reads)]
    outcomes, figures = hardware.run(together, alone, str(tmp_path), 10, silent)
    expected = ["crashed (SIGABRT)", "out of time", "failed (status 1)", "crashed (SIGABRT)"]
    assert [row["outcome"] for row in rows(tmp_path)[:5]] == [*expected, "passed"]
    assert outcomes[2]["its log ends"] == "no such device"
    assert figures == [{"case": "timed", "value": 2.5}]
    hung = [int(word) for word in (tmp_path / "parts/hangs.log").read_text().split()]
    assert len(hung) == 2
    left = [psutil.Process(pid).status() for pid in hung if psutil.pid_exists(pid)]
    assert set(left) <= {psutil.STATUS_ZOMBIE}


def test_without_a_gpu_it_says_so_and_so_do_its_own_parts(tmp_path, monkeypatch, capsys):
    """A part that gets as far as the device has arguments that its command accepts."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    timed = [part.command[3:] for part in hardware.timings(str(tmp_path), "cuda")]
    for words in [["bench", "hardware", "--out", str(tmp_path)], *timed]:
        with pytest.raises(SystemExit, match="2"):
            main(words)
        assert "the device cuda is not there" in capsys.readouterr().err


def test_the_speed_suite_keeps_its_results_when_a_case_crashes(tmp_path, monkeypatch):
    def killed():
        raise KeyboardInterrupt

    cases = {"first": lambda: [{"measure": "m", "value": 1}], "raises": lambda: [1 / 0]}
    cases |= {"next": cases["first"], "killed": killed}
    monkeypatch.setattr(speed, "contests", lambda data: {})
    monkeypatch.setattr(speed, "_MEASURES", cases)
    with pytest.raises(KeyboardInterrupt):
        speed.run(None, str(tmp_path), silent)
    assert [(row["case"], row["value"], row["failure"]) for row in rows(tmp_path)] == [
        ("first", "1", ""),
        ("raises", "", "ZeroDivisionError: division by zero"),
        ("next", "1", ""),
    ]


def test_the_tests_are_every_file_that_uses_a_gpu():
    folder = Path(__file__).parents[1] / "backends"
    wanted = {file.stem for file in folder.glob("test_*.py") if "cuda" in file.read_text()}
    parts = hardware.checks("out", "cuda", str(folder))
    assert wanted == {part.name for part in parts} - {"job", "request"}
    assert not any(part.obstacle for part in parts)


def test_without_a_checkout_the_tests_are_skipped_with_a_remedy(tmp_path):
    *tests, job, request = hardware.checks(str(tmp_path), "cuda", str(tmp_path / "absent"))
    assert (job.obstacle, request.obstacle) == (None, None)
    outcomes, _ = hardware.run([*tests, part("other", "")], [], str(tmp_path), 60, silent)
    assert [row["outcome"] for row in outcomes] == ["skipped"] * len(tests) + ["passed"]
    assert "give --tests" in rows(tmp_path)[0]["its log ends"]


def test_tests_that_run_out_of_time_still_show_why_the_earlier_ones_failed(tmp_path, monkeypatch):
    (tmp_path / "test_devices.py").write_text(
        "import os, time\n"
        "def test_fails(): raise ValueError('the ' + 'cause')\n"
        "def test_is_stopped(): os.kill(os.getpid(), 15); time.sleep(600)\n"
    )
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    first, *_ = hardware.checks(str(tmp_path), "cuda", str(tmp_path))
    hardware.run([first], [], str(tmp_path), 240, silent)
    assert "ValueError: the cause" in (tmp_path / "parts/test_devices.log").read_text()

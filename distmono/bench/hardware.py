"""The whole picture of a machine with a GPU in a few minutes: tests, speeds, a job and a request.

Each part is a process with a time limit, so that a crash or a hang hides no other.
"""

import csv
import importlib.util
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from distmono.bench.speed import gpu
from distmono.job.report import RESULTS, Report, Table
from distmono.work.runner import Progress
from distmono.work.timing import Stopwatch

PARTS = "parts"
"""The folder, beside the report, of each part's log and files."""

_GRACE = 5.0  # seconds for a part to stop what it has started
_SHARE_OF_CHECKS = 0.5
_TESTS = ("test_devices", "test_triton", "test_gpu", "test_gpu_families")

# pytest prints its tracebacks at the end, which it reaches after Ctrl-C but not after SIGTERM.
_PYTEST = """
import signal, sys, pytest
signal.signal(signal.SIGTERM, signal.default_int_handler)
sys.exit(pytest.main())
"""


class Part(NamedTuple):
    """A command. It may leave a table of results in the folder `PARTS`/`name`.

    A part with an `obstacle` is skipped, and the report gives that as the reason.
    """

    name: str
    command: Sequence[str]
    obstacle: str | None = None


def checks(out: str, device: str, tests: str) -> list[Part]:
    """The parts that need no quiet machine. They also fill the caches of compiled kernels."""
    return [
        *(_test(name, tests) for name in _TESTS),
        _own("job", out, "run", "family", "--device", device),
        _own("request", out, "bench", "serve", "--case", "start"),
    ]


def timings(out: str, device: str) -> list[Part]:
    return [
        _own(case, out, "bench", "speed", "--case", case, "--device", device) for case in gpu.CASES
    ]


def _test(name: str, folder: str) -> Part:
    file, obstacle = os.path.join(folder, f"{name}.py"), None
    if not os.path.exists(file):
        obstacle = f"the tests are not in {folder}; give --tests the tests/backends of a checkout"
    elif importlib.util.find_spec("pytest") is None:
        obstacle = "the tests need pytest; install distmono[dev]"
    # On shared cores, threads that wait for each other are ten times slower than one.
    python = ["env", "OMP_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1", sys.executable]
    return Part(name, [*python, "-c", _PYTEST, "-v", "-p", "no:cacheprovider", file], obstacle)


def _own(name: str, out: str, *words: str) -> Part:
    folder = os.path.join(out, PARTS, name)
    return Part(name, [sys.executable, "-m", "distmono", *words, "--out", folder, "--overwrite"])


def run(
    together: Sequence[Part], alone: Sequence[Part], out: str, seconds: float, progress: Progress
) -> tuple[Table, Table]:
    """Run some parts `together`, and then the others `alone`, all within about `seconds`.

    A part that runs alone may take twice the time that it leaves for each later one, and what it
    does not use goes to those. The report is written again whenever one ends.

    Returns each part's outcome, and the figures of those that ran alone.
    """
    folder, watch = Path(out, PARTS), Stopwatch()
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = {one.name: {"part": one.name, "outcome": "not run"} for one in (*together, *alone)}
    for one in (*together, *alone):
        if one.obstacle:
            outcomes[one.name] |= {"outcome": "skipped", "its log ends": one.obstacle}
    figures: Table = []

    def run_at_once(parts: Sequence[Part], limit: float) -> None:
        running: list[_Process] = []
        try:
            for part in parts:
                if not part.obstacle:
                    running.append(_Process(part, folder, limit))
            while running:
                time.sleep(0.05)
                for process in [one for one in running if one.has_ended()]:
                    running.remove(process)
                    outcomes[process.name] = process.outcome()
                    if len(parts) == 1:
                        figures.extend(_table(folder / process.name / RESULTS))
                    publish()
        finally:
            for process in running:
                process.send(signal.SIGKILL)

    def publish() -> None:
        _write(out, list(outcomes.values()), figures)
        waiting = sum(row["outcome"] == "not run" for row in outcomes.values())
        progress("Parts", len(outcomes) - waiting, len(outcomes))

    for part in alone:  # An earlier run's figures must not stand in for those of a crash.
        (folder / part.name / RESULTS).unlink(missing_ok=True)
    publish()
    run_at_once(together, _SHARE_OF_CHECKS * seconds)
    for done, part in enumerate(alone):
        later = len(alone) - done - 1
        run_at_once([part], (seconds - watch.elapsed) * 2 / (2 + later))
    return list(outcomes.values()), figures


class _Process:
    """A running part. It is asked to stop shortly before its `limit`, and killed at that."""

    def __init__(self, part: Part, folder: Path, limit: float) -> None:
        self.name, self._log = part.name, folder / f"{part.name}.log"
        self._limit, self._watch, self._late = limit, Stopwatch(), False
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                part.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"},
                start_new_session=True,
            )

    def has_ended(self) -> bool:
        if self._process.poll() is not None or self._watch.elapsed > self._limit:
            self.send(signal.SIGKILL)  # also to any process that it has left behind
            return True
        if not self._late and self._watch.elapsed > max(self._limit - _GRACE, self._limit / 2):
            self._late = True
            self.send(signal.SIGTERM)
        return False

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def outcome(self) -> dict[str, Any]:
        status = self._process.wait()
        if self._late:
            outcome = "out of time"
        elif status < 0:
            outcome = f"crashed ({signal.Signals(-status).name})"
        else:
            outcome = f"failed (status {status})" if status else "passed"
        lines = self._log.read_text(errors="replace").strip().splitlines()
        row = {"part": self.name, "outcome": outcome, "seconds": self._watch.elapsed}
        return row | {"its log ends": lines[-1].strip("= ")[:120] if lines else ""}


def _table(path: Path) -> Table:
    if not path.exists():
        return []
    with path.open(newline="") as file:
        return [{k: _cell(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def _cell(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _write(out: str, outcomes: Table, figures: Table) -> None:
    report = Report("distmono on this hardware")
    report.text(f"Each part is a process of its own. Its log and files are in the folder {PARTS}.")
    report.table(outcomes)
    report.heading("Speeds")
    report.table(figures)
    report.write(out, [*outcomes, *figures])

"""The embedded Ray, seen from outside the process that starts it."""

import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from distmono import runtime
from distmono.cli import main
from distmono.core.errors import InputError

pytestmark = pytest.mark.ray

SCRIPT = """
import signal, sys, time
from distmono import runtime
from distmono.work.runner import StagedFit

def stay(_):
    open("started", "w").close()
    time.sleep(300)

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    with runtime.connect() as runner:
        print(list(runner.map("squares", lambda n: n * n, range(4))), flush=True)
        if sys.argv[1] == "map":
            list(runner.map("waiting", stay, [0]))
        runner.train("waiting", [StagedFit("never", stay)])
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.parametrize(("stage", "stop"), [("map", signal.SIGINT), ("train", signal.SIGTERM)])
@pytest.mark.usefixtures("afresh")
def test_it_is_private_and_quiet_and_stops_with_the_command(tmp_path, wait_until, stage, stop):
    home = tmp_path / "home"
    home.mkdir()
    bare = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    traced = stage == "train" and shutil.which("strace")
    tracer = ["strace", "-fqq", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", "trace"]
    process = psutil.Popen(
        [*(tracer if traced else []), sys.executable, "-c", SCRIPT, stage],
        cwd=tmp_path,
        env={**bare, "HOME": str(home)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        wait_until(lambda: (tmp_path / "started").exists() or process.poll() is not None)
        family = process.children(recursive=True)
        listening = {
            connection.laddr.ip.removeprefix("::ffff:")
            for member in [process, *family]
            if member.is_running() and member.status() != psutil.STATUS_ZOMBIE
            for connection in member.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
    finally:
        (process.children()[0] if traced else process).send_signal(stop)
    output, _ = process.communicate(timeout=60)

    assert (process.returncode, output) == (130, "[0, 1, 4, 9]\n")
    assert listening == {"127.0.0.1"}
    assert list(home.iterdir()) == []
    wait_until(lambda: not any(map(is_alive, family)), seconds=3)
    if traced:
        calls = (tmp_path / "trace").read_text()
        addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"', calls)
        assert set(addresses) - {"::1"} == {"127.0.0.1"}


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_start_that_is_too_slow_gets_a_message(tmp_path, monkeypatch, capsys, wait_until):
    """Ray's own loop gives up on a raylet that never registers, here on a faster clock."""
    clock = itertools.count(step=10)
    faster = SimpleNamespace(**vars(time) | {"monotonic": lambda: next(clock)})
    monkeypatch.setattr("ray._private.node.time", faster)
    monkeypatch.setattr("ray._private.node.Node.start_ray_processes", lambda node: None)
    monkeypatch.setattr("ray._private.services.get_node", Mock(side_effect=RuntimeError("none")))
    before = set(psutil.Process().children())
    with pytest.raises(SystemExit, match="1"):
        main(["run", "family", "--out", str(tmp_path / "out")])
    message = capsys.readouterr().err
    assert message.startswith("error: Ray did not start in time")
    shutil.rmtree(message.split()[-1])
    wait_until(lambda: not any(map(is_alive, set(psutil.Process().children()) - before)), 5)


def test_a_cluster_that_does_not_answer_is_bad_input(free_port):
    for address in (f"127.0.0.1:{free_port()}", "no-port", "ray://127.0.0.1:1"):
        with pytest.raises(InputError, match=address), runtime.connect(address):
            pass

"""Start fork_server.py for a run, and have the tests that are marked `ray` use it, on Linux."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

HERE = Path(__file__).parent
FOLDER = pytest.StashKey[str]()
# Without this setting, Ray's agents end unless the raylet is their parent.
PIPES = "RAY_enable_pipe_based_agent_to_parent_health_check"


def pytest_addoption(parser):
    parser.addoption("--no-forks", action="store_true", help="start Ray's processes afresh")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        config.stash[FOLDER] = config.workerinput["forks"]
    elif sys.platform == "linux" and not config.getoption("--no-forks"):
        config.add_cleanup((stack := ExitStack()).close)
        config.stash[FOLDER] = folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
            inbox.bind(f"{folder}/socket")
            command = [sys.executable, "-P", HERE / "fork_server.py", folder, str(inbox.fileno())]
            server = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[inbox.fileno()], start_new_session=True
            )
        stack.enter_context(server)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["forks"] = node.config.stash.get(FOLDER, "")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with pytest.MonkeyPatch.context() as patch:
        if (folder := item.config.stash.get(FOLDER, "")) and item.get_closest_marker("ray"):
            patch.setenv("DISTMONO_TEST_FORKS", folder)
            patch.setenv("PYTHONPATH", str(HERE), prepend=os.pathsep)
            patch.setenv(PIPES, "1")
        return (yield)


@pytest.fixture
def afresh(monkeypatch):
    """From here on, the test's processes start as a user's would, and not as forks."""
    monkeypatch.delenv("DISTMONO_TEST_FORKS", raising=False)


def family(root):
    """A process and the live ones under it, with each fork in the place of its stand-in."""
    every = psutil.process_iter(["ppid", "status"])
    alive = {one.pid: one for one in every if one.info["status"] != psutil.STATUS_ZOMBIE}
    folder, found = os.environ.get("DISTMONO_TEST_FORKS"), [root]
    records = Path(folder).glob("[0-9]*") if folder else []
    forks = dict(map(int, record.name.split("-")) for record in records)
    for process in found:
        if forks.get(process.pid) in alive:
            found.append(alive[forks[process.pid]])
        found += [one for one in alive.values() if one.info["ppid"] == process.pid]
    # Without xdist the fork server is under pytest too, so a fork is reached in two ways.
    return [process for process in dict.fromkeys(found) if process.pid not in forks]

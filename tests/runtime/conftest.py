"""A real two-node Ray and a real S3 server, on loopback, shared by the tests that need them."""

import contextlib
import itertools
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from fork_plugin import PIPES, family

BIN = Path(sys.executable).parent


def _wait_until(condition, seconds=180, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(pause)
    return value


# Below 32768, where the system's own choices start, no other socket takes a port before its server
# does. Each of pytest's workers has ports of its own, and two runs seldom start at the same one.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_PORTS = itertools.count(20000 + 16 * (os.getpid() % 400) + _WORKER % 16, 16)


def _free_port():
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _kill_family(process):
    for member in family(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def wait_until():
    return _wait_until


@pytest.fixture(scope="session")
def free_port():
    return _free_port


# `ray start --address` refuses to join a cluster that listens on loopback only.
JOIN = """
import os, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

ports = dict(node_manager_port=0, min_worker_port=0, max_worker_port=0)
size = dict(num_cpus=2, num_gpus=1, object_store_memory=200_000_000)
own = dict(temp_dir=os.getcwd(), include_log_monitor=False)
Node(RayParams(gcs_address=sys.argv[1], **own, **ports, **size), head=False)
print("will now block")
signal.pause()
"""


class Cluster:
    """`ray start --head` and a second node, each with 2 CPUs, a logical GPU and its own folder."""

    def __init__(self, folder):
        self.folder, self.nodes = folder, []
        self.port, self.dashboard_port = _free_port(), _free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.dashboard = f"http://127.0.0.1:{self.dashboard_port}"

    def start_head(self, flags="--num-cpus=2 --num-gpus=1"):
        flags += " --head --block --object-store-memory=200000000"
        flags += " --include-log-monitor=false"
        flags += f" --min-worker-port=0 --max-worker-port=0 --port={self.port}"
        flags += f" --dashboard-port={self.dashboard_port} --ray-client-server-port={_free_port()}"
        self._start(
            BIN / "ray", "start", *flags.split(), f"--dashboard-agent-listen-port={_free_port()}"
        )

    def add_node(self):
        self._start(sys.executable, "-c", JOIN, self.address)

    def kill_node(self):
        _kill_family(self.nodes.pop())

    def submit(self, folder, entrypoint):
        """Run a Ray job, and return its log."""
        command = ["ray", "job", "submit", "--address", self.dashboard, "--working-dir", folder]
        done = subprocess.run(
            [*command, "--", *entrypoint], capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "succeeded" in done.stdout
        return done.stdout

    def _start(self, *command):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        log = folder.with_suffix(".log")
        with log.open("w") as output:
            node = psutil.Popen(command, cwd=folder, stdout=output, stderr=output)
        self.nodes.append(node)
        _wait_until(lambda: re.search("will now block|Error", log.read_text()) or node.poll())
        assert "will now block" in log.read_text(), log.read_text()


@pytest.fixture(scope="module")
def environment():
    """Settings under which Ray and the S3 client call nothing outside, and leave HOME alone."""
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
    ):
        # With this file Ray does not ask the cloud metadata service where it is.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        for name in {name for name in os.environ if name.startswith(("RAY_", "AWS_"))} - {PIPES}:
            patch.delenv(name)
        for name, value in {
            "HOME": folder,
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "DISTMONO_LOGICAL_GPUS": "1",
            "RAY_TMPDIR": folder,
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_worker_niceness": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_health_check_period_ms": "500",
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
            "RAY_raylet_start_wait_time_s": "120",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{_free_port()}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "DISTMONO_TOKEN": secrets.token_hex(16),
            "NO_PROXY": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        yield Path(folder)


@pytest.fixture(scope="module")
def empty_cluster(environment):
    cluster = Cluster(environment)
    yield cluster
    while cluster.nodes:
        cluster.kill_node()


@pytest.fixture(scope="module")
def running_cluster(empty_cluster):
    empty_cluster.start_head()
    return empty_cluster


@pytest.fixture
def cluster(running_cluster):
    """Two nodes, even after a test that killed one."""
    if len(running_cluster.nodes) < 2:
        running_cluster.add_node()
    return running_cluster


@pytest.fixture(scope="module")
def s3_server(environment):
    """SeaweedFS, or None if it is not installed."""
    if not shutil.which("weed"):
        yield None
        return
    port = os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]
    ports = ["s3.port.grpc"]
    ports += [
        f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
    ]
    flags = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3 -s3.port.iceberg=0"
    flags += f" -s3.port={port} -master.volumeSizeLimitMB=64 -volume.max=32 -volume.minFreeSpace=0"
    command = ["weed", "server", f"-dir={environment}", *flags.split()]
    command += [f"-{name}={_free_port()}" for name in ports]
    with (environment / "weed.log").open("w") as log:
        server = psutil.Popen(command, cwd=environment, stdout=log, stderr=log)
    yield server
    _kill_family(server)


@pytest.fixture(scope="module")
def bucket(environment, s3_server):
    if s3_server is None:
        pytest.skip("needs `weed`, SeaweedFS's S3 server, on PATH (conda-forge: seaweedfs)")
    from pyarrow import fs

    endpoint = os.environ["AWS_ENDPOINT_URL"]
    _wait_until(lambda: _listens(int(endpoint.rpartition(":")[2])) or s3_server.poll() is not None)
    assert s3_server.poll() is None, (environment / "weed.log").read_text()
    fs.S3FileSystem(endpoint_override=endpoint, allow_bucket_creation=True).create_dir("runs")
    return "s3://runs"

"""The entry points of the KubeRay files, on Ray's real autoscaler, which starts from no workers.

Its provider is Ray's fake one, whose nodes are processes on this machine. Ray's wheel lacks that
provider's file of defaults, so it is named as an external one. The head is
started as `ray.cluster_utils.AutoscalingCluster` would start it; that class needs the same file,
and runs `ray stop`, which would end every other Ray on the machine.
"""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import numpy as np
import pytest
import ray
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FakeMultiNodeProvider,
)

import distmono as dm
from distmono import files, runtime
from distmono.core.errors import InputError
from distmono.serving.client import Client
from distmono.serving.lifetime import listening, running

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("s3_server")]

ROOT = Path(__file__).parents[2]
SMALL_JOB = """
problem: {name: darcy, grid: [9, 9]}
data: {samples: 64}
mixture: {leaves: 1, expert: coefficient, steps: 20}
benchmark: {systems: 4, tolerances: [1e-6]}
"""


@pytest.fixture(scope="module")
def scaling(empty_cluster, environment):
    worker = {"CPU": 5, "GPU": 1, "object_store_memory": 200_000_000}
    provider = {"type": "external", "gcs_address": empty_cluster.address}
    provider["module"] = f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider"
    provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True}
    provider |= {"disable_launch_config_check": True, "launch_multiple": True}
    config = {
        "cluster_name": "test",
        "max_workers": 2,
        "idle_timeout_minutes": 0.1,
        "provider": provider | {"head_node_id": FAKE_HEAD_NODE_ID},
        "auth": {},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "gpu": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": 2},
        },
    }
    for when in (
        "initialization",
        "setup",
        "head_setup",
        "worker_setup",
        "head_start_ray",
        "worker_start_ray",
    ):
        config[f"{when}_commands"] = []
    config |= {"file_mounts": {}, "cluster_synced_files": [], "upscaling_speed": 1.0}
    (path := environment / "autoscaler.json").write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
        }.items():
            patch.setenv(name, value)
        empty_cluster.start_head(f"--num-cpus=0 --num-gpus=0 --autoscaling-config={path}")
    with runtime.connect(empty_cluster.address):
        yield empty_cluster


def gpu_nodes():
    """Whether each that was ever started is alive."""
    return [node["Alive"] for node in ray.nodes() if node["NodeID"] != FAKE_HEAD_NODE_ID]


def test_the_limits_are_the_autoscalers(scaling):
    assert gpu_nodes() == []
    with runtime.connect(workers=2) as runner:
        assert runner.room() == 2
    with pytest.raises(InputError, match="at most 10 CPUs and 2 GPUs"):
        runtime.connect(workers=3).__enter__()


def test_a_job_and_then_the_service_add_nodes_and_let_them_go(
    scaling, bucket, tmp_path, free_port, wait_until
):
    """The RayJob with a smaller configuration; then the RayService, on loopback, on its model."""
    # A query string must stay at the end of every path that is made from the URI.
    query = "?" + urlencode({"region": os.environ["AWS_DEFAULT_REGION"]})

    def spec(name):
        text = (ROOT / "cluster" / name).read_text()
        return yaml.safe_load(re.sub(r"s3://my-bucket(\S*)", rf"{bucket}\1{query}", text))["spec"]

    files.write_bytes(f"{tmp_path}/jobs/darcy.yaml", SMALL_JOB.encode())
    scaling.submit(tmp_path, shlex.split(spec("ray-job.yaml")["entrypoint"]))
    assert files.exists(f"{bucket}/darcy/report.html")
    assert (used := len(gpu_nodes()))
    wait_until(lambda: not any(gpu_nodes()), pause=0.3)

    config, port = yaml.safe_load(spec("ray-service.yaml")["serveConfigV2"]), free_port()
    config |= {"http_options": {"host": "127.0.0.1", "port": port}, "proxy_location": "HeadOnly"}
    config["applications"][0]["args"] |= {"replicas": 1, "pools": 1}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    deploy = ["serve", "deploy", "--address", scaling.dashboard, tmp_path / "serve.yaml"]
    subprocess.run(deploy, check=True, capture_output=True)
    client = Client(f"http://127.0.0.1:{port}")

    def is_ready():
        """The ingress answers before the other deployments have all started."""
        try:
            return urlopen(f"http://127.0.0.1:{port}/readyz").status == 200
        except OSError:
            return False

    wait_until(is_ready, 400, pause=0.5)
    model = dm.load(f"{bucket}/darcy/model")
    a = model.problem.draw(3, 0)["a"].numpy()
    np.testing.assert_allclose(client.predict(a)["y"], model.predict(a), atol=1e-6)
    assert set(client.solve(a=a, f=1.0)["status"]) == {"converged"}
    assert urlopen(f"http://127.0.0.1:{port}/readyz").status == 200
    with pytest.raises(InputError, match="token"):
        Client(f"http://127.0.0.1:{port}", "wrong").info()
    assert len(gpu_nodes()) > used
    # The pool and the two solvers each hold a quarter of a GPU.
    assert ray.cluster_resources()["GPU"] - ray.available_resources()["GPU"] == 0.75

    settings = {"model": f"{bucket}/darcy/model"}
    with pytest.raises(InputError, match=f"listens at 127.0.0.1:{port} already"):
        running(settings, "127.0.0.1", free_port(), scaling.address).__enter__()
    with listening("127.0.0.1", port) as url:  # which deletes the application as it ends
        assert Client(url).info() == client.info()
    wait_until(lambda: not any(gpu_nodes()), pause=0.3)

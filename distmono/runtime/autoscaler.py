"""The nodes that the cluster's autoscaler may start.

Ray does not publish them, so they are read where the autoscaler reads them, on the head node.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

from distmono.runtime import ray_internals, session

_MOST_NODES = 10_000
_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def most_nodes() -> list[Mapping[str, float]]:
    """The resources of each node at the autoscaler's maximum; none if there is no autoscaler."""
    context = ray.get_runtime_context()
    return _most_nodes(context.get_node_id(), context.get_job_id())


@lru_cache(maxsize=1)
def _most_nodes(here: str, job: str) -> list[Mapping[str, float]]:
    if ray_internals.raylet_pids():  # This process started Ray itself.
        return []
    config = session.on_head(_config, str(ray.get_runtime_context().gcs_address).rpartition(":")[2])
    return nodes_of(config) if config else []


def _config(port: str) -> dict[str, Any] | None:
    """Return the autoscaler's configuration, or None if there is none. Call it on the head node.

    It comes from the file given to `ray start --autoscaling-config`, or else this pod's RayCluster.
    """
    for process in psutil.process_iter(["cmdline"]):
        flags = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
        if flags.get("--gcs-address", "").endswith(f":{port}") and "--autoscaling-config" in flags:
            with suppress(OSError, psutil.Error):
                path = Path(flags["--autoscaling-config"]).expanduser()
                return yaml.safe_load(
                    (path if path.is_absolute() else process.cwd() / path).read_text()
                )
    if name := os.environ.get("RAY_CLUSTER_NAME"):
        # KubeRay lets the head read its RayCluster only if it autoscales.
        with suppress(OSError):
            return ray_internals.kuberay_config(name, _NAMESPACE.read_text().strip())
    return None


def nodes_of(config: dict[str, Any]) -> list[Mapping[str, float]]:
    """Return the resources of the head and of the largest workers that an autoscaler may start."""
    kinds, limit = config["available_node_types"], config.get("max_workers", _MOST_NODES)
    head, workers = config["head_node_type"], []
    for name, kind in kinds.items():
        count = kind.get("max_workers", 0 if name == head else limit)
        workers += [kind.get("resources", {})] * min(count, _MOST_NODES)
    workers.sort(key=lambda node: (node.get("GPU", 0), node.get("CPU", 0)), reverse=True)
    return [kinds[head].get("resources", {}), *workers[:limit]]

"""Cluster capacity. Ray waits for ever on an infeasible request, so requests are checked first."""

import math
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distmono import files
from distmono.core import devices
from distmono.core.errors import InputError
from distmono.files.storage import shown
from distmono.runtime import autoscaler, ray_internals

Resources = Mapping[str, float]


def present() -> list[Resources]:
    """The resources of each live node."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def possible() -> list[Resources]:
    """The resources of each node once the autoscaler, if any, has reached its maximum."""
    return max(
        present(),
        autoscaler.most_nodes(),
        key=lambda nodes: (total(nodes, "GPU"), total(nodes, "CPU")),
    )


def autoscales() -> bool:
    return bool(autoscaler.most_nodes())


def total(nodes: list[Resources], name: str) -> float:
    return sum(node.get(name, 0) for node in nodes)


def gpu_slots(node: Resources, share: float) -> int:
    """How many fractional GPUs of size `share` fit on a node. None can span two GPUs."""
    whole, part = divmod(node.get("GPU", 0), 1)
    return int(whole) * math.floor(1 / share + 1e-9) + math.floor(part / share + 1e-9)


@dataclass(frozen=True)
class Demand:
    """A resource request: each worker takes one CPU and, in training, `gpus` of a GPU."""

    gpus: float
    workers: int | None

    @classmethod
    def checked(cls, gpus: float | None, workers: int | None) -> "Demand":
        if gpus is not None and not (gpus == 0 or 0.001 <= gpus <= 1):
            raise InputError(f"gpus is one worker's share of a GPU: 0, or 0.001 to 1, not {gpus}")
        if workers is not None and workers < 1:
            raise InputError(f"workers must be at least 1, not {workers}")
        nodes, device = possible(), devices.wanted()
        if device == "cpu":
            gpus = 0
        elif device != "auto" and (gpus == 0 or not total(nodes, "GPU")):
            raise InputError(f"the device {device} is not there: the workers would have no GPU")
        demand = cls(float(total(nodes, "GPU") > 0) if gpus is None else gpus, workers)
        if demand.room(nodes) < (workers or 1):
            raise InputError(
                f"{workers or 1} worker(s) of 1 CPU and {demand.gpus:g} GPU cannot fit in a "
                f"cluster of at most {total(nodes, 'CPU'):g} CPUs and {total(nodes, 'GPU'):g} "
                "GPUs; lower --workers or --gpus"
            )
        return demand

    def for_device(self) -> "Demand":
        """Return this request, checked again if the work has chosen a device, as `fit` can."""
        return self if devices.wanted() == "auto" else self.checked(self.gpus, self.workers)

    def room(self, nodes: list[Resources]) -> int:
        """Return how many workers of this size fit on `nodes`."""
        return sum(
            int(min(node.get("CPU", 0), gpu_slots(node, self.gpus) if self.gpus else math.inf))
            for node in nodes
        )

    def free_room(self, wanted: int) -> int:
        """How many workers fit in the idle resources, allowing 5 s for recent work to free them."""
        enough, deadline = min(wanted, self.room(present())), time.monotonic() + 5
        while True:
            free = self.room(ray_internals.free_resources())
            if free >= enough or time.monotonic() > deadline:
                return free
            time.sleep(0.05)


def check_shared(folder: str, remedy: str = "use") -> None:
    """Raise `InputError` unless every node of the cluster can read the folder."""
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    if not others:
        return
    marker = files.join(files.absolute(folder), f".shared-{uuid.uuid4().hex}")
    files.write_bytes(marker, b"")
    try:
        look = ray.remote(num_cpus=0)(_sees)
        # Soft affinity, so that a node that has just died does not fail the check.
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in others]
        answers = ray.get([look.options(scheduling_strategy=p).remote(marker) for p in places])
    finally:
        files.remove(marker)
    for node, seen in zip(others, answers, strict=True):
        if not seen:
            raise InputError(
                f"the node at {node['NodeManagerAddress']} cannot see {shown(folder)}; {remedy} "
                "a URI such as s3://bucket/run, with credentials on every node, or a shared disk"
            )


def _sees(path: str) -> bool:
    try:
        return files.exists(path)
    except InputError:
        return False

"""The Serve application, which `distmono serve`, `serve run` and `serve deploy` all build here."""

import math
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve

from distmono.core.errors import InputError
from distmono.model.model import load
from distmono.problems import LinearProblem
from distmono.runtime import resources
from distmono.serving.gate import own_token_digest
from distmono.serving.ingress import Ingress
from distmono.serving.listener import Endpoint
from distmono.serving.metrics import Metrics
from distmono.serving.pools import ExpertPool, SolverPool
from distmono.serving.settings import ServiceSettings
from distmono.serving.solves import CALLS_A_REPLICA

# By default glibc returns each large array to the system, and a replica then spends a third of
# its time on faulting the next one's pages in.
_KEEP_FREED_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}

# The deployments compute on threads of their own, so Serve needs one event loop and not three.
ONE_LOOP = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}


def build(args: Mapping[str, Any]) -> serve.Application:
    """The entry point of Serve's configuration files."""
    return assemble(ServiceSettings.of(**args), own_token_digest())


def assemble(
    settings: ServiceSettings, token_digest: bytes | None, endpoint: Endpoint | None = None
) -> serve.Application:
    """Build the Serve application: the ingress, the expert pools, two solvers and the metrics.

    Given an `endpoint`, the ingress listens there itself instead of behind Serve's proxy.
    """
    model = load(settings.model)
    leaves = model.predictor.experts if model.predictor else 1
    # A replica takes 300 MB before it loads anything, so many leaves share few deployments.
    pools = settings.pools or (leaves if leaves <= 4 else 2)
    gpus = _gpu_share(settings, pools + 2)

    def deployment(
        kind: type, name: str, needed: bool, target: int | None, gpus: float = 0, **options: Any
    ) -> serve.Deployment:
        """Define a deployment that autoscales to `target` ongoing requests per replica.

        If `target` is None, the number of replicas is fixed. Otherwise a deployment that is not
        `needed` may have none.
        """
        scaling = {
            "min_replicas": settings.replicas if needed else 0,
            "max_replicas": settings.most_replicas,
            "target_ongoing_requests": target,
        }
        if target:
            options["autoscaling_config"] = scaling
        else:
            options["num_replicas"] = settings.replicas
        # Ray leaves every GPU visible to a replica that has asked for none.
        hidden = {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
        return serve.deployment(
            name=name,
            ray_actor_options={
                "num_cpus": settings.cpus,
                "num_gpus": gpus,
                "runtime_env": {"env_vars": _KEEP_FREED_MEMORY | ONE_LOOP | hidden},
            },
            graceful_shutdown_wait_loop_s=0.2,
            graceful_shutdown_timeout_s=settings.limits.seconds,
            **options,
        )(kind)

    # What this model does not need starts no replica, but can if a later version needs it.
    predicts = model.predictor is not None
    pool = deployment(ExpertPool, "experts", predicts, 2, gpus, max_ongoing_requests=8)
    experts = [pool.options(name=f"experts-{n}").bind(settings) for n in range(pools)]
    solves = isinstance(model.problem, LinearProblem)
    solver = deployment(SolverPool, "solver", solves, 1, gpus, max_ongoing_requests=CALLS_A_REPLICA)
    small, slow = (
        solver.bind(settings, False),
        solver.options(name="slow-solver").bind(settings, True),
    )
    metrics = serve.deployment(
        name="metrics", ray_actor_options={"num_cpus": 0}, graceful_shutdown_wait_loop_s=0.2
    )(Metrics)
    pending = settings.limits.pending_requests
    ingress = deployment(
        serve.ingress()(Ingress),
        "ingress",
        needed=True,
        # Serve cannot count the requests that do not pass through it.
        target=None if endpoint else max(1, pending // 4),
        # Serve lets more in than the gate does, so that health checks pass under overload.
        max_ongoing_requests=pending + 64,
        max_queued_requests=pending + 64,
        backpressure_config={"retry_after_s": 1},
    )
    return ingress.bind(settings, token_digest, experts, small, slow, metrics.bind(), endpoint)


def _gpu_share(settings: ServiceSettings, computing: int) -> float:
    """Each replica's fraction of a GPU, by default an even split. Raises if they cannot fit."""
    if not ray.is_initialized():
        return settings.gpus or 0
    nodes, share = resources.possible(), settings.gpus
    gpus, cpus = resources.total(nodes, "GPU"), resources.total(nodes, "CPU")
    if share is None:
        most = computing * settings.most_replicas
        share = math.floor(1000 / math.ceil(most / gpus)) / 1000 if gpus else 0
    least = computing * settings.replicas
    gpus_suffice = not share or sum(resources.gpu_slots(node, share) for node in nodes) >= least
    cpus_suffice = (least + settings.replicas) * settings.cpus <= cpus + 1e-9
    a_node_suffices = any(node.get("CPU", 0) + 1e-9 >= settings.cpus for node in nodes)
    if not (gpus_suffice and cpus_suffice and a_node_suffices):
        raise InputError(
            f"{least} replicas of {settings.cpus:g} CPU and {share:g} GPU, and the ingress, cannot "
            f"fit in a cluster of at most {cpus:g} CPUs and {gpus:g} GPUs; "
            "lower pools, replicas or gpus"
        )
    return share

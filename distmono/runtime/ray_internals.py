"""Every use of Ray's private parts. tests/runtime/test_ray_internals.py names any that has moved.

Serve and Train take seconds to import, so only the functions that need them import them.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import ray_constants, state, utils, worker
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

HEAD = HEAD_NODE_RESOURCE_NAME
"""The resource that only the head node has."""


@contextmanager
def _patched(owner: Any, **attributes: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for name, value in attributes.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def init(address: str, **options: Any) -> None:
    """`ray.init`, with the token now in the environment and without Ray's SIGTERM handler."""
    AuthenticationTokenLoader.instance().reset_cache()
    with (
        _patched(utils, set_sigterm_handler=lambda handler: None),
        # Ray prints a paragraph for each dead worker, whatever its log settings.
        _patched(worker, listen_error_messages=lambda *_: None),
    ):
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)


@contextmanager
def loopback_node(folder: str) -> Iterator[dict[str, Any]]:
    """Yield the options with which `init`, inside the block, starts a minimal node on loopback."""
    config = {
        "enable_metrics_collection": False,
        # At Ray's usual niceness, any other busy process would starve the workers.
        "worker_niceness": 0,
        # Ray frees objects once a second, by when a busy service has used hundreds of megabytes.
        "free_objects_period_milliseconds": 0,
    }
    with (
        _patched(ray_constants, ENABLE_RAY_CLUSTER=False),
        # Whatever the settings, Ray's API server asks the cloud metadata service where it is.
        # Nothing here needs it, the autoscaler or log forwarding, and each slows the start.
        _patched(
            Node,
            start_api_server=lambda node, **_: setattr(node, "_webui_url", ""),
            start_monitor=lambda node: None,
            start_log_monitor=lambda node: None,
        ),
    ):
        yield {"include_dashboard": False, "_temp_dir": folder, "_system_config": config}


def raylet_pids() -> list[int]:
    """The raylets that this process started: one for an embedded Ray, none for a cluster."""
    started: Any = worker._global_node.all_processes if worker._global_node else {}
    return [info.process.pid for info in started.get(ray_constants.PROCESS_TYPE_RAYLET, [])]


def kuberay_config(cluster: str, namespace: str) -> dict[str, Any] | None:
    """Return the autoscaling configuration of a KubeRay cluster, or None if it does not autoscale.

    Call it in the head pod.
    """
    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _derive_autoscaling_config_from_ray_cr,
    )
    from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient

    resource = KubernetesHttpApiClient(namespace).get(f"rayclusters/{cluster}")
    scales = resource["spec"].get("enableInTreeAutoscaling")
    return _derive_autoscaling_config_from_ray_cr(resource) if scales else None


def free_resources() -> list[Mapping[str, float]]:
    return list(state.available_resources_per_node().values())


def keep_on_loopback() -> None:
    """Bind a replica's gRPC port to loopback if Ray is there. Serve binds every interface."""
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == "127.0.0.1":
        bind = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: bind(server, "127.0.0.1:0")


def has_replica(handle: Any) -> bool:
    """Whether a deployment has a running replica, as the controller last told this handle.

    The first call subscribes the handle. `serve.status` would hold the GIL for a tenth of a second.
    """
    router = handle._init_router()._asyncio_router.request_router
    return bool(router and router.curr_replicas)


def proxy_address() -> tuple[str, int] | None:
    """The host and port on which the cluster's Serve listens, if it has been started."""
    from ray.serve.context import _disconnect, _get_global_client

    _disconnect()  # Serve tells clusters apart by the job's number, which two of them can share.
    client = _get_global_client(raise_if_no_controller_running=False)
    return (client.http_config.host, client.http_config.port) if client else None


def trainer(work: Callable[[], None], scaling: Any, folder: str) -> Any:
    """A Ray Train trainer with no retries and no process group: each team makes its own.

    The public trainer starts several more processes. One of them, which frees placement groups,
    asks Ray's API server. A private Ray has none, so each trainer would take 12 s to end.
    """
    from ray.train.v2._internal.execution.controller.controller import TrainController
    from ray.train.v2._internal.execution.scaling_policy.fixed import FixedScalingPolicy
    from ray.train.v2.api.config import FailureConfig, RunConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Policy(FixedScalingPolicy):
        # Ray Data's coordinator takes seconds to start. The autoscaler sees the placement group.
        def _send_resource_request(self) -> None:
            pass

        _maybe_send_resource_request = _cancel_resource_request = _send_resource_request

    class Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            # There are no Ray data sets, and an interrupted stage's placement group is freed when
            # the command ends.
            unneeded = ("DatasetsCallback", "PlacementGroupCleanerCallback")
            callbacks = super()._create_default_callbacks()
            return [c for c in callbacks if type(c).__name__ not in unneeded]

        def _initialize_and_run_controller(self, **arguments: Any) -> Any:
            # The caller is an actor already. A second one would add seconds to every stage.
            async def control() -> Any:
                arguments["scaling_policy"] = Policy(scaling)
                controller = TrainController(**arguments)
                await controller.run()
                return controller.get_result()

            return asyncio.run(control())

    # Ray would retry at the same size, and wait for ever for a lost node.
    failures = FailureConfig(controller_failure_limit=0, max_preemption_failures=0)
    config: Any = RunConfig(storage_path=folder, failure_config=failures)
    return Trainer(work, scaling_config=scaling, run_config=config)


def is_startup_timeout(error: Exception) -> bool:
    """Whether a trainer failed because its workers were not scheduled in time."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError)

"""What distmono needs of Ray's private parts. Run this first after upgrading Ray.

It reads ray_internals.py without importing it, so it still runs when that import would fail.
"""

import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "distmono"
INTERNALS = SOURCE / "runtime/ray_internals.py"

# Each part, with the words that its source must hold: a patch is useless once Ray stops calling
# what it replaces, and keywords and instance attributes cannot be looked up by name.
PARTS = {
    "ray:init": "_temp_dir _system_config set_sigterm_handler",
    "ray._common.constants:HEAD_NODE_RESOURCE_NAME": "",
    "ray._private.node:Node": "_webui_url all_processes",
    "ray._private.node:Node.start_api_server": "_webui_url",
    "ray._private.node:Node.start_head_processes": "start_api_server start_monitor",
    "ray._private.node:Node.start_ray_processes": "start_log_monitor",
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER": "",
    "ray._private.ray_constants:PROCESS_TYPE_RAYLET": "",
    "ray._private.services": "ENABLE_RAY_CLUSTER",
    "ray._private.state:available_resources_per_node": "",
    "ray._private.utils:set_sigterm_handler": "",
    "ray._private.worker:_global_node": "",
    "ray._private.worker:connect": "listen_error_messages",
    "ray._private.worker:listen_error_messages": "",
    "ray._raylet:AuthenticationTokenLoader.instance": "",
    "ray._raylet:AuthenticationTokenLoader.reset_cache": "",
    "ray.autoscaler._private.kuberay.autoscaling_config:_derive_autoscaling_config_from_ray_cr": "",
    "ray.autoscaler._private.kuberay.node_provider:KubernetesHttpApiClient.get": "",
    "ray.serve.context:_disconnect": "",
    "ray.serve.context:_get_global_client": "raise_if_no_controller_running",
    "ray.serve._private.client:ServeControllerClient.http_config": "",
    "ray.serve._private.constants": "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD "
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP",
    "ray.serve._private.replica": "add_port_to_grpc_server",
    "ray.serve._private.request_router.request_router:RequestRouter.curr_replicas": "",
    "ray.serve._private.router:AsyncioRouter.request_router": "",
    "ray.serve._private.router:CurrentLoopRouter": "_asyncio_router",
    "ray.serve.handle:DeploymentHandle._init_router": "",
    "ray.train.v2._internal.constants": "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S "
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S",
    "ray.train.v2._internal.exceptions:WorkerGroupStartupTimeoutError": "",
    "ray.train.v2._internal.execution.controller.controller:TrainController.run": "async",
    "ray.train.v2._internal.execution.controller.controller:TrainController.get_result": "",
    "ray.train.v2._internal.execution.scaling_policy.fixed:FixedScalingPolicy": (
        "_maybe_send_resource_request"
    ),
    "ray.train.v2._internal.execution.scaling_policy:ScalingPolicy": (
        "_send_resource_request _cancel_resource_request"
    ),
    "ray.train.v2.api.config:FailureConfig.controller_failure_limit": "",
    "ray.train.v2.api.config:FailureConfig.max_preemption_failures": "",
    "ray.train.v2.api.config:RunConfig": "",
    "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer._create_default_callbacks": (
        "DatasetsCallback PlacementGroupCleanerCallback"
    ),
    "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer.fit": (
        "_initialize_and_run_controller _create_default_callbacks scaling_policy"
    ),
    "ray.train.v2.api.exceptions:ControllerError.__init__": "controller_failure",
}
PRIVATE = re.compile(
    r"\bray(\.\w+)*\.(_[a-z]|v2\b)"  # a private module
    r"|\bfrom ray\S* import (\([^)]*|.*)\b(_[a-z]|v2\b)"  # a private name
    r"|\b(serve|train)\._[a-z]"
    r"|\b(_temp_dir|_system_config|_create_default_callbacks|_initialize_and_run_controller)\b"
    r"|\bray\.init\("  # which takes private keywords
    r"|\bunittest\b"
)


def moved():
    """The parts that the installed Ray lacks."""
    names = []
    for part, words in PARTS.items():
        try:
            found = pkgutil.resolve_name(part)
        except (ImportError, AttributeError):
            names.append(part)
            continue
        source = re.findall(r"\w+", inspect.getsource(found)) if words else []
        names += [f"{word} in {part}" for word in words.split() if word not in source]
    return names


def test_ray_has_every_private_part_that_is_used():
    assert moved() == []


def test_each_moved_part_is_named(monkeypatch):
    monkeypatch.delattr("ray._private.state.available_resources_per_node")
    monkeypatch.setattr("ray._private.node.Node.start_ray_processes", lambda node: None)
    monkeypatch.setitem(sys.modules, "ray.train.v2._internal.exceptions", None)
    assert moved() == [
        "start_log_monitor in ray._private.node:Node.start_ray_processes",
        "ray._private.state:available_resources_per_node",
        "ray.train.v2._internal.exceptions:WorkerGroupStartupTimeoutError",
    ]


def test_the_list_of_parts_is_complete():
    text = INTERNALS.read_text()
    imports = re.findall(r"from (ray\S*) import ([\w, ]+)", text)
    used = {word for line in imports for word in re.findall(r"\w+", " ".join(line))}
    used |= set(re.findall(r"\b(?:ray_constants|state|utils|worker|replica)\.(\w+)", text))
    used |= set(re.findall(r"(\w+)=lambda", text))
    used |= set(re.findall(r"\b_[a-z]\w+", text)) - {"_patched"}
    assert used - set(re.findall(r"\w+", str(PARTS))) == set()


def test_no_other_source_file_touches_them():
    touching = [path for path in SOURCE.rglob("*.py") if PRIVATE.search(path.read_text())]
    assert touching == [INTERNALS]
    assert "unittest" not in INTERNALS.read_text()


def test_importing_them_loads_neither_serve_nor_train():
    program = "import sys, distmono.runtime.ray_internals; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"ray", "ray.serve", "ray.train", "torch"} & set(loaded) == {"ray"}

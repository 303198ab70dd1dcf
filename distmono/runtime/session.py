"""Joining a Ray cluster, or starting a private one."""

import os
import re
import secrets
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
import ray
from ray.exceptions import AuthenticationError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distmono.core.errors import InputError, RayTooSlow, StorageBusy
from distmono.runtime import ray_internals
from distmono.runtime.worker import plain_input_errors

# A socket's path holds about 104 characters, and Ray adds 64 to its folder's.
_LONGEST_FOLDER = 24


@contextmanager
def attach(address: str | None) -> Iterator[None]:
    """Use the current Ray, else the cluster at `address` or RAY_ADDRESS, else an embedded one."""
    if ray.is_initialized():
        yield
    else:
        address = address or os.environ.get("RAY_ADDRESS")
        with _joined(address) if address else embedded():
            yield


def head() -> dict[str, Any]:
    """The head node's entry in `ray.nodes()`."""
    return next(n for n in ray.nodes() if n["Alive"] and ray_internals.HEAD in n["Resources"])


def on_head(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` on the head node, and wait for its result."""
    if (node := head()["NodeID"]) == ray.get_runtime_context().get_node_id():
        return function(*arguments)
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    with plain_input_errors():
        task = ray.remote(function).options(num_cpus=0, scheduling_strategy=there)
        return ray.get(task.remote(*arguments))


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if "://" in address:
        raise InputError(f"give the cluster as HOST:PORT, not {address}; or use `ray job submit`")
    with ExitStack() as stack:
        try:
            if address != "auto":
                # Ray itself would keep trying for minutes.
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            stack.enter_context(_initialised(address))
        except AuthenticationError as error:
            raise InputError(
                f"the Ray cluster at {address} wants its token; set RAY_AUTH_TOKEN"
            ) from error
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(f"no Ray cluster answers at {address}; check --address") from error
        yield


@contextmanager
def embedded() -> Iterator[None]:
    """Run a private Ray during the block, on loopback and with a token of its own.

    It calls nothing outside this machine.
    """
    short = len(tempfile.gettempdir()) <= _LONGEST_FOLDER
    folder = tempfile.mkdtemp(prefix="dm-", dir=None if short else "/tmp")
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Without a token in the environment Ray would write one into the user's home.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # On a busy machine Serve would kill its own proxy for starting slowly.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
        # Ray would likewise give up on its own processes.
        "RAY_raylet_start_wait_time_s": "120",
        "RAY_worker_register_timeout_seconds": "300",
    }
    saved = {name: os.environ[name] for name in environment if name in os.environ}
    os.environ.update(environment)
    keep_logs = False
    try:
        with ray_internals.loopback_node(folder) as options, ExitStack() as stack:
            with _starting(folder):
                stack.enter_context(_initialised("local", num_gpus=_usable_gpus(), **options))
            yield
    except Exception as error:
        keep_logs = not isinstance(error, InputError | StorageBusy)
        if keep_logs and not isinstance(error, RayTooSlow):
            error.add_note(f"Ray's logs are in {folder}")
        raise
    finally:
        for name in environment:
            os.environ.pop(name, None)
        os.environ.update(saved)
        if not keep_logs:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _starting(folder: str) -> Iterator[None]:
    """If Ray fails to start in `folder`, end what it left running, and explain a timeout."""
    try:
        yield
    except Exception as error:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if any(folder in word for word in process.cmdline()):
                    process.kill()
        # Ray raises a plain `Exception` or `RuntimeError` for most of these.
        if isinstance(error, TimeoutError) or re.search("timed out", str(error), re.IGNORECASE):
            raise RayTooSlow(
                "Ray did not start in time, most likely because this machine is too busy. Try "
                "again when it is quieter, or start Ray with `ray start --head` and give "
                f"--address auto. Its logs are in {folder}"
            ) from error
        raise


def _usable_gpus() -> int:
    """Return the number of GPUs that torch can use.

    Ray would also count others, such as Apple's, and then start only one worker.
    """
    import torch

    return torch.cuda.device_count()


@contextmanager
def _initialised(address: str, **options: Any) -> Iterator[None]:
    try:
        with _signals_held():
            ray_internals.init(address, **options)
        yield
    finally:
        with _signals_held():
            # Ray leaves busy workers to notice that their node has gone, which takes seconds.
            workers = []
            for raylet in ray_internals.raylet_pids():
                with suppress(psutil.Error):
                    workers += psutil.Process(raylet).children()
            ray.shutdown()
            for process in workers:
                with suppress(psutil.Error):
                    process.kill()


@contextmanager
def _signals_held() -> Iterator[None]:
    """Deliver Ctrl-C and SIGTERM after the block: Ray cannot clean up a half-done start or stop."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: held.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])

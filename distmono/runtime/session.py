"""Joining a Ray cluster, or starting a private one."""

import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError

from distmono.core.errors import InputError

# A socket's path holds about 104 characters, and Ray adds 64 to its folder's.
_LONGEST_FOLDER = 24
_SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    # At Ray's usual niceness, any other busy process would starve the workers.
    "worker_niceness": 0,
    # Ray frees objects once a second, by when a busy service has used hundreds of megabytes.
    "free_objects_period_milliseconds": 0,
}


@contextmanager
def attach(address: str | None) -> Iterator[None]:
    """Be connected for the length of the block. A Ray job has its address in the environment."""
    if ray.is_initialized():
        yield
    elif address := address or os.environ.get("RAY_ADDRESS"):
        with _joined(address):
            yield
    else:
        with embedded():
            yield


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
            stack.enter_context(_initialised(address=address))
        except AuthenticationError as error:
            raise InputError(
                f"the Ray cluster at {address} wants its token; set RAY_AUTH_TOKEN"
            ) from error
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(f"no Ray cluster answers at {address}; check --address") from error
        yield


@contextmanager
def embedded() -> Iterator[None]:
    """A Ray on loopback, with a token of its own, that calls nothing outside this machine."""
    short = len(tempfile.gettempdir()) <= _LONGEST_FOLDER
    folder = tempfile.mkdtemp(prefix="dm-", dir=None if short else "/tmp")
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Without a token in the environment Ray would write one into the user's home.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # On a busy machine Serve would kill its own proxy for starting slowly.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    }
    keep_logs = False
    try:
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            # Even with the dashboard and usage statistics off, Ray starts an API server that asks
            # the cloud metadata service where it is, and no setting prevents that. Nothing here
            # needs that server, the autoscaler or log forwarding, and each slows the start.
            mock.patch.multiple(
                Node,
                start_api_server=lambda node, **_: setattr(node, "_webui_url", ""),
                start_monitor=lambda node: None,
                start_log_monitor=lambda node: None,
            ),
            _initialised(
                address="local",
                include_dashboard=False,
                _temp_dir=folder,
                _system_config=_SYSTEM_CONFIG,
            ),
        ):
            yield
    except Exception as error:
        keep_logs = not isinstance(error, InputError)
        if keep_logs:
            error.add_note(f"Ray's logs are in {folder}")
        raise
    finally:
        if not keep_logs:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _initialised(**settings: Any) -> Iterator[None]:
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        # Ray prints a paragraph for each dead worker, whatever its log settings. The runner deals
        # with those.
        with _signals_held(), mock.patch("ray._private.worker.listen_error_messages"):
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **settings)
        yield
    finally:
        with _signals_held():
            # Ray leaves busy workers to notice that their node has gone, which takes seconds.
            workers = _embedded_workers()
            ray.shutdown()
            for process in workers:
                with suppress(psutil.Error):
                    process.kill()


def _embedded_workers() -> list[psutil.Process]:
    node = ray._private.worker._global_node
    raylets: list[Any] = (
        node.all_processes.get(ray_constants.PROCESS_TYPE_RAYLET, []) if node else []
    )
    try:
        return [child for r in raylets for child in psutil.Process(r.process.pid).children()]
    except psutil.Error:
        return []


@contextmanager
def _signals_held() -> Iterator[None]:
    """Deliver Ctrl-C and SIGTERM after the block: Ray cannot clean up a half-done start or stop.

    This also undoes Ray's replacement of the SIGTERM handler.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: held.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        with mock.patch("ray._private.utils.set_sigterm_handler"):
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])

"""Starting and stopping the service. An actor builds it, so the caller loads no torch."""

import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import ray
from ray import serve

from distmono.core.errors import InputError
from distmono.model import folder as model_folder
from distmono.runtime import ray_internals, session
from distmono.runtime.worker import plain_input_errors
from distmono.serving import listener
from distmono.serving.gate import is_loopback, own_token_digest
from distmono.serving.settings import ServiceSettings

_NAME = "distmono"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


@contextmanager
def running(args: Mapping[str, Any], host: str, port: int, address: str | None) -> Iterator[str]:
    """Run the service during the block, and yield its URL once it is ready."""
    settings, token_digest = ServiceSettings.of(**args), own_token_digest()
    if not (is_loopback(host) or settings.allow_anonymous or token_digest):
        raise InputError(
            f"anyone who reaches {host} could use the service; "
            "set DISTMONO_TOKEN, or add --allow-anonymous"
        )
    model_folder.read_manifest(settings.model)
    local = not (address or os.environ.get("RAY_ADDRESS"))
    # A Ray that others may use keeps its proxy, which their applications need too.
    direct = local and listener.SHARES_PORTS and not ray.is_initialized()
    with (
        _claim(host, port) if local else nullcontext(),  # Before Ray starts, which takes seconds.
        session.attach(address),
        ExitStack() as stack,
    ):
        # It imports torch and reads the model while Serve starts.
        builder: Any = ray.remote(_Builder).options(num_cpus=0).remote()
        stack.callback(ray.kill, builder)
        built = builder.build.remote(settings, token_digest, (host, port) if direct else None)
        url = stack.enter_context(listening(host, port, proxy=not direct))
        with plain_input_errors():
            ray.get(built)
            ray.get(builder.deploy.remote())
        ray.kill(builder)
        yield url


@contextmanager
def listening(host: str, port: int, proxy: bool = True) -> Iterator[str]:
    """Start Serve and yield the service's URL. Delete the application after the block."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    # A cluster has one proxy, on its head, and Serve ignores a second choice of address.
    if (chosen := ray_internals.proxy_address()) and chosen != (host, port):
        raise InputError(
            f"this cluster's Serve listens at {chosen[0]}:{chosen[1]} already; give that "
            "--host and --port, or run `serve shutdown`"
        )
    url = url_of(host, port, session.head()["NodeManagerAddress"], ray.util.get_node_ip_address())
    if chosen is None:
        session.on_head(_check_free, host, port)
        serve.start(
            "HeadOnly" if proxy else "Disabled", {"host": host, "port": port}, logging_config=_QUIET
        )
    try:
        yield url
    finally:
        serve.delete(_NAME)


def url_of(host: str, port: int, head: str, here: str) -> str:
    """Return the URL at which the node `here` reaches a proxy that listens on the node `head`."""
    if is_loopback(host) and head != here:
        raise InputError(
            f"the service would listen at {host} on the cluster's head, {head}, where this machine "
            "cannot reach it; add --host 0.0.0.0 and set DISTMONO_TOKEN"
        )
    host = head if host in ("0.0.0.0", "::") else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _check_free(host: str, port: int) -> None:
    with _refusing(host, port):
        listener.bound(host, port).close()


def _claim(host: str, port: int) -> socket.socket:
    with _refusing(host, port):
        return listener.claim(host, port)


@contextmanager
def _refusing(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from error


def deploy(application: serve.Application) -> None:
    serve.run(application, name=_NAME, logging_config=_QUIET)


class _Builder:
    def build(
        self,
        settings: ServiceSettings,
        token_digest: bytes | None,
        endpoint: listener.Endpoint | None,
    ) -> None:
        from distmono.serving.application import assemble

        self._application = assemble(settings, token_digest, endpoint)

    def deploy(self) -> None:
        deploy(self._application)

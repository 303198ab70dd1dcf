"""Starting and stopping the service. A task builds it, so the calling process loads no torch."""

import logging
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray
from ray import serve

from distmono.core.errors import InputError
from distmono.model import folder as model_folder
from distmono.runtime import session
from distmono.runtime.serving.gate import is_loopback, own_token_digest
from distmono.runtime.serving.settings import ServiceSettings
from distmono.runtime.worker import plain_input_errors

_NAME = "distmono"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


@contextmanager
def running(args: Mapping[str, Any], host: str, port: int, address: str | None) -> Iterator[None]:
    """Serve for the length of the block, which starts when every replica is ready."""
    settings, token_digest = ServiceSettings.of(**args), own_token_digest()
    if not (is_loopback(host) or settings.allow_anonymous or token_digest):
        raise InputError(
            f"anyone who reaches {host} could use the service; "
            "set DISTMONO_TOKEN, or add --allow-anonymous"
        )
    model_folder.read_manifest(settings.model)
    if not address:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    with session.attach(address), listening(host, port):
        with plain_input_errors():
            ray.get(_start.remote(settings, token_digest))
        yield


@contextmanager
def listening(host: str, port: int) -> Iterator[None]:
    """Start Serve's HTTP proxy, and delete the deployed application after the block."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(http_options={"host": host, "port": port}, logging_config=_QUIET)
    try:
        yield
    finally:
        serve.delete(_NAME)


def deploy(application: serve.Application) -> None:
    serve.run(application, name=_NAME, logging_config=_QUIET)


@ray.remote(num_cpus=0, max_calls=1, max_retries=0)
def _start(settings: ServiceSettings, token_digest: bytes | None) -> None:
    from distmono.runtime.serving.application import assemble

    deploy(assemble(settings, token_digest))

"""What every replica shares, and how one calls another."""

import asyncio
import logging
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayActorError, RayTaskError
from ray.serve._private import replica as serve_replica
from ray.serve.handle import DeploymentHandle

from distmono.runtime.worker import plain_input_errors

logger = logging.getLogger("ray.serve")


class Unavailable(Exception):
    """The request was sound, and may succeed later."""


def keep_on_loopback() -> None:
    """Serve opens a gRPC port on every interface of a replica, even in a Ray on loopback."""
    if ray.util.get_node_ip_address() == "127.0.0.1":
        bind = serve_replica.add_port_to_grpc_server
        serve_replica.add_port_to_grpc_server = lambda server, _: bind(server, "127.0.0.1:0")


async def call(handle: DeploymentHandle, *arguments: Any) -> Any:
    """Call a deployment, and again if its replica dies: Serve does not, and our calls are pure."""
    for pause in (0, 0.05, 0.2, 0.5, 1):
        await asyncio.sleep(pause)
        try:
            with plain_input_errors():
                return await handle.remote(*arguments)
        except RayTaskError:
            raise
        except (RayActorError, ActorUnavailableError, ray.exceptions.ObjectLostError):
            logger.warning("A replica of %s was lost during a call.", handle.deployment_name)
    raise Unavailable(f"the replicas of {handle.deployment_name} keep failing")

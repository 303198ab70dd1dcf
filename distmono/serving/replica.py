"""Calls between deployments, with retries."""

import asyncio
import logging
from typing import Any

from ray.exceptions import ActorUnavailableError, ObjectLostError, RayActorError, RayTaskError
from ray.serve.handle import DeploymentHandle

from distmono.runtime.worker import plain_input_errors

logger = logging.getLogger("ray.serve")


class Unavailable(Exception):
    """A valid request that may succeed later: HTTP 503."""


class TooSlow(Exception):
    """A solve has used up the time that a small one is allowed."""


async def call(handle: DeploymentHandle, *arguments: Any) -> Any:
    """Call a deployment, retrying if its replica dies. Every call must be idempotent."""
    for pause in (0, 0.05, 0.2, 0.5, 1):
        await asyncio.sleep(pause)
        response = handle.remote(*arguments)
        try:
            with plain_input_errors():
                return await response
        except asyncio.CancelledError:
            response.cancel()  # Otherwise the replica would work on.
            raise
        except RayTaskError:
            raise
        except (RayActorError, ActorUnavailableError, ObjectLostError):
            logger.warning("A replica of %s was lost during a call.", handle.deployment_name)
    raise Unavailable(f"the replicas of {handle.deployment_name} keep failing")

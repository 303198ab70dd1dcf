"""Which deployments have a running replica. Serve's controller knows, however busy they are."""

import asyncio
import time
from typing import Any

from ray import serve

from distmono.runtime.serving.batching import detached
from distmono.runtime.serving.replica import logger

_FRESH_SECONDS, _PATIENCE = 1.0, 0.5


class Readiness:
    """If the controller is slow or gone, replicas still serve, so its last word stands."""

    def __init__(self) -> None:
        self._running: set[str] = set()
        self._asking: asyncio.Task[None] | None = None
        self._asked = -_FRESH_SECONDS

    async def running(self) -> set[str]:
        if self._asking is None or (
            self._asking.done() and time.monotonic() - self._asked > _FRESH_SECONDS
        ):
            self._asked = time.monotonic()
            self._asking = detached(self._ask(serve.get_replica_context().app_name))
        await asyncio.wait([self._asking], timeout=_PATIENCE if self._running else 5)
        return self._running

    async def _ask(self, application: str) -> None:
        try:
            status = (await asyncio.to_thread(serve.status)).applications[application]
        except Exception as error:
            logger.warning("Serve's controller gave no status: %r", error)
        else:
            states: dict[str, Any] = {k: v.replica_states for k, v in status.deployments.items()}
            self._running = {name for name, counts in states.items() if counts.get("RUNNING")}

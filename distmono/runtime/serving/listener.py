"""The HTTP server inside an ingress replica, for a service that has its machine's Ray to itself.

Serve's proxy would be one more process on the way. A replica fetches each body from it by further
calls, which together cost more than a small solve does.
"""

import asyncio
import socket

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from distmono.runtime.serving.batching import detached

Endpoint = tuple[str, int]

SHARES_PORTS = hasattr(socket, "SO_REUSEPORT")
"""Whether several replicas can listen on one port, as they must while one replaces another."""

_KEEP_ALIVE_SECONDS = 90  # as behind Serve's proxy


def bound(host: str, port: int, shared: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, reuse_port=shared)


class Listener:
    """Serves `app` on the running event loop."""

    def __init__(self, app: ASGIApp, endpoint: Endpoint) -> None:
        self._app = app
        config = uvicorn.Config(
            self._while_connected,
            interface="asgi3",
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            access_log=False,
            log_config=None,
        )
        self._server = uvicorn.Server(config)
        self._serving = detached(self._server.serve([bound(*endpoint, shared=True)]))

    def check(self) -> None:
        if self._serving.done():
            raise RuntimeError("the HTTP server has stopped") from self._serving.exception()

    async def close(self) -> None:
        """Take no new request, and wait for those under way."""
        self._server.should_exit = True
        await self._serving

    async def _while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Cancel a request whose client hangs up, which uvicorn only reports to those who ask."""
        watch: asyncio.Task[None] | None = None

        async def hang_up() -> None:
            await receive()
            connection.reschedule(0)

        async def watching_after_the_body() -> Message:
            nonlocal watch
            message = await receive()
            if not message.get("more_body") and watch is None:
                watch = asyncio.create_task(hang_up())
            return message

        try:
            async with asyncio.timeout(None) as connection:
                await self._app(scope, watching_after_the_body, send)
        except TimeoutError:
            if not connection.expired():
                raise
        finally:
            if watch:
                watch.cancel()

"""The HTTP server inside an ingress replica, for a service that has its machine's Ray to itself.

Serve's proxy would be one more process on the way. A replica fetches each body from it by further
calls, which together cost more than a small solve does.
"""

import asyncio
import socket

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from distmono.serving.batching import detached
from distmono.serving.gate import error_response

Endpoint = tuple[str, int]

SHARES_PORTS = hasattr(socket, "SO_REUSEPORT")
"""Whether several replicas can listen on one port, as they must while one replaces another."""

_KEEP_ALIVE_SECONDS = 90  # as behind Serve's proxy
# Serve stops all deployments at once, so a request may be waiting for one that has gone.
_GRACE_SECONDS = 5


def bound(host: str, port: int, shared: bool = False) -> socket.socket:
    return socket.create_server(
        (host, port), family=_family(host), reuse_port=shared, dualstack_ipv6=host == "::"
    )


def claim(host: str, port: int) -> socket.socket:
    """Reserve a free port against other distmono services, until the returned socket is closed.

    Replicas bind long after the check, and would share the port with another service's. The UDP
    port of the same number is the lock, since holding the TCP one would be in their way.
    """
    lock = socket.socket(_family(host), socket.SOCK_DGRAM)
    try:
        lock.bind((host, port))
        bound(host, port).close()
    except OSError:
        lock.close()
        raise
    return lock


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


class Listener:
    """Serves `app` on the running event loop."""

    def __init__(self, app: ASGIApp, endpoint: Endpoint) -> None:
        self._app = app
        config = uvicorn.Config(
            self._while_connected,
            interface="asgi3",
            # The other parser drops the body of a request that offers HTTP/2, as Java's do.
            http="h11",
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
            access_log=False,
            log_config=None,
        )
        self._server = uvicorn.Server(config)
        self._serving = detached(self._server.serve([bound(*endpoint, shared=True)]))

    def check(self) -> None:
        if self._serving.done():
            raise RuntimeError("the HTTP server has stopped") from self._serving.exception()

    async def close(self) -> None:
        """Take no new request, give those under way a few seconds, and refuse the rest."""
        self._server.should_exit = True
        await self._serving

    async def _while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the app on a request, and cancel it if the client disconnects.

        uvicorn reports a disconnection only to a caller of `receive`, so a task waits there.
        """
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
        except asyncio.CancelledError:  # by uvicorn, when the grace is over
            await error_response(scope, 503, "the service is stopping")(scope, receive, send)
        finally:
            if watch:
                watch.cancel()

"""ASGI middleware for authentication, admission control, timeouts and error responses."""

import asyncio
import base64
import hashlib
import hmac
import ipaddress
import os
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from distmono.core.errors import InputError, StorageBusy
from distmono.files.bodies import TooLarge
from distmono.serving.replica import Unavailable, logger
from distmono.serving.settings import ServiceSettings
from distmono.work.timing import Stopwatch

_OPEN = ("/healthz", "/readyz", "/docs", "/openapi.json")
_COUNTED = ("/v1/predict", "/v1/solve", "/v1/model", "/Evaluate", "/Gradient")
_SMALL_BYTES = 1 << 20
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Refusal(Exception):
    """An HTTP error response. Its arguments are the status, the reason and any UM-Bridge type."""


def digest(token: bytes) -> bytes:
    """The token's SHA-256. Replicas get only this, so the cluster never stores the token."""
    return hashlib.sha256(token).digest()


def own_token_digest() -> bytes | None:
    token = os.environ.get("DISTMONO_TOKEN", "").strip()
    return digest(token.encode()) if token else None


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        settings: ServiceSettings,
        token_digest: bytes | None,
        observe: Callable[[str, int, float], None],
    ) -> None:
        self._app, self._observe, self._token_digest = app, observe, token_digest
        self._limits, self._allow_anonymous = settings.limits, settings.allow_anonymous
        self._requests = self._bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        watch, status = Stopwatch(), 499

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            if self._token_digest is None:
                self._keep_web_pages_out(Headers(scope=scope))
            if scope["path"] not in _OPEN:
                self._authenticate(scope)
            handle = self._admit if scope["method"] == "POST" else self._app
            async with asyncio.timeout(self._limits.seconds):
                await handle(scope, receive, noting_status)
        except ClientDisconnect:
            pass
        except Exception as error:
            status, *reason = self._explain(error)
            await error_response(scope, status, *reason)(scope, receive, send)
        finally:
            if scope["path"] in _COUNTED:
                self._observe(scope["path"], status, watch.elapsed)

    def _keep_web_pages_out(self, headers: Headers) -> None:
        """Refuse what another site's page may have sent, through a browser that reaches us.

        Such a request names that site as its `Origin` or, if the site's name has been pointed at
        this machine, as its `Host`. A service open to other machines goes by any name.
        """
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not (self._allow_anonymous or _is_local(f"//{host}")):
            raise Refusal(403, "without DISTMONO_TOKEN the Host must be localhost or 127.0.0.1")
        if origin is not None and not (_is_local(origin) or origin.partition("://")[2] == host):
            raise Refusal(403, "without DISTMONO_TOKEN the service answers no other site's page")

    def _authenticate(self, scope: Scope) -> None:
        if self._token_digest is not None:
            scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
            given = token.encode("latin-1") if scheme.lower() == "bearer" else b""
            if scheme.lower() == "basic" and _is_umbridge(scope):
                # UM-Bridge's Python client can send a token only as the password in its URL.
                with suppress(ValueError):
                    given = base64.b64decode(token).partition(b":")[2]
            if not hmac.compare_digest(digest(given), self._token_digest):
                raise Refusal(401, "send the service's token as Authorization: Bearer TOKEN")
        elif not self._allow_anonymous and not is_loopback((scope.get("client") or [""])[0]):
            raise Refusal(403, "without DISTMONO_TOKEN the service answers only its own machine")

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        limits, headers, received = self._limits, Headers(scope=scope), 0
        most = limits.body_bytes
        if _is_umbridge(scope) or "json" in headers.get("content-type", "").lower():
            most = min(most, limits.json_bytes)
        too_large = TooLarge(f"the body is over the limit of {most} bytes for its content type")
        if int(headers.get("content-length", 0)) > most:
            raise too_large
        if self._requests >= limits.pending_requests:
            raise Unavailable("the service is at its limit of pending requests")

        async def counting_bytes() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            self._bytes += len(message.get("body", b""))
            if received > most:
                raise too_large
            # Large bodies leave an eighth of the room to small ones.
            room = limits.pending_bytes * (1 if received <= _SMALL_BYTES else 7 / 8)
            if self._bytes > max(room, received):
                raise Unavailable("the service is at its limit of pending bytes")
            return message

        self._requests += 1
        try:
            await self._app(scope, counting_bytes, send)
        finally:
            self._requests -= 1
            self._bytes -= received

    def _explain(self, error: Exception) -> tuple[Any, ...]:
        match error:
            case Refusal():
                return error.args
            case TooLarge():
                return 413, str(error)
            case InputError():
                return 400, str(error)
            case Unavailable():
                return 503, str(error)
            case StorageBusy():
                return 503, "the store that holds the model is too busy"
            case TimeoutError():
                return 504, f"no answer within the limit of {self._limits.seconds:g} seconds"
        logger.error("A request failed.", exc_info=error)
        return 500, "the service failed; its log has the cause"


def error_response(scope: Scope, status: int, detail: str, kind: str = "") -> JSONResponse:
    body: dict[str, Any] = {"detail": detail[:1000]}
    if _is_umbridge(scope):
        usual = "InvalidInput" if status == 400 else HTTPStatus(status).phrase
        body = {"error": {"type": kind or usual, "message": detail[:1000]}}
    return JSONResponse(body, status, _HEADERS.get(status))


def _is_umbridge(scope: Scope) -> bool:
    """Whether the route is UM-Bridge's. Only those have a capital letter, as in /Evaluate."""
    return scope["path"][1:2].isupper()


def _is_local(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False

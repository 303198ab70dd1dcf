"""The routes, and their OpenAPI description."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from distmono.core.arrays import Fields
from distmono.files import bodies
from distmono.pipelines.question import DATA, PARTS
from distmono.problems.family_inputs import TABLES
from distmono.serving import umbridge
from distmono.serving.batching import INLINE_BYTES, Answer, by_size, with_finite_bounds
from distmono.serving.gate import Refusal
from distmono.serving.settings import Limits

_ARRAY = {"type": "array", "items": {}, "description": "Nested lists; the first axis is samples."}
_FAULTS = {
    400: "A malformed body or a bad field, which `detail` names.",
    401: "The token is missing or wrong.",
    403: "The service has no token, and the request comes from another machine or site.",
    413: "Over a limit on size, batch or grid.",
    415: "An unknown content type.",
    503: "Overloaded; try again after `Retry-After` seconds.",
    504: "Over the time limit.",
}


class Service(umbridge.Evaluator, Protocol):
    async def check_ready(self) -> None: ...
    async def metrics(self) -> bytes: ...


def routes(service: Service, limits: Limits) -> FastAPI:
    app = FastAPI(title="distmono", version="1", redoc_url=None)

    async def exchange(request: Request, answer: Callable[[Fields], Awaitable[Answer]]) -> Response:
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if kind not in bodies.TYPES or "content-encoding" in request.headers:
            raise Refusal(415, f"send {', '.join(bodies.TYPES)}, with no Content-Encoding")
        body = await request.body()
        arrays, version = await answer(await _decoded(body, kind, limits.unpacked_bytes))
        accepted = request.headers.get("accept", "")
        kind = next((other for other in bodies.TYPES if other in accepted), kind)
        if kind == bodies.ARROW:
            # A lone system's `u` has no axis of samples, but a table needs one.
            samples = min(map(len, arrays.values()))
            arrays = {name: a if len(a) == samples else a[None] for name, a in arrays.items()}
        elif kind == bodies.JSON:
            arrays = with_finite_bounds(arrays)
        size = sum(array.nbytes for array in arrays.values())
        body = await by_size(size, bodies.encode, arrays, kind)
        return Response(body, media_type=kind, headers={"X-Model-Version": version})

    keeping = {"field": {"type": "boolean", "default": True}}
    inputs = dict.fromkeys(["x", *TABLES], _ARRAY) | keeping | {"steps": {"type": "integer"}}

    @app.post("/v1/predict", **_described(inputs, ["y", "outputs", "leaf", "unfamiliar", "error"]))
    async def predict(request: Request) -> Response:
        """The model's answer to each sample of `x`, or of its named inputs, in order."""
        return await exchange(request, service.predict)

    fields = dict.fromkeys(["a", "c", "k", "v", "f", *TABLES, *DATA, *PARTS, "times"], _ARRAY)
    numbers = {name: {"type": "boolean"} for name in ("flux", "error", "effective")} | {
        "rtol": {"type": "number", "default": 1e-8},
        "max_steps": {"type": "integer"},
        "dt": {"type": "number"},
    }

    results = ["u", "outputs", "status", "residual", "steps"]

    @app.post("/v1/solve", **_described(fields | numbers | keeping, results))
    async def solve(request: Request) -> Response:
        """Solve the model's problem to `rtol`. A field is a number, one field or a batch."""
        return await exchange(request, service.solve)

    @app.get("/v1/model")
    async def model(response: Response) -> dict[str, Any]:
        """What `distmono info --json` says of the model being served."""
        response.headers["X-Model-Version"] = service.version.name
        return service.version.info

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        """The ingress is running."""
        return {"status": "alive"}

    @app.get("/readyz")
    async def readiness() -> dict[str, str]:
        """Every pool, and each solver, has a running replica."""
        await service.check_ready()
        return {"status": "ready"}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Prometheus metrics of the whole service."""
        return Response(await service.metrics(), media_type=CONTENT_TYPE_LATEST)

    app.include_router(umbridge.router(service))
    schemes = {"token": {"type": "http", "scheme": "bearer"}}
    app.openapi().update(components={"securitySchemes": schemes}, security=[{"token": []}])
    return app


async def _decoded(body: bytes, kind: str, most_bytes: int) -> Fields:
    if len(body) <= INLINE_BYTES and most_bytes > INLINE_BYTES:
        with suppress(bodies.TooLarge):  # A small npz may unpack to much more.
            return bodies.decode(body, kind, INLINE_BYTES)
    return await asyncio.to_thread(bodies.decode, body, kind, most_bytes)


def _described(fields: dict[str, Any], answers: list[str]) -> dict[str, Any]:
    def content(properties: dict[str, Any]) -> dict[str, Any]:
        binary = {"schema": {"type": "string", "format": "binary"}}
        json = {"schema": {"type": "object", "properties": properties}}
        return {"content": dict.fromkeys(bodies.TYPES, binary) | {bodies.JSON: json}}

    faults = {status: {"description": meaning} for status, meaning in _FAULTS.items()}
    return {
        "openapi_extra": {"requestBody": {"required": True, **content(fields)}},
        "responses": {200: content(dict.fromkeys(answers, _ARRAY)), **faults},
    }

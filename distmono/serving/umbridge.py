"""The UM-Bridge protocol 1.0, in which a model maps a list of flat vectors to another such list."""

from typing import Annotated, Any, Protocol

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from pydantic_core import to_json

from distmono.core.arrays import Fields
from distmono.core.errors import InputError
from distmono.files import bodies
from distmono.serving.batching import Answer, by_size, with_finite_bounds
from distmono.serving.gate import Refusal
from distmono.serving.requests import Derivative
from distmono.serving.vectors import CallConfig, Slot, Vectors, offered
from distmono.serving.versions import Version

_Vector = list[Annotated[float, Field(allow_inf_nan=False, strict=True)]]
_MOST_ROWS = 256  # of a Jacobian, each of which costs a gradient


class Evaluator(Protocol):
    version: Version

    async def predict(self, fields: Fields, derivative: Derivative | None = None) -> Answer: ...
    async def solve(self, fields: Fields, derivative: Derivative | None = None) -> Answer: ...


class _Call(BaseModel):
    name: str
    config: CallConfig | None = None
    input: list[_Vector] = []
    inWrt: NonNegativeInt = 0
    outWrt: NonNegativeInt = 0
    sens: _Vector = []
    vec: _Vector = []


def router(service: Evaluator) -> APIRouter:
    routes = APIRouter(tags=["UM-Bridge"])

    async def read(request: Request) -> tuple[_Call, Vectors]:
        body, model = await request.body(), service.version.model
        try:
            call = await by_size(len(body), _Call.model_validate_json, body)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"])) or "the body"
            raise InputError(f"{where}: {fault['msg']}") from None
        if call.name not in (models := offered(model)):
            known = f"there is no model {call.name[:40]!r}; there are {', '.join(models)}"
            raise Refusal(400, known, "ModelNotFound")
        return call, models[call.name](model, call.config or CallConfig())

    async def ask(call: _Call, signature: Vectors, derivative: Derivative | None) -> Answer:
        if len(call.input) != len(signature.inputs):
            names = ", ".join(slot.name for slot in signature.inputs)
            raise InputError(f"input has {len(call.input)} vectors, but the model takes {names}")
        given = zip(signature.inputs, call.input, strict=True)
        fields = signature.constants | {slot.name: slot.array(vector) for slot, vector in given}
        arrays, version = await getattr(service, call.name)(fields, derivative)
        # The protocol has no place for a status, and a wrong answer must not pass for a right one.
        if missed := set(arrays.get("status", ())) - {"converged"}:
            raise Refusal(500, f"the solve did not converge: {min(missed)}", "InvalidOutput")
        return arrays, version

    async def reply(slots: list[Slot], answer: Answer, lone: bool = False) -> Response:
        arrays, version = answer
        if not lone:
            arrays = with_finite_bounds(arrays)

        def encoded() -> bytes:
            if lacking := [slot.name for slot in slots if slot.name not in arrays]:
                raise InputError(f"this model has no output {lacking[0]}")
            vectors = [slot.vector(arrays[slot.name]) for slot in slots]
            return to_json({"output": vectors[0] if lone else vectors})

        body = await by_size(8 * sum(slot.size for slot in slots), encoded)
        return Response(body, media_type=bodies.JSON, headers={"X-Model-Version": version})

    @routes.get("/Info")
    async def info() -> dict[str, Any]:
        return {"protocolVersion": 1.0, "models": list(offered(service.version.model))}

    @routes.post("/ModelInfo")
    async def model_info(request: Request) -> dict[str, Any]:
        _, signature = await read(request)
        has_jacobian = all(slot.size <= _MOST_ROWS for slot in signature.outputs)
        support = {"Evaluate": True, "Gradient": True, "ApplyJacobian": has_jacobian}
        return {"support": support | {"ApplyHessian": False}}

    @routes.post("/InputSizes")
    async def input_sizes(request: Request) -> dict[str, Any]:
        return {"inputSizes": [slot.size for slot in (await read(request))[1].inputs]}

    @routes.post("/OutputSizes")
    async def output_sizes(request: Request) -> dict[str, Any]:
        return {"outputSizes": [slot.size for slot in (await read(request))[1].outputs]}

    @routes.post("/Evaluate")
    async def evaluate(request: Request) -> Response:
        call, signature = await read(request)
        return await reply(signature.outputs, await ask(call, signature, None))

    @routes.post("/Gradient")
    async def gradient(request: Request) -> Response:
        """The gradient of `sens` times the output `outWrt`, with respect to the input `inWrt`."""
        call, signature = await read(request)
        source, target = _differentiated(call, signature)
        wanted = Derivative(source.name, target.name, target.array(call.sens))
        return await reply([source], await ask(call, signature, wanted), lone=True)

    @routes.post("/ApplyJacobian")
    async def apply_jacobian(request: Request) -> Response:
        """The rate at which the output `outWrt` changes as the input `inWrt` moves along `vec`."""
        call, signature = await read(request)
        source, target = _differentiated(call, signature)
        if target.size > _MOST_ROWS:
            fault = f"{target.name} has {target.size} values, but a Jacobian at most {_MOST_ROWS}"
            raise Refusal(400, fault, "UnsupportedFeature")
        wanted = Derivative(source.name, target.name, source.direction(call.vec), forward=True)
        return await reply([target], await ask(call, signature, wanted), lone=True)

    @routes.post("/ApplyHessian", include_in_schema=False)
    async def unsupported() -> None:
        raise Refusal(400, "the models have no Hessians", "UnsupportedFeature")

    return routes


def _differentiated(call: _Call, signature: Vectors) -> tuple[Slot, Slot]:
    """The input and the output of a call for a derivative."""
    if call.inWrt >= len(signature.inputs) or call.outWrt >= len(signature.outputs):
        raise InputError(
            f"inWrt must be below {len(signature.inputs)}, and outWrt below "
            f"{len(signature.outputs)}"
        )
    source, target = signature.inputs[call.inWrt], signature.outputs[call.outWrt]
    if target.name == "error":
        raise InputError("error is a bound, and has no gradient")
    return source, target

"""The UM-Bridge protocol 1.0, in which a model maps a list of flat vectors to another such list."""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Protocol

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from pydantic_core import to_json

from distmono.core.arrays import Fields
from distmono.core.errors import InputError
from distmono.files import bodies
from distmono.model.model import Model
from distmono.pipelines.question import whole_names
from distmono.problems import LinearProblem, grid_of
from distmono.problems.fields import AXES, SIDES
from distmono.serving import requests
from distmono.serving.batching import Answer, by_size, with_finite_bounds
from distmono.serving.gate import Refusal
from distmono.serving.requests import Gradient
from distmono.serving.versions import Version, predicts

_Vector = list[Annotated[float, Field(allow_inf_nan=False, strict=True)]]
_Names = Annotated[list[str], Field(max_length=32)]
_SUPPORT = {"Evaluate": True, "Gradient": True, "ApplyJacobian": False, "ApplyHessian": False}


class Evaluator(Protocol):
    version: Version

    async def predict(self, fields: Fields, gradient: Gradient | None = None) -> Answer: ...
    async def solve(self, fields: Fields, gradient: Gradient | None = None) -> Answer: ...


class _Config(BaseModel, extra="allow"):
    """The `config` of a UM-Bridge call. Any other key is a constant field of `/v1/solve`."""

    inputs: _Names | None = None
    outputs: _Names = ["u"]
    complex: _Names = []


class _Call(BaseModel):
    name: str
    config: _Config | None = None
    input: list[_Vector] = []
    inWrt: NonNegativeInt = 0
    outWrt: NonNegativeInt = 0
    sens: _Vector = []


class _Slot(NamedTuple):
    """A named array's layout as a flat vector: C order, real and imaginary parts interleaved."""

    name: str
    shape: tuple[int, ...]
    complex: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (2 if self.complex else 1)

    def array(self, vector: list[float]) -> np.ndarray:
        """Convert a flat vector to a batch of one sample, (1, *shape)."""
        if len(vector) != self.size:
            raise InputError(
                f"the vector for {self.name} has {len(vector)} values, not {self.size}"
            )
        return np.array(vector).view(complex if self.complex else float).reshape(1, *self.shape)

    def vector(self, array: np.ndarray) -> list[float]:
        if np.iscomplexobj(array) and not self.complex:
            raise InputError(f'{self.name} is complex; add "complex": ["{self.name}"] to config')
        if not np.isfinite(array).all():
            raise Refusal(500, f"{self.name} is not finite for this input", "InvalidOutput")
        return array.astype(complex if self.complex else float).ravel().view(float).tolist()


class _Signature(NamedTuple):
    inputs: list[_Slot]
    outputs: list[_Slot]
    constants: Fields


def router(service: Evaluator) -> APIRouter:
    routes = APIRouter(tags=["UM-Bridge"])

    async def read(request: Request) -> tuple[_Call, _Signature]:
        body, model = await request.body(), service.version.model
        try:
            call = await by_size(len(body), _Call.model_validate_json, body)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"])) or "the body"
            raise InputError(f"{where}: {fault['msg']}") from None
        if call.name not in (models := _models(model)):
            known = f"there is no model {call.name[:40]!r}; there are {', '.join(models)}"
            raise Refusal(400, known, "ModelNotFound")
        return call, models[call.name](model, call.config or _Config())

    async def ask(call: _Call, signature: _Signature, gradient: Gradient | None) -> Answer:
        if len(call.input) != len(signature.inputs):
            names = ", ".join(slot.name for slot in signature.inputs)
            raise InputError(f"input has {len(call.input)} vectors, but the model takes {names}")
        given = zip(signature.inputs, call.input, strict=True)
        fields = signature.constants | {slot.name: slot.array(vector) for slot, vector in given}
        arrays, version = await getattr(service, call.name)(fields, gradient)
        # The protocol has no place for a status, and a wrong answer must not pass for a right one.
        if missed := set(arrays.get("status", ())) - {"converged"}:
            raise Refusal(500, f"the solve did not converge: {min(missed)}", "InvalidOutput")
        return arrays, version

    async def reply(slots: list[_Slot], answer: Answer, lone: bool = False) -> Response:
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
        return {"protocolVersion": 1.0, "models": list(_models(service.version.model))}

    @routes.post("/ModelInfo")
    async def model_info(request: Request) -> dict[str, Any]:
        await read(request)
        return {"support": _SUPPORT}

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
        if call.inWrt >= len(signature.inputs) or call.outWrt >= len(signature.outputs):
            raise InputError(
                f"inWrt must be below {len(signature.inputs)}, and outWrt below "
                f"{len(signature.outputs)}"
            )
        source, target = signature.inputs[call.inWrt], signature.outputs[call.outWrt]
        if target.name == "error":
            raise InputError("error is a bound, and has no gradient")
        wanted = Gradient(source.name, target.name, target.array(call.sens))
        return await reply([source], await ask(call, signature, wanted), lone=True)

    @routes.post("/ApplyJacobian", include_in_schema=False)
    @routes.post("/ApplyHessian", include_in_schema=False)
    async def unsupported() -> None:
        raise Refusal(400, "the models have only Evaluate and Gradient", "UnsupportedFeature")

    return routes


def _models(model: Model) -> dict[str, Callable[[Model, _Config], _Signature]]:
    models: dict[str, Callable[[Model, _Config], _Signature]] = {}
    if predicts(model):
        models["predict"] = _predicting
    if isinstance(model.problem, LinearProblem) and requests.unknowns_of(model.problem):
        models["solve"] = _solving
    return models


def _predicting(model: Model, config: _Config) -> _Signature:
    if strays := config.model_fields_set - {"complex", "outputs"}:
        raise InputError(f"the model predict takes no {min(strays)[:40]} in config")
    if model.reduced:
        inputs = [_Slot("weights", (model.problem.count,), "weights" in config.complex)]
        y = _Slot("y", (requests.unknowns_of(model.problem),), "y" in config.complex)
    else:
        mono = model.mixture()
        inputs = [_Slot(part.key, tuple(part.shape()), part.complex) for part in mono.source.parts]
        y = _Slot("y", tuple(mono.target.shape()), mono.target.complex)
    offered = {"y": y, "error": _Slot("error", (), False)}
    names = config.outputs if "outputs" in config.model_fields_set else ["y"]
    if strays := {*names} - {*offered}:
        raise InputError(f"there is no output {min(strays)[:40]}; there are y and error")
    return _Signature(inputs, [offered[name] for name in names], {})


def _solving(model: Model, config: _Config) -> _Signature:
    problem, grid = model.problem, grid_of(model.problem)
    constants = bodies.decode(to_json(config.model_extra), bodies.JSON)
    if strays := constants.keys() & {"times", "effective", "error", "flux"}:
        raise InputError(f"{min(strays)} is only for /v1/solve")
    for name, value in constants.items():
        if value.ndim > len(requests.sample_shape(problem, name)):
            raise InputError(
                f"{name[:40]} in config has shape {value.shape}, but must be one sample"
            )
    names = config.inputs
    if names is None:
        spare = requests.optional_fields(problem) | whole_names(constants)
        names = [name for name in problem.fields if name not in spare]
        if grid and "v" in names:
            names[names.index("v") : names.index("v") + 1] = [f"v_{x}" for x in AXES[: grid.ndim]]
    if not names or len({*names} - {*constants}) < len(names):
        raise InputError("name each input once, and give none of them a value in config")
    if strays := {*config.outputs} - {"u", *(f"flux_{side}" for side in (*SIDES, "fixed"))}:
        raise InputError(f"there is no output {min(strays)[:40]}; there are u and such as flux_x0")

    def slot(name: str, shape: tuple[int, ...]) -> _Slot:
        return _Slot(name, shape, name in config.complex)

    u = grid.shape if grid else (requests.unknowns_of(problem),)
    outputs = [slot(name, u if name == "u" else ()) for name in config.outputs]
    inputs = [slot(name, requests.sample_shape(problem, name)) for name in names]
    asks_flux = {"flux": np.array(True)} if config.outputs != ["u"] else {}
    return _Signature(inputs, outputs, constants | asks_flux)

"""How a model's named arrays lie in the flat vectors of a UM-Bridge call."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field
from pydantic_core import to_json

from distmono.core.arrays import Fields
from distmono.core.errors import InputError
from distmono.files import bodies
from distmono.model.model import Model
from distmono.pipelines.question import defaults_of, whole_names
from distmono.problems import Family, LinearProblem, grid_of
from distmono.problems.family_inputs import parameter_names
from distmono.problems.fields import AXES, SIDES
from distmono.serving import requests
from distmono.serving.gate import Refusal

_Names = Annotated[list[str], Field(max_length=32)]
_WITHOUT_THE_FIELD = {"field": np.array(False)}


class CallConfig(BaseModel, extra="allow"):
    """The `config` of a call. Any other key is a constant field or parameter."""

    inputs: _Names | None = None
    outputs: _Names | None = None
    complex: _Names = []

    def constants(self) -> Fields:
        return bodies.decode(to_json(self.model_extra), bodies.JSON)


class Slot(NamedTuple):
    """A named array's layout as a flat vector: C order, real and imaginary parts interleaved.

    Attributes:
        held: The places and values of the entries that `config` gives, which the vector omits.
    """

    name: str
    shape: tuple[int, ...]
    complex: bool
    held: tuple[tuple[int, float], ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (2 if self.complex else 1) - len(self.held)

    def array(self, vector: list[float]) -> np.ndarray:
        """Convert a flat vector to a batch of one sample, (1, *shape)."""
        if len(vector) != self.size:
            raise InputError(
                f"the vector for {self.name} has {len(vector)} values, not {self.size}"
            )
        values = list(vector)
        for place, value in self.held:
            values.insert(place, value)
        return np.array(values).view(complex if self.complex else float).reshape(1, *self.shape)

    def direction(self, vector: list[float]) -> np.ndarray:
        """Like `array`, for a change of the values, in which the `held` ones have no part."""
        return self._replace(held=tuple((place, 0.0) for place, _ in self.held)).array(vector)

    def vector(self, array: np.ndarray) -> list[float]:
        if np.iscomplexobj(array) and not self.complex:
            raise InputError(f'{self.name} is complex; add "complex": ["{self.name}"] to config')
        values = array.astype(complex if self.complex else float).ravel().view(float)
        values = np.delete(values, [place for place, _ in self.held])
        if not np.isfinite(values).all():
            raise Refusal(500, f"{self.name} is not finite for this input", "InvalidOutput")
        return values.tolist()


class Vectors(NamedTuple):
    """A call's inputs and outputs, and the other fields of the request that it stands for."""

    inputs: list[Slot]
    outputs: list[Slot]
    constants: Fields


def offered(model: Model) -> dict[str, Callable[[Model, CallConfig], Vectors]]:
    """The UM-Bridge models that a model gives, each with the layout of its calls."""
    models: dict[str, Callable[[Model, CallConfig], Vectors]] = {}
    if model.predictor:
        models["predict"] = _predicting
    if isinstance(model.problem, Family):
        models["solve"] = _solving_a_family
    elif isinstance(model.problem, LinearProblem) and grid_of(model.problem):
        models["solve"] = _solving_on_a_grid
    return models


def _predicting(model: Model, config: CallConfig) -> Vectors:
    predictor, constants = model.predicting(), config.constants()
    inputs = [
        _labelled(port.name, port.labels, constants)
        if port.labels
        else Slot(port.name, port.shape, port.complex or port.name in config.complex)
        for port in predictor.inputs
    ]
    if strays := [*constants, *config.model_fields_set & {"inputs"}]:
        raise InputError(f"the model predict takes no {min(strays)[:40]} in config")
    ports = [predictor.y, *filter(None, [predictor.outputs_alone])]
    slots = [Slot(p.name, p.shape, p.complex or p.name in config.complex) for p in ports]
    outputs = _chosen([*slots, Slot("error", (), False)], config.outputs, slots[-1])
    if all(slot in outputs for slot in slots) and len(slots) > 1:
        raise InputError("predict gives either y or outputs")
    field = len(slots) == 1 or slots[0] in outputs
    return Vectors(inputs, outputs, {} if field else _WITHOUT_THE_FIELD)


def _solving_a_family(model: Model, config: CallConfig) -> Vectors:
    family, constants = model.problem, config.constants()
    names = parameter_names(family)
    if names and config.inputs in (None, ["parameters"]):
        source = _labelled("parameters", names, constants)
    elif config.inputs in (None, ["weights"]) and "weights" not in constants:
        source = Slot("weights", (family.count,), "weights" in config.complex)
    else:
        usual = "parameters or weights" if names else "weights"
        raise InputError(f"a family has one input, {usual}, which takes no value in config")
    _refuse_options(constants)
    is_complex = source.complex or _has_complex_systems(family, source.name)
    slots = [Slot("u", (family.terms.size,), is_complex or "u" in config.complex)]
    if family.outputs is not None:
        is_complex |= np.iscomplexobj(family.outputs) or "outputs" in config.complex
        slots.append(Slot("outputs", family.outputs.shape[:1], is_complex))
    outputs = _chosen(slots, config.outputs, slots[-1])
    field = len(slots) == 1 or slots[0] in outputs
    return Vectors([source], outputs, constants | ({} if field else _WITHOUT_THE_FIELD))


def _has_complex_systems(family: Any, source: str) -> bool:
    by_formulas = source == "parameters" and family.weighting.is_complex
    return by_formulas or any(map(np.iscomplexobj, [family.f, *family.matrices]))


def _solving_on_a_grid(model: Model, config: CallConfig) -> Vectors:
    problem, grid, constants = model.problem, model.problem.grid, config.constants()
    _refuse_options(constants)
    for name, value in constants.items():
        if value.ndim > len(requests.sample_shape(problem, name)):
            raise InputError(
                f"{name[:40]} in config has shape {value.shape}, but must be one sample"
            )
    names = config.inputs
    if names is None:
        spare = defaults_of(problem) | whole_names(constants)
        names = [name for name in problem.fields if name not in spare]
        if "v" in names:
            names[names.index("v") : names.index("v") + 1] = [f"v_{x}" for x in AXES[: grid.ndim]]
    if not names or len({*names} - {*constants}) < len(names):
        raise InputError("name each input once, and give none of them a value in config")

    def slot(name: str, shape: tuple[int, ...]) -> Slot:
        return Slot(name, shape, name in config.complex)

    u, fluxes = slot("u", grid.shape), [slot(f"flux_{side}", ()) for side in (*SIDES, "fixed")]
    outputs = _chosen([u, *fluxes], config.outputs, u)
    inputs = [slot(name, requests.sample_shape(problem, name)) for name in names]
    asks_flux = {"flux": np.array(True)} if outputs != [u] else {}
    return Vectors(inputs, outputs, constants | asks_flux)


def _labelled(name: str, labels: Sequence[str], constants: Fields) -> Slot:
    """The vector of the named entries that have no constant. Those are taken from `constants`."""
    held = []
    for place, label in enumerate(labels):
        if label in constants:
            value = constants.pop(label)
            if value.ndim or value.dtype.kind == "c":
                raise InputError(f"{label} in config must be one real number")
            held.append((place, float(value)))
    if len(held) == len(labels):
        raise InputError("config gives every parameter a value, which leaves no input")
    return Slot(name, (len(labels),), False, tuple(held))


def _chosen(slots: list[Slot], names: list[str] | None, usual: Slot) -> list[Slot]:
    known = {slot.name: slot for slot in slots}
    if names is None:
        return [usual]
    if strays := {*names} - {*known}:
        raise InputError(f"there is no output {min(strays)[:40]}; there are {', '.join(known)}")
    return [known[name] for name in names]


def _refuse_options(constants: Fields) -> None:
    if strays := constants.keys() & {"times", "effective", "error", "flux", "field"}:
        raise InputError(f"{min(strays)} is only for /v1/solve")

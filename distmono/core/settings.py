"""Users' settings, checked in one way whether they come from YAML, a command or Python."""

import difflib
import typing
from collections.abc import Iterator
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from distmono.core import limits
from distmono.core.errors import InputError

Checked = TypeVar("Checked", bound=BaseModel)

SampleCount = Annotated[int, Field(ge=1, le=limits.SAMPLES.most)]
Layers = Annotated[int, Field(ge=1, le=limits.LAYERS.most)]
Width = Annotated[int, Field(ge=1, le=limits.WIDTH.most)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Like the constructor, but a fault is an `InputError`."""
        return validated(cls, values)


def validated(model: type[Checked], values: dict[str, Any]) -> Checked:
    """Validate `values` as an instance of the pydantic `model`, or raise `InputError`.

    An unknown key, at any depth, is an error that suggests the nearest known one.
    """
    faults = list(_misreadings(values, model, ""))
    if not faults:
        try:
            return model.model_validate(values)
        except ValidationError as error:
            faults = [
                f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".removeprefix(": ")
                for fault in error.errors()
            ]
    raise InputError("; ".join(faults).replace("Value error, ", ""))


def _misreadings(value: Any, annotation: Any, where: str) -> Iterator[str]:
    """Yield a message for each unknown key, and each boolean that pydantic would read as 0 or 1."""
    if typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    parts = [part for part in typing.get_args(annotation) if part not in (type(None), ...)]
    if isinstance(value, dict) and hasattr(annotation, "model_fields"):
        fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
        for key, inner in value.items():
            if key in fields:
                yield from _misreadings(inner, fields[key].annotation, f"{where}{key}.")
            elif close := difflib.get_close_matches(str(key).lower(), fields, 1):
                yield f"unknown key {where}{key} (did you mean {close[0]}?)"
            else:
                yield f"unknown key {where}{key} (the keys are {', '.join(fields)})"
    elif isinstance(value, list) and typing.get_origin(annotation) in (list, tuple) and parts:
        for index, inner in enumerate(value):
            yield from _misreadings(inner, parts[0], f"{where}{index}.")
    elif isinstance(value, bool) and annotation in (int, float):
        yield f"{where[:-1]} must be a number, not yes, no, true or false"
    elif len(parts) == 1:
        yield from _misreadings(value, parts[0], where)

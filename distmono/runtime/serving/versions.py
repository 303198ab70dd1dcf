"""The versions of a served model, each named by its folder's digest."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from distmono.errors import InputError
from distmono.files.model_folder import digest
from distmono.model import Model, load
from distmono.runtime.serving.settings import Settings


class ModelChanged(Exception):
    """The model's files are not those of the version that was asked for."""


class Version(NamedTuple):
    name: str
    model: Model
    info: dict[str, Any]


def open_version(settings: Settings) -> Version:
    """The version that is published now. Its experts are read later, on demand."""
    name = digest(settings.model)
    model = load(settings.model, memory_mb=settings.memory_mb)
    if digest(settings.model) != name:
        raise InputError("the model was replaced while it was being read")
    info = model.info()
    if mono := model.mono:
        # Messages must name the request's field, whatever the training data called it.
        source = replace(mono.source, key="x")
        model = replace(model, mono=replace(mono, source=source))
    return Version(name, model, info)


@contextmanager
def reading_model() -> Iterator[None]:
    """For work on input that has been checked, where a fault can only lie in the model's files."""
    try:
        yield
    except InputError as error:
        raise ModelChanged(str(error)) from None

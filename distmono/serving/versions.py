"""The versions of a served model, each named by its folder's digest."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from distmono.core.errors import InputError
from distmono.model.folder import digest
from distmono.model.model import Model, load


class ModelChanged(Exception):
    """The model's files are not those of the version that was asked for."""


class Reference(NamedTuple):
    """The folder and digest that identify a model's version in a call between deployments.

    The folder is included because replicas differ in their settings during a `serve deploy`.
    """

    folder: str
    name: str


class Version(NamedTuple):
    reference: Reference
    model: Model
    info: dict[str, Any]

    @property
    def name(self) -> str:
        return self.reference.name


def open_version(folder: str, memory_mb: float) -> Version:
    """Load the version that is now published in `folder`. Its experts are read on demand."""
    name = digest(folder)
    model = load(folder, memory_mb=memory_mb)
    if digest(folder) != name:
        raise InputError("the model was replaced while it was being read")
    return Version(Reference(folder, name), model, model.info())


@contextmanager
def reading_model() -> Iterator[None]:
    """Turn an `InputError` from the block into `ModelChanged`.

    Use it around work on checked input, where a fault can only lie in the model's files.
    """
    try:
        yield
    except InputError as error:
        raise ModelChanged(str(error)) from None

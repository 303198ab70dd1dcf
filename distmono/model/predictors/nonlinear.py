"""A nonlinear problem's mixtures as a model's predictor."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from torch import Tensor

from distmono import files
from distmono.core.arrays import Fields, as_numpy
from distmono.core.devices import Device
from distmono.core.errors import InputError
from distmono.files.formats.headings import count_found
from distmono.model.predictors.mixture import MixturePredictor
from distmono.model.predictors.predictor import (
    BLOCK_VALUES,
    Note,
    Port,
    Predictor,
    Saved,
    Wanted,
)
from distmono.problems import family_inputs
from distmono.problems.parameters import Parameters
from distmono.trees import Prediction

_OUTPUTS = "outputs/"  # the folder of the second mixture


@dataclass(frozen=True, eq=False)
class NonlinearPredictor(Predictor):
    """It takes the problem's parameters, and needs none of its code.

    Any outputs have a mixture of their own, so they have their own bound and never form the field.
    """

    parameters: Parameters
    fields: MixturePredictor
    outputs: MixturePredictor | None = None

    name = "nonlinear"

    def __str__(self) -> str:
        return f"interpolants over {', '.join(self.parameters.names)}"

    @property
    def inputs(self) -> Sequence[Port]:
        names = self.parameters.names
        return [Port("parameters", (len(names),), labels=names)]

    @property
    def y(self) -> Port:
        return self.fields.y

    @property
    def outputs_alone(self) -> Port | None:
        return None if self.outputs is None else self.outputs.y._replace(name="outputs")

    @property
    def has_bounds(self) -> bool:
        return self.fields.has_bounds

    def _mixture(self, field: bool) -> MixturePredictor:
        self.output(field)
        return self.fields if field or self.outputs is None else self.outputs

    def _table(self, x: Any) -> Tensor:
        """The parameters as (samples, names), given by their names or as one array."""
        if isinstance(x, Mapping):
            first = self.request_names([str(key) for key in x])[0]
            x = x if first in self.parameters.names else x[first]
        return self.parameters.table(x)

    def assign(self, x: Any, device: Device = "auto") -> tuple[Tensor, Tensor]:
        return self.fields.assign(self.parameters.named(self._table(x)), device)

    def answer(self, x: Any, wanted: Wanted) -> Prediction:
        if wanted.shape is not None:
            raise InputError("a nonlinear problem has no grid, so its predictions take no shape")
        # The leaves that `assign` gives are those of the fields' tree.
        own = wanted._replace(field=True, leaf=wanted.leaf if wanted.field else None)
        return self._mixture(wanted.field).answer(self.parameters.named(self._table(x)), own)

    def request_names(self, given: Sequence[str]) -> Sequence[str]:
        names = self.parameters.names
        if count_found(names, given):
            return names
        return next(([name] for name in ("parameters", "x") if name in given), names)

    def batch(self, x: Fields) -> Fields:
        if odd := [name for name in self.parameters.names if name in x and x[name].ndim > 1]:
            shape = x[odd[0]].shape
            raise InputError(f"{odd[0]} has shape {shape}, but must be a number or a list of them")
        return {"parameters": as_numpy(self._table(x))}

    def blocks(
        self, data: files.Excerpt, keys: Sequence[str], wanted: Wanted, note: Note
    ) -> tuple[int, Iterator[Fields]]:
        names = self.parameters.names
        table = family_inputs.read_table(names, data, keys, self._table)
        step = max(1, BLOCK_VALUES // (len(names) + self.output(wanted.field).size))
        return len(table), ({"parameters": as_numpy(block)} for block in table.split(step))

    def errors(
        self, data: Any, keys: Sequence[str], y: str | None, wanted: Wanted, note: Note
    ) -> Iterator[tuple[Tensor, Prediction]]:
        return self._mixture(wanted.field).errors(data, keys, y, wanted._replace(field=True), note)

    def export(self, file: str) -> None:
        """Write the mixture of the outputs if there are any, and else that of the fields."""
        (self.outputs or self.fields).export(file)

    def info(self) -> dict[str, Any]:
        return self.fields.info() | super().info()

    def summary(self) -> dict[str, str]:
        ranges = self.parameters.options().items()
        lines = {"parameters": ", ".join(f"{k} {low:g} to {high:g}" for k, (low, high) in ranges)}
        lines["unknowns"] = f"{self.y.size:,}"
        if self.outputs is not None:
            lines["outputs"] = f"{self.outputs.y.size:,}"
        own = self.fields.summary()
        return lines | {name: text for name, text in own.items() if name not in ("input", "output")}

    def describe(self) -> dict[str, Any]:
        return {
            "parameters": list(self.parameters.options().items()),
            "fields": self.fields.describe(),
            "outputs": self.outputs and self.outputs.describe(),
        }

    def contents(self) -> Iterator[tuple[str, bytes]]:
        yield from self.fields.contents()
        if self.outputs is not None:
            yield from ((_OUTPUTS + name, content) for name, content in self.outputs.contents())

    @classmethod
    def restore(cls, saved: Saved) -> Self:
        record, outputs = saved.record, None
        if record["outputs"]:
            read = partial(_read_outputs, saved.read)
            outputs = MixturePredictor.restore(saved._replace(record=record["outputs"], read=read))
        fields = MixturePredictor.restore(saved._replace(record=record["fields"]))
        return cls(Parameters(dict(record["parameters"])), fields, outputs)


def _read_outputs(read: Callable[[str], bytes], name: str) -> bytes:
    return read(_OUTPUTS + name)

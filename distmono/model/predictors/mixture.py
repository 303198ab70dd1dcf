"""A mixture of neural operators as a model's predictor."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from distmono import files, problems
from distmono.core.arrays import Fields
from distmono.core.devices import Device
from distmono.core.errors import InputError
from distmono.mixture import Encoding, MoNO
from distmono.mixture.roll_outs import check_inputs, roll_out, stepper_of
from distmono.model.exporting.mixture import export
from distmono.model.predictors import mixture_files
from distmono.model.predictors.mixture_guess import MixtureGuess
from distmono.model.predictors.predictor import (
    Note,
    Port,
    Predictor,
    Saved,
    Wanted,
    shown,
    wrong_shape,
)
from distmono.solvers.accelerator import Accelerator
from distmono.trees import Prediction


@dataclass(frozen=True, eq=False)
class MixturePredictor(Predictor):
    """Its inputs and its output may lie on any grid of their training domain."""

    mono: MoNO

    name = "mixture"

    def __str__(self) -> str:
        return f"a mixture of {self.experts} leaves"

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return [_port(part.key, part) for part in self.mono.source.parts]

    @cached_property
    def y(self) -> Port:
        return _port("y", self.mono.target)

    @property
    def experts(self) -> int:
        return len(self.mono.leaves)

    @property
    def has_bounds(self) -> bool:
        return self.mono.bound is not None

    def assign(self, x: Any, device: Device = "auto") -> tuple[Tensor, Tensor]:
        return self._taking(x).assign(x, device)

    def answer(self, x: Any, wanted: Wanted) -> Prediction:
        mono = self._taking(x)
        if wanted.steps is None:
            return mono.answer(x, wanted.leaf, wanted.shape, wanted.judged, wanted.device)
        if wanted.leaf is not None or wanted.shape is not None:
            raise InputError(
                "a roll-out chooses its own leaves, and stays on the grid of its start"
            )
        return roll_out(mono, x, wanted.steps, wanted.judged, wanted.device)

    def check_steps(self, steps: int, x: Any = None) -> None:
        stepper_of(self.mono, steps)
        if x is not None:
            check_inputs(self._taking(x), x, steps)

    def _taking(self, x: Any) -> MoNO:
        """The mixture whose messages call a lone input what the caller does."""
        keys = self.mono.source.keys
        is_renamed = isinstance(x, Mapping) and len(keys) == 1 and keys[0] not in x and "x" in x
        return self._of_x if is_renamed else self.mono

    @cached_property
    def _of_x(self) -> MoNO:
        source = self.mono.source
        return replace(self.mono, source=replace(source, parts=[replace(source.parts[0], key="x")]))

    def batch(self, x: Fields) -> Fields:
        names = self.request_names(list(x))
        for name, port, part in zip(names, self.inputs, self.mono.source.parts, strict=True):
            fewest_axes = 2 if part.plain is None else 1
            if x[name].ndim < fewest_axes or x[name].size == 0:
                raise wrong_shape(name, x[name].shape, port)
        return x

    def values(self, x: Fields, field: bool = True) -> int:
        arrays = [x[name] for name in self.request_names(list(x))]
        # An output that shares an input's axes grows with it.
        forcing = self.mono.stepper.forcing if self.mono.stepper else ()
        given = zip(arrays, self.inputs, strict=True)
        growth = max(one[0].size / port.size for one, port in given if port.name not in forcing)
        largest = max(self.mono.source.space.size, self.mono.target.space.size)
        return math.ceil(len(arrays[0]) * largest * max(1, growth))

    def blocks(
        self, data: files.Excerpt, keys: Sequence[str], wanted: Wanted, note: Note
    ) -> tuple[int, Iterator[Fields]]:
        with files.about(str(data)):
            self.check_keys(keys or self.mono.source.keys)
        return mixture_files.blocks(self.mono, data, keys, wanted, note)

    def errors(
        self, data: Any, keys: Sequence[str], y: str | None, wanted: Wanted, note: Note
    ) -> Iterator[tuple[Tensor, Prediction]]:
        return mixture_files.errors(self.mono, data, keys, y, wanted.device, note)

    def breakdown(
        self, data: Any, keys: Sequence[str], y: str | None, device: Device
    ) -> dict[str, list[dict[str, Any]]]:
        tables = {}
        if self.mono.target.channels > 1:
            tables["by_channel"] = mixture_files.by_channel(self.mono, data, keys, y, device)
        if self.mono.stepper and y is None:
            tables["by_step"] = mixture_files.by_step(self.mono, data, keys, device)
        return tables

    def accelerators(self, problem: Any) -> list[Accelerator]:
        if problems.grid_of(problem) and hasattr(problem, "pair"):
            return [MixtureGuess(self.mono, problem)]
        return []

    def export(self, file: str) -> None:
        export(self.mono, file)

    def info(self) -> dict[str, Any]:
        return self.mono.info()

    def summary(self) -> dict[str, str]:
        info = self.info()
        options = (f"{k} {_text(value)}" for k, value in info["expert"]["options"].items())
        lines = {
            "input": "; ".join(map(_side, self.mono.source.parts)),
            "output": _side(self.mono.target),
            "leaves": f"{info['leaves']:,}",
            "experts": f"{info['expert']['kind']} ({', '.join(options)})",
        }
        if info["symmetries"]:
            lines["symmetries"] = ", ".join(info["symmetries"])
        for part in ("active", "total"):
            size = info[f"{part}_bytes"] / 2**20
            lines[f"{part} parameters"] = f"{info[f'{part}_parameters']:,} ({size:.3g} MiB)"
        lines["routing complexity"] = f"height {info['routing_complexity']}"
        if info["held_out_error"] is not None:
            lines["held-out error"] = f"{info['held_out_error']:.3g}"
        return lines

    def describe(self) -> dict[str, Any]:
        return self.mono.describe()

    def contents(self) -> Iterator[tuple[str, bytes]]:
        return self.mono.contents()

    @classmethod
    def restore(cls, saved: Saved) -> Self:
        return cls(MoNO.restore(saved.record, saved.read, saved.memory))


def _port(name: str, part: Encoding) -> Port:
    return Port(name, tuple(part.shape()), part.complex)


def _side(part: Encoding) -> str:
    text = shown(_port(part.key, part))
    return text if part.mask is None else f"{text}, masked"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)

"""A family's reduced bases as a model's predictor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from distmono import files
from distmono.core import devices
from distmono.core.arrays import Fields, as_numpy
from distmono.core.devices import Device
from distmono.core.errors import InputError
from distmono.mixture.training.pairs import opened
from distmono.model.predictors.predictor import (
    BLOCK_VALUES,
    Note,
    Port,
    Predictor,
    Saved,
    Wanted,
    relative_errors,
)
from distmono.problems import Family, family_inputs
from distmono.reduced import prediction
from distmono.reduced.bases import ReducedBases
from distmono.solvers.accelerator import Accelerator
from distmono.trees import Prediction


@dataclass(frozen=True, eq=False)
class BasesPredictor(Predictor):
    """It takes the family's parameters or weights. The bases are stored as an accelerator."""

    bases: ReducedBases
    family: Family

    name = "bases"

    @classmethod
    def among(cls, problem: Any, accelerators: Sequence[Accelerator]) -> Self | None:
        """The predictor that a model has by these parts, if it has one."""
        bases = next((one for one in accelerators if isinstance(one, ReducedBases)), None)
        return cls(bases, problem) if bases and isinstance(problem, Family) else None

    def __str__(self) -> str:
        return f"reduced bases with {len(self.bases.leaf_ranks)} leaves"

    @property
    def inputs(self) -> Sequence[Port]:
        if names := family_inputs.parameter_names(self.family):
            return [Port("parameters", (len(names),), labels=names)]
        return [Port("weights", (self.family.count,))]

    @property
    def y(self) -> Port:
        return Port("y", (self.family.terms.size,), self.bases.signature.complex)

    @property
    def outputs_alone(self) -> Port | None:
        outputs = self.family.outputs
        if outputs is None:
            return None
        return Port("outputs", outputs.shape[:1], self.y.complex or outputs.dtype.kind == "c")

    def assign(self, x: Any, device: Device = "auto") -> tuple[Tensor, Tensor]:
        return prediction.assign(self.bases, self.family, self._weights(x, device))

    def answer(self, x: Any, wanted: Wanted) -> Prediction:
        if wanted.shape is not None:
            raise InputError("a family has no grid, so its predictions take no shape")
        weights = self._weights(x, wanted.device)
        return prediction.answer(
            self.bases, self.family, weights, wanted.judged, wanted.leaf, wanted.field
        )

    def _weights(self, x: Any, device: Device) -> Tensor:
        weights = family_inputs.weights_from(self.family, x)
        return weights.to(devices.for_batch(device, weights.device, False)[0])

    def request_names(self, given: Sequence[str]) -> Sequence[str]:
        return family_inputs.request_names(self.family, given, ("weights", "parameters", "x"))

    def batch(self, x: Fields) -> Fields:
        return family_inputs.as_table(self.family, x)

    def values(self, x: Fields, field: bool = True) -> int:
        return len(next(iter(x.values()))) * self._formed(field)

    def _formed(self, field: bool) -> int:
        """The values that are held for each sample. The mesh is passed in small blocks."""
        return self.family.terms.size if field else self.family.count + self.output(field).size

    def blocks(
        self, data: files.Excerpt, keys: Sequence[str], wanted: Wanted, note: Note
    ) -> tuple[int, Iterator[Fields]]:
        step = max(1, BLOCK_VALUES // self._formed(wanted.field))
        weights = family_inputs.read_weights(self.family, data, keys).split(step)
        return sum(map(len, weights)), ({"weights": as_numpy(block)} for block in weights)

    def errors(
        self, data: Any, keys: Sequence[str], y: str | None, wanted: Wanted, note: Note
    ) -> Iterator[tuple[Tensor, Prediction]]:
        step = max(1, BLOCK_VALUES // self._formed(wanted.field))
        if isinstance(data, str | files.Excerpt):
            weights = family_inputs.read_weights(self.family, data, keys)
        else:
            weights = family_inputs.weights_from(self.family, data[keys[0]] if keys else data)
        usual = ("u", "y") if wanted.field else ("outputs",)
        with opened(data) as arrays:
            key = y or next((name for name in usual if name in arrays.shapes), usual[0])
            if key not in arrays.shapes:
                raise InputError(
                    f"there is no array {key!r}, only {', '.join(arrays.shapes)}; name the exact "
                    "answers with --y, and add --no-field if they are outputs"
                )
            if arrays.shapes[key][:1] != (len(weights),):
                raise InputError(
                    f"{key} has shape {arrays.shapes[key]}, but there are {len(weights)} samples"
                )
            for start in range(0, len(weights), step):
                rows = slice(start, start + step)
                answer = self.answer({"weights": weights[rows]}, wanted)
                yield relative_errors(answer.y, arrays.read(key, rows), key), answer

    def export(self, file: str) -> None:
        from distmono.model.exporting.bases import export  # It needs onnx, which is optional.

        export(self.bases, self.family, file)

    def summary(self) -> dict[str, str]:
        family, ranks = self.family, self.bases.leaf_ranks
        if family.parameters is None:
            lines = {"weights": f"{family.count}"}
        else:
            ranges = (
                f"{name} {low:g} to {high:g}" for name, (low, high) in family.parameters.items()
            )
            lines = {"parameters": ", ".join(ranges), "formulas": ", ".join(family.formulas)}
        lines["unknowns"] = f"{family.terms.size:,}" + (", complex" if self.y.complex else "")
        if family.outputs is not None:
            lines["outputs"] = f"{family.outputs.shape[0]:,}"
        lines["bases"] = _ranks([facts.rank for facts in self.bases.facts])
        lines["leaves"] = _ranks(ranks)
        powers = {"the field": self.bases.power, "the outputs": self.bases.output_power}
        bounded = [name for name, power in powers.items() if power is not None]
        lines["error bounds"] = f"on {' and '.join(bounded)}" if bounded else "none"
        return lines

    def info(self) -> dict[str, Any]:
        return super().info() | {"leaves": len(self.bases.leaf_ranks)}

    def describe(self) -> dict[str, Any]:
        return {}

    @classmethod
    def restore(cls, saved: Saved) -> Self:
        found = cls.among(saved.problem, saved.accelerators)
        if found is None:
            raise ValueError("it lacks the family or the bases that predict")
        return found


def _ranks(ranks: Sequence[int]) -> str:
    least, greatest = min(ranks), max(ranks)
    if least == greatest:
        return f"{len(ranks):,}, of rank {least}"
    return f"{len(ranks):,}, of ranks {least} to {greatest}"

"""A user's named parameters, and the formulas that turn them into the weights of a family."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from distmono.core import limits, memory
from distmono.core.arrays import as_double
from distmono.core.errors import InputError
from distmono.files.formats.headings import places_of
from distmono.problems.formulas import Formula, is_name, plain


@dataclass(frozen=True, init=False)
class Parameters:
    """Real parameters, each with a name and a range. The ranges bound only what is drawn.

        parameters = Parameters({"E": (1, 10), "omega": (5, 15)})
        parameters.table({"omega": [5, 6, 7], "E": 2})  # (3, 2), with E first

    Attributes:
        ranges: The lowest and the highest value of each of the `names`.
    """

    names: tuple[str, ...]
    ranges: tuple[tuple[float, float], ...]

    def __init__(self, ranges: Mapping[str, Any]) -> None:
        if not isinstance(ranges, Mapping) or not ranges:
            raise InputError("parameters must map each name to its range, as in {'E': (1, 10)}")
        limits.PARAMETERS.check(len(ranges), "the problem")
        _check_names(list(ranges))
        object.__setattr__(self, "names", tuple(ranges))
        object.__setattr__(self, "ranges", tuple(_range(name, ranges[name]) for name in ranges))

    def options(self) -> dict[str, list[float]]:
        """Return the constructor's argument, in JSON's types. The order of its keys matters."""
        return {name: list(ends) for name, ends in zip(self.names, self.ranges, strict=True)}

    def table(self, given: Any) -> Tensor:
        """Check a caller's values, and return a copy as float64, (samples, names), with gradients.

        Args:
            given: A mapping, a DataFrame or a structured array, whose other keys are ignored. Its
                values are broadcast together and flattened in C order. Or else an array whose
                columns are in the order of `names`.
        """
        columns = self._by_name(given)
        return self._checked_array(given) if columns is None else _stacked(columns)

    def is_single(self, given: Any) -> bool:
        """Whether values that `table` accepts are one sample without an axis of samples."""
        columns = self._by_name(given)
        if columns is None:
            return np.ndim(given) < 2 and math.prod(np.shape(given)) == len(self.names)
        return all(np.ndim(column) == 0 for column in columns.values())

    def named(self, table: Any) -> dict[str, Any]:
        """Return the columns of a tensor or an array, (..., names), by their names."""
        return {name: table[..., place] for place, name in enumerate(self.names)}

    def draw(self, count: int, seed: int) -> np.ndarray:
        """Draw a table, (count, names), as `drawn_within` does."""
        return drawn_within(np.array(self.ranges), count, seed)

    def _by_name(self, given: Any) -> dict[str, Any] | None:
        """Pick each parameter's values, or return None if `given` has no names."""
        if hasattr(given, "keys"):
            keys = list(given.keys())
        elif isinstance(given, np.ndarray | np.void) and given.dtype.names:
            keys = list(given.dtype.names)
        else:
            return None
        places = places_of(self.names, [str(key) for key in keys])
        return {name: given[keys[place]] for name, place in zip(self.names, places, strict=True)}

    def _checked_array(self, given: Any) -> Tensor:
        values, count = _real(given, "parameters"), len(self.names)
        if count == 1 and values.ndim < 2:
            values = values.reshape(-1, 1)
        if values.ndim not in (1, 2) or values.shape[-1] != count:
            raise InputError(
                f"parameters has shape {tuple(values.shape)}, but must be (samples, {count}) or a "
                f"mapping, for {', '.join(self.names)}"
            )
        return values.reshape(-1, count).clone()


class Formulas:
    """One formula in the parameters for each weight of a family.

        Formulas(parameters, ["E", 1, "-omega**2"]).weights(table)  # (samples, 3)

    Attributes:
        is_complex: Whether the weights are complex. It does not depend on the parameters' values.
    """

    def __init__(self, parameters: Parameters, texts: Sequence[str | complex]) -> None:
        if isinstance(texts, str) or not isinstance(texts, Sequence | np.ndarray) or not len(texts):
            raise InputError("formulas must be a list with one for each weight, as in ['E', '1']")
        self.parameters = parameters
        self._formulas = [Formula(text, parameters.names) for text in texts]
        self.texts = tuple(formula.text for formula in self._formulas)
        ones = torch.ones(1, len(parameters.names), dtype=torch.float64)
        self.is_complex = any(column.is_complex() for column in self._columns(ones))

    def __len__(self) -> int:
        return len(self.texts)

    def __repr__(self) -> str:
        return f"Formulas({list(self.texts)} of {', '.join(self.parameters.names)})"

    def options(self) -> dict[str, Any]:
        """Return what `from_options` needs, in JSON's types."""
        return {"parameters": self.parameters.options(), "formulas": list(self.texts)}

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        return cls(Parameters(options["parameters"]), options["formulas"])

    def weights(self, table: Tensor) -> Tensor:
        """Return the weights, (samples, terms), for a table from `Parameters.table`.

        A weight that is not finite is refused, except while torch traces the call.
        """
        kind = torch.complex128 if self.is_complex else torch.float64
        weights = torch.stack([column.to(kind) for column in self._columns(table.double())], dim=1)
        if not (torch.jit.is_tracing() or torch.compiler.is_compiling()):
            self._require_finite(weights.detach(), table)
        return weights

    def _columns(self, table: Tensor) -> list[Tensor]:
        values = self.parameters.named(table)
        columns = [formula(values) for formula in self._formulas]
        return [column.to(table.device).expand_as(table[:, 0]) for column in columns]

    def _require_finite(self, weights: Tensor, table: Tensor) -> None:
        if weights.sum().isfinite() or weights.isfinite().all():  # The sum is the quicker test.
            return
        sample, term = (~weights.isfinite()).nonzero()[0].tolist()
        values = self.parameters.named(table[sample].detach())
        where = ", ".join(f"{name} = {value:g}" for name, value in values.items())
        message = f"the formula {self.texts[term]!r} is not finite at {where} (sample {sample})"
        if weights[sample, term].isnan():
            message += "; for a complex root or logarithm, add 0j to its argument"
        raise InputError(message)


def drawn_within(ranges: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Draw (count, k) values, each column from its own one of `ranges`, (k, 2).

    A range on one side of zero is sampled evenly in its logarithm, and any other evenly.
    """
    low, high = ranges.T
    share = np.random.default_rng(seed).random((count, len(ranges)))
    one_signed = np.sign(low) * np.sign(high) > 0
    growth = np.divide(high, low, out=np.ones(len(ranges)), where=one_signed)
    return np.where(one_signed, low * growth**share, low + (high - low) * share)


def _check_names(names: list[Any]) -> None:
    spellings: dict[str, str] = {}
    for name in names:
        if not is_name(name):
            raise InputError(
                f"{name!r} cannot name a parameter; use text of letters, digits and underscores "
                "that starts with no digit"
            )
        first = spellings.setdefault(plain(name), name)
        if first != name:
            raise InputError(f"{first} and {name} are spellings of one name; rename one of them")


def _range(name: str, given: Any) -> tuple[float, float]:
    ends = _real(given, f"the range of {name}")
    if ends.shape != (2,):
        raise InputError(f"the range of {name} must be its lowest and highest value, as in (1, 10)")
    low, high = ends.tolist()
    if low > high:
        raise InputError(f"the range of {name} ends before it starts")
    return low, high


def _real(given: Any, name: str) -> Tensor:
    values = as_double(given, name)
    if values.is_complex():
        raise InputError(f"{name} must be real; let the formulas hold 1j")
    return values


def _stacked(given: Mapping[str, Any]) -> Tensor:
    """Broadcast each parameter's values against the others', as the columns of a table."""
    columns = [_real(values, name) for name, values in given.items()]
    shapes = [tuple(column.shape) for column in columns]
    listed = ", ".join(f"{name} {shape}" for name, shape in zip(given, shapes, strict=True))
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise InputError(f"the parameters' shapes do not fit together: {listed}") from None
    lengths = [own[0] for own in shapes if len(own) == 1 and own[0] > 1]
    if any((length, 1) in shapes for length in lengths):
        raise InputError(
            f"{listed} may mean pairs or every combination; flatten them for pairs, or give the "
            "shapes (n, 1) and (1, n)"
        )
    memory.require(8 * math.prod(shape) * len(columns), f"a table of {listed}")
    device = next((column.device for column in columns if not column.is_cpu), columns[0].device)
    table = torch.stack([column.to(device).expand(shape) for column in columns], dim=-1)
    return table.reshape(-1, len(columns))

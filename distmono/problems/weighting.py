"""The way from what a user gives to the weights of a family's terms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import as_double
from distmono.core.errors import InputError
from distmono.core.memory import copied
from distmono.problems.parameters import Formulas, drawn_within

_AT_AN_END = 0.6  # the chance that a coordinate of an extreme sample is at an end of its range


class Weighting(Protocol):
    """A family's inputs. They are drawn and given as a table, (samples, columns).

    Attributes:
        names: The names of the arrays that hold the inputs, in files and in requests.
        labels: What a reader calls each column.
        ranges: The lowest and highest value of each column, (columns, 2), if they are known.
    """

    @property
    def names(self) -> tuple[str, ...]: ...
    @property
    def labels(self) -> tuple[str, ...]: ...
    @property
    def ranges(self) -> np.ndarray | None: ...

    def table(self, given: Any) -> Tensor:
        """Check an array, or a mapping with `names`, and return a copy as a table."""

    def is_single(self, given: Any) -> bool:
        """Whether `given` is one sample, without an axis of samples."""

    def named(self, table: Tensor) -> dict[str, Tensor]:
        """The arrays of a table, by their `names`."""

    def weights(self, table: Tensor) -> Tensor:
        """The weights, (samples, terms), differentiable in the table."""

    def draw(self, count: int, seed: int) -> Tensor:
        """A table of random inputs."""


@dataclass(frozen=True, eq=False)
class AsGiven:
    """The user gives the weights themselves.

    Attributes:
        counts: The numbers of weights that a sample may have, the usual one first.
        terms: How many of them belong to the matrices.
        typical: In place of `ranges`, rows to draw from. None repeats until all have been drawn.
    """

    counts: tuple[int, ...]
    terms: int
    ranges: np.ndarray | None = None
    typical: np.ndarray | None = None

    names = ("weights",)

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(f"weight {number}" for number in range(self.counts[0]))

    def table(self, given: Any) -> Tensor:
        values, count = as_double(_weights_in(given), "weights"), self.counts[0]
        if count == 1 and values.ndim < 2:
            values = values.reshape(-1, 1)
        rows = torch.atleast_2d(values)
        if rows.ndim > 2 or rows.shape[1] not in self.counts:
            loads = count - self.terms
            also = f", and then one for each of the {loads} terms of f" if loads else ""
            raise InputError(
                f"weights has shape {tuple(values.shape)}, but must be (samples, {count}): one "
                f"for each matrix{also}"
            )
        return copied(rows)

    def is_single(self, given: Any) -> bool:
        shape = np.shape(_weights_in(given))
        return len(shape) < 2 and (self.counts[0] > 1 or shape in [(), (1,)])

    def named(self, table: Tensor) -> dict[str, Tensor]:
        return {"weights": table}

    def weights(self, table: Tensor) -> Tensor:
        return table

    def draw(self, count: int, seed: int) -> Tensor:
        if self.typical is not None:
            order = np.random.default_rng(seed).permutation(len(self.typical))
            return torch.from_numpy(self.typical[np.resize(order, count)])
        if self.ranges is None:
            raise InputError("to draw its weights, a family needs ranges or typical weights")
        return torch.from_numpy(drawn_within(self.ranges, count, seed))


class ByFormulas(Formulas):
    """The user gives named parameters, and a formula gives each weight."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.parameters.names

    @property
    def labels(self) -> tuple[str, ...]:
        return self.parameters.names

    @property
    def ranges(self) -> np.ndarray:
        return np.array(self.parameters.ranges)

    def table(self, given: Any) -> Tensor:
        return self.parameters.table(given)

    def is_single(self, given: Any) -> bool:
        return self.parameters.is_single(given)

    def named(self, table: Tensor) -> dict[str, Tensor]:
        return self.parameters.named(table)

    def draw(self, count: int, seed: int) -> Tensor:
        return torch.from_numpy(self.parameters.draw(count, seed))


def extremes(weighting: Weighting, count: int, seed: int) -> Tensor | None:
    """Draw weights on the faces, edges and corners of the ranges, which `draw` seldom nears."""
    if weighting.ranges is None:
        return None
    drawn, rng = weighting.draw(count, seed).numpy(), np.random.default_rng([seed, 1])
    ends = np.where(rng.random(drawn.shape) < 0.5, *weighting.ranges.T)
    table = np.where(rng.random(drawn.shape) < _AT_AN_END, ends, drawn)
    try:
        return weighting.weights(torch.from_numpy(table))
    except InputError:  # A formula such as 1 / x has no value at an end of its range.
        return None


def _weights_in(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    if set(given) != {"weights"}:
        raise InputError(f"the family's one input is weights, not {', '.join(map(str, given))}")
    return given["weights"]

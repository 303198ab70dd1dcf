"""A name for each sample, kept as an index until its text is asked for.

A million names as text fill 60 MB, and writing those takes longer than a GPU takes to solve.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy


@dataclass(frozen=True, eq=False)
class Labels:
    """The array of text `names[indices]`. The `indices`, (samples,), may lie on any device."""

    names: np.ndarray
    indices: Tensor

    @classmethod
    def repeated(cls, name: str, count: int) -> Self:
        return cls(np.array([name]), torch.zeros(1, dtype=torch.long).expand(count))

    def text(self) -> np.ndarray:
        return self.names.take(as_numpy(self.indices))

    def are(self, name: str) -> np.ndarray:
        """Which samples have that name."""
        matches = self.names == name
        if matches.all():
            return np.ones(len(self.indices), bool)
        return matches.take(as_numpy(self.indices))

    def replaced(self, rows: Tensor, text: np.ndarray) -> Self:
        """A copy in which the samples `rows` have the names `text`."""
        more, places = np.unique(text, return_inverse=True)
        if np.array_equal(more, self.names) and len(more) == 1:
            return self
        device = self.indices.device
        new = torch.from_numpy(len(self.names) + places).to(device)
        indices = self.indices.index_copy(0, rows.to(device), new)
        return type(self)(np.concatenate([self.names, more]), indices)


class TextOnDemand:
    """An attribute that may be given `Labels`, and makes their text when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: Labels | np.ndarray) -> None:
        vars(instance)[self._name] = value

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        held = vars(instance)
        if isinstance(labels := held[self._name], Labels):
            held[self._name] = labels.text()
        return held[self._name]

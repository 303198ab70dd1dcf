"""Independent pieces of work, and the protocol of what runs them: one process, or Ray."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

Progress = Callable[[str, int, int], None]
"""Told a stage's label, how many of its pieces are done, and how many there are."""


def silent(label: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


@dataclass(frozen=True)
class StagedFit:
    """One network to fit, on one device.

    `run` writes the file `output` last and atomically. Its presence therefore marks the fit as
    finished, and a runner skips it.
    """

    output: str
    run: Callable[[torch.device], None]
    cost: float = 1.0


class Runner(Protocol):
    def map(
        self, label: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Yield `function(item)` for each item, in order. It may be called twice for an item."""

    def train(self, label: str, fits: Sequence[StagedFit]) -> None:
        """Run every unfinished fit."""

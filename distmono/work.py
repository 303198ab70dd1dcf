"""Independent pieces of work, and what runs them: this process here, or Ray in `runtime`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from distmono import files

Item = TypeVar("Item")
Result = TypeVar("Result")

Progress = Callable[[str, int, int], None]
"""Told a stage's label, how many of its pieces are done, and how many there are."""


def silent(label: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


@dataclass(frozen=True)
class Fit:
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

    def train(self, label: str, fits: Sequence[Fit]) -> None:
        """Run every unfinished fit."""


@dataclass(frozen=True)
class LocalRunner:
    """Runs everything in this process, one piece after another."""

    progress: Progress = silent

    def map(
        self, label: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        self.progress(label, 0, len(items))
        for done, item in enumerate(items, 1):
            result = function(item)
            self.progress(label, done, len(items))
            yield result

    def train(self, label: str, fits: Sequence[Fit]) -> None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        unfinished = [fit for fit in fits if not files.exists(fit.output)]
        list(self.map(label, lambda fit: fit.run(device), unfinished))

"""Independent pieces of work, and the protocol of what runs them: one process, or Ray."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

Progress = Callable[[str, int, int], None]
"""Told a stage's label, how many of its pieces are done, and how many there are."""


def silent(label: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


@dataclass(frozen=True)
class Stacking:
    """How a fit can share one batch of weights with the others of its stage.

    `run(members, device)` does what their own `run`s would. A stack has at most `most` members.
    """

    run: Callable[[Sequence[Any], torch.device], None]
    member: Any
    most: int


@dataclass(frozen=True)
class StagedFit:
    """One network to fit, on one device.

    `run` writes the file `output` last and atomically. Its presence therefore marks the fit as
    finished, and a runner skips it.
    """

    output: str
    run: Callable[[torch.device], None]
    cost: float = 1.0
    stacking: Stacking | None = None


def stacked(fits: Sequence[StagedFit], workers: int) -> list[StagedFit]:
    """The pieces of work for `workers` workers, the dearest first.

    Fits that can be stacked are, in as few stacks as keep every worker busy. With a worker for
    each, none is. A stack's `output` is only that of its dearest member.
    """
    pieces = [fit for fit in fits if fit.stacking is None]
    rest = sorted(((f.stacking, f) for f in fits if f.stacking), key=lambda pair: -pair[1].cost)
    if rest:
        most = min(stacking.most for stacking, _ in rest)
        count = min(len(rest), workers * -(-len(rest) // (workers * most)))
        for start in range(count):
            (first, dearest), own = rest[start], rest[start::count]
            run = partial(first.run, [stacking.member for stacking, _ in own])
            pieces.append(StagedFit(dearest.output, run, sum(fit.cost for _, fit in own)))
    return sorted(pieces, key=lambda fit: -fit.cost)


class Runner(Protocol):
    def map(
        self, label: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Yield `function(item)` for each item, in order. It may be called twice for an item."""

    def train(self, label: str, fits: Sequence[StagedFit]) -> None:
        """Run every unfinished fit."""

"""Independent pieces of work, and the `Runner` protocol that executes them locally or on Ray."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import torch

from distmono.work.progress import Progress as Progress

Item = TypeVar("Item")
Result = TypeVar("Result")

# A GPU needs this many grid points in each step to repay the exchange of its gradient.
_GPU_POINTS = 2**15
# A stack's step has a fixed cost, which is about that of this share of its most members.
_FIXED_SHARE = 0.1


def silent(label: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


@dataclass(frozen=True)
class Stacking:
    """Describes how to train a fit together with others of its stage, as one stack of weights.

    `run(members, device)` does what their own `run`s would. A stack has at most `most` members
    on a CPU, and `most_on_gpu` on a GPU.
    """

    run: Callable[[Sequence[Any], torch.device], None]
    member: Any
    most: int
    most_on_gpu: int = 0

    def most_members(self, gpu: bool) -> int:
        return max(self.most, self.most_on_gpu) if gpu else self.most


@dataclass(frozen=True)
class StagedFit:
    """One network to fit.

    `run` writes the file `output` last and atomically. Its presence therefore marks the fit as
    finished, and a runner skips it. A fit that gives its `batch`, as the number of samples and
    the points in each, can be split: every member of a `Team` then calls `run`.

    Attributes:
        then: Called in the driver once the fit has finished. The fits that it returns join the
            stage. Which they are must not depend on the order in which fits end.
        after: The outputs of the stage's fits that had to finish before this one could begin.
            By default it is the fit that released it.
        stack: The fits that this one merges, if `stacked` made it.
    """

    output: str
    run: Callable[[torch.device], None]
    cost: float = 1.0
    stacking: Stacking | None = None
    batch: tuple[int, int] | None = None
    then: Callable[[], Sequence["StagedFit"]] | None = None
    after: tuple[str, ...] = ()
    stack: tuple["StagedFit", ...] = ()

    @property
    def fits(self) -> tuple["StagedFit", ...]:
        return self.stack or (self,)

    def most_workers(self, gpus: float) -> int:
        """Return the most workers that this fit can keep busy, if each has `gpus` of a GPU."""
        # Shares of one GPU would only take turns. CPUs gain too little, whether they split each
        # batch or take whole ones for fewer steps.
        if self.batch is None or gpus < 1:
            return 1
        samples, points = self.batch
        return max(1, min(samples, samples * points // _GPU_POINTS))


def stacked(fits: Sequence[StagedFit], workers: int, gpu: bool = False) -> list[StagedFit]:
    """Group `fits` into pieces of work for `workers` workers, sorted by decreasing cost.

    Stackable fits are merged into as few stacks as keep every worker busy, so none is merged if
    each can have its own worker. A stack's `output` is that of its costliest member.

    A stack pays the fixed cost of a step for as long as its longest member runs. So fits of like
    cost go together, and the stacks of long fits have fewer members.
    """
    pieces = [fit for fit in fits if fit.stacking is None]
    rest = sorted(((f.stacking, f) for f in fits if f.stacking), key=lambda pair: -pair[1].cost)
    if rest:
        most = min(stacking.most_members(gpu) for stacking, _ in rest)
        count = min(len(rest), workers * math.ceil(len(rest) / (workers * most)))
        fixed = _FIXED_SHARE * most
        for rows in _even_runs([fit.cost for _, fit in rest], count, most, fixed):
            stackings, stack = zip(*rest[rows], strict=True)
            run = partial(stackings[0].run, [stacking.member for stacking in stackings])
            cost = (fixed * stack[0].cost + sum(fit.cost for fit in stack)) / (fixed + 1)
            pieces.append(StagedFit(stack[0].output, run, cost, stack=stack))
    return sorted(pieces, key=lambda fit: -fit.cost)


def _even_runs(costs: Sequence[float], count: int, most: int, fixed: float) -> list[slice]:
    """Cut decreasing `costs` into `count` runs of at most `most`, the dearest as cheap as can be.

    A run costs its sum, and `fixed` times its first. The least limit on that is found by bisection.
    """

    def runs_within(limit: float) -> list[slice]:
        runs, start = [], 0
        for later in reversed(range(count)):
            last = min(start + most, len(costs) - later)  # Each later run needs a member.
            stop, total = start + 1, (fixed + 1) * costs[start]
            while stop < last and total + costs[stop] <= limit:
                stop, total = stop + 1, total + costs[stop]
            runs.append(slice(start, stop))
            start = stop
        return runs

    low, high = 0.0, (fixed + 1) * sum(costs) + 1
    for _ in range(40):
        middle = (low + high) / 2
        if runs_within(middle)[-1].stop == len(costs):
            high = middle
        else:
            low = middle
    return runs_within(high)


def team_sizes(fits: Sequence[StagedFit], workers: int, gpus: float) -> list[int]:
    """Return each fit's number of workers. A spare one joins the fit that would finish last."""
    sizes, most = [1] * len(fits), [fit.most_workers(gpus) for fit in fits]
    for _ in range(min(workers, sum(most)) - len(fits)):
        growing = (number for number, size in enumerate(sizes) if size < most[number])
        sizes[max(growing, key=lambda number: fits[number].cost / sizes[number])] += 1
    return sizes


class Runner(Protocol):
    def expect(self, fits: int) -> None:
        """Say that about so many fits will come, so that their workers can start meanwhile."""

    def map(
        self,
        label: str,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        *,
        gpu: bool = False,
    ) -> Iterator[Result]:
        """Yield `function(item)` for each item, in order. It may be called twice for an item.

        With `gpu`, each call gets a training worker's share of a GPU, if there is one.
        """

    def train(self, label: str, fits: Sequence[StagedFit]) -> None:
        """Run every unfinished fit, and those that they release, each as soon as it may begin."""

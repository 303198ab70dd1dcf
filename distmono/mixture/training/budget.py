"""`seconds=`: the deepest tree that the time allows, and each fit's share of that time."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from distmono.core import devices
from distmono.mixture.training.node import NodeFit, fitted
from distmono.trees import Tree
from distmono.work import progress
from distmono.work.timing import Stopwatch

_PROBE_SHARE, _LONGEST_PROBE = 0.02, 2.0
_LEAST_EFFORT = 0.15  # of the usual steps; with fewer, one level less of the tree does better
_MOST_EFFORT = 20
_FITTING_SHARE = 0.9  # The rest is for pruning and the bounds.


@dataclass(frozen=True)
class Budget:
    """The time, by `time.monotonic`, at which training is to end."""

    deadline: float

    @classmethod
    def of(cls, seconds: float) -> "Budget":
        return cls(time.monotonic() + seconds)

    @property
    def left(self) -> float:
        """The seconds that remain. It stays positive, since a schedule with none has no limit."""
        return max(self.deadline - time.monotonic(), 1e-3)

    def part(self, share: float) -> "Budget":
        return Budget.of(share * self.left)

    def spent_on(self, tree: Tree, fits: Sequence[NodeFit]) -> tuple[Tree, list[NodeFit]]:
        """As many levels of the tree as can be fitted in time, and their fits, which fill it.

        Nodes are numbered level by level, so those that stay keep their numbers.
        """
        set_up, each_step = _costs(fits[0], min(_PROBE_SHARE * self.left, _LONGEST_PROBE))
        seconds, depths = _FITTING_SHARE * self.left, tree.depths()
        for height in range(tree.height, -1, -1):
            kept = [fit for fit, depth in zip(fits, depths, strict=True) if depth <= height]
            steps = sum(fit.schedule.steps for fit in kept)
            if len(kept) * set_up + _LEAST_EFFORT * steps * each_step <= seconds:
                break
        tree = tree.pruned({node for node, depth in enumerate(depths) if depth < height})[0]
        return tree, self.shared_among(kept, set_up)

    def shared_among(self, fits: Sequence[NodeFit], set_up: float = 0.1) -> list[NodeFit]:
        """The fits, each with a share of the time that is in proportion to its steps."""
        seconds, steps = _FITTING_SHARE * self.left, [fit.schedule.steps for fit in fits]
        each_step = max(seconds - len(fits) * set_up, seconds / 4) / sum(steps)
        timed = (
            replace(fit.schedule, steps=_MOST_EFFORT * max(steps), seconds=own * each_step)
            for fit, own in zip(fits, steps, strict=True)
        )
        return [replace(fit, schedule=own) for fit, own in zip(fits, timed, strict=True)]


def _costs(fit: NodeFit, seconds: float) -> tuple[float, float]:
    """Fit for a few `seconds`, and return the time that setting up takes, and that of a step."""
    short, times = replace(fit.schedule, seconds=seconds, checks=1), list[float]()
    watch = Stopwatch()
    with progress.listening(lambda _: times.append(watch.elapsed)):
        list(fitted([replace(fit, schedule=short)], devices.resolve()))
    stepping = times[-1] - times[0]
    return watch.elapsed - stepping, stepping / len(times)

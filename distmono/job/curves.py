"""Methods run for a fixed number of steps on systems whose solutions are known."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from distmono.core.arrays import norm
from distmono.hybrid.examples import Examples
from distmono.hybrid.hybrid import Hybrid
from distmono.solvers import Method, Router, State
from distmono.solvers.routers import Energy, Hints, Once, Oracle, error
from distmono.work.timing import Stopwatch


class Curves(NamedTuple):
    """A convergence history. Column `t` is the state after `t` steps, so there are steps + 1.

    Attributes:
        error: Each sample's Euclidean error, (samples, steps + 1).
        residual: Each sample's residual norm, (samples, steps + 1).
        choices: The corrector of each step, (samples, steps).
        seconds: The wall time for the whole batch so far, from the set-up on, (steps + 1,).
            Measuring the errors is not counted.
        probes: The caller's `probe` applied to the errors, (samples, steps + 1, ...).
    """

    error: Tensor
    residual: Tensor
    choices: Tensor
    seconds: Tensor
    probes: Tensor

    @property
    def auc(self) -> Tensor:
        """The area under the error curve, (samples,): the errors summed over the steps."""
        return self.error[:, 1:].sum(1)

    def steps_to(self, share: float) -> int | None:
        """Return the first step at which every error is at most `share` of its initial value.

        The result is None if no step gets there.
        """
        reached = (self.error <= share * self.error[:, :1]).all(0).nonzero()
        return int(reached[0]) if len(reached) else None


def contenders(hybrid: Hybrid, examples: Examples, period: int = 25) -> dict[str, Method]:
    """Return the methods to compare on a hybrid's correctors, all with the update used in training.

    They are each corrector alone under its name, then "hints" and "once" with the last classical
    corrector, then "energy", "learned" and "oracle".
    """
    correctors, update = hybrid.correctors, examples.update
    routers: dict[str, Router] = {
        "hints": Hints(period, classical=-2),
        "once": Once(classical=-2),
        "energy": Energy(),
        "learned": hybrid.router,
        "oracle": Oracle(examples.solution),
    }
    alone = {n: Method([c], update=update) for n, c in zip(hybrid.names, correctors, strict=True)}
    return alone | {name: Method(correctors, one, update) for name, one in routers.items()}


def record_curves(
    methods: Mapping[str, Method],
    examples: Examples,
    steps: int,
    probe: Callable[[Tensor], Tensor] | None = None,
) -> dict[str, Curves]:
    """Run each method from zero for `steps` steps."""
    curves, examples = {}, examples.placed()
    for name, method in methods.items():
        _follow(method, examples, 2, None)  # compiles kernels, off the clock
        curves[name] = _follow(method, examples, steps, probe)
    return curves


@torch.no_grad()
def _follow(
    method: Method, examples: Examples, steps: int, probe: Callable[[Tensor], Tensor] | None
) -> Curves:
    system, update = examples.system, method.update
    with Stopwatch() as watch:
        state = State(system, [one.prepare(system) for one in method.correctors], update)
        choose = (lambda _: 0) if method.router is None else method.router.start(system)
    records, choices = [], []
    for step in range(steps + 1):
        if step:
            with watch:
                state.step(choose(state))
                if state.u.is_cuda:
                    torch.cuda.synchronize()
        wrong = error(state, examples.solution)
        probed = wrong.new_empty(len(wrong), 0) if probe is None else probe(wrong)
        records.append((norm(wrong), norm(system.residual(state.u)), probed))
        if state.choice is not None:
            choices.append(state.choice)
    errors, residuals, probes, chosen = (
        torch.stack(list(part), dim=1).cpu() for part in (*zip(*records, strict=True), choices)
    )
    return Curves(errors, residuals, chosen, torch.tensor(watch.laps).double().cumsum(0), probes)

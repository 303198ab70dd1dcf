"""Rolling a time stepper out: each answer is the next input, and goes down the tree again."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core import devices, memory
from distmono.core.devices import Device
from distmono.core.errors import InputError
from distmono.mixture.accuracy import sample_errors
from distmono.mixture.mixture import MoNO
from distmono.mixture.stepper import TimeStepper
from distmono.trees import Prediction
from distmono.work import stopping

_DIVERGED = 1e6  # times the usual size of a state


def stepper_of(mono: MoNO, steps: int) -> TimeStepper:
    """The mixture's stepper, if it has one and `steps` is a number of steps."""
    if mono.stepper is None:
        raise InputError("only a model that was fitted to trajectories can be rolled out")
    if isinstance(steps, bool) or not isinstance(steps, Integral) or steps < 1:
        raise InputError(f"steps must be a positive whole number, not {steps!r}")
    return mono.stepper


def check_inputs(mono: MoNO, x: Any, steps: int) -> None:
    """Refuse inputs that `roll_out` would refuse at any step, without asking an expert."""
    forcing, state = stepper_of(mono, steps).forcing, mono.source.named(x)[0]
    at = inputs_at(x if hasattr(x, "keys") else {}, forcing, steps)
    for step in range(steps if forcing else 1):
        mono.source.encode(mono.source.arrange(at(step) | {mono.source.keys[0]: state}))


def roll_out(
    mono: MoNO, x: Any, steps: int, judged: bool = True, device: Device = "auto"
) -> Prediction:
    """The states after each of `steps` steps from `x`, as `y`, (samples, steps, ...).

    `leaf` is that of the start. A sample is `unfamiliar` if its start is, or if any later input
    leaves the ranges of the training data, and its `error`, (samples, steps), is infinite from
    there on. A sample that diverges is NaN from then on.
    """
    stepper, keys = stepper_of(mono, steps), mono.source.keys
    state = mono.source.named(x)[0]
    at = inputs_at(x if hasattr(x, "keys") else {}, stepper.forcing, steps)
    most = _DIVERGED * float((mono.target.scale + mono.target.offset.abs()).max())
    states, flags = list[Tensor](), list[Tensor]()
    for step in range(steps):
        stopping.check()
        given = at(step) | {keys[0]: state}
        answer = mono.answer(given, judged=judged and step == 0, device=device)
        if step == 0:
            first, sound = answer, torch.ones_like(answer.leaf, dtype=torch.bool)
            memory.require(2 * steps * answer.y.nbytes, f"a roll-out of {steps:,} steps")
        sound = sound & (answer.y.detach().reshape(len(sound), -1).abs().amax(1) < most)
        if judged:
            outside = first.unfamiliar if step == 0 else flags[-1] | _out_of_range(mono, given)
            flags.append(outside | ~sound)
        rows = sound.view(-1, *[1] * (answer.y.ndim - 1))
        states.append(answer.y.where(rows, math.nan))
        state = answer.y.where(rows, 0)
    y = torch.stack(states, dim=1)
    if not judged:
        return Prediction(y, first.leaf, None)
    error = None
    if stepper.bounds is not None:
        known = [*stepper.bounds[:steps], *[math.inf] * (steps - len(stepper.bounds))]
        error = torch.tensor(known, device=y.device).where(~torch.stack(flags, dim=1), math.inf)
    return Prediction(y, first.leaf, flags[-1], error)


def inputs_at(
    given: Mapping[str, Any], forcing: Sequence[str], steps: int
) -> Callable[[int], dict[str, Any]]:
    """A function from a step's number to the inputs, with each of the `forcing` at that step."""
    timed = {
        key: given[key] if isinstance(given[key], Tensor) else np.asanyarray(given[key])
        for key in forcing
    }
    for key, values in timed.items():
        if values.ndim < 2 or values.shape[1] < steps:
            raise InputError(
                f"{key} has shape {tuple(values.shape)}, but it changes in time, so it must be "
                f"(samples, times, ...) with {steps} times or more"
            )
    return lambda step: {**given, **{key: values[:, step] for key, values in timed.items()}}


def _out_of_range(mono: MoNO, given: Mapping[str, Any]) -> Tensor:
    place = given[mono.source.keys[0]].device
    arranged = [devices.moved(part, place) for part in mono.source.arrange(given)]
    return mono.out_of_range(mono.source.encode_each(arranged))


@torch.no_grad()
def errors_by_step(
    mono: MoNO, runs: Mapping[str, Any], device: Device = "auto"
) -> tuple[Tensor, Prediction]:
    """The errors, (runs, steps), and the answer of roll-outs from the starts of whole `runs`."""
    key, target = mono.source.keys[0], mono.target
    later = runs[key][:, 1:]
    answer = roll_out(mono, {**runs, key: runs[key][:, 0]}, later.shape[1], True, device)
    labels = target.arrange(later.reshape(-1, *later.shape[2:])).double()
    errors = sample_errors(target, target.channels_first(answer.y.flatten(0, 1).cpu()), labels)
    return errors.view(len(later), -1).nan_to_num(math.inf, math.inf), answer

"""How far the maximum principle takes the mesh's steps from the linear ones that a model makes.

Where a family has that principle, a step that would break it is taken by backward Euler. Whether
that happens depends on the signal, so training tries three kinds, and a run answers for the kinds
that its own signal is of.
"""

import math

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import norm, ratio
from distmono.reduced.transient.probe import StepResponse
from distmono.solvers import System
from distmono.solvers.stepping.extremes import Extremes
from distmono.solvers.stepping.mesh import on_the_mesh
from distmono.solvers.stepping.runs import Runs
from distmono.solvers.stepping.schedule import Timetable

_RAMP = 16  # steps in which the smooth signal rises
_SMOOTH = (math.pi / _RAMP) ** 2 / 2  # its largest second difference
_STEPS = 8 * _RAMP
_SAFETY = 10


def _sudden(step: float) -> float:
    return 1.0


def _smooth(step: float) -> float:
    """A pulse, a pause, a pulse of the other sign, and another pause."""
    sign = {0: 1, 2: -1}.get(int(step // (2 * _RAMP)), 0)
    return sign * math.sin(math.pi * step / (2 * _RAMP)) ** 2


def _rough(step: float) -> float:
    return float(step < 1.1 or 8.5 < step < 40.1) - float(64.1 < step < 96.5)


def departures(system: System, probe: StepResponse) -> Tensor | None:
    """Return the relative departure for each kind of signal, with a margin of safety, (3,).

    It is None if the systems have no maximum principle.
    """
    schedule, found = Timetable.of(probe.dt * np.arange(1, _STEPS + 1), probe.dt), []
    for signal in (_sudden, _smooth, _rough):
        runs = Runs.of(system, 0.0, schedule, None, lambda t, g=signal: g(t / probe.dt))  # type: ignore[misc]
        if not Extremes(runs).applies.any():
            return None
        limited, linear = (on_the_mesh(runs, 1e-10, False, one)["y"] for one in (True, False))
        found.append(ratio(norm(limited - linear), norm(linear)).max())
    return _SAFETY * torch.stack(found)


def kinds(signal: Tensor) -> Tensor:
    """Mark whether a signal, (steps, 2, channels), starts suddenly, varies, and is rough."""
    signal = signal.detach().cpu()
    values = ratio(signal, signal.abs().amax((0, 1)))
    bends = values.diff(n=2, dim=0).abs() > _SMOOTH * 1.01
    # The first stage of a smooth signal lies near the line between the ends of the steps.
    within = (values[1:, 0] - (0.7 * values[:-1, 1] + 0.3 * values[1:, 1])).abs() > _SMOOTH
    is_sudden = (values[0].abs() > _SMOOTH).any()
    varies = (values != values[0, 0]).any()
    is_rough = bends.any() | within.any() | (varies & (len(values) < 3))
    return torch.stack([is_sudden, varies, is_rough])

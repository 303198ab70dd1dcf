"""The run by which training judges a model: the response to a load that is switched on.

Its differences are the response to an impulse. Any signal's response is a sum of either kind, so
a model that gets both right serves signals that it has never seen.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import norm, ratio
from distmono.reduced.transient.pencil import Drive
from distmono.solvers.stepping.schedule import Timetable, signal_at

_LEAD = 12  # steps in which the stiff modes die out
_FRAMES = 16  # kept each time that the time doubles
_MOST_BETWEEN = 32  # steps between two frames; beyond that the steps grow


@dataclass(frozen=True)
class StepResponse:
    """The response up to `duration`, in steps of `dt`, kept at times that thin out."""

    dt: float
    duration: float

    @cached_property
    def schedule(self) -> Timetable:
        ends = [1]
        while ends[-1] * self.dt < self.duration * (1 - 1e-9):
            ends.append(ends[-1] + 2 ** max(0, math.floor(math.log2(ends[-1] / _FRAMES))))
        ends = [*range(1, _LEAD + 1), *(_LEAD + end for end in ends)]
        spans = np.diff(ends, prepend=0)
        counts = spans.clip(max=_MOST_BETWEEN)
        return Timetable(self.dt * np.array(ends), self.dt * (spans / counts), counts)

    def signal(self, time: float) -> float:
        """A kick at the first stage of a step, and then a switch at the second stage of another.

        The two stages excite the stiff modes differently, and a signal may jump between them.
        """
        return float(time < self.dt / 2 or time > (_LEAD + 0.5) * self.dt)

    def drive(self, weights: Tensor, mixes: Tensor) -> Drive:
        """The probe of systems with these `weights` and `mixes` of the loads, (samples, loads)."""
        return Drive(weights, mixes[:, None], self._stages, self.schedule)

    @cached_property
    def _stages(self) -> Tensor:
        times = self.schedule.stage_times().ravel().tolist()
        return signal_at(self.signal, times, 1).view(-1, 2, 1)

    @cached_property
    def filters(self) -> Tensor:
        """The maps from the frames to the step and impulse responses, (2, frames, frames).

        Their rows are weighted so that norms are those over all the steps.
        """
        roots = torch.from_numpy(np.diff(self.schedule.times, prepend=0) / self.dt).sqrt()[:, None]
        same = torch.eye(len(roots), dtype=roots.dtype)
        return torch.stack([roots * same, same.diff(dim=0, prepend=0 * same[:1]) / roots])

    def responses(self, frames: Tensor) -> Tensor:
        """Turn `frames`, (samples, frames, k), into the two responses, (samples, 2, frames, k)."""
        return self.filters.to(frames.dtype) @ frames[:, None]

    def unit_responses(self, frames: Tensor) -> Tensor:
        """The `responses`, each scaled to a norm of one."""
        both = self.responses(frames)
        return ratio(both, _sizes(both)[:, :, None, None])

    def errors(self, found: Tensor, wanted: Tensor) -> Tensor:
        """The relative errors of the two responses, (samples, 2), given both sets of frames."""
        gaps, sizes = _sizes(self.responses(found - wanted)), _sizes(self.responses(wanted))
        return torch.where(gaps == 0, 0, gaps / sizes).nan_to_num(math.inf, math.inf)


def _sizes(responses: Tensor) -> Tensor:
    return norm(responses.flatten(0, 1)).view(-1, 2)

"""The error bounds of a time stepper's roll-outs, from the runs that were held out."""

import math
from dataclasses import replace
from itertools import takewhile
from typing import cast

import torch

from distmono.mixture import MoNO
from distmono.mixture.roll_outs import errors_by_step
from distmono.mixture.stepper import TimeStepper
from distmono.mixture.training.pairs import Data, open_pairs
from distmono.mixture.training.roles import VALIDATION, Grouping
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.steps import Steps
from distmono.trees import bounds

_MOST_RUNS = 256


def as_stepper(
    mono: MoNO, data: Data, settings: MixtureSettings, grouping: Grouping | None
) -> MoNO:
    """The mixture with its `TimeStepper`, if it was fitted to trajectories.

    The bound after each step is the conformal quantile of the held-out runs' errors there. No
    choice was made by those errors, so the validation runs count too.
    """
    if settings.stepping is None or grouping is None:
        return mono
    with open_pairs(data, settings.x, settings.y, stepping=settings.stepping) as pairs:
        steps = pairs.arrays
        assert isinstance(steps, Steps)
        mono = replace(mono, stepper=TimeStepper(steps.forcing))
        firsts = slice(None, None, steps.length)
        runs = (grouping.role[firsts] >= VALIDATION).nonzero()[:_MOST_RUNS, 0]
        if mono.bound is None:
            return mono
        at_once = math.ceil(len(pairs.spans(settings.memory_mb * 2**20 / 16)[0]) / steps.length)
        names = dict(zip(mono.source.keys, pairs.x, strict=True))
        blocks = (
            {own: steps.whole_runs(key, some.tolist()) for own, key in names.items()}
            for some in runs.split(at_once)
        )
        errors = torch.cat([errors_by_step(mono, block)[0] for block in blocks])
    limits = [bounds.quantile(column, grouping.group[firsts][runs]) for column in errors.T]
    # JSON has no infinity, and steps beyond the list have an infinite bound.
    known = list(takewhile(lambda limit: limit is not None and math.isfinite(limit), limits))
    return replace(mono, stepper=TimeStepper(steps.forcing, cast(list[float], known)))

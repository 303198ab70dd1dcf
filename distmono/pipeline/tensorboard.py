"""Have each fit of a training run leave its curves for TensorBoard."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from distmono import files
from distmono.networks import curves
from distmono.work import Fit, Item, Result, Runner


@dataclass(frozen=True)
class Recording:
    """A runner whose fits write to `folder`/STAGE/FIT."""

    runner: Runner
    folder: str

    def map(
        self, label: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        return self.runner.map(label, function, items)

    def train(self, label: str, fits: Sequence[Fit]) -> None:
        stage, recording = files.join(files.absolute(self.folder), label.split()[-1]), []
        for fit in fits:
            name = os.path.splitext(files.storage.name_of(fit.output))[0]
            recording.append(replace(fit, run=partial(_run, fit.run, files.join(stage, name))))
        self.runner.train(label, recording)


def _run(run: Callable[[torch.device], None], folder: str, device: torch.device) -> None:
    with curves.recorded(folder):
        run(device)

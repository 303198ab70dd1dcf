"""Training curves, for TensorBoard."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial

import torch

from distmono import files
from distmono.core.runner import Item, Result, Runner, StagedFit

_record: ContextVar[Callable[[int, dict[str, float]], None] | None] = ContextVar(
    "record", default=None
)


def note(step: int, **losses: float) -> None:
    """Add a point to the curves that are being recorded, if any are."""
    if record := _record.get():
        record(step, losses)


@contextmanager
def recorded(folder: str) -> Iterator[None]:
    """Record what the block notes: live in a local folder, and when it ends at a URI."""
    from tensorboardX import SummaryWriter

    start = last = 0

    def record(step: int, losses: dict[str, float]) -> None:
        nonlocal start, last
        start += last if step <= last else 0  # One network may be fitted in several rounds.
        last = step
        for name, loss in losses.items():
            writer.add_scalar(f"loss/{name}", loss, start + step)
        writer.flush()

    with ExitStack() as stack:
        local = (
            folder if files.is_local(folder) else stack.enter_context(tempfile.TemporaryDirectory())
        )
        with SummaryWriter(local, flush_secs=5) as writer:
            stack.callback(_record.reset, _record.set(record))
            yield
        if local != folder:
            files.copy(local, folder)


@dataclass(frozen=True)
class Recording:
    """A runner whose fits write to `folder`/STAGE/FIT."""

    runner: Runner
    folder: str

    def map(
        self, label: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        return self.runner.map(label, function, items)

    def train(self, label: str, fits: Sequence[StagedFit]) -> None:
        stage, recording = files.join(files.absolute(self.folder), label.split()[-1]), []
        for fit in fits:
            name = os.path.splitext(files.storage.name_of(fit.output))[0]
            recording.append(replace(fit, run=partial(_run, fit.run, files.join(stage, name))))
        self.runner.train(label, recording)


def _run(run: Callable[[torch.device], None], folder: str, device: torch.device) -> None:
    with recorded(folder):
        run(device)

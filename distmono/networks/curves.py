"""Training curves, for TensorBoard."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from distmono import files
from distmono.work import team
from distmono.work.runner import Item, Result, Runner, StagedFit

_Record = Callable[[int, dict[str, float]], None]
_records: ContextVar[Sequence[_Record]] = ContextVar("records", default=())


def note(step: int, member: int = 0, **losses: float | torch.Tensor) -> None:
    """Add a point to the curves of a network, or of a `member` of a stack, if they are recorded.

    Only then is a tensor read, which makes the host wait for its device.
    """
    if records := _records.get():
        records[member](step, {name: float(loss) for name, loss in losses.items()})


@contextmanager
def _recorded(folder: str) -> Iterator[_Record]:
    """Yield a function that records loss curves in `folder`.

    A local folder is written as the fit runs. A URI gets a copy when the fit ends.
    """
    from tensorboardX import SummaryWriter

    start = last = 0

    def record(step: int, losses: dict[str, float]) -> None:
        nonlocal start, last
        if step <= last:  # One network may be fitted in several rounds.
            start += last
        last = step
        for name, loss in losses.items():
            writer.add_scalar(f"loss/{name}", loss, start + step)
        writer.flush()

    with ExitStack() as stack:
        local = folder
        if not files.is_local(folder):
            local = stack.enter_context(tempfile.TemporaryDirectory())
        with SummaryWriter(local, flush_secs=5) as writer:
            yield record
        if local != folder:
            files.copy(local, folder)


@dataclass(frozen=True)
class Recording:
    """Wraps a runner so that each fit writes its training curves to `folder`/STAGE/FIT."""

    runner: Runner
    folder: str

    def expect(self, fits: int) -> None:
        self.runner.expect(fits)

    def map(
        self,
        label: str,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        *,
        gpu: bool = False,
    ) -> Iterator[Result]:
        return self.runner.map(label, function, items, gpu=gpu)

    def train(self, label: str, fits: Sequence[StagedFit]) -> None:
        stage = files.join(files.absolute(self.folder), label.split()[-1])
        self.runner.train(label, _recording(stage, fits))


def _recording(stage: str, fits: Sequence[StagedFit]) -> list[StagedFit]:
    """Make each fit, and any that it releases, write its curves to its folder under `stage`."""

    def wrapped(fit: StagedFit) -> StagedFit:
        name = os.path.splitext(files.storage.name_of(fit.output))[0]
        folder, stacking, then = files.join(stage, name), fit.stacking, fit.then
        if stacking:
            run = partial(_run_stack, stacking.run)
            stacking = replace(stacking, run=run, member=(stacking.member, folder))
        if then:
            fit = replace(fit, then=lambda: _recording(stage, then()))
        return replace(fit, run=partial(_run, fit.run, [folder]), stacking=stacking)

    return [wrapped(fit) for fit in fits]


def _run(run: Callable[[torch.device], None], folders: Sequence[str], device: torch.device) -> None:
    with ExitStack() as stack:
        records = []
        if team.current().leads:
            records = [stack.enter_context(_recorded(folder)) for folder in folders]
        token = _records.set(records)
        stack.callback(_records.reset, token)
        run(device)


def _run_stack(
    run: Callable[[Sequence[Any], torch.device], None],
    members: Sequence[tuple[Any, str]],
    device: torch.device,
) -> None:
    _run(partial(run, [member for member, _ in members]), [name for _, name in members], device)

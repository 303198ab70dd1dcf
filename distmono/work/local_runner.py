"""The `Runner` that works in this process. Like Ray's, it skips fits whose output exists."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from distmono import files
from distmono.core import devices
from distmono.work.runner import Item, Progress, Result, StagedFit, silent, stacked


@dataclass(frozen=True)
class LocalRunner:
    """Runs everything in this process, one piece after another."""

    progress: Progress = silent

    def map(
        self,
        label: str,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        *,
        gpu: bool = False,
    ) -> Iterator[Result]:
        self.progress(label, 0, len(items))
        for done, item in enumerate(items, 1):
            result = function(item)
            self.progress(label, done, len(items))
            yield result

    def train(self, label: str, fits: Sequence[StagedFit]) -> None:
        device = devices.resolve()
        unfinished = [fit for fit in fits if not files.exists(fit.output)]
        pieces = stacked(unfinished, workers=1, gpu=device.type == "cuda")
        list(self.map(label, lambda piece: piece.run(device), pieces))

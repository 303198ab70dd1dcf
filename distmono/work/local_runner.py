"""The `Runner` that works in this process. Like Ray's, it skips fits whose output exists."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from distmono.core import devices
from distmono.work import timeline
from distmono.work.agenda import Agenda
from distmono.work.runner import Item, Progress, Result, StagedFit, silent


@dataclass(frozen=True)
class LocalRunner:
    """Runs everything in this process, one piece after another."""

    progress: Progress = silent

    def expect(self, fits: int) -> None:
        pass

    def map(
        self,
        label: str,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        *,
        gpu: bool = False,
    ) -> Iterator[Result]:
        stage = timeline.begin(label)
        self.progress(label, 0, len(items))
        for number, item in enumerate(items):
            with stage.waiting(), timeline.paused():
                result = function(item)
            stage.spans.append(timeline.Span(timeline.DRIVER, *stage.waits[-1], [str(number)]))
            self.progress(label, number + 1, len(items))
            yield result

    def train(self, label: str, fits: Sequence[StagedFit]) -> None:
        device, agenda = devices.resolve(), Agenda(label, fits, self.progress)
        while agenda.ready:
            for piece in agenda.take(workers=1, gpu=device.type == "cuda"):
                with agenda.stage.waiting(), timeline.paused():
                    piece.run(device)
                agenda.finish(piece, timeline.DRIVER, *agenda.stage.waits[-1])

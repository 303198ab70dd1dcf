"""The fits of one stage: which may begin, which have finished, and what each one releases."""

from collections.abc import Sequence
from dataclasses import replace

from distmono import files
from distmono.work import timeline
from distmono.work.progress import Progress
from distmono.work.runner import StagedFit, stacked


class Agenda:
    """What a runner has left to do in a stage. `ready` holds the fits that it has not taken yet.

    A fit whose output exists counts as finished, and releases its followers at once. So a stage
    that resumes reaches the same fits as one that was never stopped.
    """

    def __init__(self, label: str, fits: Sequence[StagedFit], progress: Progress) -> None:
        self._label, self._progress = label, progress
        self.stage = timeline.begin(label)
        self.ready: list[StagedFit] = []
        self.done = self.total = 0
        self._add(fits)
        progress(label, self.done, self.total)

    def take(self, workers: int, gpu: bool) -> list[StagedFit]:
        """Take all that is ready, as pieces of work for `workers` workers, the costliest first."""
        fits, self.ready = self.ready, []
        return stacked(fits, workers, gpu)

    def finish(self, piece: StagedFit, worker: str, start: float, end: float) -> None:
        """Note that a piece from `take` has been run."""
        outputs = [fit.output for fit in piece.fits]
        after = [output for fit in piece.fits for output in fit.after]
        self.stage.spans.append(timeline.Span(worker, start, end, outputs, after))
        self._add(self._followers(piece.fits))
        self._progress(self._label, self.done, self.total)

    def give_back(self, pieces: Sequence[StagedFit]) -> None:
        """Take back pieces whose workers were lost. Some of their fits may have finished."""
        fits, before = [fit for piece in pieces for fit in piece.fits], self.done
        self.total -= len(fits)
        self._add(fits)
        if self.done > before:
            self._progress(self._label, self.done, self.total)

    def _add(self, fits: Sequence[StagedFit]) -> None:
        while fits:
            self.total += len(fits)
            exists = files.each(files.exists, [fit.output for fit in fits])
            self.ready += [fit for fit, found in zip(fits, exists, strict=True) if not found]
            fits = self._followers([fit for fit, found in zip(fits, exists, strict=True) if found])

    def _followers(self, finished: Sequence[StagedFit]) -> list[StagedFit]:
        """Count these fits as done, and return those that they release."""
        self.done += len(finished)
        return [
            replace(follower, after=follower.after or (fit.output,))
            for fit in finished
            if fit.then
            for follower in fit.then()
        ]

"""One solve of a batch: a model's guesses, and then the router's choices in waves of blocks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from distmono.core.arrays import as_numpy, per_sample
from distmono.core.devices import moved
from distmono.core.memory import OutOfMemory
from distmono.linalg import Rows, take
from distmono.solvers import blocks
from distmono.solvers.attempts import Attempts
from distmono.solvers.correctors.one_factorisation import OneFactorisation
from distmono.solvers.first_try import SMALL, FirstTry
from distmono.solvers.greedy import STRANGER, Experience, GreedyRouter, Leaves
from distmono.solvers.method import Method, Run
from distmono.solvers.offers import DIRECT, LEAST_SQUARES, Offer
from distmono.solvers.system import System
from distmono.solvers.updates import FlexibleGMRES

_FIRST_WAVE, _GROWTH = 8, 8


class Assistance(NamedTuple):
    """What a trained model contributes to a solve.

    Attributes:
        start: An initial guess, (samples or 1, *matrix.shape).
        name: What `Solution.method` calls the guess.
        method: A method to try before the router's choices, since it has no modelled cost.
        leaves: The samples' leaves in the model's tree, with their guesses and methods.
    """

    start: Tensor | None = None
    name: str | None = None
    method: Method | None = None
    leaves: Leaves | None = None


class Block(NamedTuple):
    """Samples that are solved together: their numbers, their leaf and their first choice."""

    samples: np.ndarray
    leaf: int = STRANGER
    choice: int = 0


@dataclass(kw_only=True)
class Batch:
    """One solve of the batch `system`, which writes its solutions into `u`.

    Attributes:
        offers: Returns the methods that suit the batch, priced for a given number of samples.
        prepared: Returns a method set up for a block, given its samples' indices and systems.
        rates: The digits a step that earlier solves saw methods gain. This solve adds its own.
        alone: Whether the caller asked for one method, which is then the only offer.
    """

    system: System
    u: Tensor
    assistance: Assistance
    offers: Callable[[int], list[Offer]]
    prepared: Callable[[Method, np.ndarray, System], Run]
    alone: bool
    rates: dict[str, float]
    rtol: float
    max_steps: int | None
    history: bool

    def solve(self) -> dict[str, Any]:
        """Fill `u`, and return the rest of a `Solution`."""
        count, leaves = len(self.system), self.assistance.leaves
        nominal = max(1.0, min(16.0, -math.log10(self.rtol)))
        self._leaves = leaves.of_samples if leaves else np.full(count, STRANGER)
        self._digits, self._open = np.full(count, nominal), np.ones(count, bool)
        self._guessed, self._records = np.zeros(count, bool), list[tuple[Any, ...]]()
        self._begun: Run | None = None
        if leaves and leaves.guess and self.assistance.start is None:
            known = _grouped(np.flatnonzero(self._leaves != STRANGER), self._leaves)
            self._run(
                partial(self._guess, leaves.guess),
                [Block(samples, leaf) for leaf, samples in known],
            )
        if self._open.any():
            offers = [self._as_seen(offer) for offer in self.offers(int(self._open.sum()))]
            self._router = GreedyRouter(offers, nominal, leaves)
            if self._is_small_and_plain and (record := self._at_the_first_try()):
                return record
            self._route(self._router)
        return self._joined()

    def _as_seen(self, offer: Offer) -> Offer:
        rate = self.rates.get(offer.method.name)
        return offer if rate is None else offer._replace(digits=rate)

    @property
    def _is_small_and_plain(self) -> bool:
        count = len(self._open)
        is_small = count <= _FIRST_WAVE and count * self.system.unknowns <= SMALL
        is_unaided = all(part is None for part in self.assistance)
        is_plain = self.max_steps is None and not self.history
        return is_small and is_unaided and is_plain and self.u.is_cpu

    def _at_the_first_try(self) -> dict[str, Any] | None:
        """Run the router's first choice, and return the record if every sample has then converged.

        This spares the usual small solve all the bookkeeping of `_route`. Otherwise that takes
        over, and is handed the iterates, since it starts with the very same run.
        """
        system, router, count = self.system, self._router, len(self._open)
        offers, samples = router.offers(STRANGER), np.arange(count)
        costs = [offer.cost(router.digits) for offer in offers]
        block = Block(samples, STRANGER, costs.index(min(costs)))
        if count > 1 and len(self._split(block, self._improve)) > 1:
            return None
        if system.matrix.grid:
            system = system.with_unknowns(system.f.contiguous())
        offer = offers[block.choice]
        prepare = partial(self.prepared, offer.method, samples, system)
        patience = router.patience(STRANGER, block.choice, np.zeros(len(offers), bool))
        try:
            tried = FirstTry.of(system, offer.method, prepare, self.rtol, patience)
        except OutOfMemory:
            return None
        if tried is None or tried.residual is None:
            self._begun = None if tried is None else tried.resumed()
            return None
        self.u.copy_(tried.found.u)
        if not offer.exact:
            steps, finished = as_numpy(tried.found.steps), np.ones(count, bool)
            self.rates |= router.learn(
                [Experience(offer.method.name, steps, self._digits, finished)]
            )
        return tried.record()

    def _route(self, router: GreedyRouter) -> None:
        """Solve the unfinished samples with the router's choices, in waves of growing size.

        A method whose convergence rate is only modelled gets a few samples first, and more only
        while its measured rate keeps it the cheapest.
        """
        wave, choices = _FIRST_WAVE, np.zeros(len(self.system), int)
        if self.system.f.is_cuda:  # There a few samples would take as long as all.
            wave = len(self.system)
        for leaf, samples in _grouped(np.flatnonzero(self._open), self._leaves):
            router.meet(leaf, len(samples))
        while (waiting := np.flatnonzero(self._open)).size:
            for leaf, samples in _grouped(waiting, self._leaves):
                choices[samples] = router.first(leaf, samples, self._digits[samples])
            doubtful = waiting[router.is_doubtful(choices[waiting])]
            if len(doubtful) >= 2 * wave and not self.assistance.method:
                waiting = np.setdiff1d(waiting, doubtful[wave:], assume_unique=True)
            groups = []
            for choice, chosen in _grouped(waiting, choices):
                if router.is_general(np.array(choice)):
                    groups.append(Block(chosen, STRANGER, choice))
                    continue
                # Lanes wait for their slowest, so samples that need as many steps go together.
                ranked = chosen[np.argsort(self._digits[chosen], kind="stable")]
                groups += [Block(own, leaf, choice) for leaf, own in _grouped(ranked, self._leaves)]
            trials = self._run(self._improve, groups)
            self.rates |= router.learn([trial for trial in trials if trial])
            wave *= _GROWTH

    def _run(self, work: Callable[[Block], Any], groups: list[Block]) -> list[Any]:
        system, pieces = self.system, []
        for group in groups:
            pieces += [
                group._replace(samples=group.samples[rows]) for rows in self._split(group, work)
            ]
        # A leaf's products of matrices would round otherwise on several threads.
        pooled = self.assistance.leaves is not None
        work = torch.no_grad()(work)
        if system.f.is_cpu:
            return blocks.run_all(work, pieces, pooled)
        return [
            result
            for piece in pieces
            for result in blocks.halving(
                partial(_on_part, work, piece), slice(0, len(piece.samples))
            )
        ]

    def _split(self, group: Block, work: Callable[[Block], Any]) -> list[slice]:
        system, count = self.system, len(group.samples)
        if group.leaf != STRANGER and system.f.is_cpu:
            return blocks.split_evenly(count, system.matrix.size)
        together, gmres = 1, False
        if work == self._improve:
            method = self._router.offers(group.leaf)[group.choice].method
            together = getattr(method.correctors[0], "together", 1)
            gmres = method.update == "gmres" or (method.update == "auto" and not system.matrix.sign)
            if system.f.is_cuda and isinstance(method.correctors[0], OneFactorisation):
                together = 1  # It keeps nothing for each sample.
        # While GMRES's two bases grow, the old and the new are held at once.
        vectors = 4 * FlexibleGMRES.RESTART if gmres else 32
        return blocks.split(system, count, together, vectors)

    def _guess(self, guesser: Callable[[int, System, float], Tensor], block: Block) -> None:
        """Finish the samples whose guess is good enough, and leave the others' guesses in `u`."""
        rows = self._rows(block.samples)
        system = self.system.select(rows)
        guess = guesser(block.leaf, system, self.rtol)
        attempts = self._attempts(system, guess)
        self._guessed[block.samples], still = True, attempts.unfinished()
        self._digits[block.samples] = attempts.digits_to_go()
        if still.all():
            self.u[rows] = guess
            return
        u = self._record(block.samples, attempts, ~still)
        if still.any() and u is not guess:
            u = guess.where(per_sample(torch.from_numpy(still).to(u.device), u), u)
        self.u[rows] = u

    def _improve(self, block: Block) -> Experience | None:
        start, learned = self.assistance.start, self.assistance.method
        rows = self._rows(block.samples)
        system, router = self.system.select(rows), self._router
        guess = None if start is None else take(start, rows).expand_as(system.f)
        if (guessed := self._guessed[block.samples]).any():
            guess = self.u[rows] if isinstance(rows, Tensor) else self.u[rows].clone()
            if not guessed.all():
                guess[torch.from_numpy(~guessed).to(guess.device)] = 0
        attempts, trial = self._attempts(system, guess), None

        def attempt(method: Method, patience: float, among: np.ndarray | None = None) -> bool:
            try:
                run, self._begun = self._begun or self.prepared(method, block.samples, system), None
                attempts.attempt(method, run, patience, among, method is LEAST_SQUARES)
            except OutOfMemory:
                if self.alone:
                    raise
                return False
            return True

        if learned and not attempts.finished:
            attempt(learned, math.inf)
        offers = router.offers(block.leaf)
        tried = np.zeros((len(system), len(offers)), bool)
        if not attempts.finished:
            method, digits = offers[block.choice].method, self._digits[block.samples]
            ran = attempt(method, router.patience(block.leaf, block.choice, tried[0]))
            trial = Experience(
                method.name, as_numpy(attempts.steps).copy(), digits, ~attempts.unfinished()
            )
            tried[:, _ruled_out(method, block.choice, ran)] = True
        while (waiting := attempts.unfinished() & ~tried.all(1)).any():
            # The first sample that waits goes on, with all that have its past and its next choice.
            leader = waiting.argmax()
            choices = router.next(block.leaf, attempts.digits_to_go(), tried)
            choice, method = choices[leader], offers[choices[leader]].method
            among = waiting & (choices == choice) & (tried == tried[leader]).all(1)
            ran = attempt(method, router.patience(block.leaf, choice, tried[leader]), among)
            tried[among, _ruled_out(method, choice, ran)] = True
        attempts.end_at_round_off()
        knows_its_null_space = system.matrix.grid and system.matrix.symmetric
        if not (attempts.finished or self.alone or knows_its_null_space):
            attempt(LEAST_SQUARES, math.inf)
        self.u[rows] = self._record(block.samples, attempts, np.ones(len(system), bool))
        return trial

    def _attempts(self, system: System, guess: Tensor | None) -> Attempts:
        return Attempts(
            system,
            rtol=self.rtol,
            max_steps=self.max_steps,
            history=self.history,
            alone=self.alone,
            guess=guess,
            guesser=self.assistance.name,
        )

    def _rows(self, samples: np.ndarray) -> Rows:
        """Return an index for `samples`: a slice if they are consecutive, which avoids a copy."""
        if samples[-1] - samples[0] == len(samples) - 1 and (np.diff(samples) == 1).all():
            return slice(int(samples[0]), int(samples[-1]) + 1)
        return moved(torch.from_numpy(samples), self.u.device)

    def _record(self, samples: np.ndarray, attempts: Attempts, ended: np.ndarray) -> Tensor:
        u, residual, status, methods = attempts.result(bool(ended.all()))
        traces = attempts.history() if self.history else []
        self._records.append((samples, ended, residual, attempts.steps, status, methods, traces))
        self._open[samples[ended]] = False
        return u

    def _joined(self) -> dict[str, Any]:
        samples, ended, residual, steps, status, methods, traces = zip(*self._records, strict=True)
        places = np.flatnonzero(np.concatenate(ended))
        order = places[np.argsort(np.concatenate(samples)[places])]
        rows = self._rows(order)
        record: dict[str, Any] = {
            "status": np.concatenate(status)[order].astype(str),
            "residual": torch.cat(residual)[rows],
            "steps": torch.cat(steps)[rows],
            "method": np.concatenate(methods)[order],
        }
        if self.history:
            every = [sample for trace in traces for sample in trace]
            errors, choices = zip(*(every[place] for place in order), strict=True)
            record["history"] = pad_sequence(list(errors), True, math.nan)
            record["choices"] = pad_sequence(list(choices), True, -1)
        return record


def _ruled_out(method: Method, choice: int, ran: bool) -> int | slice:
    """Index the offers not to try after `method`: all, if pivoted factors left work undone."""
    return slice(None) if ran and method is DIRECT else choice


def _on_part(work: Callable[[Block], Any], block: Block, rows: slice) -> Any:
    return work(block._replace(samples=block.samples[rows]))


def _grouped(samples: np.ndarray, labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Group `samples` by label: yield each label with its samples, in their given order."""
    own = labels[samples]
    return ((label, samples[own == label]) for label in np.unique(own).tolist())

"""The greedy router of `solve`: which method each sample takes, and how long it stays with it.

A sample takes the offer that promises the most digits for its cost, set-up included. While it
steps, its own rate of convergence is held against the next best offer, to which it turns when that
promises more. What the batch's earlier blocks did corrects the promises for the later ones.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from distmono.solvers.offers import Offer
from distmono.solvers.system import System

STRANGER = -1
"""The leaf of a sample that a model does not know."""

_USUAL_BLOCK = 16  # samples, among whom those that leave a method share the next one's lanes

Advice = Callable[[np.ndarray, np.ndarray, Sequence[str], np.ndarray], np.ndarray]
"""A trained router. From the samples' numbers, their digits to go, the offers' names and their
promised costs, (samples, offers), it gives scores of that shape. The highest is taken."""


class Leaves(NamedTuple):
    """What a model's tree has for a batch.

    Attributes:
        of_samples: Each sample's leaf, or `STRANGER`.
        guess: Unknowns to start from, for a block of one leaf.
        offers: A leaf's methods, priced for so many samples.
    """

    of_samples: np.ndarray
    guess: Callable[[int, System], Tensor] | None = None
    offers: Callable[[int, int], list[Offer]] | None = None
    advice: Advice | None = None


class Experience(NamedTuple):
    """What a method did for the samples that took it first: an entry for each."""

    name: str
    steps: np.ndarray
    digits: np.ndarray
    finished: np.ndarray


class GreedyRouter:
    """Chooses for the samples of one batch. `digits` is what the tolerance asks of a start at zero.

    A choice depends on the sample and on the trials that were learned from, never on its block,
    so that any number of threads gives the same bits.
    """

    def __init__(self, offers: Sequence[Offer], digits: float, leaves: Leaves | None) -> None:
        self._offers, self.digits, self._leaves = list(offers), digits, leaves
        self._own: dict[int, list[Offer]] = {}
        self._leaving: dict[str, float] = {}

    def meet(self, leaf: int, samples: int) -> None:
        """Take the offers of a leaf at which so many samples are still open."""
        if self._leaves and self._leaves.offers and leaf != STRANGER:
            self._own[leaf] = self._leaves.offers(leaf, samples)

    def offers(self, leaf: int) -> list[Offer]:
        """Those for any sample, and then the leaf's own."""
        own = self._own.get(leaf, [])
        beaten = {offer.instead_of for offer in own}
        general = (
            o._replace(setup=math.inf) if o.method.name in beaten else o for o in self._offers
        )
        return [*general, *own]

    def is_general(self, choice: np.ndarray) -> np.ndarray:
        return choice < len(self._offers)

    def is_doubtful(self, choice: np.ndarray) -> np.ndarray:
        """Whether a choice rests on a rate of convergence that no training has measured."""
        doubtful = [len(self._offers) > 1 and not offer.exact for offer in self._offers]
        return np.array([*doubtful, False])[np.minimum(choice, len(doubtful))]

    def costs(self, leaf: int, digits: np.ndarray) -> np.ndarray:
        """What each offer promises to cost for these digits, (samples, offers)."""
        setup, step, rate = np.array([offer[1:4] for offer in self.offers(leaf)]).T
        return setup + step * np.ceil(digits[:, None] / rate)

    def first(self, leaf: int, samples: np.ndarray, digits: np.ndarray) -> np.ndarray:
        """Each sample's first choice, as a place in `offers(leaf)`."""
        costs = self.costs(leaf, digits)
        if leaf in self._own and self._leaves and self._leaves.advice:
            names = [offer.method.name for offer in self.offers(leaf)]
            return self._leaves.advice(samples, digits, names, costs).argmax(1)
        return costs.argmin(1)

    def next(self, leaf: int, digits: np.ndarray, tried: np.ndarray) -> np.ndarray:
        """The best offer that each sample has not `tried`, (samples, offers)."""
        return np.where(tried, math.inf, self.costs(leaf, digits)).argmin(1)

    def patience(self, leaf: int, choice: int, tried: np.ndarray) -> float:
        """For the cost of how many steps of `choice` the best untried rival would finish."""
        offers = self.offers(leaf)
        own = offers[choice]
        # A few samples that leave would not fill the lanes of a rival that has them.
        filled = own.lanes * max(1, _USUAL_BLOCK * self._leaving.get(own.method.name, 1))
        rivals = [
            offer.cost(self.digits) * max(1, offer.lanes / filled)
            for place, offer in enumerate(offers)
            if place != choice and not tried[place]
        ]
        return math.inf if own.exact else min(rivals, default=math.inf) / own.step

    def learn(self, trials: Sequence[Experience]) -> None:
        """Replace each iteration's promised rate by the one that these trials saw.

        A sample that left it is charged for the rival that then had to finish.
        """
        before = list(self._offers)
        for place, offer in enumerate(before):
            own = [trial[1:] for trial in trials if trial.name == offer.method.name]
            if own and not offer.exact and len(before) > 1:
                steps, digits, finished = map(np.concatenate, zip(*own, strict=True))
                rival = min(other.cost(self.digits) for other in before if other is not offer)
                spent = steps.sum() + (~finished).sum() * rival / offer.step
                rate = min(math.fsum(digits) / max(1, spent), offer.digits * 4, 15)
                self._offers[place] = offer._replace(digits=rate)
                self._leaving[offer.method.name] = 1 - finished.mean()

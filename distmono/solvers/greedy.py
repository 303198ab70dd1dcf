"""The greedy router of `solve`: which method each sample takes, and how long it stays with it.

A sample takes the offer with the least predicted cost of reaching the tolerance, set-up included.
While it iterates, its measured convergence rate is compared with the next best offer, to which it
switches when that is predicted to be cheaper. The rates measured on a batch's earlier blocks
correct the predictions for the later ones.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from distmono.solvers.offers import Offer
from distmono.solvers.system import System

STRANGER = -1
"""The leaf index of a sample that belongs to none of a model's leaves."""

_USUAL_BLOCK = 16  # samples, among whom those that leave a method share the next one's lanes
_MOST_REVISION = 4  # the factor by which one wave may raise a predicted rate
_FASTEST_ITERATION = 15  # digits a step; with one more, an offer would count as exact

Advice = Callable[[np.ndarray, np.ndarray, Sequence[str], np.ndarray], np.ndarray]
"""A trained router: `advice(samples, digits, names, costs)` scores the offers for each sample.

It takes the samples' indices, the digits that each must still gain, the offers' names and their
predicted costs, (samples, offers). The scores have that shape, and the highest is taken.
"""


class Leaves(NamedTuple):
    """The leaves of a model's tree that a batch falls into, and what each contributes.

    Attributes:
        of_samples: Each sample's leaf, or `STRANGER`, (samples,).
        guess: `guess(leaf, system, rtol)` returns initial guesses for a block of one leaf.
        offers: `offers(leaf, samples)` returns a leaf's methods, priced for that many samples.
        advice: A trained router that makes the first choice at a leaf, if there is one.
        fields: `fields(rtol, u)` writes into `u` the fields that the leaves can verify at once, and
            returns their residuals. Any other sample's is infinite.
    """

    of_samples: np.ndarray
    guess: Callable[[int, System, float], Tensor] | None = None
    offers: Callable[[int, int], list[Offer]] | None = None
    advice: Advice | None = None
    fields: Callable[[float, Tensor], Tensor] | None = None


class Experience(NamedTuple):
    """The outcome of the method `name` on the samples that chose it first.

    The arrays are (samples,): the steps taken, the digits to gain, and whether each finished.
    """

    name: str
    steps: np.ndarray
    digits: np.ndarray
    finished: np.ndarray


class GreedyRouter:
    """Chooses a method for each sample of one batch, by least predicted cost.

    `digits` is how many digits the residual must fall from a zero start. A choice depends on the
    sample and on the trials passed to `learn`, never on its block, so results are bitwise equal on
    any number of threads.
    """

    def __init__(self, offers: Sequence[Offer], digits: float, leaves: Leaves | None) -> None:
        self._offers, self.digits, self._leaves = list(offers), digits, leaves
        self._own: dict[int, list[Offer]] = {}
        self._leaving: dict[str, float] = {}

    def meet(self, leaf: int, samples: int) -> None:
        """Fetch a leaf's own offers, priced for its number of unfinished `samples`."""
        if self._leaves and self._leaves.offers and leaf != STRANGER:
            self._own[leaf] = self._leaves.offers(leaf, samples)

    def offers(self, leaf: int) -> list[Offer]:
        """Return the general offers, followed by the leaf's own.

        A general offer that one of the leaf's replaces keeps its index, at infinite cost.
        """
        own = self._own.get(leaf, [])
        beaten = {offer.instead_of for offer in own}
        general = [
            offer._replace(setup=math.inf) if offer.method.name in beaten else offer
            for offer in self._offers
        ]
        return general + own

    def is_general(self, choice: np.ndarray) -> np.ndarray:
        return choice < len(self._offers)

    def is_doubtful(self, choice: np.ndarray) -> np.ndarray:
        """Whether a choice rests on a rate of convergence that no training has measured."""
        if len(self._offers) == 1:
            return np.zeros(len(choice), bool)
        iterative = [place for place, offer in enumerate(self._offers) if not offer.exact]
        return np.isin(choice, iterative)

    def costs(self, leaf: int, digits: np.ndarray) -> np.ndarray:
        """Return each offer's predicted cost of gaining `digits`, as (samples, offers)."""
        terms = [(offer.setup, offer.step, offer.digits) for offer in self.offers(leaf)]
        setup, step, rate = np.array(terms).T
        return setup + step * np.ceil(digits[:, None] / rate)

    def first(self, leaf: int, samples: np.ndarray, digits: np.ndarray) -> np.ndarray:
        """Return each sample's first choice, as an index into `offers(leaf)`."""
        costs = self.costs(leaf, digits)
        if leaf in self._own and self._leaves and self._leaves.advice:
            names = [offer.method.name for offer in self.offers(leaf)]
            return self._leaves.advice(samples, digits, names, costs).argmax(1)
        return costs.argmin(1)

    def next(self, leaf: int, digits: np.ndarray, tried: np.ndarray) -> np.ndarray:
        """Return each sample's cheapest untried offer. `tried` is a mask, (samples, offers)."""
        return np.where(tried, math.inf, self.costs(leaf, digits)).argmin(1)

    def patience(self, leaf: int, choice: int, tried: np.ndarray) -> float:
        """Return the cost of the cheapest untried alternative, in steps of the offer `choice`.

        It is infinite for a direct method, and when no alternative is left.
        """
        offers = self.offers(leaf)
        own = offers[choice]
        if own.exact:
            return math.inf
        # A few samples that leave would not fill the lanes of a rival that has them.
        filled = own.lanes * max(1, _USUAL_BLOCK * self._leaving.get(own.method.name, 1))
        rivals = [
            offer.cost(self.digits) * max(1, offer.lanes / filled)
            for place, offer in enumerate(offers)
            if place != choice and not tried[place]
        ]
        return min(rivals, default=math.inf) / own.step

    def learn(self, trials: Sequence[Experience]) -> dict[str, float]:
        """Replace each iterative method's predicted convergence rate by that seen in `trials`.

        For each sample that it left unfinished, a method is charged the cost of its cheapest rival.
        Returns the new rates, by the methods' names.
        """
        before, rates = list(self._offers), {}
        for place, offer in enumerate(before):
            own = [trial for trial in trials if trial.name == offer.method.name]
            if not own or offer.exact or len(before) == 1:
                continue
            finished = np.concatenate([trial.finished for trial in own])
            digits = math.fsum(np.concatenate([trial.digits for trial in own]))
            steps = sum(trial.steps.sum() for trial in own)
            rival = min(other.cost(self.digits) for other in before if other is not offer)
            charged = steps + (~finished).sum() * rival / offer.step
            rate = min(digits / max(1, charged), _MOST_REVISION * offer.digits, _FASTEST_ITERATION)
            self._offers[place] = offer._replace(digits=rate)
            self._leaving[offer.method.name] = 1 - finished.mean()
            rates[offer.method.name] = rate
        return rates

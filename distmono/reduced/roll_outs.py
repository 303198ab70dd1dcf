"""The router's training data: the cost to finish a solve after each possible first choice."""

import math

import numpy as np
import torch

from distmono.core.arrays import as_numpy
from distmono.reduced.bases import ReducedBases
from distmono.reduced.router import RollOuts
from distmono.solvers import System
from distmono.solvers.attempts import Attempts
from distmono.solvers.greedy import GreedyRouter
from distmono.solvers.method import for_unfinished
from distmono.solvers.offers import offers as offers_for
from distmono.solvers.projection import costs

_POOLED = 64  # open samples, of all leaves, that share the classical methods


@torch.no_grad()
def roll_out(
    bases: ReducedBases,
    names: list[str],
    system: System,
    leaf: int,
    share: float,
    rtol: float,
) -> RollOuts:
    """Find the cost of finishing a leaf's systems when each of the offers `names` is taken first.

    Only systems that the leaf's guess leaves above `rtol` are recorded.

    Iterations are run as a solve would run them, with the untrained router's choices after the
    first. A factorisation's cost is known without running it, and so is that of a method whose
    set-up alone is dearer than a factorisation.
    """
    leaves = bases.leaves(system, True)
    assert leaves is not None
    assert leaves.guess is not None
    general = [offer for offer in offers_for(system, samples=_POOLED) if offer.method.name in names]
    router = GreedyRouter(general, -math.log10(rtol), leaves)
    guess = leaves.guess(leaf, system, rtol)

    def begun() -> Attempts:
        return Attempts(system, rtol, guess=guess)

    start = begun()
    still, digits = start.unfinished(), start.digits_to_go()
    router.meet(leaf, max(1, round(still.mean() * share * costs.USUAL_BATCH)))
    offers, promised = router.offers(leaf), router.costs(leaf, digits)
    met, sure = promised.copy(), min(one.cost(router.digits) for one in offers if one.exact)
    known = [offer.exact or offer.setup + offer.step > sure for offer in offers]
    for choice in range(len(offers)):
        if not known[choice] and still.any():
            met[:, choice] = _finish(router, leaf, system, begun(), choice, known)
    own = [offer.method.name for offer in offers]
    # An offer that this leaf lacks is as dear as any can be.
    columns = [own.index(name) if name in own else int(met.mean(0).argmax()) for name in names]
    points = bases.chart.points(bases.weights_of(system)[0])
    seen = bases.seen(points, torch.full((len(system),), leaf), digits)
    return RollOuts(seen[still], *(torch.from_numpy(x[still][:, columns]) for x in (promised, met)))


def _finish(
    router: GreedyRouter,
    leaf: int,
    system: System,
    attempts: Attempts,
    first: int,
    known: list[bool],
) -> np.ndarray:
    """Each system's modelled cost to finish, (samples,), when the offer `first` is taken first.

    An offer whose cost is `known` is charged without being run, and ends the roll-out.
    """
    offers, count = router.offers(leaf), len(system)
    spent, going = np.zeros(count), attempts.unfinished()
    choices, tried = np.full(count, first), np.zeros((count, len(offers)), bool)
    while going.any():
        choice, before = choices[leader := going.argmax()], as_numpy(attempts.steps).copy()
        among, offer = going & (choices == choice) & (tried == tried[leader]).all(1), offers[choice]
        if known[choice]:
            spent[among] += router.costs(leaf, attempts.digits_to_go())[among, choice]
            going &= ~among
            continue
        patience = router.patience(leaf, choice, tried[leader])
        attempts.attempt(offer.method, for_unfinished(offer.method, system), patience, among)
        spent += among * offer.setup + offer.step * (as_numpy(attempts.steps) - before)
        tried[among, choice], going = True, going & attempts.unfinished()
        choices = np.where(among, router.next(leaf, attempts.digits_to_go(), tried), choices)
    return spent

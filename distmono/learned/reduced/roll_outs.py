"""What each first choice would cost after a leaf's guess: the data that the router learns from."""

import math

import numpy as np
import torch

from distmono.core.arrays import as_numpy
from distmono.learned.reduced import costs
from distmono.learned.reduced.coarse import CoarseSpaces
from distmono.learned.reduced.router import RollOuts
from distmono.solvers import System
from distmono.solvers.attempts import Attempts
from distmono.solvers.greedy import GreedyRouter
from distmono.solvers.method import for_unfinished
from distmono.solvers.offers import offers as offers_for


@torch.no_grad()
def roll_out(
    spaces: CoarseSpaces,
    names: list[str],
    system: System,
    leaf: int,
    share: float,
    rtol: float,
) -> RollOuts:
    """Take each of the offers `names` first, for a leaf's systems that its guess leaves open.

    An iteration is run as a solve would run it, and whatever it leaves is charged to the next best
    offer. A factorisation's cost is known without running it, and so is that of a method whose
    set-up alone is dearer than a factorisation.
    """
    leaves = spaces.leaves(system, True)
    assert leaves is not None
    assert leaves.guess is not None
    general = [offer for offer in offers_for(system) if offer.method.name in names]
    router, guess = GreedyRouter(general, -math.log10(rtol), leaves), leaves.guess(leaf, system)
    router.meet(leaf, math.ceil(share * costs.USUAL_BATCH))

    def begun() -> Attempts:
        return Attempts(system, rtol, None, False, False, guess, None)

    start, offers = begun(), router.offers(leaf)
    still, digits = start.unfinished(), start.digits_to_go()
    promised = router.costs(leaf, digits)
    met, sure = promised.copy(), min(one.cost(router.digits) for one in offers if one.exact)
    for choice, offer in enumerate(offers):
        if offer.exact or offer.setup + offer.step > sure or not still.any():
            continue
        attempts, tried = begun(), np.arange(len(offers)) == choice
        patience = router.patience(leaf, choice, tried)
        attempts.attempt(offer.method, for_unfinished(offer.method, system), patience)
        rest = router.costs(leaf, attempts.digits_to_go())[:, ~tried].min(1)
        spent = offer.setup + offer.step * as_numpy(attempts.steps)
        met[:, choice] = spent + attempts.unfinished() * rest
    own = [offer.method.name for offer in offers]
    # An offer that this leaf lacks is as dear as any can be.
    columns = [own.index(name) if name in own else int(met.mean(0).argmax()) for name in names]
    points = spaces.chart.points(spaces.weights_of(system)[0])
    seen = spaces.seen(points, torch.full((len(system),), leaf), digits)
    return RollOuts(seen[still], *(torch.from_numpy(x[still][:, columns]) for x in (promised, met)))

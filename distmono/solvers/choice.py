"""The order in which `solve` tries the methods on offer, and how long it stays with each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from distmono.backends import Goal
from distmono.solvers.method import Method, Task
from distmono.solvers.offers import LEAST_SQUARES, Offer
from distmono.solvers.system import System

_SCOUTS = 3
_WORTH_SCOUTING = 16  # samples; with fewer, the scouts would cost what they save
_MILD_CONTRAST = 100.0  # between conductances; below it multigrid keeps to its expected rate


class Turn(NamedTuple):
    """A method, and the `Goal.patience` that it gets."""

    method: Method
    patience: float = math.inf


def turns(offers: Sequence[Offer], system: System, rtol: float) -> list[Turn]:
    """The cheapest offer first. Each goes on until the next promises to finish for less."""
    digits = max(1.0, min(16.0, -math.log10(rtol)))
    ranked = sorted(offers, key=lambda offer: offer.cost(digits))
    if len(ranked) > 1 and _loses_on_scouts(ranked[0], ranked[1].cost(digits), system, rtol):
        ranked[:2] = ranked[1], ranked[0]
    chosen = []
    # Its scouts have vouched for the first, and a few leavers would not share a rival's set-up.
    trust = 3 if len(system) >= _WORTH_SCOUTING else 1
    for offer, rival in zip(ranked, [*ranked[1:], None], strict=True):
        patience = (
            math.inf if rival is None or offer.exact else trust * rival.cost(digits) / offer.step
        )
        chosen.append(Turn(offer.method, patience))
    return chosen + [Turn(LEAST_SQUARES)] * (not system.matrix.grid or not system.matrix.symmetric)


def _loses_on_scouts(offer: Offer, rival: float, system: System, rtol: float) -> bool:
    """Try a doubtful iteration on a few samples, so that the rest need not each find out."""
    if offer.exact or len(system) < _WORTH_SCOUTING or rival > 100 * offer.step:
        return False
    scouts = system.select(
        torch.linspace(0, len(system) - 1, _SCOUTS, device=system.f.device).long()
    )
    if scouts.matrix.grid and scouts.matrix.definite and _contrast(scouts) < _MILD_CONTRAST:
        return False
    scouts = scouts.with_unknowns(scouts.matrix.project(scouts.f))
    patience = rival / offer.step
    most = torch.full((_SCOUTS,), math.ceil(patience), device=scouts.f.device)
    goal = Goal(rtol * scouts.matrix.sizes(scouts.f), most, patience)
    _, steps, given_up = offer.method.prepare(scouts)(Task(scouts, None, goal))
    spent = offer.setup + offer.step * steps + rival * (given_up | (steps == most))
    return float(spent.mean()) > rival


def _contrast(system: System) -> float:
    """The largest ratio between the faces inside a sample, on any one axis."""
    ratios = []
    for dim, face in enumerate(system.matrix.parts[: len(system.matrix.shape)], 1):
        inner = face.narrow(dim, 1, max(1, face.shape[dim] - 2)).flatten(1)
        ratios.append(float((inner.amax(1) / inner.amin(1)).nan_to_num(math.inf).max()))
    return max(ratios)

"""`expert="auto"`: short trials on validation samples choose the kind and the size of expert."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from distmono.mixture.evidence import FEWEST
from distmono.mixture.training.node import NodeFit, fitted, measured
from distmono.mixture.training.roles import VALIDATION
from distmono.mixture.training.survey import Survey
from distmono.trees import Tree

_TRIAL_SAMPLES = 1000
_MOST_LEAVES = 8
_MOST_CYCLE_POINTS = 1 << 16


class Entrant(NamedTuple):
    """A kind and size of expert that competes in the trials.

    It wins if its error is under `margin` times the best so far, which pays for its greater cost.
    It is not tried if the best error is already under `needless`. `schedule` overrides fields of
    the training schedule for its trial. An entrant with an empty one would learn too little in a
    trial, so it wins if a smaller one of its kind has won.
    """

    name: str
    kind: str
    options: Mapping[str, Any]
    schedule: Mapping[str, Any]
    margin: float
    needless: float = 0.0


_SMALL = {"rank": 20, "output_rank": 16, "width": 52}
_LARGE = {"rank": 64, "output_rank": 64, "width": 128}
_BRISK = {"steps": 500, "batch_size": 4, "learning_rate": 6e-3}
ENTRANTS = (
    Entrant("small coefficient", "coefficient", _SMALL, {"steps": 300}, 1),
    Entrant("large coefficient", "coefficient", _LARGE, {"steps": 300}, 0.7, 0.005),
    Entrant("small cycle", "cycle", {"width": 16, "cycles": 1}, _BRISK, 0.9, 0.01),
    Entrant("large cycle", "cycle", {}, {}, 1, 0.005),
)


def choose_expert(
    found: Survey, tree: Tree, fits_of: Callable[[Entrant], Sequence[NodeFit]]
) -> tuple[int, str]:
    """The winner's place in `ENTRANTS`, and a sentence that says why.

    Every entrant is fitted at the root, and coefficient networks at the fullest leaves too. All are
    scored on the validation samples of those leaves. `fits_of` gives a fit for every node.
    """
    fits = fits_of(ENTRANTS[0])
    leaves = sorted(tree.leaves, key=lambda node: -fits[node].shard.count)[:_MOST_LEAVES]
    while sum(fits[node].shard.count for node in leaves[:-1]) >= _TRIAL_SAMPLES:
        leaves.pop()
    if sum(fits[node].shard.count for node in leaves) < 16 * FEWEST:
        return 0, f"Experts are {ENTRANTS[0].name} networks: there are too few samples for trials."
    winner, errors = 0, dict[str, float]()
    for place, entrant in enumerate(ENTRANTS):
        best = errors.get(ENTRANTS[winner].name, math.inf)
        if best <= entrant.needless:
            continue
        if not entrant.schedule:
            if ENTRANTS[winner].kind == entrant.kind:
                winner = place
        elif entrant.kind != "cycle" or _suits_a_cycle(found):
            errors[entrant.name] = _trial(entrant, fits_of(entrant), leaves)
            if errors[entrant.name] < entrant.margin * best:
                winner = place
    scores = ", ".join(f"{name} {error:.2g}" for name, error in errors.items())
    reason = f"Experts are {ENTRANTS[winner].name} networks. Errors in short trials: {scores}."
    return winner, reason


def _suits_a_cycle(found: Survey) -> bool:
    if found.source.field is None or found.target.plain is not None:
        return False
    points = found.source.space.grid.shape
    shared = found.target.space.grid.shape[-len(points) :] == points
    return shared and math.prod(points) <= _MOST_CYCLE_POINTS


def _trial(entrant: Entrant, fits: Sequence[NodeFit], leaves: Sequence[int]) -> float:
    """Fit an entrant briefly, and return its mean error on the validation samples of `leaves`.

    That is the error of the root's expert or, if they are fitted and better, of the leaves' own.
    """
    nodes = [0]
    if entrant.kind == "coefficient":
        nodes += [node for node in leaves if node != 0]
    steps = min(entrant.schedule["steps"], fits[0].schedule.steps)
    changes = {**entrant.schedule, "steps": steps, "checks": 1}
    short = [replace(fits[n], schedule=replace(fits[n].schedule, **changes)) for n in nodes]
    cpu = torch.device("cpu")
    results = {nodes[number]: result for number, result in fitted(short, cpu)}

    def score(owners: Sequence[int]) -> float:
        records = [
            measured(fits[owner], fits[leaf].shard, results[owner], cpu)
            for owner, leaf in zip(owners, leaves, strict=True)
        ]
        errors = torch.cat([record["errors"][record["role"] == VALIDATION] for record in records])
        return float(errors.mean().nan_to_num(math.inf, math.inf))

    of_root = score([0] * len(leaves))
    return min(of_root, score(leaves)) if len(nodes) > 1 else of_root

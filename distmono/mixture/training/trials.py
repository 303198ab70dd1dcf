"""`expert="auto"`: short trials on validation samples choose the kind and the size of expert."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from operator import call
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distmono.core.errors import InputError
from distmono.mixture.evidence import FEWEST
from distmono.mixture.training.budget import Budget
from distmono.mixture.training.node import NodeFit, fitted, held_out, measured
from distmono.mixture.training.roles import TRAINING, VALIDATION
from distmono.mixture.training.survey import Survey
from distmono.networks.bases import pod
from distmono.networks.losses import relative_errors
from distmono.trees import Tree
from distmono.work import progress
from distmono.work.runner import Runner
from distmono.work.timing import Stopwatch

_TRIAL_SAMPLES = 1000
_MOST_LEAVES = 8
_MOST_CYCLE_POINTS = 1 << 16
_FEW_SAMPLES = 16 * FEWEST  # With fewer, too few are held out to tell two networks apart.
_USELESS = 0.95  # the share of the training mean's error above which nothing was learned
_FEWEST_TO_REFUSE = 4  # validation samples
_TRIAL_SHARE = 0.08  # of a budget
_AMPLE = 10  # times what the trials took, for an entrant that learns too slowly to have one
# A full fit cuts the error of a trial fivefold or more, unless the basis misses this share of it.
_CRAMPED = 0.2
_CLEARLY = 0.7  # With this share of the best error, an entrant is the one to beat, even if it lost.
_ROUND_OFF = 1e-5
# Against an interpolant with this share of a network's error, none larger is tried.
_HOPELESS = 0.1


class Entrant(NamedTuple):
    """A kind and size of expert that competes in the trials.

    It wins if its error is under `margin` times the best so far, which pays for its greater cost.
    It is not tried if the best error is already under `needless`. One that is `for_cramped` is
    tried only if the first entrant's error is largely what its basis misses. `schedule` overrides
    fields of the training schedule for its trial. An entrant with an empty one would learn too
    little in a trial, so it wins if a smaller one of its kind has won.
    """

    name: str
    kind: str
    options: Mapping[str, Any]
    schedule: Mapping[str, Any]
    margin: float
    needless: float = 0.0
    for_cramped: bool = False


_SMALL = {"rank": 20, "output_rank": 16, "width": 52}
_WIDE = {"rank": 20, "output_rank": 64, "width": 64}
_LARGE = {"rank": 64, "output_rank": 64, "width": 128}
_BRISK = {"steps": 500, "batch_size": 4, "learning_rate": 6e-3}
ENTRANTS = (
    Entrant("small coefficient", "coefficient", _SMALL, {"steps": 300}, 1),
    Entrant("wide coefficient", "coefficient", _WIDE, {"steps": 300}, 0.9, 0.005, True),
    Entrant("large coefficient", "coefficient", _LARGE, {"steps": 300}, 0.5, 0.005),
    Entrant("small cycle", "cycle", {"width": 16, "cycles": 1}, _BRISK, 0.9, 0.01),
    Entrant("large cycle", "cycle", {}, {}, 1, 0.005),
)
# An interpolant's trial is its whole fit, whereas a network's error has yet to fall severalfold.
INTERPOLANT = Entrant("interpolant", "interpolant", {}, {"steps": 1}, 0.4)


def choose_expert(
    found: Survey,
    tree: Tree,
    fits_of: Callable[[Entrant], Sequence[NodeFit]],
    runner: Runner,
    budget: Budget | None = None,
) -> tuple[Entrant, str]:
    """The entrant that wins the trials, and a sentence that says why.

    Every entrant is fitted at the root, and coefficient networks at the fullest leaves too. All are
    scored on the validation samples of those leaves. `fits_of` gives a fit for every node. If none
    does better than the training mean, the data is refused. Each network's trial ends within a
    small share of the `budget`. The first runs here, while the runner's workers start. Any others
    that may be needed run side by side, as its tasks.
    """
    fits = fits_of(ENTRANTS[0])
    leaves = sorted(tree.leaves, key=lambda node: -fits[node].shard.count)[:_MOST_LEAVES]
    while sum(fits[node].shard.count for node in leaves[:-1]) >= _TRIAL_SAMPLES:
        leaves.pop()
    few = sum(fits[node].shard.count for node in leaves) < _FEW_SAMPLES
    errors = {INTERPOLANT.name: _trial(INTERPOLANT, fits_of(INTERPOLANT), leaves)}
    if errors[INTERPOLANT.name] == math.inf and few:
        return INTERPOLANT, "The expert is an interpolant: there are too few samples for trials."

    def trial_of(entrant: Entrant) -> Callable[[], float]:
        seconds = _TRIAL_SHARE * budget.left if budget else 0.0
        return partial(_trial, entrant, fits_of(entrant), leaves, seconds)

    def is_worth_trying(entrant: Entrant) -> bool:
        hopeless = math.isfinite(best) and errors[INTERPOLANT.name] < _HOPELESS * best
        suits = entrant.kind != "cycle" or _suits_a_cycle(found)
        if few or hopeless or best <= entrant.needless:
            return False
        return suits and (not entrant.for_cramped or missed() > _CRAMPED * best)

    missed = cache(partial(_missed_by_bases, fits, leaves))
    winner, watch = ENTRANTS[0], Stopwatch()
    best = errors[winner.name] = trial_of(winner)()
    others = [one for one in ENTRANTS[1:] if one.schedule and is_worth_trying(one)]
    # A runner in this process runs a trial only when its result is asked for.
    results = zip(others, runner.map("Trials", call, [*map(trial_of, others)]), strict=True)
    for entrant in filter(is_worth_trying, ENTRANTS[1:]):
        if entrant.schedule:
            errors[entrant.name] = next(error for one, error in results if one is entrant)
            error = errors[entrant.name]
            if error < entrant.margin * best:
                winner = entrant
            if error < max(entrant.margin, _CLEARLY) * best:
                best = error
        elif winner.kind == entrant.kind and (not budget or budget.left > _AMPLE * watch.elapsed):
            winner = entrant
    # With few samples a network has learned all that it will in its trial.
    if errors[INTERPOLANT.name] < (1 if few else INTERPOLANT.margin) * best:
        winner = INTERPOLANT
    _require_learning(min(errors.values()), _error_of_the_mean(found, fits, leaves), found)
    scores = ", ".join(f"{name} {error:.2g}" for name, error in errors.items())
    experts = "interpolants" if winner is INTERPOLANT else f"{winner.name} networks"
    return winner, f"Experts are {experts}. Errors in short trials: {scores}."


def _missed_by_bases(fits: Sequence[NodeFit], leaves: Sequence[int]) -> float:
    """The mean relative error of projecting the outputs of `leaves` on their own POD bases."""
    errors, blueprint = [], fits[0].blueprint
    for leaf in leaves:
        y = fits[leaf].shard.load()["y"][:_TRIAL_SAMPLES].flatten(1)
        basis = pod(blueprint.target, int(blueprint.options["output_rank"]), y - y.mean(0))
        along = (y - y.mean(0)) * blueprint.target.weights() @ basis.T
        errors.append(relative_errors(y.mean(0) + along @ basis, y, fits[0].loss().root.flatten()))
    return float(torch.cat(errors).mean())


def _error_of_the_mean(found: Survey, fits: Sequence[NodeFit], leaves: Sequence[int]) -> Tensor:
    """The errors of the mean training output on the validation samples of `leaves`."""
    root, symmetries = fits[0].loss().root, fits[0].symmetries
    known = found.role == TRAINING
    mean = symmetries.follow(found.y[known], symmetries.align(found.x[known])[1]).mean(0)
    parts = (part for leaf in leaves for part in held_out(fits[leaf].shard))
    errors = [relative_errors(mean, p["y"], root)[p["role"] == VALIDATION] for p in parts]
    return torch.cat([torch.zeros(0), *errors])


def _require_learning(best: float, of_the_mean: Tensor, found: Survey) -> None:
    floor = float(of_the_mean.mean())
    if len(of_the_mean) >= _FEWEST_TO_REFUSE and floor > _ROUND_OFF and best > _USELESS * floor:
        inputs, output = ", ".join(found.source.keys), found.target.key
        raise InputError(
            f"nothing predicts {output} from {inputs} better than its training mean does: the "
            f"held-out error is {best:.3g} at best, and the mean's is {floor:.3g}. Check that the "
            "arrays list their samples in one order, that no input is missing, and that each entry "
            f"of {output} is the same place in every sample; if the nodes of a mesh or a point "
            "cloud differ, interpolate to common points first. To fit all the same, name an expert"
        )


def _suits_a_cycle(found: Survey) -> bool:
    if found.source.field is None or found.target.plain is not None:
        return False
    points = found.source.space.grid.shape
    shared = found.target.space.grid.shape[-len(points) :] == points
    return shared and math.prod(points) <= _MOST_CYCLE_POINTS


def _trial(
    entrant: Entrant, fits: Sequence[NodeFit], leaves: Sequence[int], seconds: float = 0.0
) -> float:
    """Fit an entrant briefly, and return its mean error on the validation samples of `leaves`.

    That is the error of the root's expert or, if they are fitted and better, of the leaves' own.
    """
    nodes = [0]
    if entrant.kind == "coefficient":
        nodes += [node for node in leaves if node != 0]
    steps = min(entrant.schedule["steps"], fits[0].schedule.steps)
    changes = {**entrant.schedule, "steps": steps, "checks": 1, "seconds": seconds / len(nodes)}
    short = [replace(fits[n], schedule=replace(fits[n].schedule, **changes)) for n in nodes]
    cpu = torch.device("cpu")
    with progress.counting(f"Trial: {entrant.name}", steps * len(nodes)):
        results = {nodes[number]: result for number, result in fitted(short, cpu)}

    def score(owners: Sequence[int]) -> float:
        records = [
            measured(fits[owner], fits[leaf].shard, results[owner], cpu)
            for owner, leaf in zip(owners, leaves, strict=True)
        ]
        errors = torch.cat([record["errors"][record["role"] == VALIDATION] for record in records])
        honest = all(results[owner].honest for owner in owners)
        return float(errors.mean().nan_to_num(math.inf, math.inf)) if honest else math.inf

    of_root = score([0] * len(leaves))
    return min(of_root, score(leaves)) if len(nodes) > 1 else of_root

"""Instant answers for a `Family`, from the leaves' bases alone, with a bound on their errors."""

from dataclasses import replace

import torch
from torch import Tensor

from distmono.core.arrays import norm, ratio
from distmono.learned.reduced.coarse import CoarseSpaces
from distmono.mixture import Prediction, bounds
from distmono.problems.family import Family
from distmono.solvers.solver import Solver

_BLOCK_VALUES = 2**22
_EXACT_RTOL = 1e-3  # of the error, which the bound needs to a digit or two


def assign(spaces: CoarseSpaces, family: Family, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's leaf, and whether some weight lies beyond its range in training."""
    own = weights[:, : len(family.terms)]
    return spaces.tree.assign(spaces.chart.points(own)), spaces.chart.outside(own)


def answer(spaces: CoarseSpaces, family: Family, weights: Tensor, judged: bool) -> Prediction:
    """Predict each sample by the Galerkin solution in its leaf's basis.

    `y` is (samples, unknowns) and differentiable in `weights`, (samples, terms). `error` is the
    conformal bound, or None unless `judged` is true and the spaces are calibrated.
    """
    leaves, unfamiliar = assign(spaces, family, weights)
    parts, order = [], leaves.argsort(stable=True)
    for leaf, rows in enumerate(order.split(leaves.bincount().tolist())):
        for some in rows.split(256) if len(rows) else ():
            basis, own = spaces.bases.get(leaf, weights.device), weights[some.to(weights.device)]
            shares = family.load_weights(own)
            kind = torch.promote_types(shares.dtype, basis.loads.dtype)
            loads = shares.to(kind) @ basis.loads.to(kind)
            parts.append(basis.solve(own[:, : len(family.terms)], loads))
    y, error = torch.cat(parts)[order.argsort().to(weights.device)], None
    if judged and spaces.power is not None:
        levels = torch.tensor([facts.level for facts in spaces.facts], dtype=torch.float64)
        error = (levels[leaves] + spaces.power * _log_residuals(family, weights, y)).exp()
    return Prediction(y, leaves, unfamiliar, error)


@torch.no_grad()
def _log_residuals(family: Family, weights: Tensor, y: Tensor) -> Tensor:
    count, found = max(8, _BLOCK_VALUES // y.shape[1]), []
    for own, u in zip(weights.split(count), y.split(count), strict=True):
        system = family.system(own)
        found.append(ratio(system.matrix.measure(system.f.to(u.dtype), u)[:, 0], norm(system.f)))
    return torch.cat(found).cpu().clamp_min(1e-15).log()


@torch.no_grad()
def errors(spaces: CoarseSpaces, family: Family, weights: Tensor) -> tuple[Tensor, ...]:
    """Each prediction's leaf, its relative error, and the logarithm of its relative residual."""
    y, leaves, _ = answer(spaces, family, weights, False)
    system = family.system(weights).to(weights.device)
    residual, helped = system.matrix.project(system.residual(y)), spaces.leaves(system, True)
    assert helped is not None
    unguessed = helped._replace(guess=None, advice=None)
    error = Solver(system).solve_unknowns(residual, _EXACT_RTOL, leaves=unguessed)[0]
    relative = ratio(norm(error), norm(system.centred(y) + error)).cpu()
    return leaves, relative, _log_residuals(family, weights, y)


def calibrated(
    spaces: CoarseSpaces, validation: tuple[Tensor, ...], calibration: tuple[Tensor, ...]
) -> CoarseSpaces:
    """A copy of `spaces` with split conformal bounds, from the `errors` of two held-out sets.

    If the sets are too small, `spaces` is returned as it is.
    """

    def by_leaf(leaves: Tensor, relative: Tensor, residuals: Tensor) -> list[bounds.Errors]:
        marks = (leaves == leaf for leaf in range(len(spaces.facts)))
        return [bounds.Errors(relative[own], residuals[own, None]) for own in marks]

    if (found := bounds.calibrate(by_leaf(*validation), by_leaf(*calibration))) is None:
        return spaces
    facts = [replace(one, level=level) for one, level in zip(spaces.facts, found[1], strict=True)]
    return replace(spaces, facts=facts, power=found[0][0])

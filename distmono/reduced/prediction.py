"""Instant answers for a `Family`, from the leaves' bases alone, with a bound on their errors."""

from dataclasses import replace

import torch
from torch import Tensor

from distmono.core import memory
from distmono.core.arrays import norm, ratio
from distmono.core.errors import InputError
from distmono.problems.family import Family
from distmono.reduced.bases import ReducedBases
from distmono.solvers.solver import Solver
from distmono.trees import Prediction, bounds

_BLOCK_VALUES = 2**22
_EXACT_RTOL = 1e-3  # of the error, which the bound needs to a digit or two


def assign(spaces: ReducedBases, family: Family, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's leaf, and whether some weight lies beyond its range in training."""
    own = weights[:, : len(family.terms)]
    return spaces.tree.assign(spaces.chart.points(own)), spaces.chart.outside(own)


def answer(
    spaces: ReducedBases, family: Family, weights: Tensor, judged: bool, leaf: Tensor | None = None
) -> Prediction:
    """Predict each sample by the solution in the basis of its `leaf`, or of the one the tree picks.

    `y` is (samples, unknowns) and differentiable in `weights`, (samples, terms). `error` is the
    conformal bound, or None unless `judged` is true and the spaces are calibrated.
    """
    is_complex = spaces.signature.complex or weights.is_complex()
    kind = torch.complex128 if is_complex else torch.float64
    if weights.is_cpu:
        size = len(weights) * family.terms.size * kind.itemsize
        memory.require(size, f"the fields of {len(weights):,} samples")
    leaves, unfamiliar = assign(spaces, family, weights)
    if leaf is not None:
        leaves = _checked(leaf, len(weights), len(spaces.facts))
    y = weights.new_empty(len(weights), family.terms.size, dtype=kind)
    for number, rows in enumerate(leaves.argsort(stable=True).split(leaves.bincount().tolist())):
        for some in rows.to(weights.device).split(256) if len(rows) else ():
            basis, own = spaces.bases.get(number, weights.device), weights[some]
            x = basis.equations.coefficients(own[:, : len(family.terms)], family.load_weights(own))
            y[some] = basis.expand(x)
    if not judged:
        return Prediction(y, leaves, unfamiliar)
    residuals = _log_residuals(family, weights, y)
    unfamiliar |= ~residuals.isfinite()
    if spaces.power is None:
        return Prediction(y, leaves, unfamiliar)
    levels = torch.tensor([facts.level for facts in spaces.facts], dtype=torch.float64)
    error = (levels[leaves] + spaces.power * residuals).exp()
    return Prediction(y, leaves, unfamiliar, error.where(~unfamiliar, torch.inf))


def _checked(leaf: Tensor, samples: int, count: int) -> Tensor:
    whole = not leaf.is_complex() and torch.equal(leaf, leaf.long().to(leaf.dtype))
    if leaf.shape != (samples,) or not whole or leaf.min() < 0 or leaf.max() >= count:
        raise InputError(f"leaf must hold a number from 0 to {count - 1} for each input")
    return leaf.to("cpu", torch.int64)


@torch.no_grad()
def _log_residuals(family: Family, weights: Tensor, y: Tensor) -> Tensor:
    count, found = max(8, _BLOCK_VALUES // y.shape[1]), []
    for own, u in zip(weights.split(count), y.split(count), strict=True):
        system = family.system(own)
        residual = system.matrix.measure(system.f.to(u.dtype), u)[:, 0]
        found.append(ratio(residual, norm(system.f)).where(residual.isfinite(), torch.inf))
    return torch.cat(found).cpu().clamp_min(1e-15).log()


@torch.no_grad()
def errors(spaces: ReducedBases, family: Family, weights: Tensor) -> tuple[Tensor, ...]:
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
    spaces: ReducedBases, validation: tuple[Tensor, ...], calibration: tuple[Tensor, ...]
) -> ReducedBases:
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

"""Instant answers for a `Family`, from its leaves alone, with a bound on their errors."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from distmono.core import memory
from distmono.core.arrays import needs_gradient, norm, ratio
from distmono.core.errors import InputError
from distmono.linalg.outputs import NO_OUTPUTS
from distmono.problems.family import Family
from distmono.reduced.bases import ReducedBases
from distmono.solvers.projection.residuals import has_a_safe_norm
from distmono.solvers.solver import Solver
from distmono.trees import Prediction, bounds

_BLOCK_VALUES = 2**22
_EXACT_RTOL = 1e-3  # of the error, which the bound needs to a digit or two
LEAST_RESIDUAL = 1e-15


class _Found(NamedTuple):
    """Samples' fields or outputs, their leaves, and their relative residuals if those are known."""

    y: Tensor
    leaf: Tensor
    residual: Tensor


def assign(bases: ReducedBases, family: Family, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's leaf, and whether some weight lies beyond its range in training."""
    own, leaves = weights[:, : len(family.terms)], torch.empty(len(weights), dtype=torch.long)
    for number, rows in bases.grouped(own.cpu()):
        leaves[rows] = bases.first_leaves[number]
        if bases.facts[number].inner_ranks:
            leaves[rows] += bases.inner.get(number, weights.device).assign(own[rows])
    return leaves, bases.chart.outside(own)


def answer(
    bases: ReducedBases,
    family: Family,
    weights: Tensor,
    judged: bool,
    leaf: Tensor | None = None,
    field: bool = True,
) -> Prediction:
    """Predict each sample by the solution at its `leaf`, or at the one that the tree picks.

    `y` is the field, (samples, unknowns), or else the outputs. It is differentiable in `weights`,
    (samples, terms). `error` is the conformal bound, or None unless `judged` is true and the bases
    are calibrated.
    """
    y, leaves, residual = _answers(bases, family, weights, judged, leaf, field)
    unfamiliar = bases.chart.outside(weights[:, : len(family.terms)])
    if not judged:
        return Prediction(y, leaves, unfamiliar)
    unfamiliar |= ~residual.isfinite()
    power = bases.power if field else bases.output_power
    if power is None:
        return Prediction(y, leaves, unfamiliar)
    levels = residual.new_tensor([one.level if field else one.output_level for one in bases.facts])
    error = (levels[_bases_of(bases, leaves)] + power * _logarithm(residual)).exp()
    return Prediction(y, leaves, unfamiliar, error.where(~unfamiliar, torch.inf))


def _answers(
    bases: ReducedBases,
    family: Family,
    weights: Tensor,
    judged: bool,
    leaf: Tensor | None,
    field: bool,
) -> _Found:
    system, count = family.system(weights), len(weights)
    width, kind = family.terms.size, system.dtype
    kind = torch.complex128 if bases.signature.complex else kind
    if not field:
        if system.outputs is None:
            raise InputError(NO_OUTPUTS)
        width, kind = system.outputs.count, torch.promote_types(kind, system.output_dtype)
    if weights.is_cpu:
        what = "fields" if field else "outputs"
        memory.require(count * width * kind.itemsize, f"the {what} of {count:,} samples")
    leaf = None if leaf is None else _checked(leaf, count, len(bases.leaf_ranks))
    y, leaves = weights.new_empty(count, width, dtype=kind), torch.empty(count, dtype=torch.long)
    residual = torch.empty(count, dtype=torch.float64)
    numbers = None if leaf is None else _bases_of(bases, leaf)
    for number, rows in bases.grouped(weights[:, : len(family.terms)], numbers):
        inside, first = bases.facts[number].inner_ranks, bases.first_leaves[number]
        every = torch.arange(count, device=weights.device)[rows]
        on_the_mesh = field or not inside
        at_a_time = max(8, _BLOCK_VALUES // family.terms.size) if on_the_mesh else count
        for some in every.split(at_a_time):
            places = some.cpu()
            if inside:
                own = None if leaf is None else leaf[places] - first
                found = _inside(bases, number, family, weights[some], own, field)
            else:
                found = _in_basis(bases, number, family, weights[some], judged, field)
            y[some], leaves[places] = found.y, first + found.leaf.cpu()
            residual[places] = found.residual.cpu()
    return _Found(y, leaves, residual)


def _inside(
    bases: ReducedBases,
    number: int,
    family: Family,
    weights: Tensor,
    leaf: Tensor | None,
    field: bool,
) -> _Found:
    """Answer at the leaves inside a basis. Gradients are those of the richest space at hand."""
    inner = bases.inner.get(number, weights.device)
    parts = weights[:, : len(family.terms)], family.load_weights(weights)
    found = inner.answer(*parts, math.inf, field, leaf)
    y = found.y
    if needs_gradient(weights):
        richest = inner.root.equations.coefficients if field else inner.estimator
        assert richest is not None
        better = richest(*parts)
        y = y + (better - better.detach())
    if field:
        y = bases.bases.get(number, weights.device).expand(y)
    return _Found(y, inner.leaves_of(found), found.residual)


def _in_basis(
    bases: ReducedBases, number: int, family: Family, weights: Tensor, judged: bool, field: bool
) -> _Found:
    """Answer in a whole basis, whose residuals are computed on the mesh if they are `judged`."""
    basis = bases.bases.get(number, weights.device)
    x = basis.equations.coefficients(weights[:, : len(family.terms)], family.load_weights(weights))
    u, residual = basis.expand(x), torch.full((len(weights),), math.nan, dtype=torch.float64)
    if judged:
        with torch.no_grad():
            system = family.system(weights)
            size = system.matrix.measure(system.f.to(u.dtype), u)[:, 0]
            is_known = size.isfinite() & has_a_safe_norm(system.f)
            residual = ratio(size, norm(system.f)).where(is_known, torch.inf)
    y = u if field or family.observer is None else family.observer(u)
    return _Found(y, torch.zeros(len(weights), dtype=torch.long), residual)


def _bases_of(bases: ReducedBases, leaves: Tensor) -> Tensor:
    return torch.searchsorted(bases.first_leaves, leaves, right=True) - 1


def _logarithm(residual: Tensor) -> Tensor:
    return residual.clamp_min(LEAST_RESIDUAL).log()


def _checked(leaf: Tensor, samples: int, count: int) -> Tensor:
    whole = not leaf.is_complex() and torch.equal(leaf, leaf.long().to(leaf.dtype))
    if leaf.shape != (samples,) or not whole or leaf.min() < 0 or leaf.max() >= count:
        raise InputError(f"leaf must hold a number from 0 to {count - 1} for each input")
    return leaf.to("cpu", torch.int64)


@torch.no_grad()
def errors(bases: ReducedBases, family: Family, weights: Tensor) -> tuple[Tensor, ...]:
    """Each prediction's basis, the logarithm of its relative residual, and its relative errors.

    The errors are the field's and then, if the family has outputs, theirs.
    """
    y, leaves, residual = _answers(bases, family, weights, True, None, True)
    system = family.system(weights).to(weights.device)
    lacking, helped = system.matrix.project(system.residual(y)), bases.leaves(system, True)
    assert helped is not None
    unguessed = helped._replace(guess=None, advice=None)
    error = Solver(system).solve_unknowns(lacking, _EXACT_RTOL, leaves=unguessed)[0]
    pairs = [(error, system.centred(y) + error)]
    if family.observer is not None:
        pairs.append((family.observer(error), family.observer(pairs[0][1])))
    relative = (ratio(norm(wrong), norm(exact)).cpu() for wrong, exact in pairs)
    return _bases_of(bases, leaves), _logarithm(residual), *relative


def calibrated(
    bases: ReducedBases, validation: tuple[Tensor, ...], calibration: tuple[Tensor, ...]
) -> ReducedBases:
    """A copy of `bases` with split conformal bounds, from the `errors` of two held-out sets.

    If the sets are too small, `bases` is returned as it is.
    """

    def by_basis(found: tuple[Tensor, ...], kind: int) -> list[bounds.Errors]:
        numbers, residuals, *relative = found
        marks = (numbers == number for number in range(len(bases.facts)))
        return [bounds.Errors(relative[kind][own], residuals[own, None]) for own in marks]

    if fields := bounds.calibrate(by_basis(validation, 0), by_basis(calibration, 0)):
        (power,), levels = fields
        facts = [replace(one, level=x) for one, x in zip(bases.facts, levels, strict=True)]
        bases = replace(bases, facts=facts, power=power)
    has_outputs = len(validation) > 3
    if has_outputs and (own := bounds.calibrate(by_basis(validation, 1), by_basis(calibration, 1))):
        (power,), levels = own
        facts = [replace(one, output_level=x) for one, x in zip(bases.facts, levels, strict=True)]
        bases = replace(bases, facts=facts, output_power=power)
    return bases

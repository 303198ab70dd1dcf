"""Fit the basis of one node of the tree by POD-greedy, to the rank that makes a solve cheapest."""

import math
import warnings
from dataclasses import asdict, dataclass, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distmono import files
from distmono.core.arrays import as_numpy, norm, ratio
from distmono.core.errors import ConvergenceWarning
from distmono.core.runner import StagedFit
from distmono.learned.reduced import costs
from distmono.learned.reduced.basis import Basis, around
from distmono.learned.reduced.coarse import LeafFacts
from distmono.learned.reduced.samples import Samples
from distmono.linalg import ALL
from distmono.solvers import System, offers
from distmono.solvers.correctors.one_factorisation import middle
from distmono.solvers.correctors.shared_factors import LANES
from distmono.solvers.greedy import Leaves
from distmono.solvers.offers import Offer
from distmono.solvers.solver import Solver

_LOOKED_AT = 192  # training systems a round, of which the worst are solved
_ERROR_RTOL = 1e-4  # An error needs few digits to show which way the basis must grow.
_FAIR = 0.03  # the most median residual of a basis that predicts
_COST = attrgetter("cost")
_PATIENCE = 3  # rounds without a cheaper solve
_SOLVES_TO_REPAY = 4096  # the most classical solves that a centre's factorisation may cost


class Merit(NamedTuple):
    """A node's facts, and the modelled cost of a validation system.

    Attributes:
        floor: The least that its children could cost: with half its rank, and every guess within
            the tolerance.
        least: The cost at the cheapest rank, however poor its predictions.
    """

    facts: LeafFacts
    cost: float
    floor: float
    least: float = math.inf


@dataclass(frozen=True, eq=False)
class BasisFit:
    """The task of fitting one node's reduced basis, of rank `most` or less.

    `share` is the fraction of the family's systems that reach the node. `stem` is the path of its
    files, less their extension.
    """

    stem: str
    training: Samples
    validation: Samples
    share: float
    rtol: float
    most: int
    seed: int

    def staged(self) -> StagedFit:
        return StagedFit(f"{self.stem}.json", self.run, self.share)

    def outcome(self) -> Merit:
        record = files.read_json(f"{self.stem}.json")
        return Merit(LeafFacts(**record.pop("facts")), **record)

    @property
    def basis_file(self) -> str:
        return f"{self.stem}.safetensors"

    def run(self, device: torch.device) -> None:
        with torch.no_grad(), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            basis, merit = _Growth(self, device).best()
        files.write_bytes(self.basis_file, basis.encoded())
        files.write_json(f"{self.stem}.json", merit._asdict() | {"facts": asdict(merit.facts)})


class _Growth:
    """The POD-greedy construction of one basis.

    Each round solves for the errors of the systems of largest residual, and adds their POD modes.
    """

    def __init__(self, fit: BasisFit, device: torch.device) -> None:
        self.fit, self.device, self.rng = fit, device, np.random.default_rng(fit.seed)
        self.validation, terms = fit.validation.system(device), fit.training.terms
        matrix, self.batch = self.validation.matrix, max(1.0, fit.share * costs.USUAL_BATCH)
        digits = -math.log10(fit.rtol)
        general = offers.offers(self.validation, samples=64)
        self.classical = min(one.cost(digits) for one in general if one.method.name != "mean")
        self.step = offers.one_factorisation_step(matrix, math.ceil(self.batch))
        useful = (
            2 * self.step < self.classical > offers.factorisation_cost(matrix) / _SOLVES_TO_REPAY
        )
        centre = terms.sum(as_numpy(middle(fit.training.matrix_weights)[0])) if useful else None
        self.method, self.digits = around(centre), 0.5 if useful else None
        products = self.validation.backend.sparse_product
        self.products = [
            [products([one], device) for one in each.matrices] for each in (terms, terms.adjoint)
        ]
        like, count = self.validation.f, len(terms)
        empty = like.new_zeros(0, terms.size), like.new_zeros(count, 0, 0)
        self.basis = Basis(*empty, like.new_zeros(len(fit.training.loads), 0), centre)

    def best(self) -> tuple[Basis, Merit]:
        fit, tried = self.fit, list[Merit]()
        most = min(fit.most, self.basis.vectors.shape[1])
        while (rank := len(self.basis.vectors)) < most:
            self._grow(min(8 if rank < 32 else 16, most - rank))
            if tried and len(self.basis.vectors) == rank:
                break
            tried.append(self._judged(measure=not tried))
            if self.finished or self._is_hopeless(tried):
                break
        fair = self._predicting(tried) or [min(tried, key=lambda one: one.facts.residual)]
        self.basis = self.basis.truncated((chosen := min(fair, key=_COST)).facts.rank)
        merit = self._judged(measure=True)
        return self.basis, merit._replace(least=merit.cost * min(map(_COST, tried)) / chosen.cost)

    def _predicting(self, tried: list[Merit]) -> list[Merit]:
        """The tried ranks that may be kept.

        A `Family`'s guesses are also its predictions, so their median residual must be small.
        """
        predicts = isinstance(self.fit.training.source, str)
        return [one for one in tried if not predicts or one.facts.residual <= _FAIR]

    def _is_hopeless(self, tried: list[Merit]) -> bool:
        """Whether no larger basis could be cheaper, or none is likely to be.

        A family with resonances gains nothing until the basis holds all their modes. So slow
        progress ends the search only for terms that were estimated from samples, and may be
        inexact.
        """
        last, cheapest = tried[-1], min(range(len(tried)), key=lambda place: tried[place].cost)
        kept = min(map(_COST, self._predicting(tried)), default=math.inf)
        if self._guess_cost() >= kept:
            return True
        falling = last.facts.residual < tried[max(0, len(tried) - 4)].facts.residual / 4
        found = not isinstance(self.fit.training.source, str)
        return found and not falling and len(tried) - cheapest > _PATIENCE

    def _guess_cost(self, ranks: float = 1, samples: float = 1) -> float:
        """The cost of a Galerkin guess and its residual norm.

        `ranks` and `samples` are factors on the present rank and batch size.
        """
        (terms, rank, _), matrix = self.basis.matrices.shape, self.validation.matrix
        guess = costs.projection(matrix, terms, int(ranks * rank), max(1, samples * self.batch))
        return guess + costs.verification(matrix)

    def _residuals(self, samples: Samples, system: System) -> tuple[Tensor, Tensor]:
        """The residuals of the Galerkin guesses, and their relative norms, (samples, 2).

        The two norms are those of `Matrix.sizes`: plain, and with the rows scaled.
        """
        residual = system.f
        if len(self.basis.vectors):
            guess = self.basis.correct(samples.matrix_weights.to(self.device), system.f)
            residual = system.residual(guess.nan_to_num_(0, 0, 0))
        return residual, ratio(system.matrix.sizes(residual), system.matrix.sizes(system.f))

    def _errors(self, system: System, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Solve `A e = residual`; return the errors and each one's centre-preconditioned steps.

        A system that another method finished counts as twice a classical solve, in steps.
        """
        leaves, count = None, len(system)
        if self.digits is not None:
            offer = Offer(self.method, 0, self.step, max(self.digits, 0.5), LANES, "mean")
            leaves = Leaves(np.zeros(count, int), offers=lambda leaf, samples: [offer])
        own = system.with_unknowns(system.matrix.project(residual))
        errors, record = Solver(own).solve_unknowns(own.f, _ERROR_RTOL, leaves=leaves)
        stayed = torch.from_numpy(record["method"] == "centre")
        return errors, record["steps"].cpu().where(stayed, 2 * self.classical / self.step)

    def _grow(self, count: int) -> None:
        training = self.fit.training
        looked_at = training.select(
            torch.from_numpy(self.rng.permutation(len(training))[:_LOOKED_AT])
        )
        system = looked_at.system(self.device)
        residual, left = self._residuals(looked_at, system)
        worst = left.amax(1).argsort(descending=True, stable=True)[: 2 * count]
        system, residual = system.select(worst), residual[worst]
        # Errors count by the residual that they leave, since that is what a solve is judged by.
        units = ratio(torch.ones(()), norm(system.f))[:, None]
        errors, images = (
            x.flatten(1) * units for x in (self._errors(system, residual)[0], residual)
        )
        strengths, mixes = (x.flip(-1) for x in torch.linalg.eigh(images @ images.mH))
        count = max(1, min(count, int((strengths > 1e-14 * strengths[0]).sum())))
        self._add(mixes[:, :count].mH @ errors.nan_to_num(0, 0, 0))

    def _add(self, new: Tensor) -> None:
        """Orthonormalise vectors against the basis, and project the terms on the larger one."""
        old, new = self.basis.vectors, ratio(new, norm(new)[:, None])
        for _ in range(2):
            factor, triangle = torch.linalg.qr((new - new @ old.mH @ old).T)
            kept = triangle.diagonal().abs() > 1e-10
            new = factor.T[kept if len(old) or kept.any() else slice(1)]
        if not len(new):
            return
        vectors, rank = torch.cat([old, new]), len(old)
        matrices = torch.nn.functional.pad(self.basis.matrices, (0, len(new), 0, len(new)))
        for matrix, forward, backward in zip(matrices, *self.products, strict=True):
            matrix[:, rank:] = (forward(new, ALL).conj() @ vectors.T).mH
            matrix[rank:, :rank] = backward(new, ALL).conj() @ old.T
        loads = (self.fit.training.loads.to(vectors).conj() @ vectors.T).conj().resolve_conj()
        self.basis = replace(self.basis, vectors=vectors, matrices=matrices, loads=loads)

    def _judged(self, measure: bool) -> Merit:
        """The present basis's facts and modelled cost on the validation systems.

        With `measure`, the digits gained by a centre-preconditioned step are measured again.
        """
        system, rank = self.validation, len(self.basis.vectors)
        residual, left = self._residuals(self.fit.validation, system)
        digits = (left.amax(1).cpu() / self.fit.rtol).log10().clamp(0, 16)
        self.finished, rest = not digits.any(), torch.full_like(digits, self.classical)
        if measure and self.digits is not None:
            steps = self._errors(system.select(slice(16)), residual[:16])[1].double().mean()
            self.digits = -math.log10(_ERROR_RTOL) / max(1.0, float(steps))
        if self.digits is not None:
            open_ = max(1, round(self.batch * float((digits > 0).double().mean())))
            step = offers.one_factorisation_step(system.matrix, open_)
            rest = rest.minimum(step * (digits / self.digits).ceil())
        else:
            rest *= (digits / -math.log10(self.fit.rtol)).clamp(0.3, 1)
        checks = 3 * costs.verification(system.matrix)
        cost = self._guess_cost() + float(((rest + checks) * (digits > 0)).mean())
        facts = LeafFacts(rank, self.digits, float(left[:, 0].median()))
        return Merit(facts, cost, self._guess_cost(1 / 2, 1 / 4))

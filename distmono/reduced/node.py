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
from distmono.core.arrays import norm, per_sample, ratio
from distmono.core.errors import ConvergenceWarning
from distmono.reduced import costs
from distmono.reduced.bases import LeafFacts
from distmono.reduced.basis import Basis, around
from distmono.reduced.reductor import Reductor
from distmono.reduced.samples import Samples
from distmono.solvers import System, offers
from distmono.solvers.attempts import Attempts
from distmono.solvers.correctors.shared_factors import LANES
from distmono.solvers.greedy import Leaves
from distmono.solvers.offers import Offer
from distmono.solvers.solver import Solver
from distmono.work.runner import StagedFit

_LOOKED_AT = 192  # training systems a round, of which the worst are solved
_ERROR_RTOL = 1e-4  # An error needs few digits to show which way the basis must grow.
_SEEN_BELOW = 1e-2  # Residuals are told apart down to this share of the tolerance.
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
        self.validation = fit.validation.system(device)
        matrix, self.batch = self.validation.matrix, max(1.0, fit.share * costs.USUAL_BATCH)
        digits = -math.log10(fit.rtol)
        general = offers.offers(self.validation, samples=64)
        self.classical = min(one.cost(digits) for one in general if one.method.name != "mean")
        self.step = offers.one_factorisation_step(matrix, math.ceil(self.batch))
        useful = (
            2 * self.step < self.classical > offers.factorisation_cost(matrix) / _SOLVES_TO_REPAY
        )
        self.reductor = Reductor(fit.training, self.validation.f.dtype, device)
        self.centre = self.reductor.centre if useful else None
        self.method, self.digits = around(self.centre), 0.5 if useful else None

    @property
    def basis(self) -> Basis:
        return self.reductor.basis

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
        chosen = min(fair, key=_COST)
        self.reductor.truncate(chosen.facts.rank)
        merit = self._judged(measure=True)
        least = merit.cost * min(map(_COST, tried)) / chosen.cost
        return replace(self.basis, centre=self.centre), merit._replace(least=least)

    def _predicting(self, tried: list[Merit]) -> list[Merit]:
        """The tried ranks that may be kept.

        A `Family`'s guesses are also its predictions, so their median residual must be small.
        """
        predicts = self.fit.training.reader.exact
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
        found = not self.fit.training.reader.exact
        return found and not falling and len(tried) - cheapest > _PATIENCE

    def _guess_cost(self, ranks: float = 1, samples: float = 1) -> float:
        """The cost of a Galerkin guess and its residual norm.

        `ranks` and `samples` are factors on the present rank and batch size.
        """
        (terms, rank, _), matrix = self.basis.equations.matrices.shape, self.validation.matrix
        guess = costs.projection(matrix, terms, int(ranks * rank), max(1, samples * self.batch))
        return guess + costs.verification(matrix)

    def _residuals(self, samples: Samples, system: System) -> tuple[Tensor, Tensor]:
        """The residuals of the basis's guesses, and their relative sizes, (samples,).

        The sizes are those by which a solve is judged, free of any datum and of the rows' scales.
        """
        guess, residual = None, system.f
        if self.reductor.rank:
            weights = samples.matrix_weights.to(self.device)
            guess = self.basis.correct(system.matrix, weights, system.f).nan_to_num_(0, 0, 0)
            residual = system.residual(guess)
        least = _SEEN_BELOW * self.fit.rtol
        digits = Attempts(system, least, None, False, False, guess, None).digits_to_go()
        return residual, least * 10 ** torch.from_numpy(digits)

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
        worst = left.argsort(descending=True, stable=True)[: 2 * count]
        rows = worst.to(self.device)
        system, residual = system.select(rows), residual[rows]
        # Errors count by the residual that they leave, since that is what a solve is judged by.
        images = system.matrix.row_scales * residual
        units = per_sample(ratio(left[worst].to(self.device), norm(images)), residual)
        errors = (units * self._errors(system, residual)[0]).flatten(1)
        images = (units * images).flatten(1)
        strengths, mixes = (x.flip(-1) for x in torch.linalg.eigh(images @ images.mH))
        count = max(1, min(count, int((strengths > 1e-14 * strengths[0]).sum())))
        self.reductor.add(mixes[:, :count].mH @ errors.nan_to_num(0, 0, 0))

    def _judged(self, measure: bool) -> Merit:
        """The present basis's facts and modelled cost on the validation systems.

        With `measure`, the digits gained by a centre-preconditioned step are measured again.
        """
        system, rank = self.validation, len(self.basis.vectors)
        residual, left = self._residuals(self.fit.validation, system)
        digits = (left / self.fit.rtol).log10().clamp(0, 16)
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
        facts = LeafFacts(rank, self.digits, float(left.median()))
        return Merit(facts, cost, self._guess_cost(1 / 2, 1 / 4))

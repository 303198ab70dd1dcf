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
from distmono.problems.weighting import extremes
from distmono.reduced.bases import BasisFacts
from distmono.reduced.samples import Samples
from distmono.solvers import System, offers
from distmono.solvers.attempts import Attempts
from distmono.solvers.correctors.shared_factors import LANES
from distmono.solvers.greedy import Leaves
from distmono.solvers.offers import Offer
from distmono.solvers.projection import costs
from distmono.solvers.projection.basis import Basis, around
from distmono.solvers.projection.hierarchy import Hierarchy
from distmono.solvers.projection.reductor import Reductor
from distmono.solvers.solver import Solver
from distmono.work.runner import StagedFit

_LOOKED_AT = 192  # training systems a round, of which the worst are solved
_ERROR_RTOL = 1e-4  # An error needs few digits to show which way the basis must grow.
_SEEN_BELOW = 1e-2  # Residuals are told apart down to this share of the tolerance.
_NEARLY_ALL = 0.9  # A basis that serves this share of the validation systems is completed.
_SPARE = 0.1  # A complete basis meets this share of the tolerance, so that its leaves have room.
_RARE = 0.005  # the share of systems that it may leave above that
_PROGRESS = 0.65  # A round must leave less than this of their share, or of the largest residual.
_CANDIDATES, _EXTREMES = 16384, 1024
_TIME_FOR_CANDIDATES = 1e9  # in the unit of `costs`
_FAIR = 0.03  # the most median residual of a basis that predicts
_COST = attrgetter("cost")
_PATIENCE = 3  # rounds without a cheaper solve
_SOLVES_TO_REPAY = 4096  # the most classical solves that a centre's factorisation may cost


class Merit(NamedTuple):
    """A node's facts, and the modelled cost of a validation system.

    Attributes:
        floor: The least that its children could cost: with half its rank, and every guess within
            the tolerance.
        served: The share of the validation systems whose guess meets the tolerance.
        residual: The median relative residual of those guesses.
        least: The cost at the cheapest rank, however poor its predictions.
    """

    facts: BasisFacts
    cost: float
    floor: float
    served: float
    residual: float
    least: float = math.inf


@dataclass(frozen=True, eq=False)
class BasisFit:
    """The task of fitting one node's reduced basis, of rank `most` or less.

    `share` is the fraction of the family's systems that reach the node. `stem` is the path of its
    files, less their extension. A `Family`'s basis may go on to the rank `most_shared` if it then
    serves all the node's systems, so that every leaf below can lie inside it.
    """

    stem: str
    training: Samples
    validation: Samples
    share: float
    rtol: float
    most: int
    most_shared: int
    seed: int

    def staged(self) -> StagedFit:
        return StagedFit(f"{self.stem}.json", self.run, self.share)

    def outcome(self) -> Merit:
        record = files.read_json(f"{self.stem}.json")
        return Merit(BasisFacts(**record.pop("facts")), **record)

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
        is_repaid = offers.factorisation_cost(matrix) < _SOLVES_TO_REPAY * self.classical
        useful = is_repaid and 2 * self.step < self.classical
        loads = fit.training.loads.to(self.validation.dtype)
        self.reductor = Reductor(fit.training.matrices(device), loads, fit.training.reader.exact)
        self.centre = self.reductor.centre if useful else None
        self.method, self.digits = around(self.centre), 0.5 if useful else None

    @property
    def basis(self) -> Basis:
        return self.reductor.basis

    def best(self) -> tuple[Basis, Merit]:
        fit, tried = self.fit, list[Merit]()
        self._search(tried, fit.most)
        if fit.most_shared > fit.most and self._could_serve_all(tried):
            self._search(tried, fit.most_shared)
        can_hold_leaves = self.reductor.rank <= fit.training.largest_inner_rank
        if tried[-1].served >= _NEARLY_ALL and can_hold_leaves:
            self._complete(fit.most_shared)
            merit = self._judged(measure=True)
            merit = merit._replace(floor=merit.cost, least=merit.cost)
        else:
            tried = [one for one in tried if one.facts.rank <= fit.most]
            fair = self._predicting(tried) or [min(tried, key=lambda one: one.residual)]
            chosen = min(fair, key=_COST)
            self.reductor.truncate(chosen.facts.rank)
            merit = self._judged(measure=True)
            merit = merit._replace(least=merit.cost * min(map(_COST, tried)) / chosen.cost)
        return replace(self.basis, centre=self.centre), merit

    def _search(self, tried: list[Merit], most: int) -> None:
        """Grow the basis towards the rank `most`, and add the merit of each step to `tried`."""
        most = min(most, self.fit.training.terms.size)
        while (rank := self.reductor.rank) < most:
            count = min(8 if rank < 32 else max(16, rank // 8), most - rank)
            self._grow(self._drawn(self.fit.training, _LOOKED_AT), count)
            if tried and self.reductor.rank == rank:
                break
            tried.append(self._judged(measure=not tried))
            if tried[-1].served == 1 or self._is_hopeless(tried):
                break

    def _could_serve_all(self, tried: list[Merit]) -> bool:
        """Whether a basis that has reached the rank `most` should meet `rtol` by `most_shared`.

        Each doubling of the rank is expected to gain at least the digits that the last one did.
        """
        fit, last = self.fit, tried[-1]
        if last.facts.rank < fit.most or last.served >= _NEARLY_ALL:
            return False
        half = min(tried, key=lambda one: abs(one.facts.rank - fit.most / 2))
        gained = math.log(half.residual / last.residual)
        needed = math.log(last.residual / (_SPARE * fit.rtol))
        return needed < gained * math.log2(fit.most_shared / fit.most)

    def _complete(self, most: int) -> None:
        """Grow the basis until it serves even the rare systems, with some tolerance to spare.

        One sample in a thousand that went to the mesh would cost more than all the others. So
        thousands are tried in each round, by residuals that need no mesh.
        """
        fit, training = self.fit, self.fit.training
        most = min(most, training.largest_inner_rank)
        rare = extremes(training.family.weighting, _EXTREMES, fit.seed) if fit.share == 1 else None
        last_share, last_largest, last_rank = math.inf, math.inf, 0
        while (rank := self.reductor.rank) < min(most, training.terms.size):
            inner = Hierarchy.spanning(self.basis, self.reductor.typical, training.loads, None)
            count = int(_TIME_FOR_CANDIDATES / costs.verified_answer(inner.root))
            tried = self._drawn(training, min(_CANDIDATES, max(_EXTREMES, count)))
            if rare is not None:
                tried = replace(tried, weights=torch.cat([tried.weights, rare]))
            left = inner.answer(tried.matrix_weights, tried.shares, math.inf, False).judged
            left = left.nan_to_num(0, 0)  # No basis can serve a singular matrix.
            missed = (left > _SPARE * fit.rtol).nonzero()[:, 0]
            share, largest = len(missed) / len(left), float(left.max())
            if share < _RARE and largest < fit.rtol / 2:
                break
            if share > _PROGRESS * last_share and largest > _PROGRESS * last_largest:
                # Round-off keeps some residuals from falling, so the last vectors were wasted.
                self.reductor.truncate(last_rank if last_largest < fit.rtol else rank)
                break
            count = min(max(4, rank // 6), most - rank)
            # The very worst are alike, so some others that missed go with them.
            worst = left.topk(min(len(left), count // 2 + 1)).indices
            others = missed[self.rng.permutation(len(missed))[: 3 * count // 2]]
            self._grow(tried.select(torch.cat([worst, others]).unique()), count)
            last_share, last_largest, last_rank = share, largest, rank

    def _predicting(self, tried: list[Merit]) -> list[Merit]:
        """The tried ranks that may be kept.

        A `Family`'s guesses are also its predictions, so their median residual must be small.
        """
        predicts = self.fit.training.reader.exact
        return [one for one in tried if not predicts or one.residual <= _FAIR]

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
        falling = last.residual < tried[max(0, len(tried) - 4)].residual / 4
        is_inexact = not self.fit.training.reader.exact
        return is_inexact and not falling and len(tried) - cheapest > _PATIENCE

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
        digits = Attempts(system, least, guess=guess).digits_to_go()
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

    def _drawn(self, samples: Samples, count: int) -> Samples:
        return samples.select(torch.from_numpy(self.rng.permutation(len(samples))[:count]))

    def _grow(self, looked_at: Samples, count: int) -> None:
        """Add up to `count` vectors, from the errors of the worst of the systems `looked_at`."""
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
        rest = torch.full_like(digits, self.classical)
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
        return Merit(
            facts=BasisFacts(rank, self.digits),
            cost=cost,
            floor=self._guess_cost(1 / 2, 1 / 4),
            served=float((digits == 0).double().mean()),
            residual=float(left.median()),
        )

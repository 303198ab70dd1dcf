"""What solves learn without a model, and keep for the next: methods' set-ups, rates and a basis."""

import math
import threading
import warnings
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core import memory
from distmono.core.errors import ConvergenceWarning
from distmono.linalg import Affine, Matrix, Sparse, take
from distmono.solvers import offers
from distmono.solvers.attempts import Attempts
from distmono.solvers.batch import Assistance
from distmono.solvers.begun import ONLINE, Begun
from distmono.solvers.correctors.shared_factors import LANES
from distmono.solvers.method import Method
from distmono.solvers.offers import Offer
from distmono.solvers.outputs import Verified, verified_record
from distmono.solvers.projection.estimator import Estimator, InverseOf, Invert, fit_estimator
from distmono.solvers.projection.hierarchy import is_compiled
from distmono.solvers.projection.listed import as_family
from distmono.solvers.projection.online import Glance, OnlineBasis, Query, Reply
from distmono.solvers.projection.outlook import FEWEST_SYSTEMS
from distmono.solvers.system import System

FEWEST_BESIDE_A_MODEL = 512
"""A smaller batch is left to a model that helps it at all."""

_CALLS_EXPECTED = 1024  # the fewest systems that a sequence of calls is expected to bring
_CALLS_TO_COME = 4  # the systems that are expected for each one that it has brought
_PRICES_KEPT = 32
_FEW_DIGITS = 3


class Knowledge:
    """What the solves of one family, or of one pattern, share. A copy starts with none of it.

    Attributes:
        most_bytes: The memory within which its basis grows.
        rates: The digits a step that the router has seen each iterative method gain.
        sequence: How many systems have come one call after another, with new weights in each.
    """

    def __init__(self, most_bytes: int = 2 << 30) -> None:
        self.most_bytes = most_bytes
        self.rates: dict[str, float] = {}
        self.sequence = 0
        self._methods: dict[str, Method] = {}
        self._prices: dict[tuple[Any, ...], list[Offer]] = {}
        self._analysis: Any = None
        self._online: OnlineBasis | None = None
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Knowledge, (self.most_bytes,)

    @property
    def nbytes(self) -> int:
        return 0 if self._online is None else self._online.nbytes

    def offers(self, system: System, solves: int, samples: int) -> list[Offer]:
        """Price the methods that suit a batch. One that was offered before keeps its analysis."""
        matrix = system.matrix
        is_family = isinstance(matrix, Affine)  # Then the weights hardly change the prices.
        key = solves, samples, matrix.samples == 1, system.dtype, system.device
        with self._lock, torch.no_grad():
            if is_family and key in self._prices:
                return self._prices[key]
            if isinstance(matrix, Sparse):
                matrix.cache.setdefault("analysis", self._analysis)
            found = [
                one._replace(method=self._methods.setdefault(one.method.name, one.method))
                for one in offers.offers(system, solves, samples)
            ]
            if isinstance(matrix, Sparse):
                self._analysis = matrix.cache["analysis"]
            if is_family and len(self._prices) < _PRICES_KEPT:
                self._prices[key] = found
            return found

    def fields(
        self, system: System, assistance: Assistance, rtol: float, u: Tensor, inverse: InverseOf
    ) -> Begun | None:
        """Write into `u` the fields that a learned basis gives, or return None if none pays."""
        if not leaves_room_to_learn(assistance, system, rtol):
            return None
        reply = self._fields(system, rtol, u, inverse)
        # A model's guesses and correctors are worth more than a basis that serves few.
        if reply is None or (assistance.leaves and reply.converged.mean() < 0.5):
            return None
        record = verified_record(torch.from_numpy(reply.residual), np.full(len(u), ONLINE))
        return Begun(record, reply.converged, reply.answered)

    def _fields(self, system: System, rtol: float, u: Tensor, inverse: InverseOf) -> Reply | None:
        """A list of matrices is only guessed at, since its terms are not known to be exact."""
        if (
            isinstance(system.matrix, Sparse)
            and is_compiled(system.device)
            and (family := as_family(system))
        ):
            reply = Knowledge()._answer(family, rtol, True, u, inverse)
            if reply is None:
                return None
            return reply._replace(converged=np.zeros(len(system), bool))
        if not self._suits(system):
            return None
        return self._answer(system, rtol, True, u, inverse)

    def outputs(self, system: System, rtol: float, inverse: InverseOf) -> Verified | None:
        """The outputs that a basis gives, or None if none is worth trying."""
        if system.needs_gradient or not self._suits(system):
            return None
        assert system.outputs is not None
        like = torch.empty(0, dtype=system.output_dtype)
        y = memory.empty((len(system), system.outputs.count), like)
        if (reply := self._answer(system, rtol, False, y, inverse)) is None:
            return None
        assert self._online is not None
        basis, shares = self._online.basis, system.shares
        assert shares is not None

        @cache
        def estimator() -> Estimator:
            order = torch.from_numpy(np.random.default_rng(0).permutation(len(system)))
            return fit_estimator(basis, system.select(order), partial(_quiet, inverse), 0)

        def refined(rows: Tensor) -> Tensor:
            return estimator()(system.matrix.parts[0][rows], take(shares, rows))

        residual, converged = torch.from_numpy(reply.residual), torch.from_numpy(reply.converged)
        method = torch.zeros(len(system), dtype=torch.long)
        return Verified(y, residual, converged, method, (ONLINE,), refined)

    def at_once(self, table: np.ndarray, rtol: float) -> Glance | None:
        """Answer a few rows of weights and shares, if the basis serves them all as it is."""
        found = None if self._online is None else self._online.at_once(table, rtol)
        if found is not None:
            self.sequence += len(table)
        return found

    def _suits(self, system: System) -> bool:
        is_family = isinstance(system.matrix, Affine) and system.shares is not None
        is_worth_trying = self._online is not None or self._horizon(system) >= FEWEST_SYSTEMS
        return is_family and is_worth_trying and is_compiled(system.device)

    def _horizon(self, system: System) -> int:
        """How many systems are expected, in this call and in later ones."""
        if not self.sequence:
            return len(system)
        return max(len(system), _CALLS_EXPECTED, _CALLS_TO_COME * self.sequence)

    def _answer(
        self, system: System, rtol: float, field: bool, out: Tensor, inverse: InverseOf
    ) -> Reply | None:
        matrices, loads, shares = system.matrix, system.loads, system.shares
        assert isinstance(matrices, Affine)
        assert loads is not None
        assert shares is not None
        with self._lock:
            if self._online is None or self._online.loads.dtype != system.dtype:
                self._online = OnlineBasis(
                    matrices, loads.to(system.dtype), system.outputs, self.most_bytes
                )
            online = self._online
        priced = self.offers(system, 1, min(len(system), 64))
        classical = min(offer.cost(max(1.0, -math.log10(rtol))) for offer in priced)

        def inverse_of(own: Matrix, f: Tensor) -> Invert:
            return _quiet(inverse, system.with_unknowns(f, own))

        horizon = self._horizon(system)
        asked = Query(matrices, shares, rtol, field, out, horizon, classical, inverse_of)
        reply = online.answer(asked)
        if (floating := matrices.floats_more()) is not None:
            reply.converged[floating] = False
        return reply if reply.answered.any() else None


@torch.no_grad()
def leaves_room_to_learn(assistance: Assistance, system: System, rtol: float) -> bool:
    """Whether a batch has no other help, or only guesses that lack a few digits.

    That is so where a model was trained for a looser tolerance. Its bases have then shown that a
    small one serves the family, and a large batch would repay learning one.
    """
    start, _, method, leaves = assistance
    if start is not None or method is not None:
        return False
    if leaves is None:
        return True
    if leaves.guess is None or leaves.fields is None or len(system) < FEWEST_BESIDE_A_MODEL:
        return False
    leaf = int(leaves.of_samples[0])
    rows = np.flatnonzero(leaves.of_samples == leaf)
    some = system.select(torch.from_numpy(rows[:: max(1, len(rows) // LANES)][:LANES]))
    tried = Attempts(some, rtol, guess=leaves.guess(leaf, some, rtol))
    return bool(tried.unfinished().mean() > 0.5 and np.median(tried.digits_to_go()) <= _FEW_DIGITS)


def _quiet(inverse: InverseOf, system: System) -> Invert:
    """An inverse that leaves the null space out of `f`, and does not warn of a missed tolerance."""
    invert = inverse(system)

    def quietly(f: Tensor, rtol: float) -> Tensor:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return invert(system.matrix.project(f), rtol)

    return quietly

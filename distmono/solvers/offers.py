"""The built-in methods that suit a batch, and a model of what each would cost.

Costs are nanoseconds a sample, from the table in `costs`. On a GPU they pass through `gpu_costs`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distmono.core.arrays import as_numpy
from distmono.core.errors import InputError
from distmono.linalg import Affine, Matrix, Sparse
from distmono.solvers import gpu_costs
from distmono.solvers.correctors.algebraic import Aggregates, AlgebraicMultigrid, is_network
from distmono.solvers.correctors.direct import Direct, LeastSquares
from distmono.solvers.correctors.fill import Fill, fill, is_counted
from distmono.solvers.correctors.incomplete import ILU
from distmono.solvers.correctors.multigrid import MULTIGRID, roughness
from distmono.solvers.correctors.one_factorisation import (
    OneFactorisation,
    digits_a_step,
    is_fused,
    is_inverted,
    middle,
)
from distmono.solvers.correctors.shared_factors import LANES, SharedFactors
from distmono.solvers.correctors.transform import MOST_COUPLED_MODES, Transform, resonant_modes
from distmono.solvers.costs import CACHE, COSTS, ONE_LANE, TRIANGLES_SETUP, Costs, Gpu, arithmetic
from distmono.solvers.method import Fused, Method
from distmono.solvers.system import System

TRANSFORM = Method([Transform()], max_steps=300, name="transform")
AMG = Method([AlgebraicMultigrid()], max_steps=500, name="amg")
_AMG_IN_GMRES = replace(AMG, update="gmres")
AGGREGATION = Aggregates().method()
# The other matrices of a batch need not be like the first, by which it is judged.
_LENIENT_AGGREGATION = Aggregates(strict=False).method()
# One step solves; any more refine, or mend the factors of a singular matrix.
DIRECT = Method([Direct()], update="plain", max_steps=4, name="direct")
LEAST_SQUARES = Method([LeastSquares()], update="plain", max_steps=1, name="least-squares")

# The digits that a step is expected to gain, until the router has seen the method on the batch.
_EXACT = 16.0
_BY_TRANSFORM, _BY_COUPLED_MODES, _BY_TOO_FEW_MODES = 8.0, 0.8, 0.05
_BY_MULTIGRID, _BY_MULTIGRID_IF_ANISOTROPY_VARIES = 1.0, 0.03
_SLOWING = 1.3  # the power of 1 + `roughness` by which multigrid's steps grow
_BY_AGGREGATION = 0.25
_BY_AMG, _BY_AMG_IF_NOT_DOMINANT = 0.6, 0.3
_BY_ILU_AT_MOST, _BY_ILU_ON_ONE_LEVEL = 1.0, 25.0


class Offer(NamedTuple):
    """A method with its predicted costs and convergence rate, for the router to choose from.

    Attributes:
        setup: The cost of the set-up, per sample. `step` is that of one step.
        digits: How many decimal digits a step should take off the residual norm.
        lanes: How many samples the method works on at once. The costs assume that all are filled.
        instead_of: For a model's offer, the name of a general one that it would always beat, and so
            replaces.
    """

    method: Method
    setup: float
    step: float
    digits: float
    lanes: int = 1
    instead_of: str | None = None

    @property
    def exact(self) -> bool:
        return self.digits == _EXACT

    def cost(self, digits: float) -> float:
        return self.setup + self.step * math.ceil(digits / self.digits)


def shared_factors() -> Method:
    """Return a new "factors" method, which is sparse LU of several matrices at a time.

    Each solver needs its own, since it keeps the symbolic analysis of a pattern.
    """
    factors = SharedFactors()
    return Fused([factors], update="plain", max_steps=4, name="factors", kernel=factors.at_once)


def named(name: str, system: System) -> Method:
    """Return the built-in method `name`.

    With no other method to hand over to, an iteration is allowed more steps than usual.
    """
    methods = {
        one.name: replace(one, max_steps=1000)
        for one in (MULTIGRID, TRANSFORM, AGGREGATION, AMG, ILU)
    }
    methods |= {one.name: one for one in (DIRECT, shared_factors())}
    if name == "mean":
        if not isinstance(system.matrix, Affine):
            raise InputError('the method "mean" needs the systems of a Family')
        return replace(_around_the_mean(system.matrix), max_steps=1000)
    if name not in methods:
        raise InputError(f"unknown method {name!r}; use auto, learned, mean, {', '.join(methods)}")
    return methods[name]


def _around_the_mean(matrix: Affine) -> Method:
    return OneFactorisation(lambda: matrix.with_parts([middle(matrix.weights)])).method("mean")


def factorisation_cost(matrix: Matrix) -> float:
    """Return the predicted cost of factorising one of the matrices with SuperLU."""
    return arithmetic(matrix.dtype) * _superlu(matrix.size, fill(matrix), COSTS)


def _superlu(n: int, factor: Fill, costs: Costs) -> float:
    return costs.superlu_unknown * n + costs.superlu_operation * factor.operations


def one_factorisation_step(matrix: Matrix, samples: int, costs: Costs = COSTS) -> float:
    """Return the cost per sample of a Krylov step preconditioned by one shared factorisation."""
    n, stored, slowness = matrix.size, matrix.stored_entries, arithmetic(matrix.dtype)
    in_torch = costs.gmres_unknown * n + costs.step_entry * stored
    if is_inverted(matrix):
        passes = slowness * gpu_costs.streaming(in_torch, Gpu.STEP_LAUNCHES, samples)
        return passes + gpu_costs.moving(matrix, n**2) / samples + gpu_costs.products(matrix, n**2)
    lanes = LANES * math.ceil(samples / LANES) / samples  # for each sample, with the empty ones
    solve = lanes * (costs.triangles_fill * fill(matrix).entries + costs.triangles_unknown * n)
    if gpu_costs.applies(matrix):
        rest = gpu_costs.through_the_host(matrix, samples)
    elif is_fused(matrix):
        rest = lanes * costs.fused_step * stored
    else:
        rest = in_torch + costs.gmres_call / samples
    return slowness * (solve + rest)


def iteration(system: System) -> Method:
    """Return the cheapest iterative method for the batch, to combine with learned correctors.

    Methods that rest on a complete factorisation are left out.
    """
    iterative = [one for one in offers(system) if not one.exact and one.method.name != "mean"]
    return min(iterative, key=lambda offer: offer.cost(8)).method


def offers(
    system: System, solves: int = 1, samples: int | None = None, costs: Costs = COSTS
) -> list[Offer]:
    """Return the methods that suit the batch, with their predicted costs on its device.

    Set-up costs are amortised over `solves` solves of `samples` samples, by default the whole
    batch.
    """
    samples = samples or len(system)
    found = list(_Pricing(system, solves, samples, costs).offers())
    if gpu_costs.applies(system.matrix):
        return [_on_a_gpu(offer, system, samples) for offer in found]
    return found


def _on_a_gpu(offer: Offer, system: System, samples: int) -> Offer:
    if offer.method.name == "mean":  # `one_factorisation_step` knows its device.
        return offer
    if offer.method not in (MULTIGRID, TRANSFORM):
        return offer._replace(step=offer.step + gpu_costs.through_the_host(system.matrix, samples))
    launches = system.backend.cycle_launches if offer.method is MULTIGRID else Gpu.STEP_LAUNCHES
    return offer._replace(
        setup=gpu_costs.streaming(offer.setup, launches, samples),
        step=gpu_costs.streaming(offer.step, launches, samples),
    )


class _Pricing:
    """The methods' offers for a batch on one CPU core, judged by its first matrix."""

    def __init__(self, system: System, solves: int, samples: int, costs: Costs) -> None:
        self.system, self.solves, self.samples, self.costs = system, solves, samples, costs
        self.matrix, self.first = system.matrix, system.matrix.select(slice(1))
        self.n, self.stored = self.first.size, self.first.stored_entries
        self.factor = fill(self.first)
        self.is_shared = self.matrix.samples == 1
        self.uses = solves * samples if self.is_shared else solves  # of one matrix's set-up
        self.slowness = arithmetic(system.dtype)
        self.in_torch = costs.step_unknown * self.n + costs.step_entry * self.stored

    def offers(self) -> Iterator[Offer]:
        matrix, first = self.matrix, self.first
        yield self._direct()
        if matrix.shares_pattern and not (self.is_shared and self._needs_pivots):
            yield self._factors()
        if isinstance(matrix, Affine) and not self.is_shared:
            yield self._mean(matrix)
        if matrix.grid and matrix.symmetric:
            if self.system.is_uniform:
                yield self._transform()
            elif not matrix.definite:
                yield self._coupled_transform()
            if not matrix.definite:
                return
            yield self._multigrid()
        elif not first.symmetric or not self._is_one_signed:
            yield self._ilu()
        if is_network(first):
            yield self._aggregation()
        if (matrix.grid and matrix.definite) or self._is_one_signed:
            yield self._amg()

    @cached_property
    def _rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The diagonal entries and the `magnitudes` of the first matrix's rows that have any."""
        first = self.first
        if isinstance(first, Sparse):
            diagonal, magnitudes = first.survey(0)[:2]
        else:
            diagonal, magnitudes = as_numpy(first.diagonal()), as_numpy(first.magnitudes)
        filled = magnitudes != 0
        return diagonal[filled], magnitudes[filled]

    @cached_property
    def _is_one_signed(self) -> bool:
        diagonal = self._rows[0].real
        return bool(diagonal.min(initial=1) > 0 or diagonal.max() < 0)

    @property
    def _is_dominant(self) -> bool:
        diagonal, magnitudes = self._rows
        return bool((magnitudes <= (2 + 1e-13) * abs(diagonal)).all())

    @property
    def _needs_pivots(self) -> bool:
        if self.matrix.grid:
            return False
        return not self._rows[0].all() or self.first.balance is not None

    def _offer(self, method: Method, setup: float, step: float, digits: float) -> Offer:
        """Make an offer from the real costs of one matrix's set-up and of one sample's step."""
        return Offer(method, self.slowness * setup / self.uses, self.slowness * step, digits)

    def _direct(self) -> Offer:
        step = self.in_torch + self.costs.superlu_solve * self.factor.entries
        setup = self.costs.superlu_call + _superlu(self.n, self.factor, self.costs)
        return self._offer(DIRECT, setup, step, _EXACT)

    def _factors(self) -> Offer:
        costs, (entries, operations) = self.costs, self.factor
        triangles, lanes = 1 if self.first.symmetric else 2, min(LANES, self.samples)
        setup = triangles * (
            costs.factors_unknown * self.n
            + costs.factors_operation * operations
            + costs.factors_fill * entries
        )
        is_alone = self.is_shared or self.samples == 1
        size = 8 * triangles * entries * (1 if is_alone else LANES)
        setup = ONE_LANE * setup if is_alone else setup
        setup += costs.factors_call + costs.factors_memory * max(0, size - CACHE)
        if not is_alone:
            setup /= lanes
        if not is_counted(self.first):
            analysis = costs.analysis_unknown * self.n + costs.analysis_fill * entries
            # It reads only the pattern, and so is no slower for complex matrices.
            setup += analysis / self.slowness / min(self.matrix.samples, self.samples)
        solve = costs.factors_solve / lanes
        if is_alone:  # A pass over one matrix's factors serves eight vectors in the time of two.
            solve = costs.lone_factors_solve * min(2, lanes) / lanes
        step = costs.check_unknown * self.n + costs.step_entry * self.stored + solve * entries
        return self._offer(shared_factors(), setup, step, _EXACT)._replace(lanes=lanes)

    def _mean(self, matrix: Affine) -> Offer:
        factorisation = self.slowness * TRIANGLES_SETUP * _superlu(self.n, self.factor, self.costs)
        return Offer(
            _around_the_mean(matrix),
            setup=factorisation / (self.solves * self.samples),
            step=one_factorisation_step(self.first, self.samples, self.costs),
            digits=digits_a_step(matrix.weights),
            lanes=min(LANES, self.samples),
        )

    @property
    def _transform_step(self) -> float:
        return self.in_torch + self.costs.transform_step * self.n * sum(self.matrix.shape)

    def _transform(self) -> Offer:
        setup = self.costs.transform_setup * max(self.matrix.shape) ** 2
        return self._offer(TRANSFORM, setup, self._transform_step, _BY_TRANSFORM)

    def _coupled_transform(self) -> Offer:
        costs, resonant = self.costs, resonant_modes(self.system)
        modes = min(resonant, MOST_COUPLED_MODES)
        setup = (
            costs.coupling_pair * modes**2
            + costs.coupling_factors * modes**3
            + costs.coupling_unknown * self.n
        )
        step = (
            self._transform_step + costs.coupling_step * self.n + costs.coupling_call / self.samples
        )
        digits = _BY_COUPLED_MODES if resonant < MOST_COUPLED_MODES else _BY_TOO_FEW_MODES
        return self._offer(TRANSFORM, setup, step, digits)

    def _multigrid(self) -> Offer:
        setup = self.uses * self.costs.multigrid_setup * self.stored  # Each use builds the levels.
        step = self.costs.multigrid_step * len(self.matrix.shape) * self.stored
        digits = _BY_MULTIGRID / (1 + roughness(self.matrix)) ** _SLOWING
        if self.system.has_varying_anisotropy:
            digits = min(digits, _BY_MULTIGRID_IF_ANISOTROPY_VARIES)
        return self._offer(MULTIGRID, setup, step, digits)

    def _ilu(self) -> Offer:
        costs = self.costs
        setup = self.solves * (costs.ilu_call + costs.ilu_setup * self.stored)
        # A step carries information across a few levels of the graph, however many it has.
        levels = self.n / self.first.width
        digits = min(_BY_ILU_AT_MOST, _BY_ILU_ON_ONE_LEVEL / levels)
        return self._offer(ILU, setup, costs.ilu_step * self.stored, digits)

    def _aggregation(self) -> Offer:
        costs = self.costs
        setup = costs.aggregation_call + costs.aggregation_setup * self.stored
        step = costs.aggregation_step * self.stored
        return self._offer(_LENIENT_AGGREGATION, setup, step, _BY_AGGREGATION)

    def _amg(self) -> Offer:
        costs, first = self.costs, self.first
        setup = costs.amg_call + costs.amg_setup * self.stored
        step = self.in_torch + costs.amg_step * self.stored
        if first.grid or self._is_dominant:
            return self._offer(AMG, setup, step, _BY_AMG)
        # To find out whether such a matrix is definite would take a factorisation.
        return self._offer(_AMG_IN_GMRES, setup, step, _BY_AMG_IF_NOT_DOMINANT)

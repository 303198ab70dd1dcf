"""The built-in methods that suit a batch, and a model of what each would cost.

Costs are nanoseconds a sample on one core of a recent CPU. They are worked out from the matrix and
never read from a clock, so a solve makes the same choices every time. Only their ratios matter.
On a GPU they pass through `gpu_costs`.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from distmono.core.errors import InputError
from distmono.linalg import Affine, Matrix
from distmono.solvers import gpu_costs
from distmono.solvers.correctors.algebraic import Aggregates, AlgebraicMultigrid, is_network
from distmono.solvers.correctors.direct import Direct, LeastSquares, fill
from distmono.solvers.correctors.incomplete import ILU
from distmono.solvers.correctors.multigrid import MULTIGRID
from distmono.solvers.correctors.one_factorisation import (
    OneFactorisation,
    digits_a_step,
    is_fused,
    is_inverted,
    middle,
)
from distmono.solvers.correctors.shared_factors import LANES, SharedFactors
from distmono.solvers.correctors.transform import MOST_COUPLED_MODES, Transform, resonant_modes
from distmono.solvers.method import Fused, Method
from distmono.solvers.system import System

TRANSFORM = Method([Transform()], max_steps=300, name="transform")
AMG = Method([AlgebraicMultigrid()], max_steps=500, name="amg")
AGGREGATION = Method([Aggregates()], max_steps=500, name="aggregation")
# One step solves; any more refine, or mend the factors of a singular matrix.
DIRECT = Method([Direct()], update="plain", max_steps=4, name="direct")
LEAST_SQUARES = Method([LeastSquares()], update="plain", max_steps=1, name="least-squares")

_EXACT = 16.0  # digits a step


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
    return _slowness(matrix) * (1400 * matrix.size + 0.7 * fill(matrix)[1])


def one_factorisation_step(matrix: Matrix, samples: int) -> float:
    """Return the cost per sample of a Krylov step preconditioned by one shared factorisation."""
    n, stored = matrix.size, matrix.stored_entries
    empty = LANES * math.ceil(samples / LANES) / samples
    if is_inverted(matrix):
        passes = gpu_costs.streaming(55 * n + 2 * stored, gpu_costs.STEP_LAUNCHES, samples)
        reading = gpu_costs.streaming(0.1 * matrix.dtype.itemsize * n**2, 0, 1) / samples
        return _slowness(matrix) * passes + reading + gpu_costs.products(matrix, n**2)
    solve = empty * (0.19 * fill(matrix)[0] + 3 * n)
    rest = empty * 0.1 * stored if is_fused(matrix) else 55 * n + 2 * stored + 1e5 / samples
    if gpu_costs.applies(matrix):
        rest = gpu_costs.through_the_host(matrix, samples)
    return (4 if matrix.dtype.is_complex else 1) * solve + _slowness(matrix) * rest


def _slowness(matrix: Matrix) -> float:
    return 2.5 if matrix.dtype.is_complex else 1.0


def iteration(system: System) -> Method:
    """Return the cheapest iterative method for the batch, to combine with learned correctors.

    Methods that rest on a complete factorisation are left out.
    """
    iterative = [one for one in offers(system) if not one.exact and one.method.name != "mean"]
    return min(iterative, key=lambda offer: offer.cost(8)).method


def offers(system: System, solves: int = 1, samples: int | None = None) -> list[Offer]:
    """Return the methods that suit the batch, with their predicted costs on its device.

    Set-up costs are amortised over `solves` solves of `samples` samples, by default the whole
    batch.
    """
    samples = samples or len(system)
    found = _offers(system, solves, samples)
    return (
        [_on_a_gpu(o, system, samples) for o in found]
        if gpu_costs.applies(system.matrix)
        else found
    )


def _on_a_gpu(offer: Offer, system: System, samples: int) -> Offer:
    if offer.method.name == "mean":  # `one_factorisation_step` knows its device.
        return offer
    if offer.method not in (MULTIGRID, TRANSFORM):
        return offer._replace(step=offer.step + gpu_costs.through_the_host(system.matrix, samples))
    launches = (
        system.backend.cycle_launches if offer.method is MULTIGRID else gpu_costs.STEP_LAUNCHES
    )
    setup, step = (gpu_costs.streaming(cost, launches, samples) for cost in offer[1:3])
    return offer._replace(setup=setup, step=step)


def _offers(system: System, solves: int, samples: int) -> list[Offer]:
    """Return the methods that suit the batch, priced for one CPU core."""
    matrix, first = system.matrix, system.matrix.select(slice(1))
    n, shared = matrix.size, matrix.samples == 1
    reuse = solves * (samples if shared else 1)
    slow = 2.5 if system.f.is_complex() else 1.0
    stored = first.stored_entries
    entries, operations = fill(first)
    passes = 25 * n + 2 * stored  # of a step that is not part of one kernel

    def offer(method: Method, setup: float, step: float, digits: float) -> Offer:
        return Offer(method, slow * setup / reuse, slow * step, digits)

    pivoted = factorisation_cost(first) / _slowness(first)
    found = [offer(DIRECT, pivoted, passes + 3 * entries, _EXACT)]
    if matrix.shares_pattern and (not shared or samples >= LANES):
        sides, lanes = 2 - first.symmetric, min(LANES, samples)
        setup = sides * (300 * n + 0.8 * operations + 8 * entries) / (1 if shared else lanes)
        analysis = 0 if isinstance(matrix, Affine) else 900 * n + 10 * entries
        setup += analysis / slow / min(matrix.samples, samples)
        factors = offer(shared_factors(), setup, passes + 12 * entries / lanes, _EXACT)
        found.append(factors._replace(lanes=lanes))
    if isinstance(matrix, Affine) and not shared:
        setup, step = (
            slow * 1.5 * pivoted / (solves * samples),
            one_factorisation_step(first, samples),
        )
        rate = digits_a_step(matrix.weights)
        found.append(Offer(_around_the_mean(matrix), setup, step, rate, min(LANES, samples)))
    if matrix.grid and matrix.symmetric:
        products = 0.04 * n * sum(matrix.shape)
        if system.is_uniform:
            found.append(
                offer(TRANSFORM, 0.02 * max(matrix.shape) ** 2, passes + products, _EXACT / 2)
            )
        elif not matrix.definite:
            modes = resonant_modes(system)
            coupled, digits = (
                min(modes, MOST_COUPLED_MODES),
                0.8 if modes < MOST_COUPLED_MODES else 0.05,
            )
            setup = 30 * coupled**2 + 0.015 * coupled**3 + 50 * n
            found.append(offer(TRANSFORM, setup, passes + 30 * n + products, digits))
        if not matrix.definite:
            return found
        # Its levels are built again for each solve.
        digits = 0.03 if system.has_varying_anisotropy else 1.0
        found.append(offer(MULTIGRID, 3 * stored * reuse, 0.7 * len(matrix.shape) * stored, digits))
    elif not first.symmetric or not _one_signed(first):
        # Krylov steps carry information a level of the graph at a time, and ILU several.
        digits = min(1.0, 25 * first.width / n)
        found.append(offer(ILU, (2e6 + 8 * stored) * solves, 4 * stored, digits))
    if is_network(first):
        # The other matrices of the batch need not be like the first.
        lenient = replace(AGGREGATION, correctors=[Aggregates(strict=False)])
        found.append(offer(lenient, 2e6 + 80 * stored, passes + 6 * stored, 0.25))
    if (matrix.grid and matrix.definite) or _one_signed(first):
        # To find out whether any other matrix is definite would take a factorisation.
        known = matrix.grid or (first.magnitudes <= (2 + 1e-13) * first.diagonal().abs()).all()
        method = AMG if known else replace(AMG, update="gmres")
        found.append(offer(method, 4e6 + 350 * stored, passes + 25 * stored, 0.6))
    return found


def _one_signed(matrix: Matrix) -> bool:
    diagonal = matrix.diagonal().real.where(matrix.magnitudes != 0, math.nan)
    return not (diagonal <= 0).any() or not (diagonal >= 0).any()

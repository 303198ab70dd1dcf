"""The built-in methods that suit a batch, and a model of what each would cost.

Costs are nanoseconds a sample on one core of a recent CPU. They are worked out from the matrix and
never read from a clock, so a solve makes the same choices every time. Only their ratios matter.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from distmono.core.errors import InputError
from distmono.linalg import Matrix
from distmono.solvers.correctors.algebraic import Aggregates, AlgebraicMultigrid, is_network
from distmono.solvers.correctors.direct import Direct, LeastSquares, fill
from distmono.solvers.correctors.incomplete import ILU
from distmono.solvers.correctors.multigrid import MULTIGRID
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
    """A method, the costs of its set-up and of a step, and the digits that a step should gain."""

    method: Method
    setup: float
    step: float
    digits: float

    @property
    def exact(self) -> bool:
        return self.digits == _EXACT

    def cost(self, digits: float) -> float:
        return self.setup + self.step * math.ceil(digits / self.digits)


def shared_factors() -> Method:
    """Each solver has its own, since it keeps the analysis of a pattern."""
    factors = SharedFactors()
    return Fused([factors], update="plain", max_steps=4, name="factors", kernel=factors.at_once)


def named(name: str) -> Method:
    """A method asked for by name. With no other to hand over to, it may take longer."""
    methods = {
        one.name: replace(one, max_steps=1000)
        for one in (MULTIGRID, TRANSFORM, AGGREGATION, AMG, ILU)
    }
    methods |= {one.name: one for one in (DIRECT, shared_factors())}
    if name not in methods:
        raise InputError(f"unknown method {name!r}; use auto, learned, {', '.join(methods)}")
    return methods[name]


def iteration(system: System) -> Method:
    """The cheapest method that is not a factorisation, whose steps can mix with learned ones."""
    iterative = [offer for offer in offers(system) if not offer.exact]
    return min(iterative, key=lambda offer: offer.cost(8)).method


def offers(system: System, solves: int = 1) -> list[Offer]:
    """What suits the batch, if its set-up will serve that many `solves`."""
    matrix, first = system.matrix, system.matrix.select(slice(1))
    n, shared = matrix.size, matrix.samples == 1
    reuse = solves * (len(system) if shared else 1)
    slow = 2.5 if system.f.is_complex() else 1.0
    stored = n * (2 * len(matrix.shape) + 1) if matrix.grid else first.to_scipy().nnz
    entries, operations = fill(first)
    passes = 25 * n + 2 * stored  # of a step that is not part of one kernel

    def offer(method: Method, setup: float, step: float, digits: float) -> Offer:
        return Offer(method, slow * setup / reuse, slow * step, digits)

    found = [offer(DIRECT, 1400 * n + 0.7 * operations, passes + 3 * entries, _EXACT)]
    if matrix.shares_pattern and (not shared or len(system) >= LANES):
        sides, lanes = 2 - first.symmetric, min(LANES, len(system))
        setup = sides * (300 * n + 0.8 * operations + 8 * entries) / (1 if shared else lanes)
        setup += (900 * n + 10 * entries) / slow / matrix.samples
        found.append(offer(shared_factors(), setup, passes + 12 * entries / lanes, _EXACT))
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
        found.append(offer(AGGREGATION, 2e6 + 80 * stored, passes + 6 * stored, 0.25))
    if (matrix.grid and matrix.definite) or _one_signed(first):
        # To find out whether any other matrix is definite would take a factorisation.
        known = matrix.grid or (first.magnitudes <= (2 + 1e-13) * first.diagonal().abs()).all()
        method = AMG if known else replace(AMG, update="gmres")
        found.append(offer(method, 4e6 + 350 * stored, passes + 25 * stored, 0.6))
    return found


def _one_signed(matrix: Matrix) -> bool:
    diagonal = matrix.diagonal().real.where(matrix.magnitudes != 0, math.nan)
    return not (diagonal <= 0).any() or not (diagonal >= 0).any()

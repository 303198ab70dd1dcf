"""The estimate of the error in a reduced solution's outputs, by the adjoint-weighted residual."""

from dataclasses import dataclass

import torch
from torch import Tensor

from distmono.core.arrays import norm, ratio
from distmono.reduced.basis import Basis
from distmono.reduced.projected import Projected, promoted
from distmono.reduced.reductor import Reductor
from distmono.reduced.samples import Samples
from distmono.solvers.solver import Solver

_SYSTEMS = 32  # that are solved for each kind of vector
_MOST_OUTPUTS = 3  # Beyond this many, the adjoint solutions get no more vectors.
_ERROR_RTOL, _ADJOINT_RTOL = 1e-3, 1e-6


@dataclass(frozen=True, eq=False)
class Estimator:
    """A family's outputs in a space that is richer than a basis, and holds the adjoint solutions.

    Let z be the adjoint solution in this space, and r the residual of a solution u in the basis.
    Then `z* r` equals these outputs less those of u, so that difference is the adjoint-weighted
    residual. The space's vectors are not needed for it, and are not kept.
    """

    equations: Projected
    outputs: Tensor

    def __call__(self, weights: Tensor, shares: Tensor) -> Tensor:
        x, outputs = promoted(self.equations.coefficients(weights, shares), self.outputs)
        return x @ outputs.T


def fit_estimator(basis: Basis, training: Samples, seed: int) -> Estimator | None:
    """Enrich `basis` by some of its errors, by derivatives of solutions, and by adjoint solutions.

    The derivatives make the estimator's gradients good for a weight that training never varied.
    Returns None if the family has no outputs.
    """
    outputs, device = training.family.observer, basis.vectors.device
    if outputs is None:
        return None
    generator = torch.Generator().manual_seed(seed)
    reductor = Reductor(training, basis.vectors.dtype, device)
    reductor.add(basis.vectors)

    def mixes(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float64, generator=generator).to(device)

    some = training.select(slice(_SYSTEMS))
    system, weights = some.system(device), some.matrix_weights.to(device)
    u, solver = basis.correct(system.matrix, weights, system.f), Solver(system)
    changed = system.matrix.with_parts([weights * mixes(*weights.shape)])
    solver.expected_solves = 2
    for f, rtol in [(system.residual(u), _ERROR_RTOL), (changed.apply(u), _ADJOINT_RTOL)]:
        reductor.add(solver.invert(system.matrix.project(f.nan_to_num(0, 0, 0)), rtol))

    # Least squares has other adjoint equations, whose solutions would add little.
    if not basis.equations.least_squares:
        count = _SYSTEMS * min(outputs.count, _MOST_OUTPUTS)
        system = training.select(slice(-count, None)).system(device)
        f = outputs.adjoint(mixes(len(system), outputs.count).to(u.dtype))
        adjoint = system.with_unknowns(f, system.matrix.adjoint())
        f = adjoint.matrix.project(ratio(f, norm(f)[:, None]))
        reductor.add(Solver(adjoint).invert(f, _ADJOINT_RTOL))
    return Estimator(reductor.basis.equations, outputs(reductor.basis.vectors).T)

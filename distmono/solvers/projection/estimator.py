"""The estimate of the error in a reduced solution's outputs, by the adjoint-weighted residual."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from distmono.core.arrays import norm, ratio
from distmono.linalg import Affine, Matrix
from distmono.solvers.projection.basis import Basis
from distmono.solvers.projection.projected import Projected, promoted
from distmono.solvers.projection.reductor import Reductor
from distmono.solvers.projection.residuals import row_scales
from distmono.solvers.system import System

Invert = Callable[[Tensor, float], Tensor]
"""`invert(f, rtol)` solves on the mesh with one batch's matrices, for (samples, unknowns)."""

InverseOf = Callable[[System], Invert]
"""`inverse(system)` gives that for a batch. Its set-up, such as factors, is kept between solves."""

_SYSTEMS, _MOST_SYSTEMS = 32, 128  # that are solved for each kind of vector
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


@torch.no_grad()
def fit_estimator(basis: Basis, system: System, inverse: InverseOf, seed: int) -> Estimator:
    """Enrich `basis` by some of its errors, by derivatives of solutions, and by adjoint solutions.

    `system` is a batch of a family with outputs, in random order. The derivatives make the
    estimator's gradients good even for a weight that the batch never varies.
    """
    outputs, loads, matrices = system.outputs, system.loads, system.matrix
    assert outputs is not None
    assert loads is not None
    assert isinstance(matrices, Affine)
    generator = torch.Generator().manual_seed(seed)
    reductor = Reductor(matrices, loads.to(basis.vectors.dtype))
    reductor.add(basis.vectors)
    scales = row_scales(reductor.typical)

    def mixes(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float64, generator=generator).to(system.device)

    def mixture(parts: Iterable[Tensor]) -> Tensor:
        """A random sum for each sample, in which every part counts alike, whatever its weight."""
        shares = (ratio(mixes(len(part), 1), norm(scales * part)[:, None]) * part for part in parts)
        return reduce(torch.add, shares)

    def enough_for(parts: int) -> System:
        """Enough samples for their mixtures to span so many parts, repeated if they are few."""
        count = min(max(_SYSTEMS, 2 * parts), _MOST_SYSTEMS)
        return system.select(torch.arange(count, device=system.device) % len(system))

    def add_solutions(batch: System, matrix: Matrix, f: Tensor, rtol: float) -> None:
        f = matrix.project(ratio(f, norm(f)[:, None]).nan_to_num(0, 0, 0))
        reductor.add(inverse(batch.with_unknowns(f, matrix))(f, rtol).to(basis.vectors.dtype))

    some = system.select(slice(_SYSTEMS))
    u = basis.correct(some.matrix, some.matrix.parts[0], some.f)
    add_solutions(some, some.matrix, some.residual(u), _ERROR_RTOL)

    # The derivative by a weight solves for that term's image of u, or for that term of f.
    some = enough_for(len(matrices.terms))
    u = basis.correct(some.matrix, some.matrix.parts[0], some.f)
    add_solutions(some, some.matrix, mixture(term(u) for term in reductor.terms), _ADJOINT_RTOL)
    if len(loads) > 1:
        some = enough_for(len(loads))
        each = (load.to(u).expand(len(some), -1) for load in loads)
        add_solutions(some, some.matrix, mixture(each), _ADJOINT_RTOL)

    # Least squares has other adjoint equations, whose solutions would add little.
    if not basis.equations.least_squares:
        some = system.select(slice(-_SYSTEMS * min(outputs.count, _MOST_OUTPUTS), None))
        f = outputs.adjoint(mixes(len(some), outputs.count).to(u.dtype))
        if not u.is_complex():  # Complex outputs of a real field weigh it by both of their parts.
            f = f.real + f.imag if f.is_complex() else f
        add_solutions(some, some.matrix.adjoint(), f, _ADJOINT_RTOL)
    return Estimator(reductor.basis.equations, outputs(reductor.basis.vectors).T)

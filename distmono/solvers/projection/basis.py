"""A reduced basis on the mesh, and the two correctors that it offers to the router."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import scipy.sparse
import torch
from torch import Tensor

from distmono import backends
from distmono.core.devices import CPU
from distmono.files import tensors
from distmono.linalg import Matrix, Rows, Sparse, take
from distmono.solvers.correctors.one_factorisation import OneFactorisation
from distmono.solvers.method import Method
from distmono.solvers.projection.projected import Projected, inner_products
from distmono.solvers.state import Correct
from distmono.solvers.system import System

_COMPRESSED = ("data", "indices", "indptr")


@dataclass(eq=False)
class Basis:
    """A reduced basis, with the family's equations projected on it.

    Attributes:
        vectors: The basis, (rank, unknowns).
        centre: The matrix at the centre of the systems that it serves, if its factors are worth
            having. They are made when first needed, and go when the basis is dropped from memory.
        scales: If the equations are those of least squares, the scales of the rows, (unknowns,).
        subspaces: The vectors of some nodes of a tree inside it, once they have been formed.
    """

    vectors: Tensor
    equations: Projected
    centre: scipy.sparse.csr_array | None = None
    scales: Tensor | None = None
    around_centre: Method = field(init=False)
    subspaces: dict[int, Tensor] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.around_centre = around(self.centre)

    def encoded(self) -> bytes:
        equations = self.equations
        parts = {"vectors": self.vectors, "matrices": equations.matrices, "loads": equations.loads}
        if self.scales is not None:
            parts["scales"] = self.scales
        if self.centre is not None:
            parts |= {name: torch.from_numpy(getattr(self.centre, name)) for name in _COMPRESSED}
        return tensors.encoded(parts)

    @classmethod
    def decoded(cls, content: bytes, device: torch.device) -> "Basis":
        parts, centre = tensors.decoded(content), None
        if "indptr" in parts:
            arrays = tuple(parts.pop(name).numpy() for name in _COMPRESSED)
            centre = scipy.sparse.csr_array(arrays, parts["vectors"].shape[1:] * 2)
            centre.check_format(full_check=True)
        parts = {name: part.to(device) for name, part in parts.items()}
        equations = Projected(parts["matrices"], parts["loads"], "scales" in parts)
        return cls(parts["vectors"], equations, centre, parts.get("scales"))

    def truncated(self, rank: int) -> "Basis":
        return replace(self, vectors=self.vectors[:rank], equations=self.equations.truncated(rank))

    def expand(self, coefficients: Tensor) -> Tensor:
        """The fields, (samples, unknowns), that have these coefficients, (samples, rank)."""
        return coefficients @ self.vectors.to(coefficients.dtype)

    def correct(self, matrix: Matrix, weights: Tensor, residual: Tensor) -> Tensor:
        """Solve in the basis for any right-hand sides, (samples, *shape).

        `weights` are those of `matrix`, which has one for each sample or one for all.
        """
        tested = residual
        if self.scales is not None:
            tested = matrix.adjoint().apply(self.scales.square() * residual)
        distinct = tested if tested.stride(0) else tested[:1]
        loads = inner_products(distinct.flatten(1), self.vectors).expand(len(residual), -1)
        return self.expand(self.equations.solve(weights, loads)).view(residual.shape)


def around(centre: scipy.sparse.csr_array | None) -> Method:
    """The Krylov method that is preconditioned by a factorisation of the matrix `centre`."""
    factors = OneFactorisation(lambda: Sparse.of(centre, CPU, backends.for_device(CPU)))
    return factors.method("centre")


@dataclass(frozen=True)
class Projection:
    """A corrector that solves in a basis. `read` gives a batch's weights."""

    basis: Callable[[torch.device], Basis]
    read: Callable[[System], Tensor]

    def prepare(self, system: System) -> Correct:
        basis, weights = self.basis(system.device), self.read(system).to(system.device)
        weights = weights[:1] if system.matrix.samples == 1 else weights

        def correct(residual: Tensor, rows: Rows) -> Tensor:
            return basis.correct(system.matrix.select(rows), take(weights, rows), residual)

        return correct

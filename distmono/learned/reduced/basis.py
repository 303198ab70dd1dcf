"""The expert at a leaf of a family's tree: a reduced basis, and the matrix at the leaf's centre."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import scipy.sparse
import torch
from torch import Tensor

from distmono import backends
from distmono.core.devices import CPU
from distmono.files import tensors
from distmono.linalg import Rows, Sparse, take
from distmono.solvers import Correct, Method, System
from distmono.solvers.correctors.one_factorisation import OneFactorisation


@dataclass(eq=False)
class Basis:
    """An orthonormal reduced basis, with the Galerkin projection of each of the family's terms.

    Attributes:
        vectors: The basis, (rank, unknowns). The projected terms are `matrices`,
            (terms, rank, rank), and `loads`, (terms of f, rank).
        centre: The matrix at the leaf's centre, if its factors are worth having. They are made when
            they are first needed, and go when the leaf is dropped from memory.
    """

    vectors: Tensor
    matrices: Tensor
    loads: Tensor
    centre: scipy.sparse.csr_array | None = None
    around_centre: Method = field(init=False)

    def __post_init__(self) -> None:
        self.around_centre = around(self.centre)

    def encoded(self) -> bytes:
        parts = {name: getattr(self, name) for name in ("vectors", "matrices", "loads")}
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
        return cls(**{name: part.to(device) for name, part in parts.items()}, centre=centre)

    @cached_property
    def _symmetric(self) -> bool:
        skew, sizes = (
            x.abs().amax((1, 2)) for x in (self.matrices - self.matrices.mT, self.matrices)
        )
        return bool((skew <= 1e-12 * sizes).all())

    def truncated(self, rank: int) -> "Basis":
        matrices = self.matrices[:, :rank, :rank].contiguous()
        return Basis(self.vectors[:rank], matrices, self.loads[:, :rank], self.centre)

    def solve(self, weights: Tensor, loads: Tensor) -> Tensor:
        """The Galerkin solutions, (samples, unknowns), for right-hand sides already projected.

        `weights` is (samples, terms) and `loads` is (samples, rank). Either may be one row for all
        the samples.
        """
        kind = torch.promote_types(weights.dtype, loads.dtype)
        kind = torch.promote_types(kind, self.matrices.dtype)
        terms, weights, loads = (x.to(kind) for x in (self.matrices, weights, loads))
        small = backends.for_device(loads.device).dense_solve(
            terms, weights, loads, self._symmetric
        )
        return small @ self.vectors.to(kind)

    def correct(self, weights: Tensor, residual: Tensor) -> Tensor:
        """The Galerkin solutions for any right-hand sides, (samples, *shape)."""
        flat = (residual if residual.stride(0) else residual[:1]).flatten(1)
        loads = (flat.conj() @ self.vectors.to(flat.dtype).T).conj()
        return self.solve(weights, loads.expand(len(residual), -1)).view(residual.shape)


_COMPRESSED = ("data", "indices", "indptr")


def around(centre: scipy.sparse.csr_array | None) -> Method:
    """The Krylov method preconditioned by a factorisation of a leaf's centre matrix."""
    return OneFactorisation(lambda: Sparse.of(centre, CPU, backends.for_device(CPU))).method(
        "centre"
    )


@dataclass(frozen=True)
class Projection:
    """A corrector that is the Galerkin solve in a leaf's basis. `read` gives a batch's weights."""

    basis: Callable[[torch.device], Basis]
    read: Callable[[System], Tensor]

    def prepare(self, system: System) -> Correct:
        basis, weights = self.basis(system.device), self.read(system).to(system.device)
        weights = weights[:1] if system.matrix.samples == 1 else weights

        def correct(residual: Tensor, rows: Rows) -> Tensor:
            return basis.correct(take(weights, rows), residual)

        return correct

"""All that a leaf needs to answer a sample and to verify the answer, with no vector of the mesh."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from distmono.solvers.projection.projected import Projected


@dataclass(frozen=True, eq=False)
class ReducedModel:
    """A family's equations, outputs and residuals in a subspace of a `Basis`.

    Attributes:
        outputs: The outputs of each vector of the subspace, (outputs, rank).
        coordinates: Each of those vectors in the `Basis`, (its rank, rank).
        triangles: The `residuals.triangles_of` those vectors.
        terms: How many terms the family's matrix has.
    """

    equations: Projected
    outputs: Tensor
    coordinates: Tensor
    triangles: Tensor
    terms: int

    @property
    def rank(self) -> int:
        return self.equations.rank

    @property
    def nbytes(self) -> int:
        return self.equations.matrices.nbytes + self.coordinates.nbytes + self.triangles.nbytes // 2

    @property
    def _loads(self) -> int:
        return self.triangles.shape[1] - self.rank * self.terms

    def view(self, field: bool) -> Tensor:
        """The map from coefficients to the outputs or, for a `field`, to those of the `Basis`."""
        return self.coordinates if field else self.outputs

    def images(self) -> Tensor:
        """The triangles' columns for `A_q v_j`, as (2, rows, vectors, terms)."""
        return self.triangles[:, :, self._loads :].unflatten(2, (self.rank, self.terms))

    @cached_property
    def _by_vector(self) -> Tensor:
        """The `images` with a row for each vector, so that one product combines them."""
        return self.images().permute(2, 0, 1, 3).reshape(self.rank, -1)

    def inside(self, z: Tensor) -> Self:
        """The model of the subspace whose vectors have the coefficients `z`, (new, rank)."""
        by_vector = (z @ self._by_vector).view(len(z), 2, -1, self.terms)
        images = by_vector.permute(1, 2, 0, 3).flatten(2)
        columns = torch.cat([self.triangles[:, :, : self._loads], images], 2)
        triangles = torch.stack([torch.linalg.qr(one, mode="r").R for one in columns])
        views = self.outputs @ z.T.to(self.outputs.dtype), self.coordinates @ z.T
        return type(self)(self.equations.inside(z), *views, triangles, self.terms)

    def truncated(self, rank: int) -> Self:
        """The model of the first `rank` vectors."""
        m = self._loads + rank * self.terms
        views = self.outputs[:, :rank], self.coordinates[:, :rank]
        triangles = self.triangles[:, :m, :m].clone()
        return type(self)(self.equations.truncated(rank), *views, triangles, self.terms)

    def tensors(self) -> dict[str, Tensor]:
        """The model as named tensors. The triangles go without their zeros."""
        return {
            "matrices": self.equations.matrices,
            "loads": self.equations.loads,
            "outputs": self.outputs,
            "coordinates": self.coordinates,
            "triangles": self.triangles[:, _upper(self.triangles)],
        }

    @classmethod
    def restore(cls, parts: Mapping[str, Tensor], terms: int, least_squares: bool) -> Self:
        equations = Projected(parts["matrices"], parts["loads"], least_squares)
        loads = len(equations.loads) // (terms if least_squares else 1)
        m = loads + equations.rank * terms
        triangles = parts["triangles"].new_zeros(2, m, m)
        triangles[:, _upper(triangles)] = parts["triangles"]
        return cls(equations, parts["outputs"], parts["coordinates"], triangles, terms)


def _upper(triangles: Tensor) -> Tensor:
    """Mark the entries on and above the diagonal."""
    return torch.ones_like(triangles[0], dtype=torch.bool).triu()

"""The systems that reduced bases are trained on, and their terms."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from distmono import backends
from distmono.core.errors import InputError
from distmono.linalg import Affine, Rows, Terms
from distmono.problems import sources
from distmono.problems.family import Family
from distmono.reduced.weights import OwnWeights, Reader, decompose
from distmono.solvers import System
from distmono.solvers.projection.residuals import largest_rank


@dataclass(frozen=True, eq=False)
class Samples:
    """A set of systems, given by their affine terms and their `weights`, (samples, terms).

    A `Family`'s systems are assembled when they are needed. Any others are held in `origin`.

    Attributes:
        loads: The terms of the right-hand side, (terms, unknowns).
        reader: Gives the weights of further systems.
    """

    terms: Terms
    loads: Tensor
    reader: Reader
    weights: Tensor
    origin: Family | System

    @classmethod
    def of(cls, source: sources.Source, count: int, seed: tuple[int, ...]) -> "Samples":
        if isinstance(source, Family):
            count = count if source.weights is None else min(count, len(source.weights))
            weights = source.weighting.weights(source.weighting.draw(count, sources.own_seed(seed)))
            return cls(source.terms, source.loads, OwnWeights(source.terms.digest), weights, source)
        system = source if isinstance(source, System) else sources.draw(source, count, seed)
        if isinstance(matrix := system.matrix, Affine):
            weights = matrix.weights.detach().cpu().expand(len(system), -1)
            own = OwnWeights(matrix.terms.digest)
            return cls(matrix.terms, system.problem.loads, own, weights, system)
        if not matrix.shares_pattern or (matrix.grid is None and matrix.samples == 1):
            raise InputError("reduced bases need a Family, or systems on a grid or of one pattern")
        terms, loads, reader = decompose(system)
        return cls(terms, loads, reader, reader.read(system)[0], system)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def matrix_weights(self) -> Tensor:
        return self.weights[:, : len(self.terms)]

    def matrices(self, device: torch.device) -> Affine:
        return Affine(self.terms, self.matrix_weights.to(device), backends.for_device(device))

    @property
    def family(self) -> Family:
        assert isinstance(self.origin, Family)
        return self.origin

    @property
    def largest_inner_rank(self) -> int:
        """The largest basis that can hold an `InnerTree`; zero unless the origin is a `Family`."""
        if not isinstance(self.origin, Family):
            return 0
        return largest_rank(len(self.terms), len(self.loads))

    @property
    def shares(self) -> Tensor:
        """The weights of the terms of a `Family`'s `f`, (samples or 1, loads)."""
        return self.family.load_weights(self.weights)

    def select(self, rows: Rows) -> Self:
        origin = self.origin.select(rows) if isinstance(self.origin, System) else self.origin
        return replace(self, weights=self.weights[rows], origin=origin)

    def system(self, device: torch.device) -> System:
        own = self.origin if isinstance(self.origin, System) else self.origin.system(self.weights)
        return own.to(device)

"""A family of systems as combinations of a few fixed ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import scipy.linalg
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy, norm, ratio
from distmono.solvers import System

_MOST_TERMS = 24
_EXTRA_PROBES = 96
_SAMPLES = 96


@dataclass(frozen=True, eq=False)
class Weights:
    """Reads how much of each term is in a system, from a hundred or so of its numbers.

    A system's numbers are its faces, its shift and its `f`, end to end. Reading so few costs next
    to nothing, so neither does turning down a system from outside the family.

    Attributes:
        probes: The places that are read. `scales` brings the numbers there to order one.
        terms: The terms' scaled numbers at those places, (terms, probes).
        allowed: The largest misfit that a system of the family is expected to have.
    """

    probes: Tensor
    scales: Tensor
    terms: Tensor
    allowed: Tensor

    def read(self, system: System) -> tuple[Tensor, Tensor]:
        """Each system's weights, (samples, terms), and whether it belongs to the family."""
        weights, misfit = self._fit(system)
        return weights, misfit <= self.allowed.item()

    def _fit(self, system: System) -> tuple[Tensor, Tensor]:
        columns, start = [], 0
        for part in _parts(system):
            stop = start + math.prod(part.shape[1:])
            places = self.probes[(self.probes >= start) & (self.probes < stop)] - start
            found = part.movedim(0, -1)[torch.unravel_index(places, part.shape[1:])].T
            columns.append(found.to("cpu", self.terms.dtype).expand(len(system), -1))
            start = stop
        values = torch.cat(columns, 1) * self.scales
        weights = values @ torch.linalg.pinv(self.terms)
        return weights, ratio(norm(values - weights @ self.terms), norm(values))

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor]) -> "Weights":
        return cls(*(tensors[name] for name in ("probes", "scales", "terms", "allowed")))


def decompose(system: System) -> tuple[System, Weights]:
    """The terms of a family, as a batch of systems, and the reader of their weights.

    The terms are the family's principal components. They are exact if the family has a few
    parameters that enter its matrices polynomially, and otherwise only an approximation.
    """
    some = system.select(slice(_SAMPLES))
    parts = [part.expand(len(some), *part.shape[1:]) for part in _parts(some)]
    sizes = [part[0].numel() for part in parts]
    typical = torch.stack([part.abs().square().mean().sqrt() for part in parts])
    scales = torch.where(typical > 0, 1 / typical, 1).repeat_interleave(torch.tensor(sizes))
    numbers = torch.cat([part.flatten(1).to(system.f.dtype) for part in parts], 1) * scales
    _, strengths, terms = torch.linalg.svd(numbers, full_matrices=False)
    terms = terms[: min(_MOST_TERMS, int((strengths > 1e-12 * strengths[0]).sum()))]

    # Pivoting picks places that tell the terms apart (Q-DEIM); more, at random, expose strangers.
    pivots = scipy.linalg.qr(as_numpy(terms), mode="r", pivoting=True)[1][: len(terms)]
    extra = torch.randint(len(scales), (_EXTRA_PROBES,), generator=torch.Generator().manual_seed(0))
    probes = torch.cat([torch.from_numpy(pivots), extra]).unique()
    weights = Weights(probes, scales[probes], terms[:, probes], torch.zeros(()))
    allowed = 1.5 * weights._fit(system)[1].quantile(0.99) + 1e-9

    pieces = (terms / scales).split(sizes, dim=1)
    *own, f = (x.reshape(-1, *part.shape[1:]) for x, part in zip(pieces, parts, strict=True))
    matrix = system.matrix.with_parts(own)
    return some.select(slice(1)).with_unknowns(f, matrix), replace(weights, allowed=allowed)


def _parts(system: System) -> list[Tensor]:
    return [part.detach() for part in (*system.matrix.parts, system.f)]

"""Reading a system's weights: a `Family`'s systems carry them, and others' are fitted.

For systems on a grid, or a list of matrices, the terms are first found from samples.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol

import scipy.sparse
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy, norm, ratio
from distmono.linalg import Affine, Sparse, Terms
from distmono.linalg.decomposition import interpolating_terms
from distmono.solvers import System
from distmono.trees.familiar import Envelopes, Probe, usual_limit

_MOST_TERMS = 24
_EXTRA_PROBES = 96
_SAMPLES = 96
_ROUND_OFF = 1e-12


class Reader(Protocol):
    """The way from a system to the weights of the terms on which bases were trained.

    Attributes:
        exact: Whether the terms give the systems exactly, so that a solution in a basis is a
            prediction in its own right.
    """

    exact: ClassVar[bool]

    def suits(self, system: System) -> bool:
        """Whether weights can be read from this kind of system."""

    def read(self, system: System) -> tuple[Tensor, Tensor]:
        """Each system's weights, (samples, terms), and whether it belongs to the family."""

    def describe(self) -> dict[str, Any]: ...
    def tensors(self) -> dict[str, Tensor]: ...


def restored_reader(record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Reader:
    """Rebuild a reader from what its `describe` and `tensors` returned."""
    if record["terms"]:
        return OwnWeights(record["terms"])
    return FittedWeights(*(tensors[field.name] for field in fields(FittedWeights)))


@dataclass(frozen=True)
class OwnWeights:
    """Reads the weights that a `Family`'s systems carry. `digest` identifies the terms."""

    digest: str

    exact: ClassVar[bool] = True

    def suits(self, system: System) -> bool:
        return isinstance(system.matrix, Affine) and system.matrix.terms.digest == self.digest

    def read(self, system: System) -> tuple[Tensor, Tensor]:
        weights = system.matrix.parts[0].detach().expand(len(system), -1)
        return weights, torch.ones(len(system), dtype=torch.bool)

    def describe(self) -> dict[str, Any]:
        return {"terms": self.digest}

    def tensors(self) -> dict[str, Tensor]:
        return {}


@dataclass(frozen=True, eq=False)
class FittedWeights:
    """Finds a system's weights by gappy least squares on about a hundred of its entries.

    The entries are those of the matrix's parts and of `f`, end to end. Reading so few makes it
    cheap to turn down a system from outside the family, by the mixture's test of familiarity.

    Attributes:
        probes: The indices of the entries that are read. `scales` brings those entries to order
            one.
        terms: The terms' scaled entries at those indices, (terms, probes).
        allowed: The largest relative least-squares residual expected of a system of the family.
    """

    probes: Tensor
    scales: Tensor
    terms: Tensor
    allowed: Tensor

    exact: ClassVar[bool] = False

    def suits(self, system: System) -> bool:
        return system.matrix.shares_pattern

    def read(self, system: System) -> tuple[Tensor, Tensor]:
        values = self._probed(system)
        leaf = torch.zeros(len(values), dtype=torch.long)
        strange = Envelopes.unbounded(self._probe, self.allowed).outside(self._read(values), leaf)
        return values @ torch.linalg.pinv(self.terms), ~strange

    @cached_property
    def _probe(self) -> Probe:
        basis = torch.linalg.qr(self.terms.T).Q.T
        real = _real(torch.cat([basis, 1j * basis]) if basis.is_complex() else basis)
        return Probe(real.new_zeros(()), real.new_ones(()), real)

    def _read(self, values: Tensor) -> Tensor:
        return self._probe.read(_real(ratio(values, norm(values)[:, None])))

    def _probed(self, system: System) -> Tensor:
        columns, start = [], 0
        for part in _parts(system):
            stop = start + math.prod(part.shape[1:])
            places = self.probes[(self.probes >= start) & (self.probes < stop)] - start
            found = part.movedim(0, -1)[torch.unravel_index(places, part.shape[1:])].T
            columns.append(found.to("cpu", self.terms.dtype).expand(len(system), -1))
            start = stop
        # A stranger may lack a part, such as the one that held cells bring.
        missing = columns[0].new_zeros(len(system), int((self.probes >= start).sum()))
        return torch.cat([*columns, missing], 1) * self.scales

    def describe(self) -> dict[str, Any]:
        return {"terms": None}

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def decompose(system: System) -> tuple[Terms, Tensor, FittedWeights]:
    """The terms of the matrices, those of `f`, (terms, unknowns), and the reader of their weights.

    They span the family's principal components. They are exact if the family has a few
    parameters that enter its matrices polynomially, and otherwise only an approximation.
    """
    some = system.select(slice(_SAMPLES))
    parts = [part.expand(len(some), *part.shape[1:]) for part in _parts(some)]
    sizes = [part[0].numel() for part in parts]
    typical = torch.stack([part.abs().square().mean().sqrt().cpu() for part in parts])
    scales = torch.where(typical > 0, 1 / typical, 1).repeat_interleave(torch.tensor(sizes))
    numbers = torch.cat([part.flatten(1).to("cpu", system.f.dtype) for part in parts], 1) * scales
    terms, pivots = interpolating_terms(numbers, _MOST_TERMS, _ROUND_OFF)

    # More places than the pivots, at random, expose strangers.
    extra = torch.randint(len(scales), (_EXTRA_PROBES,), generator=torch.Generator().manual_seed(0))
    probes = torch.cat([pivots, extra]).unique()
    weights = FittedWeights(probes, scales[probes], terms[:, probes], torch.zeros(()))
    allowed = usual_limit(weights._read(weights._probed(system))[:, -1], 1.5) + 1e-9

    pieces = (terms / scales).split(sizes, dim=1)
    *own, f = (x.reshape(-1, *part.shape[1:]) for x, part in zip(pieces, parts, strict=True))
    if isinstance(system.matrix, Sparse):
        pattern = system.matrix.to_scipy()
        indices = pattern.indices, pattern.indptr
        each = [scipy.sparse.csr_array((x, *indices), pattern.shape) for x in as_numpy(own[0])]
    else:
        matrix = system.matrix.with_parts([part.to(system.device) for part in own])
        each = [matrix.to_scipy(term) for term in range(len(terms))]
    return Terms(each), f.flatten(1), replace(weights, allowed=allowed)


def _real(rows: Tensor) -> Tensor:
    return torch.view_as_real(rows.contiguous()).flatten(1) if rows.is_complex() else rows


def _parts(system: System) -> list[Tensor]:
    matrix = system.matrix
    own = [matrix.compressed().values] if isinstance(matrix, Sparse) else matrix.parts
    return [part.detach() for part in (*own, system.f)]

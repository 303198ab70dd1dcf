"""The affine decomposition of a family: its systems as weighted sums of a few fixed terms."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property

import scipy.linalg
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy, norm, ratio
from distmono.mixture.familiar import Envelopes, Probe, usual_limit
from distmono.solvers import System

_MOST_TERMS = 24
_EXTRA_PROBES = 96
_SAMPLES = 96


@dataclass(frozen=True, eq=False)
class Weights:
    """Finds a system's weights by gappy least squares on about a hundred of its entries.

    The entries are those of the matrix's parts and of `f`, end to end. Reading so few makes it
    cheap to turn down a system from outside the family, by the mixture's test of familiarity.

    Attributes:
        probes: The places that are read. `scales` brings the numbers there to order one.
        terms: The terms' scaled numbers at those places, (terms, probes).
        allowed: The largest relative remainder that a system of the family is expected to have.
    """

    probes: Tensor
    scales: Tensor
    terms: Tensor
    allowed: Tensor

    def read(self, system: System) -> tuple[Tensor, Tensor]:
        """Each system's weights, (samples, terms), and whether it belongs to the family."""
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

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor]) -> "Weights":
        return cls(*(tensors[field.name] for field in fields(cls)))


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
    allowed = usual_limit(weights._read(weights._probed(system))[:, -1], 1.5) + 1e-9

    pieces = (terms / scales).split(sizes, dim=1)
    *own, f = (x.reshape(-1, *part.shape[1:]) for x, part in zip(pieces, parts, strict=True))
    matrix = system.matrix.with_parts(own)
    return some.select(slice(1)).with_unknowns(f, matrix), replace(weights, allowed=allowed)


def _real(rows: Tensor) -> Tensor:
    return torch.view_as_real(rows.contiguous()).flatten(1) if rows.is_complex() else rows


def _parts(system: System) -> list[Tensor]:
    return [part.detach() for part in (*system.matrix.parts, system.f)]

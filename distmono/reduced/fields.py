"""Whole fields from the leaves inside a basis, each confirmed by one product on the mesh."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from distmono.core.arrays import norm
from distmono.linalg import take
from distmono.problems.family_system import FamilySystem
from distmono.reduced.inner import InnerTree
from distmono.solvers import blocks
from distmono.solvers.projection.basis import Basis
from distmono.solvers.projection.hierarchy import Answers

_FIRST = 16  # samples, which show whether the leaves reach the tolerance
_AT_ONCE = 256  # samples for one thread
_AGREEMENT = 0.05  # of the tolerance, between a residual on the mesh and that of the triangles


@dataclass(frozen=True)
class FieldSource:
    """A basis and the tree inside it. With `keeps`, the vectors of its leaves stay in memory."""

    inner: InnerTree
    basis: Basis
    keeps: bool

    def fill(
        self, u: Tensor, residual: Tensor, system: FamilySystem, rows: Tensor, rtol: float
    ) -> None:
        """Fill `u` and the relative `residual` of those samples `rows` that meet `rtol`.

        The triangles judge both norms. Their judgement stands only if the plain residual on the
        mesh bears them out, so a damaged model verifies nothing.
        """
        weights, shares = system.matrix.weights.detach(), system.shares
        assert shares is not None
        if self.basis.vectors.is_complex() and not u.is_complex():
            return

        def answer(some: Tensor) -> Answers:
            return self.inner.answer(weights[some], take(shares, some), rtol, field=True)

        if len(rows) > 4 * _FIRST:
            spread = rows[:: len(rows) // _FIRST]
            if (answer(spread).judged <= rtol).double().mean() < 0.5:
                return
        found = answer(rows)

        def confirm(group: tuple[int, Tensor]) -> None:
            node, places = group
            vectors = self._vectors(node).to(u.dtype)
            coordinates = self.inner.models[node].coordinates.to(u.dtype)
            for own in blocks.split_evenly(len(places), system.unknowns):
                some, part = places[own], system.select(rows[places[own]])
                x = found.y[some] @ coordinates.conj() if node else found.y[some]
                first, last = int(rows[some[0]]), int(rows[some[-1]])
                if last + 1 - first == len(some):
                    fields = torch.mm(x, vectors, out=u[first : last + 1])
                else:
                    u[rows[some]] = fields = x @ vectors
                f = part.f if part.f.stride(0) else part.f[:1]
                true = part.matrix.measure(part.f, fields)[:, 0] / norm(f)
                agrees = (true - found.residual[some]).abs() <= _AGREEMENT * rtol
                residual[rows[some]] = true.where(agrees, torch.inf)

        blocks.run_all(confirm, list(self._groups(found, rtol)), pooled=True)

    def _groups(self, found: Answers, rtol: float) -> Iterator[tuple[int, Tensor]]:
        """Yield nodes, each with some of the verified samples that are expanded in its vectors.

        A leaf's own vectors are fewer than the basis's, but repay forming only for enough samples.
        """
        nodes, met = found.node.where(~found.by_ancestor, 0), found.judged <= rtol
        for node in self.inner.tree.leaves:
            if 2 * (met & (nodes == node)).sum() < self.inner.models[node].rank:
                nodes[nodes == node] = 0
        for node in nodes[met].unique().tolist():
            places = (met & (nodes == node)).nonzero()[:, 0]
            yield from ((node, some) for some in places.split(_AT_ONCE))

    def _vectors(self, node: int) -> Tensor:
        if node == 0:
            return self.basis.vectors
        if (vectors := self.basis.subspaces.get(node)) is None:
            with torch.inference_mode(False):
                vectors = self.inner.models[node].coordinates.T @ self.basis.vectors
            if self.keeps:
                self.basis.subspaces[node] = vectors
        return vectors

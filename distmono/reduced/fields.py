"""Whole fields from the leaves inside a basis, each confirmed by one product on the mesh."""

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
_AGREEMENT = 0.05  # of the tolerance, between a residual on the mesh and that of the triangles


def fill_verified(
    u: Tensor,
    residual: Tensor,
    system: FamilySystem,
    rows: Tensor,
    inner: InnerTree,
    basis: Basis,
    rtol: float,
) -> None:
    """Fill `u` and the relative `residual` of those samples `rows` that meet `rtol` in the basis.

    The triangles judge both norms. Their judgement stands only if the plain residual on the mesh
    bears them out, so a damaged model verifies nothing.
    """
    weights, shares = system.matrix.weights.detach(), system.shares
    assert shares is not None
    if basis.vectors.is_complex() and not u.is_complex():
        return

    def answer(some: Tensor) -> Answers:
        return inner.answer(weights[some], take(shares, some), rtol, field=True)

    if len(rows) > 4 * _FIRST:
        spread = rows[:: len(rows) // _FIRST]
        if (answer(spread).judged <= rtol).double().mean() < 0.5:
            return
    found = answer(rows)
    met = found.judged <= rtol
    rows, x, promised = rows[met], found.y[met], found.residual[met]
    vectors = basis.vectors.to(u.dtype)

    def confirm(own: slice) -> None:
        some, part = rows[own], system.select(rows[own])
        first, last = int(some[0]), int(some[-1])
        if last + 1 - first == len(some):
            fields = torch.mm(x[own], vectors, out=u[first : last + 1])
        else:
            u[some] = fields = x[own] @ vectors
        f = part.f if part.f.stride(0) else part.f[:1]
        true = part.matrix.measure(part.f, fields)[:, 0] / norm(f)
        residual[some] = true.where((true - promised[own]).abs() <= _AGREEMENT * rtol, torch.inf)

    if len(rows):
        blocks.run_all(confirm, blocks.split_evenly(len(rows), system.unknowns), pooled=True)

"""Learned coarse spaces: a tree sends each system, by its coefficients, to a small basis.

A leaf's corrector looks at the coefficients once, to set up the Galerkin matrix of its basis, and
is then linear in the residual. This is a reduced-basis method with a mixture's tree.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor

from distmono.core.arrays import norm
from distmono.core.cache import LeafCache, read_leaf
from distmono.core.grid import Grid
from distmono.core.memory import empty
from distmono.learned.accelerator import Accelerator, Signature, Stored
from distmono.learned.examples import Examples
from distmono.learned.reduced.affine import Weights
from distmono.learned.reduced.cost_router import CostRouter
from distmono.linalg import Rows
from distmono.linalg.dense import Factors
from distmono.mixture import Tree
from distmono.networks import Space
from distmono.solvers import Correct, Corrector, Method, System, offers

_TREE, _LEAF = "tree.safetensors", "{}.safetensors"
_VECTORS_A_ROUND = 8
_GOOD_ENOUGH = 1e-10  # a residual on training systems that leaves room for 1e-8 on others


class Basis(NamedTuple):
    """A leaf's orthonormal basis, and the Galerkin projection of each of the family's terms.

    `vectors` is (rank, unknowns), `matrices` (terms, rank, rank) and `loads` (terms, rank).
    """

    vectors: Tensor
    matrices: Tensor
    loads: Tensor

    def encoded(self) -> bytes:
        return _encoded(self._asdict())

    @classmethod
    def decoded(cls, content: bytes, device: torch.device) -> "Basis":
        return cls(**{name: part.to(device) for name, part in _decoded(content).items()})

    def factors(self, weights: Tensor) -> Factors:
        return Factors(torch.tensordot(weights, self.matrices, 1))

    def solve(self, weights: Tensor) -> Tensor:
        """The Galerkin solutions of the systems with these weights."""
        return self.factors(weights).solve(weights @ self.loads) @ self.vectors


def fit_basis(examples: Examples, weights: Tensor, terms: System, rank: int) -> Basis:
    """POD-greedy: each round adds the leading POD modes of the errors that the basis leaves."""
    system, shape = examples.system, examples.system.matrix.shape
    solutions, size = examples.solution.flatten(1), norm(system.f).clamp_min(1e-300)
    vectors, errors, left = solutions[:0], solutions, torch.ones_like(size)
    while True:
        # Errors count by the residual that they leave, since that is what a solve is judged by.
        new = errors * (left / norm(errors).clamp_min(1e-300))[:, None]
        new = new - new @ vectors.mH @ vectors
        count = min(_VECTORS_A_ROUND, rank - len(vectors))
        leading = torch.linalg.eigh(new @ new.mH).eigenvectors.flip(1)[:, :count].mH @ new
        vectors = torch.linalg.qr(torch.cat([vectors, leading]).T).Q.T.contiguous()
        images = (
            terms.matrix.apply(vectors.view(-1, *shape), slice(j, j + 1)) for j in range(len(terms))
        )
        matrices = torch.stack([vectors.conj() @ image.flatten(1).T for image in images])
        basis = Basis(vectors, matrices, terms.f.flatten(1) @ vectors.mH)
        u = basis.solve(weights).nan_to_num(0, 0, 0)
        errors, left = solutions - u, norm(system.residual(u.view(-1, *shape))) / size
        if len(vectors) >= min(rank, *solutions.shape) or left.max() < _GOOD_ENOUGH:
            return basis


def points(weights: Tensor) -> Tensor:
    """The tree's inputs, (samples, 1, 2 terms). Orthonormal terms keep the systems' distances."""
    parts = torch.view_as_real(weights.to(torch.complex128))
    return parts.flatten(1)[:, None].float()


def space(terms: int) -> Space:
    return Space(Grid(2 * terms, "periodic"))  # a grid on which all points weigh the same


@dataclass(frozen=True, eq=False)
class CoarseSpaces(Accelerator):
    """The tree and its leaves' bases: a source of first guesses, and itself a corrector.

    Attributes:
        router: Chooses between the classical corrector, as 0, and this one.
    """

    signature: Signature
    weights: Weights
    tree: Tree
    bases: LeafCache[Basis]
    router: CostRouter

    name = "coarse"
    guesses = corrects = True

    def guess(self, system: System) -> Tensor | None:
        """Each system's Galerkin solution, or zero for a stranger; None if all are strangers."""
        u = None
        for rows, basis, weights in self._groups(system):
            u = empty((len(system), system.matrix.size), system.f).zero_() if u is None else u
            u.index_copy_(0, rows, basis.solve(weights))
        return None if u is None else u.view(system.f.shape)

    def prepare(self, system: System) -> Correct:
        groups = [(rows, b.vectors, b.factors(w)) for rows, b, w in self._groups(system)]
        shared = system.matrix.samples == 1

        def correct(residual: Tensor, rows: Rows) -> Tensor:
            flat, correction = residual.flatten(1), torch.zeros_like(residual.flatten(1))
            # With one matrix for all, any sample's set-up serves, and blocks may differ in size.
            samples = torch.arange(len(flat if shared else system), device=flat.device)
            samples = samples * 0 if shared else samples[rows]
            for members, vectors, factors in groups:
                asked, places = (samples[:, None] == members).nonzero().T
                if len(asked):
                    loads = (flat[asked].conj() @ vectors.T).conj()
                    correction[asked] = factors.solve(loads, places) @ vectors
            return correction.view(residual.shape)

        return correct

    def correctors(self, system: System) -> tuple[Corrector, Corrector]:
        """The ensemble that the router chooses from. A factorisation would waste the guess."""
        return offers.iteration(system).correctors[0], self

    def method(self, system: System) -> Method:
        return Method(self.correctors(system), self.router, max_steps=40, name="routed")

    def _groups(self, system: System) -> Iterator[tuple[Tensor, Basis, Tensor]]:
        """The systems of the family, leaf by leaf: their rows, their basis and their weights."""
        (weights, familiar), device = self.weights.read(system), system.f.device
        leaves = torch.where(familiar, self.tree.assign(points(weights)), -1)
        for leaf in leaves[familiar].unique().tolist():
            rows = (leaves == leaf).nonzero()[:, 0]
            yield rows.to(device), self.bases.get(leaf, device), weights[rows].to(device)

    def info(self) -> dict[str, Any]:
        return {"kind": str(self.signature)} | self.describe()

    def describe(self) -> dict[str, Any]:
        return {"leaves": len(self.tree.leaves), "router": list(self.router.follows)}

    def contents(self) -> Iterator[tuple[str, bytes]]:
        yield _TREE, _encoded(self.tree.tensors() | self.weights.tensors())
        for leaf in range(len(self.tree.leaves)):
            yield _LEAF.format(leaf), self.bases.read(leaf)

    @classmethod
    def restore(cls, stored: Stored) -> Self:
        signature, record, read, memory = stored
        tensors = _decoded(read(_TREE))
        weights = Weights.restore(tensors)
        tree, follows = Tree.restore(space(len(weights.terms)), tensors), tuple(record["router"])
        if len(follows) != 3 or not set(follows) <= {0, 1}:
            raise ValueError("its cost-aware router is not one for two correctors")
        bases = LeafCache(partial(read_leaf, read, _LEAF), Basis.decoded, memory)
        return cls(signature, weights, tree, bases, CostRouter(follows))


def _encoded(tensors: Mapping[str, Tensor]) -> bytes:
    """safetensors has no complex doubles, so those are stored as pairs under a marked name."""
    real = {name: x for name, x in tensors.items() if not x.is_complex()}
    for name in tensors.keys() - real:
        real[f"{name}.complex"] = torch.view_as_real(tensors[name].resolve_conj())
    return safetensors.torch.save({name: x.contiguous() for name, x in real.items()})


def _decoded(content: bytes) -> dict[str, Tensor]:
    return {
        name.removesuffix(".complex"): torch.view_as_complex(x) if name.endswith(".complex") else x
        for name, x in safetensors.torch.load(content).items()
    }

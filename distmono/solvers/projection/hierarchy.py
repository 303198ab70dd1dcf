"""Small reduced models inside one basis, which answer and verify without touching the mesh."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from distmono import backends
from distmono.backends import packed
from distmono.core.arrays import as_numpy
from distmono.core.devices import CPU, moved
from distmono.linalg import ALL, Affine
from distmono.linalg.outputs import Outputs
from distmono.solvers import blocks
from distmono.solvers.projection import shelves
from distmono.solvers.projection.basis import Basis
from distmono.solvers.projection.projected import promoted
from distmono.solvers.projection.reduced_model import ReducedModel
from distmono.solvers.projection.residuals import Yardstick, residual_norms, triangles_of

_BLOCK = 50_000  # samples for one call of the kernel: enough to fill the lanes of every leaf
_PRODUCT_VALUES = 2**26  # in the small matrices that one batched product forms


class Answers(NamedTuple):
    """What a `Hierarchy` found for each sample.

    Attributes:
        y: The outputs, or the field's coefficients in the basis.
        residual: `|f - A u| / |f|`. `judged` is the larger one that must meet the tolerance.
        node: The node of its leaf.
        by_ancestor: Whether the sample missed the tolerance in its leaf, so that another answered.
    """

    y: Tensor
    residual: Tensor
    judged: Tensor
    node: Tensor
    by_ancestor: Tensor


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """The model of a whole basis, which is node 0, and those of a tree's leaves inside it.

    Attributes:
        models: By the number of the node.
        descent: The tree.
    """

    models: Mapping[int, ReducedModel]
    yardstick: Yardstick
    descent: packed.Descent = field(default_factory=packed.Descent.of_one_node)

    @classmethod
    def spanning(
        cls, basis: Basis, typical: Affine, loads: Tensor, outputs: Outputs | None
    ) -> Self:
        """The hierarchy of one node, on the CPU. `typical` gives the scales of the rows."""
        typical = typical.to(CPU, backends.for_device(CPU))
        equations, vectors = basis.equations, basis.vectors.cpu()
        root = ReducedModel(
            replace(equations, matrices=equations.matrices.cpu(), loads=equations.loads.cpu()),
            vectors[:, :0].T if outputs is None else outputs(vectors).T,
            torch.eye(len(vectors), dtype=vectors.dtype),
            triangles_of(typical, loads, vectors),
            len(typical.terms),
        )
        return cls({0: root}, Yardstick.of(typical, loads))

    @property
    def root(self) -> ReducedModel:
        return self.models[0]

    @torch.no_grad()
    def answer(
        self, weights: Tensor, shares: Tensor, rtol: float, field: bool, nodes: Tensor | None = None
    ) -> Answers:
        """Answer each sample at its leaf, and again at the root if it misses `rtol` there.

        `weights` are those of the matrix's terms and `shares` those of the loads. `nodes` take the
        place of the tree's choice of leaves.
        """
        weights, shares, _ = promoted(weights, shares, self.root.view(field)[:0])
        shares = shares.expand(len(weights), -1)
        if nodes is None:
            nodes = torch.zeros(len(weights), dtype=torch.long, device=weights.device)
        if not is_compiled(weights.device):
            return self._by_products(weights, shares, rtol, field, nodes)

        def block(rows: slice) -> Answers:
            own = nodes[rows].clone()
            table = as_numpy(torch.cat([weights[rows], shares[rows]], 1))
            y, relative, by_ancestor = map(
                torch.from_numpy, self.by_kernel(table, own.numpy(), rtol, field)
            )
            return Answers(y, relative[:, 0], relative[:, 1], own, by_ancestor)

        if len(weights) <= _BLOCK:
            return block(ALL)
        pieces = [slice(at, at + _BLOCK) for at in range(0, len(weights), _BLOCK)]
        return Answers(*map(torch.cat, zip(*blocks.run_all(block, pieces, True), strict=True)))

    def by_kernel(
        self, table: np.ndarray, nodes: np.ndarray, rtol: float, field: bool
    ) -> tuple[np.ndarray, ...]:
        """Call `reduced_answers`. `table` holds the weights and shares, in their final type."""
        views = self._coordinates if field else self._outputs
        symmetric = self._is_symmetric(
            torch.complex128 if table.dtype.kind == "c" else torch.float64
        )
        kernel = backends.for_device(CPU).reduced_answers
        return kernel(table, nodes, rtol, self._packed, views, symmetric)

    def _by_products(
        self, weights: Tensor, shares: Tensor, rtol: float, field: bool, nodes: Tensor
    ) -> Answers:
        """The reference for `answer`, which is what a GPU runs."""
        nodes = moved(nodes, weights.device)
        by_ancestor = torch.zeros_like(nodes, dtype=torch.bool)
        if len(self.models) == 1:
            y, relative = self._at_the_root(weights, shares, field)
            return Answers(y, relative[:, 0], relative[:, 1], nodes, by_ancestor)
        nodes = shelves.descended(self.descent, weights, nodes)
        y, norms = shelves.answers(self._shelves, nodes, weights, shares, field)
        relative = self.yardstick.relative(norms, weights, shares)
        if rtol < math.inf:
            by_ancestor = ~(relative[:, 1] <= rtol)
            rows = by_ancestor.nonzero()[:, 0]
            if len(rows):
                y[rows], relative[rows] = self._at_the_root(weights[rows], shares[rows], field)
        return Answers(y, relative[:, 0], relative[:, 1], nodes, by_ancestor)

    def _at_the_root(self, weights: Tensor, shares: Tensor, field: bool) -> tuple[Tensor, Tensor]:
        """The root's answers, and their two relative residuals."""
        root, answers, norms = self.root, [], []
        count = max(1, _PRODUCT_VALUES // root.rank**2)
        for own in zip(weights.split(count), shares.split(count), strict=True):
            x = root.equations.coefficients(*own)
            answers.append(x @ root.view(field).to(x.dtype).T)
            norms.append(residual_norms(root.triangles, *own, x))
        return torch.cat(answers), self.yardstick.relative(torch.cat(norms), weights, shares)

    @cached_property
    def _shelves(self) -> list[shelves.Shelf]:
        return shelves.shelved({node: model for node, model in self.models.items() if node != 0})

    def _is_symmetric(self, dtype: torch.dtype) -> bool:
        # A complex change of basis would not keep the root's symmetry in the leaves.
        equations = self.root.equations
        return not equations.matrices.is_complex() and equations.is_symmetric(dtype)

    @cached_property
    def _packed(self) -> tuple[packed.Descent, packed.Models, packed.Norms]:
        nodes = range(len(self.descent.onward))
        models = packed.Models(
            np.array([self.models[node].rank if node in self.models else 0 for node in nodes]),
            self._flat(lambda model: as_numpy(model.equations.matrices)),
            self._flat(lambda model: as_numpy(model.equations.loads)),
            self._flat(lambda model: packed.in_strips(as_numpy(model.triangles))),
            self.root.equations.least_squares,
        )
        norms = packed.Norms(**{k: as_numpy(x) for k, x in vars(self.yardstick).items()})
        return self.descent, models, norms

    @cached_property
    def _outputs(self) -> packed.Flat:
        return self._flat(lambda model: as_numpy(model.outputs))

    @cached_property
    def _coordinates(self) -> packed.Flat:
        return self._flat(lambda model: as_numpy(model.coordinates))

    def _flat(self, part: Callable[[ReducedModel], np.ndarray]) -> packed.Flat:
        nothing, nodes = np.empty(0), range(len(self.descent.onward))
        return packed.Flat.of(
            [part(self.models[n]) if n in self.models else nothing for n in nodes]
        )


def is_compiled(device: torch.device) -> bool:
    return backends.for_device(device).reduced_answers is not None

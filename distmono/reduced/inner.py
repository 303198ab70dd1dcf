"""A tree of small reduced models inside one basis, which answers without touching the mesh."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distmono import backends
from distmono.backends import packed
from distmono.core.arrays import as_numpy
from distmono.core.devices import CPU
from distmono.files import tensors
from distmono.linalg import ALL
from distmono.reduced.basis import Basis
from distmono.reduced.chart import Chart
from distmono.reduced.estimator import Estimator
from distmono.reduced.projected import Projected, promoted
from distmono.reduced.reduced_model import ReducedModel
from distmono.reduced.reductor import typical_matrix
from distmono.reduced.residuals import Yardstick, residual_norms, triangles_of
from distmono.reduced.samples import Samples
from distmono.solvers import blocks
from distmono.trees import Tree

_BLOCK = 50_000  # samples for one call of the kernel: enough to fill the lanes of every leaf
_PRODUCT_VALUES = 2**26  # in the small matrices that one batched product forms


class Answers(NamedTuple):
    """What an `InnerTree` found for each sample.

    Attributes:
        y: The outputs, or the field's coefficients in the basis.
        residual: `|f - A u| / |f|`. `judged` is the larger one that must meet the tolerance.
        by_root: Whether the sample missed the tolerance in its leaf, so that the root answered.
    """

    y: Tensor
    residual: Tensor
    judged: Tensor
    leaf: Tensor
    by_root: Tensor


@dataclass(frozen=True, eq=False)
class InnerTree:
    """A tree whose root's model spans a `Basis`, and whose leaves' models lie inside it.

    Attributes:
        models: The model of the root, and of each leaf, by the number of its node.
        estimator: None if the family has no outputs.
    """

    chart: Chart
    tree: Tree
    models: Mapping[int, ReducedModel]
    yardstick: Yardstick
    estimator: Estimator | None = None

    @classmethod
    def spanning(cls, basis: Basis, training: Samples) -> "InnerTree":
        """The tree of one node, on the CPU, for a basis that was fitted to `training`."""
        typical, vectors = typical_matrix(training, CPU), basis.vectors.cpu()
        equations, observer = basis.equations, training.family.observer
        root = ReducedModel(
            replace(equations, matrices=equations.matrices.cpu(), loads=equations.loads.cpu()),
            vectors[:, :0].T if observer is None else observer(vectors).T,
            torch.eye(len(vectors), dtype=vectors.dtype),
            triangles_of(typical, training.loads, vectors),
            len(training.terms),
        )
        chart = Chart.plain(len(training.terms))
        tree = Tree(chart.space, [[]], torch.zeros(1, chart.space.size))
        return cls(chart, tree, {0: root}, Yardstick.of(typical, training.loads))

    @property
    def root(self) -> ReducedModel:
        return self.models[0]

    @torch.no_grad()
    def answer(
        self, weights: Tensor, shares: Tensor, rtol: float, field: bool, leaf: Tensor | None = None
    ) -> Answers:
        """Answer each sample at its leaf, and again at the root if it misses `rtol` there.

        `weights` are those of the matrix's terms and `shares` those of the loads. A given `leaf`
        takes the place of the tree's choice.
        """
        weights, shares, _ = promoted(weights, shares, self.root.view(field)[:0])
        shares = shares.expand(len(weights), -1)
        if backends.for_device(weights.device).reduced_answers is None:
            return self._by_products(weights, shares, rtol, field, leaf)

        def block(rows: slice) -> Answers:
            own = None if leaf is None else leaf[rows]
            return self._by_kernel(weights[rows], shares[rows], rtol, field, own)

        if len(weights) <= _BLOCK:
            return block(ALL)
        pieces = [slice(at, at + _BLOCK) for at in range(0, len(weights), _BLOCK)]
        return Answers(*map(torch.cat, zip(*blocks.run_all(block, pieces, True), strict=True)))

    def assign(self, weights: Tensor) -> Tensor:
        return self.tree.assign(self.chart.points(weights))

    def _by_kernel(
        self, weights: Tensor, shares: Tensor, rtol: float, field: bool, leaf: Tensor | None
    ) -> Answers:
        nodes = np.zeros(len(weights), np.int64) if leaf is None else self._nodes[as_numpy(leaf)]
        y, relative, by_root = backends.for_device(CPU).reduced_answers(
            as_numpy(torch.cat([weights, shares], 1)),
            nodes,
            rtol,
            self._packed,
            self._coordinates if field else self._outputs,
            self._is_symmetric(weights.dtype),
        )
        found = y, relative[:, 0], relative[:, 1], self.tree.numbers[nodes], by_root
        return Answers(*map(torch.from_numpy, found))

    def _by_products(
        self, weights: Tensor, shares: Tensor, rtol: float, field: bool, leaf: Tensor | None
    ) -> Answers:
        """The reference for `answer`, which is what a GPU runs."""
        y = weights.new_empty(len(weights), len(self.root.view(field)))
        relative = y.real.new_empty(len(weights), 2)

        def answer_at(model: ReducedModel, rows: Tensor) -> None:
            for some in rows.split(max(1, _PRODUCT_VALUES // model.rank**2)) if len(rows) else ():
                own = weights[some], shares[some]
                x = model.equations.coefficients(*own)
                y[some] = x @ model.view(field).to(x.dtype).T
                norms = residual_norms(model.triangles, *own, x)
                relative[some] = self.yardstick.relative(norms, *own)

        leaf = self.assign(weights) if leaf is None else leaf.cpu()
        groups = leaf.argsort(stable=True).to(y.device).split(leaf.bincount().tolist())
        for node, rows in zip(self.tree.leaves, groups, strict=False):
            answer_at(self.models[node], rows)
        by_root = ~(relative[:, 1] <= rtol) & (self.tree.height > 0 and rtol < math.inf)
        answer_at(self.root, by_root.nonzero()[:, 0])
        return Answers(y, relative[:, 0], relative[:, 1], leaf.to(y.device), by_root)

    @cached_property
    def _nodes(self) -> np.ndarray:
        return np.array(self.tree.leaves)

    def _is_symmetric(self, dtype: torch.dtype) -> bool:
        # A complex change of basis would not keep the root's symmetry in the leaves.
        equations = self.root.equations
        return not equations.matrices.is_complex() and equations.is_symmetric(dtype)

    @cached_property
    def _packed(self) -> tuple[packed.Descent, packed.Models, packed.Norms]:
        chart = self.chart.signs, self.chart.middle, self.chart.metric.contiguous()
        signs, middle, metric = map(as_numpy, chart)
        nodes = range(len(self.tree.children))
        models = packed.Models(
            np.array([self.models[node].rank if node in self.models else 0 for node in nodes]),
            self._flat(lambda model: as_numpy(model.equations.matrices)),
            self._flat(lambda model: as_numpy(model.equations.loads)),
            self._flat(lambda model: packed.in_strips(as_numpy(model.triangles))),
            self.root.equations.least_squares,
        )
        norms = packed.Norms(**{k: as_numpy(x) for k, x in vars(self.yardstick).items()})
        return packed.Descent(signs, middle, metric, *self.tree.arrays()), models, norms

    @cached_property
    def _outputs(self) -> packed.Flat:
        return self._flat(lambda model: as_numpy(model.outputs))

    @cached_property
    def _coordinates(self) -> packed.Flat:
        return self._flat(lambda model: as_numpy(model.coordinates))

    def _flat(self, part: Callable[[ReducedModel], np.ndarray]) -> packed.Flat:
        nothing, nodes = np.empty(0), range(len(self.tree.children))
        return packed.Flat.of(
            [part(self.models[n]) if n in self.models else nothing for n in nodes]
        )

    def encoded(self) -> bytes:
        parts = self.chart.tensors() | _under("tree", self.tree.tensors())
        parts |= _under("yardstick", vars(self.yardstick))
        parts["least squares"] = torch.tensor(self.root.equations.least_squares)
        for node, model in self.models.items():
            parts |= _under(str(node), model.tensors())
        if self.estimator:
            equations = self.estimator.equations
            own = {"matrices": equations.matrices, "loads": equations.loads}
            parts |= _under("estimator", own | {"outputs": self.estimator.outputs})
        return tensors.encoded(parts)

    @classmethod
    def decoded(cls, content: bytes, device: torch.device) -> "InnerTree":
        parts = tensors.decoded(content)
        chart, least_squares = Chart.restore(parts), bool(parts.pop("least squares"))
        groups: dict[str, dict[str, Tensor]] = {}
        for name, part in parts.items():
            group, _, key = name.partition(".")
            groups.setdefault(group, {})[key] = part if group == "tree" else part.to(device)
        tree, yardstick = (
            Tree.restore(chart.space, groups["tree"]),
            Yardstick(**groups["yardstick"]),
        )
        models = {
            node: ReducedModel.restore(groups[str(node)], len(yardstick.typical), least_squares)
            for node in (0, *tree.leaves)
        }
        estimator = None
        if own := groups.get("estimator"):
            equations = Projected(own["matrices"], own["loads"], least_squares)
            estimator = Estimator(equations, own["outputs"])
        return cls(chart, tree, models, yardstick, estimator)


def _under(group: str, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{group}.{name}": part for name, part in parts.items()}

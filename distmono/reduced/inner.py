"""The part of a tree that lies inside one basis, and how it is stored."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from distmono.backends import packed
from distmono.core.arrays import as_numpy
from distmono.files import tensors
from distmono.linalg import take
from distmono.reduced.chart import Chart
from distmono.solvers.projection.estimator import Estimator
from distmono.solvers.projection.hierarchy import Answers, Hierarchy
from distmono.solvers.projection.projected import Projected
from distmono.solvers.projection.reduced_model import ReducedModel
from distmono.solvers.projection.residuals import Yardstick
from distmono.trees import Tree

MIDDLE_DEPTH = 2
"""The nodes at this depth answer what their leaves miss.

Whole fields are answered no deeper, so that many samples share each node's vectors.
"""


@dataclass(frozen=True, eq=False)
class InnerTree:
    """A tree whose root's model spans a `Basis`, and whose leaves' models lie inside it.

    Attributes:
        models: By the number of the node: those of the root, of each leaf, and of the nodes at
            `MIDDLE_DEPTH`.
        estimator: None if the family has no outputs.
    """

    chart: Chart
    tree: Tree
    models: Mapping[int, ReducedModel]
    yardstick: Yardstick
    estimator: Estimator | None = None

    @property
    def root(self) -> ReducedModel:
        return self.models[0]

    @cached_property
    def shallow(self) -> "InnerTree":
        """The same tree down to `MIDDLE_DEPTH`."""
        if self.tree.height <= MIDDLE_DEPTH:
            return self
        depths = self.tree.depths()
        tree, old = self.tree.pruned([n for n, depth in enumerate(depths) if depth < MIDDLE_DEPTH])
        models = {node: self.models[old[node]] for node in (0, *tree.leaves)}
        return InnerTree(self.chart, tree, models, self.yardstick)

    def assign(self, weights: Tensor) -> Tensor:
        return self.tree.assign(self.chart.points(weights))

    def answer(
        self, weights: Tensor, shares: Tensor, rtol: float, field: bool, leaf: Tensor | None = None
    ) -> Answers:
        """Answer as a `Hierarchy` does. A given `leaf` takes the place of the tree's choice.

        A sample that misses `rtol` at its leaf is tried at `MIDDLE_DEPTH` before the root, which
        may cost hundreds of times as much.
        """
        nodes = None if leaf is None else torch.tensor(self.tree.leaves)[leaf.cpu()]
        if self.tree.height <= MIDDLE_DEPTH or rtol == math.inf:
            return self._hierarchy.answer(weights, shares, rtol, field, nodes)
        found = self._hierarchy.answer(weights, shares, math.inf, field, nodes)
        missed = ~(found.judged <= rtol)
        if len(rows := missed.nonzero()[:, 0]):
            again = self.shallow.answer(weights[rows], take(shares, rows), rtol, field)
            found.y[rows] = again.y
            found.residual[rows], found.judged[rows] = again.residual, again.judged
        return found._replace(by_ancestor=missed)

    def leaves_of(self, answers: Answers) -> Tensor:
        return torch.from_numpy(self.tree.numbers)[answers.node.cpu()]

    @cached_property
    def _hierarchy(self) -> Hierarchy:
        chart = self.chart.signs, self.chart.middle, self.chart.metric.contiguous()
        signs, middle, metric = map(as_numpy, chart)
        descent = packed.Descent(signs, middle, metric, *self.tree.arrays())
        models = {node: self.models[node] for node in (0, *self.tree.leaves)}
        return Hierarchy(models, self.yardstick, descent)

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
        tree = Tree.restore(chart.space, groups["tree"])
        yardstick = Yardstick(**groups["yardstick"])
        models = {
            node: ReducedModel.restore(groups[str(node)], len(yardstick.typical), least_squares)
            for node in kept_nodes(tree)
        }
        estimator = None
        if own := groups.get("estimator"):
            equations = Projected(own["matrices"], own["loads"], least_squares)
            estimator = Estimator(equations, own["outputs"])
        return cls(chart, tree, models, yardstick, estimator)


def kept_nodes(tree: Tree) -> list[int]:
    """The nodes whose models an `InnerTree` holds."""
    middle = (node for node, depth in enumerate(tree.depths()) if depth == MIDDLE_DEPTH)
    return sorted({0, *middle, *tree.leaves})


def _under(group: str, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{group}.{name}": part for name, part in parts.items()}

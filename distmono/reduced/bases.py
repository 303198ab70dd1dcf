"""A tree of reduced bases: it sends each system of a family, by its weights, to a basis.

A basis offers the greedy router a first guess, and two correctors: itself, and the factors of the
matrix at its centre. Where it serves most of its systems, the tree goes on inside it, as an
`InnerTree` whose small leaves answer and verify without the mesh.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import needs_gradient
from distmono.core.devices import CPU
from distmono.files import tensors
from distmono.linalg import ALL, Matrix, Rows, take
from distmono.problems.family_system import FamilySystem
from distmono.reduced.chart import Chart
from distmono.reduced.fields import FieldSource
from distmono.reduced.inner import InnerTree
from distmono.reduced.router import CostAwareRouter, features
from distmono.reduced.weights import Reader, restored_reader
from distmono.solvers import Method, System, offers
from distmono.solvers.accelerator import Accelerator, Signature, Stored
from distmono.solvers.correctors.shared_factors import LANES
from distmono.solvers.greedy import STRANGER, Leaves
from distmono.solvers.offers import Offer
from distmono.solvers.outputs import Verified
from distmono.solvers.projection import costs
from distmono.solvers.projection.basis import Basis, Projection
from distmono.trees import Tree
from distmono.trees.cache import LeafCache, read_leaf

_TREE, _BASIS, _INNER = "tree.safetensors", "{}.safetensors", "{}-inner.safetensors"
_AFTER_A_GUESS = 0.02  # the digits that a basis is expected to add to its own guess


@dataclass(frozen=True)
class BasisFacts:
    """The rank of a basis, and how it performed on validation systems.

    Attributes:
        digits: The decimal digits gained by a step that is preconditioned with the centre's
            factors; None if it has no centre.
        level: Its term in the conformal bound on a field's error, which is exp(level) times a
            power of the relative residual. `output_level` is the same for the outputs' error.
        inner_ranks: The ranks of the leaves of its `InnerTree`; empty if it has none.
    """

    rank: int
    digits: float | None
    level: float | None = None
    output_level: float | None = None
    inner_ranks: Sequence[int] = ()

    @property
    def leaf_ranks(self) -> Sequence[int]:
        return self.inner_ranks or [self.rank]


@dataclass(frozen=True, eq=False)
class ReducedBases(Accelerator):
    """An accelerator made of a tree over a family's weights, its bases, and a router.

    Attributes:
        reader: Gives the weights of a system.
        tree: Its leaves are the `bases`. `inner` holds the trees that go on inside them.
        facts: One record for each basis.
        family: The digest of the `Family` whose loads and outputs the inner trees hold.
        power: The exponent of the residual in the conformal bound on a field's error; None if
            there is no bound. `output_power` is the same for the outputs' error.
        evidence: What training measured, for reports.
    """

    signature: Signature
    reader: Reader
    chart: Chart
    tree: Tree
    bases: LeafCache[Basis]
    inner: LeafCache[InnerTree]
    facts: Sequence[BasisFacts]
    family: str | None = None
    router: CostAwareRouter | None = None
    power: float | None = None
    output_power: float | None = None
    evidence: dict[str, Any] | None = None

    name = "coarse"
    guesses = corrects = True

    @property
    def leaf_ranks(self) -> list[int]:
        """The rank of every leaf, whether it is a whole basis or lies inside one."""
        return [rank for facts in self.facts for rank in facts.leaf_ranks]

    @cached_property
    def first_leaves(self) -> Tensor:
        """For each basis, the number of its first leaf among all."""
        return torch.tensor([0, *(len(facts.leaf_ranks) for facts in self.facts)]).cumsum(0)[:-1]

    def suits(self, system: System) -> bool:
        return super().suits(system) and self.reader.suits(system)

    def weights_of(self, system: System) -> tuple[Tensor, Tensor]:
        """Each system's weights, (samples, terms), and whether it belongs to the family."""
        return self.reader.read(system)

    def leaves(self, system: System, correct: bool) -> Leaves | None:
        weights, members = self.weights_of(system)
        if not members.any():
            return None
        points = self.chart.points(weights)
        numbers = self.tree.assign(points.nan_to_num()).where(members, STRANGER)
        found = Leaves(numbers.numpy(), self._guess)
        verifies = any(facts.inner_ranks for facts in self.facts)
        if verifies and self._shares(system) is not None and system.device.type == "cpu":
            found = found._replace(fields=partial(self._fields, system))
        if not correct:
            return found
        advice = partial(self._advice, points, numbers) if self.router else None
        return found._replace(offers=partial(self.offers, system.matrix), advice=advice)

    def _guess(self, number: int, block: System, rtol: float) -> Tensor:
        basis = self.bases.get(number, block.device)
        if self.facts[number].inner_ranks and (shares := self._shares(block)) is not None:
            inner = self.inner.get(number, block.device).shallow
            return basis.expand(inner.answer(block.matrix.parts[0], shares, rtol, field=True).y)
        return basis.correct(block.matrix, self.weights_of(block)[0].to(block.device), block.f)

    def _fields(self, system: System, rtol: float, u: Tensor) -> Tensor:
        assert isinstance(system, FamilySystem)
        residual = torch.full((len(system),), torch.inf, dtype=torch.float64)
        for number, rows in self.grouped(system.matrix.weights):
            if self.facts[number].inner_ranks:
                inner, basis = self.inner.get(number, CPU), self.bases.get(number, CPU)
                source = FieldSource(inner.shallow, basis, keeps=self.bases.memory is None)
                source.fill(u, residual, system, torch.arange(len(u))[rows], rtol)
        # Such a sample has many solutions, and only a solve on the mesh picks the usual one.
        if (floating := system.matrix.floats_more()) is not None:
            residual[torch.from_numpy(floating)] = torch.inf
        return residual

    def _shares(self, system: System) -> Tensor | None:
        """The weights of the loads, if the system has just the loads and outputs of training."""
        if isinstance(system, FamilySystem) and system.problem.digest == self.family:
            return system.shares
        return None

    def grouped(self, weights: Tensor, numbers: Tensor | None = None) -> Iterator[tuple[int, Rows]]:
        """Yield each basis that the tree, or else `numbers`, gives to some samples, with those."""
        if len(self.facts) == 1:
            yield 0, ALL
            return
        if numbers is None:
            numbers = self.tree.assign(self.chart.points(weights))
        groups = numbers.argsort(stable=True).to(weights.device).split(numbers.bincount().tolist())
        yield from ((number, rows) for number, rows in enumerate(groups) if len(rows))

    def outputs(self, system: System, rtol: float) -> Verified | None:
        shares = self._shares(system)
        if shares is None or not any(facts.inner_ranks for facts in self.facts):
            return None
        assert system.outputs is not None
        assert isinstance(system, FamilySystem)
        weights, count = system.matrix.parts[0], len(system)
        y = weights.new_zeros(count, system.outputs.count, dtype=system.output_dtype)
        residual = y.new_zeros(count, dtype=torch.float64)
        converged, by_ancestor = y.new_zeros(2, count, dtype=torch.bool)
        for number, rows in self.grouped(weights):
            if self.facts[number].inner_ranks:
                inner = self.inner.get(number, system.device)
                found = inner.answer(weights[rows], take(shares, rows), rtol, field=False)
                y[rows], residual[rows] = found.y, found.residual
                converged[rows], by_ancestor[rows] = found.judged <= rtol, found.by_ancestor

        # Such a sample has many solutions, and only a solve on the mesh picks the usual one.
        if (floating := system.matrix.floats_more()) is not None:
            converged[torch.from_numpy(floating).to(system.device)] = False

        def refined(rows: Tensor) -> Tensor:
            return self.refined_outputs(weights[rows], take(shares, rows))

        if needs_gradient(weights, shares) and converged.any():
            verified = converged.nonzero()[:, 0]
            better = refined(verified)
            y = y.index_add(0, verified, better - better.detach())
        names = self.name, f"{self.name}+ancestor"
        return Verified(y, residual, converged, by_ancestor.long(), names, refined)

    def refined_outputs(self, weights: Tensor, shares: Tensor) -> Tensor:
        """The `Estimator`'s outputs, with their gradients, for samples that reach inner trees."""
        parts, places = [], []
        for number, rows in self.grouped(weights):
            estimator = self.inner.get(number, weights.device).estimator
            assert estimator is not None
            parts.append(estimator(weights[rows], take(shares, rows)))
            places.append(torch.arange(len(weights), device=weights.device)[rows])
        return torch.cat(parts)[torch.cat(places).argsort()]

    def offers(self, matrix: Matrix, leaf: int, samples: int) -> list[Offer]:
        """A leaf's correctors, with their modelled costs for a block of `samples` systems.

        The factorisation of the centre is not charged for, since later solves share it.
        """
        facts, basis = self.facts[leaf], partial(self.bases.get, leaf)
        terms, projection = len(self.chart.signs) // 2, self._projection(leaf)
        step = 2 * costs.projection(matrix, terms, facts.rank, samples) + costs.verification(matrix)
        found = [Offer(Method([projection], max_steps=1, name="basis"), 0, step, _AFTER_A_GUESS)]
        if facts.digits is not None:
            step = offers.one_factorisation_step(matrix, samples)
            method = basis(matrix.device).around_centre
            found.append(Offer(method, 0, step, facts.digits, min(LANES, samples), "mean"))
        return found

    def _projection(self, leaf: int) -> Projection:
        return Projection(partial(self.bases.get, leaf), lambda block: self.weights_of(block)[0])

    def seen(self, points: Tensor, leaves: Tensor, digits: np.ndarray) -> Tensor:
        """The router's features, (samples, features), for chart `points` in these `leaves`."""
        assert isinstance(self.tree.centres, Tensor)
        centres = self.tree.centres[torch.tensor(self.tree.leaves)[leaves]]
        return features(points, centres[:, None], torch.from_numpy(digits))

    def _advice(
        self,
        points: Tensor,
        leaves: Tensor,
        samples: np.ndarray,
        digits: np.ndarray,
        names: Sequence[str],
        promised: np.ndarray,
    ) -> np.ndarray:
        assert self.router is not None
        seen = self.seen(points[samples], leaves[samples], digits)
        return self.router.scores(
            seen.nan_to_num(0, 0, 0), names, torch.from_numpy(promised)
        ).numpy()

    def info(self) -> dict[str, Any]:
        return {
            "kind": str(self.signature),
            "leaves": len(self.leaf_ranks),
            "router": self.router and list(self.router.names),
            "ranks": self.leaf_ranks,
            "bases": [facts.rank for facts in self.facts],
        }

    def describe(self) -> dict[str, Any]:
        return {
            "router": self.router and list(self.router.names),
            **self.reader.describe(),
            "facts": [asdict(facts) for facts in self.facts],
            "family": self.family,
            "power": self.power,
            "output_power": self.output_power,
            "evidence": self.evidence,
        }

    def contents(self) -> Iterator[tuple[str, bytes]]:
        parts = self.tree.tensors() | self.chart.tensors() | self.reader.tensors()
        if self.router:
            parts |= {f"router.{name}": x for name, x in self.router.layers.items()}
        yield _TREE, tensors.encoded(parts)
        for number, facts in enumerate(self.facts):
            yield _BASIS.format(number), self.bases.read(number)
            if facts.inner_ranks:
                yield _INNER.format(number), self.inner.read(number)

    @classmethod
    def restore(cls, stored: Stored) -> Self:
        signature, record, read, memory = stored
        parts = tensors.decoded(read(_TREE))
        chart, facts = Chart.restore(parts), [BasisFacts(**one) for one in record["facts"]]
        tree = Tree.restore(chart.space, parts)
        if len(facts) != len(tree.leaves):
            raise ValueError("its tree and its list of bases differ")
        layers = {k.removeprefix("router."): x for k, x in parts.items() if k.startswith("router.")}
        half = None if memory is None else memory // 2
        share = half if any(one.inner_ranks for one in facts) else memory
        return cls(
            signature=signature,
            reader=restored_reader(record, parts),
            chart=chart,
            tree=tree,
            bases=LeafCache(partial(read_leaf, read, _BASIS), Basis.decoded, share),
            inner=LeafCache(partial(read_leaf, read, _INNER), InnerTree.decoded, half),
            facts=facts,
            family=record["family"],
            router=CostAwareRouter(record["router"], layers) if record["router"] else None,
            power=record["power"],
            output_power=record["output_power"],
            evidence=record["evidence"],
        )

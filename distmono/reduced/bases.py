"""Learned coarse spaces: a tree sends each system of a family, by its weights, to a leaf.

A leaf offers the greedy router a first guess from its reduced basis, and two correctors: that
basis, and the factors of the matrix at its centre.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from distmono.files import tensors
from distmono.linalg import Matrix, Rows
from distmono.reduced import costs
from distmono.reduced.basis import Basis, Projection
from distmono.reduced.chart import Chart
from distmono.reduced.router import CostAwareRouter, features
from distmono.reduced.table_router import TableRouter
from distmono.reduced.weights import Reader, restored_reader
from distmono.solvers import Correct, Method, System, offers
from distmono.solvers.accelerator import Accelerator, Signature, Stored
from distmono.solvers.correctors.shared_factors import LANES
from distmono.solvers.greedy import STRANGER, Leaves
from distmono.solvers.offers import Offer
from distmono.trees import Tree
from distmono.trees.cache import LeafCache, read_leaf

_TREE, _LEAF = "tree.safetensors", "{}.safetensors"
_AFTER_A_GUESS = 0.02  # the digits that a basis is expected to add to its own guess


@dataclass(frozen=True)
class LeafFacts:
    """The rank of a leaf's basis, and how the leaf performed on validation systems.

    Attributes:
        digits: The decimal digits gained by a step that is preconditioned with the centre's
            factors; None if the leaf has no centre.
        residual: The median relative residual of its guesses.
        level: The leaf's term in the conformal bound on a prediction's error, which is exp(level)
            times a power of the relative residual.
    """

    rank: int
    digits: float | None
    residual: float
    level: float | None = None


@dataclass(frozen=True, eq=False)
class ReducedBases(Accelerator):
    """An accelerator made of a tree over a family's weights, its leaves' bases, and a router.

    Attributes:
        reader: Gives the weights of a system.
        facts: One record for each leaf. Model formats 1 and 2 have none, and have a `TableRouter`.
        power: The exponent of the residual in the conformal bound on a prediction's error; None if
            there is no bound.
        evidence: What training measured, for reports.
    """

    signature: Signature
    reader: Reader
    chart: Chart
    tree: Tree
    bases: LeafCache[Basis]
    facts: Sequence[LeafFacts] = ()
    router: CostAwareRouter | TableRouter | None = None
    power: float | None = None
    evidence: dict[str, Any] | None = None

    name = "coarse"
    guesses = corrects = True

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
        if not correct or not self.facts:
            return found
        trained = isinstance(self.router, CostAwareRouter)
        advice = partial(self._advice, points, numbers) if trained else None
        return found._replace(offers=partial(self.offers, system.matrix), advice=advice)

    def _guess(self, leaf: int, block: System) -> Tensor:
        basis, weights = self.bases.get(leaf, block.device), self.reader.read(block)[0]
        return basis.correct(block.matrix, weights.to(block.device), block.f)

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
        assert isinstance(self.router, CostAwareRouter)
        seen = self.seen(points[samples], leaves[samples], digits)
        return self.router.scores(
            seen.nan_to_num(0, 0, 0), names, torch.from_numpy(promised)
        ).numpy()

    def method(self, system: System) -> Method | None:
        if not isinstance(self.router, TableRouter):
            return None
        correctors = offers.iteration(system).correctors[0], self
        return Method(correctors, self.router, max_steps=40, name="routed")

    def prepare(self, system: System) -> Correct:
        """A corrector for a `TableRouter`: the Galerkin solve in each sample's own leaf."""
        found, shared = self.leaves(system, False), system.matrix.samples == 1
        numbers = torch.from_numpy(found.of_samples if found else np.full(len(system), STRANGER))
        weights = self.weights_of(system)[0].to(system.device)

        def correct(residual: Tensor, rows: Rows) -> Tensor:
            samples = torch.arange(len(residual if shared else system))
            # With one matrix for all, any sample's weights serve, and blocks may differ in size.
            samples = (
                samples * 0 if shared else samples[rows.cpu() if isinstance(rows, Tensor) else rows]
            )
            correction = torch.zeros_like(residual)
            for leaf in set(numbers[samples].tolist()) - {STRANGER}:
                own, basis = numbers[samples] == leaf, self.bases.get(leaf, system.device)
                correction[own] = basis.correct(system.matrix, weights[samples[own]], residual[own])
            return correction

        return correct

    def info(self) -> dict[str, Any]:
        record, ranks = self.describe(), [facts.rank for facts in self.facts]
        about = {
            "kind": str(self.signature),
            "leaves": record["leaves"],
            "router": record["router"],
        }
        return about | ({"ranks": ranks} if ranks else {})

    def describe(self) -> dict[str, Any]:
        record: dict[str, Any] = {"leaves": len(self.tree.leaves)}
        if isinstance(self.router, TableRouter):
            return record | {"router": list(self.router.follows)}
        return record | {
            "router": self.router and list(self.router.names),
            **self.reader.describe(),
            "facts": [asdict(facts) for facts in self.facts],
            "power": self.power,
            "evidence": self.evidence,
        }

    def contents(self) -> Iterator[tuple[str, bytes]]:
        parts = self.tree.tensors() | self.chart.tensors() | self.reader.tensors()
        if isinstance(self.router, CostAwareRouter):
            parts |= {f"router.{name}": x for name, x in self.router.layers.items()}
        yield _TREE, tensors.encoded(parts)
        for leaf in range(len(self.tree.leaves)):
            yield _LEAF.format(leaf), self.bases.read(leaf)

    @classmethod
    def restore(cls, stored: Stored) -> Self:
        signature, record, read, memory = stored
        parts = tensors.decoded(read(_TREE))
        reader = restored_reader({"terms": None, **record}, parts)
        bases = LeafCache(partial(read_leaf, read, _LEAF), Basis.decoded, memory)
        if "facts" not in record:
            chart, table = Chart.plain(len(parts["terms"])), TableRouter(tuple(record["router"]))
            return cls(signature, reader, chart, Tree.restore(chart.space, parts), bases, (), table)
        chart, facts = Chart.restore(parts), [LeafFacts(**one) for one in record["facts"]]
        tree = Tree.restore(chart.space, parts)
        if len(facts) != len(tree.leaves):
            raise ValueError("its tree and its list of leaves differ")
        layers = {k.removeprefix("router."): x for k, x in parts.items() if k.startswith("router.")}
        router = CostAwareRouter(record["router"], layers) if record["router"] else None
        rest = facts, router, record["power"], record["evidence"]
        return cls(signature, reader, chart, tree, bases, *rest)
